"""Rewrite the manual's generated tables from the package. `make tables` runs this."""

import collections
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

import jax_aclnn
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.registry import FUNCTIONS, all_operators
from jax_aclnn._kernels.catalogue import COMPILER_KERNELS
from jax_aclnn._kernels.kernel import CHIPS, Kernel
from jax_aclnn._npu.assumptions import ASSUMPTIONS
from jax_aclnn._npu.ir.traits import TRAITS
from jax_aclnn._npu.select.selection import RULES

DOCS = Path(__file__).parents[1] / "docs"
_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# What people ask about. Each is compiled for a square matrix, to see what the platform does.
_QUESTIONS: dict[str, Callable[[Any], Any]] = {
    "`x @ y`, `jnp.einsum`": lambda x: jnp.einsum("ij,kj", x @ x, x),
    "`lax.conv`": lambda x: lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME"),
    "Pooling with `lax.reduce_window`": lambda x: lax.reduce_window(
        x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID"
    ),
    "`x[i]`, `x.at[i].add`": lambda x: x.at[x.argmax(0)].add(x[x.argmin(0)]),
    "`jnp.sort`, `lax.top_k`, `jnp.cumsum`": lambda x: lax.top_k(jnp.sort(x).cumsum(0), 2),
    "`jax.random.normal`": lambda x: jax.random.normal(jax.random.key(x.argmax()), x.shape),
    "`lax.scan`, `lax.fori_loop`": lambda x: lax.fori_loop(0, 9, lambda _, y: y @ x, x),
    "`lax.while_loop`": lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y @ x, x),
    "`jax.debug.print`, callbacks": lambda x: jax.debug.print("{}", x),
    "`jnp.linalg.cholesky`": jnp.linalg.cholesky,
    "`jax.scipy.linalg.solve_triangular`": lambda x: jax.scipy.linalg.solve_triangular(x, x),
    "`jnp.linalg.solve`, `inv`, `det`": lambda x: jnp.linalg.solve(x, x) * jnp.linalg.det(x),
    "`jnp.linalg.qr`, orthogonal initialisers": jnp.linalg.qr,
    "`jnp.linalg.eigh`": jnp.linalg.eigh,
    "`jnp.linalg.svd`": jnp.linalg.svd,
    "`jnp.linalg.eig`": jnp.linalg.eig,
    "`jax.scipy.linalg.schur`": jax.scipy.linalg.schur,
    "`jax.scipy.linalg.hessenberg`": lambda x: jax.scipy.linalg.hessenberg(x, calc_q=False),
    "`jnp.fft`, complex64": lambda x: jnp.exp(jnp.fft.fft(x)),
    "`float8_e4m3fn`": lambda x: x.astype(jnp.float8_e4m3fn),
    "`int4`": lambda x: x.astype(jnp.int4),
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _names(kernels: Sequence[Kernel]) -> str:
    return ", ".join(kernel.name for kernel in kernels) or "none"


def _chips(operator: Operator) -> str:
    def lists_all(chip: str, kernels: Sequence[Kernel]) -> bool:
        return all(chip in kernel.chips for kernel in kernels)

    return ", ".join(
        chip if lists_all(chip, operator.backward_kernels) else f"({chip})"
        for chip in CHIPS
        if lists_all(chip, operator.forward_kernels)
    )


def operators() -> str:
    rows = [
        (f"`{op.name}`", _names(op.forward_kernels), _names(op.backward_kernels), _chips(op))
        for op in sorted(all_operators(), key=lambda op: (op.name.startswith("foreach"), op.name))
    ]
    return _table(("Operator", "Forward kernels", "Backward kernels", "Chips"), rows)


def functions() -> str:
    return "\n\n".join(f"::: jax_aclnn.{name}" for name in sorted(FUNCTIONS))


def _verdict(function: Callable[[Any], Any]) -> str:
    report = jax_aclnn.explain(function, jax.ShapeDtypeStruct((8, 8), jnp.float32))
    if report.host_operations:
        return "Runs on the host, with a warning"
    return "Runs, but the host waits for the NPU" if report.synchronisations else "Runs on the NPU"


def questions() -> str:
    rows = [(name, _verdict(function)) for name, function in _QUESTIONS.items()]
    return _table(("In a jitted program", "On `npu`"), rows)


def rules() -> str:
    by_file = collections.defaultdict(list)
    for name, function in sorted(RULES.items()):
        if TRAITS[name].dialect != "aclnn":  # those are operations that the passes make
            by_file[function.__module__.rpartition(".")[2]].append(f"`{name}`")
    rows = [(", ".join(names), f"`{file}.py`") for file, names in sorted(by_file.items())]
    return _table(("Operations that run on the NPU", "In `_npu/select/rules/`"), rows)


def kernels() -> str:
    return textwrap.fill(", ".join(sorted(kernel.name for kernel in COMPILER_KERNELS)) + ".", 100)


def assumptions() -> str:
    return _table(("Name", "Belief"), [(name, str(f.__doc__)) for name, f in ASSUMPTIONS.items()])


_WRITERS = {f.__name__: f for f in (operators, functions, questions, rules, kernels, assumptions)}


def up_to_date(page: str) -> str:
    return _REGION.sub(lambda found: f"{found[1]}\n{_WRITERS[found[2]]()}\n\n{found[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(up_to_date(path.read_text()))
