"""Several arrays as one, for the fusions that do the same thing to each."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.rewriter import Rewriter


def joined_type(pieces: Sequence[Var]) -> ArrayType:
    return pieces[0].type._replace(shape=(sum(var.type.size for var in pieces),))


def concatenated(graph: Rewriter, pieces: Sequence[Var]) -> Var:
    flat = [graph.reshape(var, (var.type.size,)) for var in pieces]
    return graph.add("concatenate", flat, [joined_type(pieces)], dimension=0)[0]


def replace_by_slices(graph: Rewriter, pieces: Sequence[Var], joined: Var) -> None:
    start = 0
    for var in pieces:
        stop = start + var.type.size
        bounds = {"start_indices": (start,), "limit_indices": (stop,), "strides": (1,)}
        if graph.producers[var] in graph.positions:
            graph.replace(var, *graph.add("slice", [joined], [joined_type([var])], **bounds))
        start = stop


def independent_groups(
    graph: Rewriter, is_member: Callable[[Operation], bool]
) -> list[list[Operation]]:
    """Members with equally long chains of members behind them cannot depend on each other."""
    depths: dict[Var, int] = {}
    groups: dict[int, list[Operation]] = collections.defaultdict(list)
    for op in graph.function.body:
        reads = *op.operands, *op.read_in_regions()
        depth = max((depths.get(var, 0) for var in reads), default=0)
        if is_member(op):
            groups[depth].append(op)
            depth += 1
        depths |= dict.fromkeys(op.results, depth)
    return list(groups.values())


def sums_of_terms(graph: Rewriter) -> Iterator[tuple[Operation, list[Var]]]:
    """The last addition of each chain, and all that the chain adds up."""
    for last in graph.operations("add", last_first=True):
        if graph.only_user(last.results[0], "add"):
            continue
        terms, pending = [], last.operands[::-1]
        while pending:
            if op := graph.feeding(var := pending.pop(), last, "add"):
                pending += op.operands[::-1]
            else:
                terms.append(var)
        yield last, terms


def sum_of(graph: Rewriter, terms: Sequence[Var]) -> Var:
    return functools.reduce(lambda x, y: graph.add("add", [x, y], [x.type])[0], terms)
