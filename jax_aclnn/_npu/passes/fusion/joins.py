"""Moves a concatenation past the elementwise work that follows it, as in a rotary embedding.

A kernel can store its results side by side, but it cannot read a value that is not yet joined.
"""

import itertools
from collections.abc import Sequence

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.fusion.fusible import MOST_PIECES, Fusible
from jax_aclnn._npu.passes.rewriter import Rewriter

# Each piece gets its own copy of so many operations, at most.
LONGEST_CHAIN = 8


def sink_joins(graph: Rewriter) -> None:
    fusible = Fusible(graph)
    for op in graph.operations("pad"):
        if fusible.has_neighbour(op):
            _pad_as_join(graph, op)
    graph.commit()
    for op in graph.operations("concatenate"):
        if fusible.stores_pieces(op):
            _sink(graph, op, _chain_after(graph, fusible, op.results[0]))


def _pad_as_join(graph: Rewriter, op: Operation) -> None:
    x, padding = op.operands
    ends = list(zip(op["edge_padding_low"], op["edge_padding_high"], strict=True))
    padded = [axis for axis, pair in enumerate(ends) if any(pair)]
    if len(padded) != 1 or any(op["interior_padding"]) or min(ends[padded[0]]) < 0:
        return
    [axis], shape = padded, x.type.shape
    before, after = (
        [graph.broadcast(padding, (*shape[:axis], size, *shape[axis + 1 :]))] if size else []
        for size in ends[axis]
    )
    joined = graph.add("concatenate", [*before, x, *after], [op.type], dimension=axis)
    graph.replace_operation(op, joined)


def _chain_after(graph: Rewriter, fusible: Fusible, var: Var) -> list[Operation]:
    """The sole readers, one after another, if they end in a value that is stored anyway."""
    chain: list[Operation] = []
    while not fusible.is_stored(var):
        [op, *others] = graph.users[var]
        goes_on = op.is_elementwise and fusible.computes(op)
        if others or not goes_on or len(chain) == LONGEST_CHAIN:
            return []
        chain.append(op)
        [var] = op.results
    return chain


def _sink(graph: Rewriter, join: Operation, chain: Sequence[Operation]) -> None:
    axis = join["dimension"]
    joins = (var.made_by("concatenate") for op in chain for var in op.operands)
    along = [each for each in joins if each and each["dimension"] == axis]
    bounds = sorted({bound for each in along for bound in _bounds(each)})
    if not chain or len(bounds) > MOST_PIECES + 1:
        return
    graph.work_on(chain[-1])
    pieces = []
    for start, stop in itertools.pairwise(bounds):
        parts: dict[Var, Var] = {}
        for op in chain:
            operands = [parts.get(x) or _part(graph, x, axis, start, stop) for x in op.operands]
            shape = max((var.type.shape for var in operands), key=len)
            parts[op.results[0]] = graph.add_like(op, operands, shape)
        pieces.append(parts[chain[-1].results[0]])
    joined = graph.add("concatenate", pieces, [chain[-1].type], dimension=axis)
    graph.replace_operation(chain[-1], joined)


def _bounds(join: Operation) -> list[int]:
    return [0, *itertools.accumulate(x.type.shape[join["dimension"]] for x in join.operands)]


def _part(graph: Rewriter, x: Var, axis: int, start: int, stop: int) -> Var:
    """A scalar stands for all of its parts."""
    if (join := x.made_by("concatenate")) and join["dimension"] == axis:
        pairs = zip(join.operands, _bounds(join), strict=False)
        x, first = [(piece, first) for piece, first in pairs if first <= start][-1]
        start, stop = start - first, stop - first
    if not (shape := x.type.shape) or stop - start == shape[axis]:
        return x
    starts = [start if i == axis else 0 for i in range(len(shape))]
    return graph.slice(x, starts, (*shape[:axis], stop - start, *shape[axis + 1 :]))
