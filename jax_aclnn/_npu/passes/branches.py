"""Removes the branches at which the host would have to wait for the device."""

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter

MOST_BRANCHES = 4
# An array of this many elements costs less than a wait.
MOST_SMALL_ELEMENTS = 2**16
# How many elements the branches may compute for each that they return. An optimiser needs 30.
MOST_WORK = 64
# So many small launches cost about as much as a wait, unless the branches return many arrays.
MOST_LAUNCHES = 256


def inline_known_branches(graph: Rewriter) -> None:
    for case in graph.operations("case"):
        if (index := number_of(case.operands[0])) is not None:
            taken = case.regions[index if 0 <= index < len(case.regions) else -1]
            graph.replace_operation(case, graph.inline(taken, []))


def run_cheap_branches(graph: Rewriter) -> None:
    """Runs them all, and selects. A choice that the host can make by itself is free, and stays."""
    for case in graph.operations("case"):
        if _is_cheap(case) and not _host_knows(graph, case.operands[0]):
            graph.replace_operation(case, _select(graph, case))


def _host_knows(graph: Rewriter, index: Var) -> bool:
    """Whether it follows from loop counters and constants alone."""
    seen, pending = {index}, [index]
    while pending:
        op = (var := pending.pop()).producer
        is_integer = var.fits_register and var not in graph.module.main.parameters
        if not is_integer or (op and not op.traits.runs_in_registers):
            return False
        pending += (new := set(op.operands if op else ()) - seen)
        seen |= new
    return True


def _is_cheap(case: Operation) -> bool:
    """A branch that is not taken may cost a few passes over the results, but nothing larger."""
    inner = [op for region in case.regions for op in region.walk()]
    if len(case.regions) > MOST_BRANCHES or not all(op.traits.is_linear_time for op in inner):
        return False
    if any(var.type.dtype not in dtypes.SUPPORTED for op in (case, *inner) for var in op.results):
        return False
    returned = [var.type.size for var in case.results]
    computed = [_largest_array(op) for op in inner if not op.is_free]
    if len(computed) > max(MOST_LAUNCHES, MOST_WORK * len(returned)):
        return False
    large = [size for size in computed if size > MOST_SMALL_ELEMENTS]
    return not large or (max(large) <= max(returned) and sum(large) <= MOST_WORK * sum(returned))


def _largest_array(op: Operation) -> int:
    if not op.operands:
        return op.results[0].stored_size
    return max(var.type.size for var in (*op.operands, *op.results))


def _select(graph: Rewriter, case: Operation) -> list[Var]:
    # An index that is out of range takes the last branch.
    [index], (*others, chosen) = case.operands, (graph.inline(each, []) for each in case.regions)
    for i, results in enumerate(others):
        is_taken = graph.compare("EQ", index, graph.full(index.type, i))
        chosen = [
            x if x is y else graph.elementwise("select", is_taken, x, y)
            for x, y in zip(results, chosen, strict=True)
        ]
    return chosen
