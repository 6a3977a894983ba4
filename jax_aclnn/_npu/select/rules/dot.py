"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import BOOL, FLOAT32, is_float
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select.builder import launch
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.arithmetic import add, bitwise_and, bitwise_or, multiply
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.elementwise import as_wrapping
from jax_aclnn._npu.select.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    full,
    memory_order,
    slice_axis,
    transpose,
)

# Two values of cubeMathType. HF32 is float32 with the precision of float16.
_KEEP_DTYPE, _USE_HF32 = 0, 3
# How many products of integers are held at once, unless the result is larger.
MOST_PRODUCTS = 2**22


def as_matrices(x: Value, batch: Sequence[int], contracted: Sequence[int]) -> Value:
    """With the axes (batch, free, contracted)."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, contracted))
    innermost = next((axis for axis in reversed(memory_order(x)) if x.strides[axis]), None)
    if innermost not in free:
        return reshape(transpose(x, [*batch, *free, *contracted]), shape)
    # If it must be copied, the gradients can use the same copy, transposed for free.
    swapped = reshape(transpose(x, [*batch, *contracted, *free]), (shape[0], shape[2], shape[1]))
    return transpose(swapped, [0, 2, 1])


def product_dtype(op: Operation, lhs: Value, rhs: Value) -> np.dtype:
    """What the factors are converted to."""
    # Before CANN 9.1, half precision is rounded even on its way into a float32 result.
    is_mixed = not lhs.dtype == rhs.dtype == op.type.dtype
    return FLOAT32 if is_mixed and any(is_float(x.dtype) for x in (lhs, rhs)) else op.type.dtype


def math_type_of(op: Operation, dtype: np.dtype) -> int:
    allows_hf32 = dtype == FLOAT32 and set(op.attributes.get("precision_config", ())) == {"HIGH"}
    return _USE_HF32 if allows_hf32 else _KEEP_DTYPE


@rule("dot_general", "biased_dot")
def _dot_general(op: Operation, lhs: Value, rhs: Value, bias: Value | None = None) -> Value:
    """The bias has an element for each column."""
    numbers, (shape, dtype) = op["dot_dimension_numbers"], op.type
    if lhs.size == 0:
        return full(shape, 0, dtype)
    common = product_dtype(op, lhs, rhs)
    lhs, rhs = (
        as_matrices(
            convert(x, common),
            numbers[f"{side}_batching_dimensions"],
            numbers[f"{side}_contracting_dimensions"],
        )
        for side, x in (("lhs", lhs), ("rhs", rhs))
    )
    math_type = math_type_of(op, common)
    if bias:
        product = _multiply_with_bias(lhs, rhs, reshape(convert(bias, common), (-1,)), math_type)
    else:
        product = multiply_rows(lhs, rhs, math_type)
    return reshape(convert(product, dtype), shape)


def _multiply_with_bias(lhs: Value, rhs: Value, bias: Value, math_type: int) -> Value:
    matrices = reshape(lhs, lhs.shape[1:]), transpose(reshape(rhs, rhs.shape[1:]), [1, 0])
    out, one = ArrayType((lhs.shape[1], bias.size), lhs.dtype), np.float32(1)
    return launch(kernels.MATMUL_WITH_BIAS, bias, *matrices, one, one, math_type, out=out)


def multiply_rows(lhs: Value, rhs: Value, math_type: int = _KEEP_DTYPE) -> Value:
    """``lhs[b] @ rhs[b].T`` for each ``b``. Narrow integers come out wider."""
    if is_float(lhs.dtype):
        return _multiply_floats(lhs, rhs, math_type)
    return _multiply_integers(as_wrapping(lhs), as_wrapping(rhs))


def _multiply_floats(lhs: Value, rhs: Value, math_type: int) -> Value:
    # The matrix unit reads a transposed view at no cost.
    rhs = transpose(rhs, [0, 2, 1])
    out = ArrayType((*lhs.shape[:2], rhs.shape[2]), lhs.dtype)
    if out.shape[0] > 1:
        return launch(kernels.BATCH_MATMUL, lhs, rhs, math_type, out=out)
    matrices = (reshape(x, x.shape[1:]) for x in (lhs, rhs))
    product = launch(kernels.MATMUL, *matrices, math_type, out=out._replace(shape=out.shape[1:]))
    return reshape(product, out.shape)


def _multiply_integers(lhs: Value, rhs: Value) -> Value:
    """The matrix unit takes only floats, so multiply and sum, a few terms at a time."""
    (batch, rows, depth), columns = lhs.shape, rhs.shape[1]
    lhs, rhs = reshape(lhs, (batch, rows, 1, depth)), reshape(rhs, (batch, 1, columns, depth))
    times, plus, combiner = (
        (bitwise_and, bitwise_or, "or") if lhs.dtype == BOOL else (multiply, add, "add")
    )
    total = full((batch, rows, columns), 0, lhs.dtype)
    step = max(1, MOST_PRODUCTS // total.size)
    for start in range(0, depth, step):
        products = times(*(slice_axis(x, 3, start, start + step) for x in (lhs, rhs)))
        total = plus(total, reduce_with_kernel(combiner, products, [3]))
    return total
