"""A matrix product or a convolution takes over a bias, and the former a transposition too."""

import itertools

from jax_aclnn._npu.ir.dtypes import FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter

_OTHER_SIDE = {"lhs": "rhs", "rhs": "lhs"}


def fuse_products(graph: Rewriter) -> None:
    for op in graph.operations("transpose"):
        if (dot := graph.feeding(op.operands[0], op, "dot_general")) and op.type.dtype in FLOATS:
            _swap_factors(graph, dot, op)
    graph.reorder()
    for op in graph.operations("add"):
        if op.type.dtype in FLOATS and op.type.size:
            _absorb_bias(graph, op)


def _axis_counts(dot: Operation) -> tuple[int, int]:
    """How many of the result's axes are the batch's, and how many the right factor's."""
    numbers = dot["dot_dimension_numbers"]
    batch, contracted = (
        len(numbers[f"rhs_{kind}_dimensions"]) for kind in ("batching", "contracting")
    )
    return batch, len(dot.operands[1].type.shape) - batch - contracted


def _swap_factors(graph: Rewriter, dot: Operation, transpose: Operation) -> None:
    """JAX writes a weight's gradient as the transpose of a product."""
    (batch, right), rank = _axis_counts(dot), len(dot.type.shape)
    swapped = (*range(batch), *range(rank - right, rank), *range(batch, rank - right))
    if transpose["permutation"] == swapped:
        numbers = dot["dot_dimension_numbers"]
        numbers = {_OTHER_SIDE[name[:3]] + name[3:]: axes for name, axes in numbers.items()}
        attributes = dot.attributes | {"dot_dimension_numbers": numbers}
        [product] = graph.add("dot_general", dot.operands[::-1], [transpose.type], **attributes)
        graph.replace(transpose.results[0], product)


def _absorb_bias(graph: Rewriter, addition: Operation) -> None:
    for result, addend in itertools.permutations(addition.operands):
        op = graph.feeding(result, addition, "dot_general", "convolution")
        if op and len(op.operands) == 2 and (bias := _as_bias(graph, op, addend)):
            biased = graph.add_like(op, [*op.operands, bias], op.type.shape)
            graph.replace(addition.results[0], biased)
            return


def _as_bias(graph: Rewriter, op: Operation, addend: Var) -> Var | None:
    if op.name == "convolution":
        return graph.varying_along(addend, [op["dimension_numbers"]["output_feature_dimension"]])
    (batch, right), rank = _axis_counts(op), len(op.type.shape)
    return None if batch else graph.varying_along(addend, range(rank - right, rank))
