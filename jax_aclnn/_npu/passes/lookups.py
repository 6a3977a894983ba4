"""Embeddings and the picking of labels, which are gathers with scatters for their gradients."""

import itertools

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32, HALVES
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name
from jax_aclnn._npu.passes.rewriter import Rewriter, scalar_body


def _sum_into_zeros(graph: Rewriter, var: Var) -> Operation | None:
    scatter = graph.single_use_producer(var, "scatter")
    is_sum = scatter and combiner_name(scatter.regions[0]) == "add"
    return scatter if scatter and is_sum and number_of(scatter.operands[0]) == 0 else None


def scatter_in_float32(graph: Rewriter) -> None:
    """The kernel sums half precision in a float32 table, which need not be narrowed and widened."""
    for op in graph.operations("convert"):
        is_widening = op.operands[0].type.dtype in HALVES and op.type.dtype == FLOAT32
        scatter = _sum_into_zeros(graph, op.operands[0]) if is_widening else None
        if scatter and scatter.operands[2].type.size < op.type.size:
            zeros = graph.full(op.type, 0)
            operands = zeros, scatter.operands[1], graph.convert(scatter.operands[2], FLOAT32)
            body = scalar_body("add", FLOAT32)
            wide = graph.add("scatter", operands, [op.type], [body], **scatter.attributes)
            graph.replace_operation(op, wide)


def scatter_into_addends(graph: Rewriter) -> None:
    """A few updates go straight into the other gradient, and not into zeros, as in XLA."""
    for op in graph.operations("add"):
        # In half precision each update would be rounded at the size of the other gradient.
        if op.type.dtype != FLOAT32:
            continue
        for sparse, dense in itertools.permutations(op.operands):
            if scatter := _sum_into_zeros(graph, sparse):
                operands = [dense, *scatter.operands[1:]]
                graph.replace(op.results[0], graph.add_like(scatter, operands, dense.type.shape))
                break
