"""Runs a list of passes, with a switch, a dump and a check for each."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jax_aclnn._npu.ir.graph import Function, Module
from jax_aclnn._npu.ir.printer import format_function
from jax_aclnn._npu.ir.verifier import InvalidGraphError, verify
from jax_aclnn._npu.passes.rewriter import Rewriter

DISABLE_VARIABLE, DUMP_VARIABLE = "JAX_ACLNN_DISABLE_PASSES", "JAX_ACLNN_DUMP"

# The tests set this. A dump is verified anyway.
ALWAYS_VERIFY = False

_dump_numbers = itertools.count()


class Pass(NamedTuple):
    """``run`` gets the program's function, and each loop's and branch's, one at a time.

    Attributes:
        is_required: Whether programs need it to run at all. Any other only makes them cheaper.
        visits_inner_first: Whether a loop's body comes before the function around it.
        visits_scalar_bodies: Whether it also gets those of reductions, scatters and sorts.
        with_generated_kernels: True if it runs only when there are such, and False if only without.
    """

    run: Callable[[Rewriter], None]
    is_required: bool = False
    visits_inner_first: bool = False
    visits_scalar_bodies: bool = False
    with_generated_kernels: bool | None = None

    @property
    def name(self) -> str:
        return self.run.__name__


def run_passes(module: Module, passes: Sequence[Pass], later: Sequence[str] = ()) -> set[str]:
    """Returns the names that are disabled, among which may be those of ``later`` steps."""
    disabled, folder = _disabled(passes, later), _dump_folder(module)
    _dump(folder, "00_read", module, [])
    for number, each in enumerate(passes, 1):
        if each.name in disabled or each.with_generated_kernels == (not module.vector_cores):
            continue
        remarks: list[str] = []
        is_edited = _run(each, module.main, module, remarks)
        _dump(folder, f"{number:02}_{each.name}", module, remarks)
        if is_edited and (folder or ALWAYS_VERIFY):
            try:
                verify(module.main)
            except InvalidGraphError as error:
                raise InvalidGraphError(f"The pass {each.name} broke the graph. {error}") from None
    return disabled


def _run(each: Pass, function: Function, module: Module, remarks: list[str]) -> bool:
    """Whether it changed anything."""

    def run_inside() -> bool:
        outer = (
            op for op in function.body if op.traits.is_control_flow or each.visits_scalar_bodies
        )
        regions = [region for op in outer for region in op.regions]
        return any([_run(each, region, module, remarks) for region in regions])

    is_edited = each.visits_inner_first and run_inside()
    each.run(graph := Rewriter(function, module))
    graph.commit()
    remarks += graph.remarks
    return (not each.visits_inner_first and run_inside()) or is_edited or graph.is_edited


def _disabled(passes: Sequence[Pass], later: Sequence[str]) -> set[str]:
    optional = [*dict.fromkeys(each.name for each in passes if not each.is_required), *later]
    chosen = set(os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split())
    if unknown := sorted(chosen - {"all", *optional}):
        raise ValueError(
            f"{DISABLE_VARIABLE} names {unknown[0]!r}, but takes 'all' or some of these, with "
            f"commas between them: {', '.join(optional)}"
        )
    return set(optional) if "all" in chosen else chosen


def _dump_folder(module: Module) -> Path | None:
    """One for each compilation, since programs may share a name and processes a folder."""
    if not (root := os.environ.get(DUMP_VARIABLE)):
        return None
    name = re.sub(r"[^\w.-]", "_", module.name, flags=re.ASCII)[:100]
    folder = Path(root, f"{os.getpid()}_{next(_dump_numbers):04}_{name}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{DUMP_VARIABLE} must name a folder to write in: {error}") from None
    return folder


def _dump(folder: Path | None, name: str, module: Module, remarks: Sequence[str]) -> None:
    if folder:
        lines = [*(f"# {remark}" for remark in remarks), format_function(module.main, True), ""]
        (folder / f"{name}.txt").write_text("\n".join(lines), errors="backslashreplace")
