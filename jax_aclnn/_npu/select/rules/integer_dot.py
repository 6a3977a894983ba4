"""Products of integers. The matrix unit takes only int8, so wider ones go digit by digit."""

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import BOOL, FLOAT32, INT8, INT32, INT64
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select.builder import launch
from jax_aclnn._npu.select.copies import reshape, retag, whole
from jax_aclnn._npu.select.matrices import LONGEST_ROW
from jax_aclnn._npu.select.rules.arithmetic import add, bitwise_xor, multiply
from jax_aclnn._npu.select.rules.elementwise import convert_integer
from jax_aclnn._npu.select.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.select.rules.shapes import pad
from jax_aclnn._npu.select.values import Value, full, transpose

# So many products of wide integers are cheaper to store and sum than to compute by digits.
MOST_PRODUCTS = 2**20


def multiply_integers(lhs: Value, rhs: Value) -> Value:
    """``lhs[b] @ rhs[b].T``. It wraps in int64 if a factor is that wide, and else in int32."""
    (batch, rows, depth), columns = lhs.shape, rhs.shape[1]
    dtype = INT64 if 8 in (lhs.dtype.itemsize, rhs.dtype.itemsize) else INT32
    are_bytes = {lhs.dtype, rhs.dtype} <= {BOOL, INT8}
    is_small = lhs.size * columns <= max(MOST_PRODUCTS, 4 * (lhs.size + rhs.size), rows * columns)
    if is_small and not are_bytes:
        lhs, rhs = (convert_integer(x, dtype) for x in (lhs, rhs))
        pairs = reshape(lhs, (batch, rows, 1, depth)), reshape(rhs, (batch, 1, columns, depth))
        return reduce_with_kernel("add", multiply(*pairs), [3])
    left, right = (_digits(_in_pieces(x), dtype) for x in (lhs, rhs))
    total = full((batch, rows, columns), 0, dtype)
    for place in reversed(range(min(len(left) + len(right) - 1, dtype.itemsize))):
        total = multiply(total, 256) if total.number is None else total
        for i, digit in enumerate(left):
            if 0 <= place - i < len(right):
                total = add(total, _multiply_bytes(digit, right[place - i], batch, dtype))
    return total


def _in_pieces(x: Value) -> Value:
    """A long contraction becomes a batch of short ones, whose sums also fit int32."""
    batch, rows, depth = x.shape
    if (count := -(-depth // LONGEST_ROW)) == 1:
        return x
    length = -(-depth // count)
    x = pad(x, full((), 0, x.dtype), (batch, rows, count * length), [0] * 3, [0] * 3)
    pieces = transpose(reshape(x, (batch, rows, count, length)), [0, 2, 1, 3])
    return reshape(pieces, (batch * count, rows, length))


def _digits(x: Value, dtype: np.dtype) -> list[Value]:
    """In base 256, from -128 to 127, the lowest first. Their sum is right once it wraps."""
    if x.dtype in (BOOL, INT8):
        return [retag(x, INT8)]
    bias = np.frombuffer(b"\x80" * dtype.itemsize, dtype).item()
    shifted = bitwise_xor(add(convert_integer(x, dtype), bias), bias)
    count = min(x.dtype.itemsize + 1, dtype.itemsize)
    return [whole(retag(shifted, INT8, part)) for part in range(count)]


def _multiply_bytes(lhs: Value, rhs: Value, batch: int, dtype: np.dtype) -> Value:
    # A factor that is innermost along a long free axis would be refused.
    lhs, rhs = (whole(x) if x.shape[1] > LONGEST_ROW else x for x in (lhs, rhs))
    out = ArrayType((*lhs.shape[:2], rhs.shape[1]), INT32)
    ignored = full((1,), 1, FLOAT32)
    arguments = lhs, transpose(rhs, [0, 2, 1]), None, ignored, *[None] * 5, False, False, 0
    sums = convert_integer(launch(kernels.INT8_MATMUL, *arguments, out=out), dtype)
    return reduce_with_kernel("add", reshape(sums, (batch, -1, *out.shape[1:])), [1])
