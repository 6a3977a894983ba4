"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, HALVES, is_float
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select.builder import allocate, launch, launch_into
from jax_aclnn._npu.select.copies import dense, reshape, whole
from jax_aclnn._npu.select.matrices import LONGEST_ROW, is_repacked, is_transposed
from jax_aclnn._npu.select.rules.arithmetic import add
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.integer_dot import multiply_integers
from jax_aclnn._npu.select.rules.shapes import concatenate
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_to,
    full,
    memory_order,
    slice_axis,
    transpose,
)
from jax_aclnn._npu.target import cann_release

# Two values of cubeMathType. HF32 is float32 with the precision of float16.
_KEEP_DTYPE, _USE_HF32 = 0, 3
# The most that the kernel for int8 weights takes, in whole blocks.
_MOST_COLUMNS = LONGEST_ROW // 256 * 256
# It would keep only 16 bits of the largest element of so few rows, unless they are transposed or
# there is a single scale.
_MOST_ROWS_QUANTISED = 64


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


def as_factors(op: Operation, lhs: Value, rhs: Value) -> tuple[Value, Value]:
    """Both in one dtype if they are floats. Integers stay narrow if their product is right so."""
    dtype, factors = op.type.dtype, (lhs, rhs)
    if any(is_float(x.dtype) for x in factors) and not lhs.dtype == rhs.dtype == dtype:
        dtype = FLOAT32
    elif dtype.kind in "iu" and dtype.itemsize <= 4 and all(x.dtype.itemsize <= 4 for x in factors):
        return lhs, rhs
    return convert(lhs, dtype), convert(rhs, dtype)


def math_type_of(op: Operation, dtype: np.dtype) -> int:
    allows_hf32 = dtype == FLOAT32 and set(op.attributes.get("precision_config", ())) == {"HIGH"}
    return _USE_HF32 if allows_hf32 else _KEEP_DTYPE


@rule("dot_general", "biased_dot")
def _dot_general(op: Operation, lhs: Value, rhs: Value, bias: Value | None = None) -> Value:
    """The bias has an element for each column."""
    numbers, (shape, dtype) = op["dot_dimension_numbers"], op.type
    if lhs.size == 0:
        return full(shape, 0, dtype)
    batch = math.prod(lhs.shape[axis] for axis in numbers["lhs_batching_dimensions"])
    is_widened = lhs.dtype == rhs.dtype and lhs.dtype in HALVES and dtype == FLOAT32
    # An older CANN rounds a batch of products even on their way into a float32 result.
    if not is_widened or (batch > 1 and cann_release() < (9, 1)):
        lhs, rhs = as_factors(op, lhs, rhs)
    lhs, rhs = (
        as_matrices(
            x, *(numbers[f"{side}_{kind}_dimensions"] for kind in ("batching", "contracting"))
        )
        for side, x in (("lhs", lhs), ("rhs", rhs))
    )
    math_type, bias = math_type_of(op, lhs.dtype), bias and reshape(bias, (-1,))
    if not is_float(lhs.dtype):
        product = multiply_rows(lhs, rhs)
    elif is_widened or _is_cheaper_in_float32(lhs, rhs):
        product = _multiply_floats(lhs, rhs, math_type, FLOAT32)
        product = add(product, convert(bias, FLOAT32)) if bias else product
    elif bias:
        product = _multiply_with_bias(lhs, rhs, convert(bias, lhs.dtype), math_type)
    else:
        product = multiply_rows(lhs, rhs, math_type)
    return reshape(convert(product, dtype), shape)


def _is_cheaper_in_float32(lhs: Value, rhs: Value) -> bool:
    """Whether rounding a float32 result ourselves costs less than CANN's repacking of all three."""
    if lhs.shape[0] > 1 or lhs.shape[1] * rhs.shape[1] >= lhs.size + rhs.size:
        return False
    matrices = _matrix(lhs), transpose(_matrix(rhs), [1, 0])
    return is_repacked(*matrices, lhs.dtype) and not is_repacked(*matrices, FLOAT32)


def _matrix(x: Value) -> Value:
    return reshape(x, x.shape[1:])


def _multiply_with_bias(lhs: Value, rhs: Value, bias: Value, math_type: int) -> Value:
    matrices = _matrix(lhs), transpose(_matrix(rhs), [1, 0])
    out, one = ArrayType((lhs.shape[1], bias.size), lhs.dtype), np.float32(1)
    return launch(kernels.MATMUL_WITH_BIAS, bias, *matrices, one, one, math_type, out=out)


def multiply_rows(lhs: Value, rhs: Value, math_type: int = _KEEP_DTYPE) -> Value:
    """``lhs[b] @ rhs[b].T`` for each ``b``. Narrow integers and bools come out as int32."""
    if is_float(lhs.dtype):
        return _multiply_floats(lhs, rhs, math_type, lhs.dtype)
    return multiply_integers(lhs, rhs)


def _multiply_floats(lhs: Value, rhs: Value, math_type: int, dtype: np.dtype) -> Value:
    # The matrix unit reads a transposed view at no cost.
    rhs = transpose(rhs, [0, 2, 1])
    out = ArrayType((*lhs.shape[:2], rhs.shape[2]), dtype)
    if out.shape[0] > 1:
        return launch(kernels.BATCH_MATMUL, lhs, rhs, math_type, out=out)
    matrices = _matrix(lhs), _matrix(rhs)
    product = launch(kernels.MATMUL, *matrices, math_type, out=out._replace(shape=out.shape[1:]))
    return reshape(product, out.shape)


@rule("grouped_dot")
def _grouped_dot(op: Operation, x: Value, y: Value, totals: Value) -> Value:
    """Group ``g`` has the rows of ``x`` up to ``totals[g]``. It leaves any later rows unwritten.

    They are multiplied by ``y[g]``, or else contracted with the same rows of ``y``.
    """
    x, group_type = dense(x), 0
    if op["contracts_rows"]:
        x, y, group_type = transpose(x, [1, 0]), dense(y), 2
    result, into_one_tensor = allocate(op.type), 3
    inputs = (x,), (y,), *[None] * 6, totals, *[None] * 3
    launch_into(
        kernels.GROUPED_MATMUL, *inputs, into_one_tensor, group_type, 0, 0, (result,), None, None
    )
    return result


@rule("dequantising_dot")
def _dequantising_dot(op: Operation, x: Value, weights: Value, scale: Value) -> Value:
    """The scale has a row for each group of the weights' rows, or is one number."""
    (rows, depth), groups, columns = x.shape, scale.shape[0], weights.shape[1]
    if scale.size > 1 and rows <= _MOST_ROWS_QUANTISED:
        # One row alone has no transposed form.
        x = transpose(dense(transpose(broadcast_to(x, (max(rows, 2), depth)), [1, 0])), [1, 0])
    elif not is_transposed(x) or rows > LONGEST_ROW:
        x = dense(x)

    def product(start: int) -> Value:
        part, scales = (
            slice_axis(each, 1, start, start + _MOST_COLUMNS) if each.size > 1 else each
            for each in (weights, scale)
        )
        if is_transposed(part):
            # The kernel takes the scale to lie in memory as the weights do.
            scales = transpose(whole(transpose(scales, [1, 0])), [1, 0])
        else:
            part, scales = dense(part), dense(scales)
        options = *[None] * 4, part.shape[0] // groups if groups > 1 else 0
        out = ArrayType((x.shape[0], part.shape[1]), x.dtype)
        result = launch(kernels.INT8_WEIGHT_MATMUL, x, part, scales, *options, out=out)
        return slice_axis(result, 0, 0, rows)

    return concatenate(list(map(product, range(0, columns, _MOST_COLUMNS))), 1)
