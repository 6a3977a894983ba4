"""Embeddings and the picking of labels, which are gathers with scatters for their gradients."""

import itertools

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import combiner_name
from jax_aclnn._npu.passes.rewriter import Rewriter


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
