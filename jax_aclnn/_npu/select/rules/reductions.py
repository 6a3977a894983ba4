"""Reductions along whole axes."""

import math
from collections.abc import Sequence

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import MAX_RANK
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.dtypes import BFLOAT16, BOOL, FLOAT32, HALVES, is_float
from jax_aclnn._npu.ir.graph import Function, Operation, combiner_name
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select.bodies import apply_body
from jax_aclnn._npu.select.builder import launch
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.arithmetic import (
    as_ordered,
    bitwise_or,
    equal,
    from_ordered,
    not_equal,
    select,
)
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.elementwise import as_wrapping
from jax_aclnn._npu.select.rules.shapes import concatenate
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_in_dim,
    broadcast_to,
    memory_order,
    move_axes_last,
    slice_axis,
    transpose,
)


def _as_matrix(x: Value, axes: Sequence[int]) -> Value:
    """With a row for each element of the result."""
    return reshape(move_axes_last(x, axes), (-1, math.prod(x.shape[axis] for axis in axes)))


def reduce_with_kernel(combiner: str, x: Value, axes: Sequence[int]) -> Value:
    """For an ``x`` that is not empty."""
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if math.prod(shape) == x.size:  # to the kernels, no axes would mean all of them
        return reshape(x, shape)
    if x.ndim > MAX_RANK or (combiner == "multiply" and len(axes) > 1):
        return reshape(reduce_with_kernel(combiner, _as_matrix(x, axes), [1]), shape)
    if (order := memory_order(x)) != sorted(order):  # CANN would copy the permuted view
        result = reduce_with_kernel(combiner, transpose(x, order), list(map(order.index, axes)))
        kept = [axis for axis in order if axis not in axes]
        return transpose(result, list(map(kept.index, sorted(kept))))
    axes = tuple(sorted(axes))
    if x.dtype == BOOL:
        kernel = kernels.ALL if combiner in ("and", "minimum") else kernels.ANY
        return launch(kernel, x, axes, False, out=ArrayType(shape, BOOL))
    if combiner in ("maximum", "minimum"):
        kernel = kernels.REDUCE_MAX if combiner == "maximum" else kernels.REDUCE_MIN
        keys = as_ordered(x)
        extremes = launch(kernel, keys, axes, False, out=ArrayType(shape, keys.dtype))
        return from_ordered(extremes, x.dtype)
    # float32 costs a widened copy. The chip cannot add bfloat16 without widening it anyway.
    terms, widens_itself = as_wrapping(x), x.dtype == BFLOAT16 and combiner == "add"
    out = ArrayType(shape, FLOAT32 if x.dtype in HALVES and not widens_itself else terms.dtype)
    kernel, dim = (kernels.SUM, axes) if combiner == "add" else (kernels.PRODUCT, axes[0])
    return convert(launch(kernel, terms, dim, False, out.dtype, out=out), x.dtype)


@rule("reduce")
def _reduce(op: Operation, *operands: Value) -> list[Value]:
    inputs, initial = operands[: len(op.results)], operands[len(op.results) :]
    [body], axes, shape = op.regions, op["dimensions"], op.type.shape
    if inputs[0].size == 0:
        return [broadcast_to(value, shape) for value in initial]
    combiner = combiner_name(body)
    identity = dtypes.identity_of(combiner, inputs[0].dtype)
    if combiner and identity is not None:
        results = [reduce_with_kernel(combiner, inputs[0], axes)]
        if initial[0].number == identity:
            return results
    else:
        matrices = [_as_matrix(x, axes) for x in inputs]
        results = [reshape(column, shape) for column in reduce_by_pairs(body, matrices)]
    return apply_body(body, [*initial, *results])


def reduce_by_pairs(body: Function, matrices: list[Value]) -> list[Value]:
    """Combine neighbouring columns until one is left. Their order is kept."""
    while (length := matrices[0].shape[1]) > 1:
        paired = length - length % 2
        halves = [slice_axis(x, 1, first, paired, 2) for first in (0, 1) for x in matrices]
        matrices = [
            concatenate([combined, slice_axis(x, 1, paired)], 1)
            for combined, x in zip(apply_body(body, halves), matrices, strict=True)
        ]
    return matrices


@rule("argmax", "argmin")
def _argmax(op: Operation, x: Value, indices: Value) -> list[Value]:
    return best_and_index(op.name, x, indices, [op["axis"]])


def best_and_index(name: str, x: Value, indices: Value, axes: Sequence[int]) -> list[Value]:
    """The kernels of these names promise nothing about ties and NaN."""
    best = reduce_with_kernel("maximum" if name == "argmax" else "minimum", x, axes)
    is_best = equal(x, broadcast_in_dim(best, x.shape, [i for i in range(x.ndim) if i not in axes]))
    if is_float(x.dtype):
        is_best = bitwise_or(is_best, not_equal(x, x))
    candidates = select(is_best, indices, dtypes.value_range(indices.dtype)[1])
    return [best, reduce_with_kernel("minimum", candidates, axes)]
