"""Matrix products."""

import math
from collections.abc import Sequence

from jax_aclnn._kernels import tensor_kernels as kernels
from jax_aclnn._npu.builder import launch
from jax_aclnn._npu.copies import reshape
from jax_aclnn._npu.dtypes import BOOL, FLOAT32, is_float
from jax_aclnn._npu.evaluate import rule
from jax_aclnn._npu.graph import Operation
from jax_aclnn._npu.program import ArrayType
from jax_aclnn._npu.rules.arithmetic import add, bitwise_and, bitwise_or, multiply
from jax_aclnn._npu.rules.conversions import convert
from jax_aclnn._npu.rules.elementwise import as_wrapping
from jax_aclnn._npu.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.values import Value, full, slice_axis, transpose

# Two values of cubeMathType. HF32 is float32 with the precision of float16.
_KEEP_DTYPE, _USE_HF32 = 0, 3
# How many products of integers are held at once, unless the result is larger.
MOST_PRODUCTS = 2**22


def _as_matrices(x: Value, batch: Sequence[int], contracted: Sequence[int]) -> Value:
    """With the axes (batch, free, contracted)."""
    free = [axis for axis in range(x.ndim) if axis not in (*batch, *contracted)]
    shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, contracted))
    return reshape(transpose(x, [*batch, *free, *contracted]), shape)


@rule("dot_general")
def _dot_general(op: Operation, lhs: Value, rhs: Value) -> Value:
    numbers, (shape, dtype) = op["dot_dimension_numbers"], op.type
    if lhs.size == 0:
        return full(shape, 0, dtype)
    # Before CANN 9.1, half precision is rounded even on its way into a float32 result.
    common = dtype
    if any(is_float(x.dtype) for x in (lhs, rhs)) and not lhs.dtype == rhs.dtype == dtype:
        common = FLOAT32
    lhs, rhs = (
        _as_matrices(
            convert(x, common),
            numbers[f"{side}_batching_dimensions"],
            numbers[f"{side}_contracting_dimensions"],
        )
        for side, x in (("lhs", lhs), ("rhs", rhs))
    )
    if is_float(common):
        precisions = set(op.attributes.get("precision_config", ()))
        allows_hf32 = common == FLOAT32 and precisions == {"HIGH"}
        product = _multiply_floats(lhs, rhs, _USE_HF32 if allows_hf32 else _KEEP_DTYPE)
    else:
        product = _multiply_integers(as_wrapping(lhs), as_wrapping(rhs))
    return reshape(convert(product, dtype), shape)


def _multiply_floats(lhs: Value, rhs: Value, math_type: int) -> Value:
    # The matrix unit reads a transposed view at no cost.
    rhs = transpose(rhs, [0, 2, 1])
    out = ArrayType((*lhs.shape[:2], rhs.shape[2]), lhs.dtype)
    if out.shape[0] > 1:
        return launch(kernels.BATCH_MATMUL, lhs, rhs, math_type, out=out)
    matrices = (reshape(x, x.shape[1:]) for x in (lhs, rhs))
    return launch(kernels.MATMUL, *matrices, math_type, out=out._replace(shape=out.shape[1:]))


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
