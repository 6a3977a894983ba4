"""An MkDocs hook that writes the table of operators and the list of functions from the package."""

from typing import Any

from jax_aclnn._core.arguments import FLOATS
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.registry import all_operators
from jax_aclnn._kernels.kernel import CHIPS, Kernel

_OPERATORS = sorted(all_operators(), key=lambda operator: operator.name)


def _names(kernels: tuple[Kernel, ...]) -> str:
    return "<br>".join(kernel.name for kernel in kernels) or "jnp"


def _chips(operator: Operator) -> str:
    def lists_all(chip: str, kernels: tuple[Kernel, ...]) -> bool:
        return all(chip in kernel.chips for kernel in kernels)

    return ", ".join(
        chip if lists_all(chip, operator.backward_kernels) else f"({chip})"
        for chip in CHIPS
        if lists_all(chip, operator.forward_kernels)
    )


def _table() -> str:
    rows = ["| Primitive | Forward | Backward | Dtypes | Chips |", "|---|---|---|---|---|"]
    dtypes = ", ".join(dtype.name.replace("float", "f") for dtype in FLOATS)
    for op in _OPERATORS:
        link = f"[`{op.name}_p`][jax_aclnn.{op.function_name}]"
        cells = link, _names(op.forward_kernels), _names(op.backward_kernels), dtypes, _chips(op)
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    functions = [f"::: jax_aclnn.{op.name}" for op in _OPERATORS if op.name == op.function_name]
    markdown = markdown.replace("<!-- functions -->", "\n\n".join(functions))
    return markdown.replace("<!-- operators -->", _table())
