"""Embeddings and the picking of labels, which are gathers with scatters for their gradients."""

import itertools

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import combiner_name
from jax_aclnn._npu.passes.matcher import Op, match
from jax_aclnn._npu.passes.rewriter import Rewriter

_IN_RANGE = Op(
    "and",
    Op("compare", "index", 0, comparison_direction="GE"),
    Op("compare", "index", "most", comparison_direction="LE"),
)


def share_range_checks(graph: Rewriter) -> None:
    """``0 <= i <= n`` holds if clamping leaves ``i`` alone, and the gather clamps it anyway."""
    for op in graph.operations("and"):
        if not (found := match(_IN_RANGE, op.results[0])):
            continue
        most = number_of(found.views["most"].var)
        if found.views["index"].var.type.dtype.kind == "i" and most is not None and most >= 0:
            index = found.array(graph, "index")
            graph.replace_operation(op, graph.add("in_range", [index], [op.type], most=most))


def scatter_into_addends(graph: Rewriter) -> None:
    """A few updates go straight into the other gradient, and not into zeros, as in XLA."""
    for op in graph.operations("add"):
        # In half precision each update would be rounded at the size of the other gradient.
        for sparse, dense in (
            itertools.permutations(op.operands) if op.type.dtype == FLOAT32 else ()
        ):
            scatter = graph.single_use_producer(sparse, "scatter")
            is_sum = scatter and combiner_name(scatter.regions[0]) == "add"
            if scatter and is_sum and number_of(scatter.operands[0]) == 0:
                operands = [dense, *scatter.operands[1:]]
                graph.replace(op.results[0], graph.add_like(scatter, operands, dense.type.shape))
                break
