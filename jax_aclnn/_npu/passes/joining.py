"""Several arrays as one, for the fusions that do the same thing to each."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name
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
        graph.replace(var, graph.slice(joined, [start], (var.type.size,)))
        start += var.type.size


def independent_groups(
    graph: Rewriter, is_member: Callable[[Operation], bool]
) -> list[list[Operation]]:
    """Members with equally long chains of members behind them cannot depend on each other."""
    depths: dict[Var, int] = {}
    groups: dict[int, list[Operation]] = collections.defaultdict(list)
    for op in graph.function.body:
        reads = *op.operands, *op.captures()
        depth = max((depths.get(var, 0) for var in reads), default=0)
        if is_member(op):
            groups[depth].append(op)
            depth += 1
        depths |= dict.fromkeys(op.results, depth)
    return list(groups.values())


def reorderable_sums(graph: Rewriter) -> Iterator[tuple[Operation, list[Var]]]:
    """The last addition of each chain, and all that the chain adds up.

    Only chains whose order does not matter: those of integers, and those where nothing can cancel.
    """
    for last in graph.operations("add", last_first=True):
        if graph.only_user(last.results[0], "add"):
            continue
        terms, pending = [], [*last.operands[::-1]]
        while pending:
            if op := graph.single_use_producer(var := pending.pop(), "add"):
                pending += op.operands[::-1]
            else:
                terms.append(var)
        if last.type.dtype.kind in "iu" or all(map(_is_never_negative, terms)):
            yield last, terms


def _is_never_negative(var: Var, depth: int = 8) -> bool:
    if (number := number_of(var)) is not None:
        return var.type.dtype.kind != "c" and number >= 0
    if not (op := var.producer) or not depth or var.type.dtype.kind == "c":
        return False
    if op.name == "abs" or (op.name == "multiply" and op.operands[0] is op.operands[1]):
        return var.type.dtype.kind != "i"
    is_sum = op.name in ("reduce", "all_reduce") and combiner_name(op.regions[0]) == "add"
    keeps_sign = is_sum or op.traits.is_view or op.name in ("add", "multiply", "convert")
    return keeps_sign and all(_is_never_negative(each, depth - 1) for each in op.operands)


def sum_of(graph: Rewriter, terms: Sequence[Var]) -> Var:
    return functools.reduce(functools.partial(graph.elementwise, "add"), terms)
