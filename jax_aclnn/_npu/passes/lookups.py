"""Embeddings and the picking of labels, which are gathers with scatters for their gradients."""

import itertools

import numpy as np

from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.bodies import combiner_name
from jax_aclnn._npu.select.rules.arithmetic import equal
from jax_aclnn._npu.select.rules.rows import clamp_start
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value


def fuse_lookups(graph: Rewriter) -> None:
    for op in graph.operations("and"):
        _share_range_check(graph, op)
    for op in graph.operations("add"):
        # In half precision each update would be rounded at the size of the other gradient.
        if op.type.dtype == FLOAT32:
            _scatter_into_addend(graph, op)


def _share_range_check(graph: Rewriter, both: Operation) -> None:
    """``0 <= i <= n`` holds if clamping leaves ``i`` alone, and the gather clamps it anyway."""
    low, high = (graph.producer(var, "compare") for var in both.operands)
    if not (low and high and low.operands[0] is high.operands[0]):
        return
    index, most = low.operands[0], graph.number(high.operands[1])
    directions = low["comparison_direction"], high["comparison_direction"]
    if directions != ("GE", "LE") or not np.issubdtype(index.type.dtype, np.signedinteger):
        return
    if graph.number(low.operands[1]) == 0 and most is not None and most >= 0:
        graph.replace(both.results[0], *graph.add("in_range", [index], [both.type], most=most))


@rule("in_range")
def _in_range(op: Operation, index: Value) -> Value:
    return equal(clamp_start(index, op["most"]), index)


def _scatter_into_addend(graph: Rewriter, addition: Operation) -> None:
    """A few updates go straight into the other gradient, and not into zeros of its size."""
    for sparse, dense in itertools.permutations(addition.operands):
        scatter = graph.feeding(sparse, addition, "scatter")
        if not scatter or combiner_name(scatter.regions[0]) != "add":
            continue
        if graph.number(scatter.operands[0]) == 0:
            operands = [dense, *scatter.operands[1:]]
            graph.replace(addition.results[0], graph.add_like(scatter, operands, dense.type.shape))
            return
