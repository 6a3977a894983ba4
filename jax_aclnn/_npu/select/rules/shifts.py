"""Shifts and bit counts. The shift kernels run only on the AI CPU, so these multiply instead."""

from collections.abc import Sequence

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import INT32, INT64, UINT32, bit_width, signed, unsigned
from jax_aclnn._npu.select.copies import reshape, retag, whole
from jax_aclnn._npu.select.rules.arithmetic import (
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    less,
    minimum,
    multiply,
    select,
    subtract,
)
from jax_aclnn._npu.select.rules.elementwise import convert_integer, elementwise, launch_elementwise
from jax_aclnn._npu.select.rules.rows import select_rows
from jax_aclnn._npu.select.values import Value, broadcast_to, constant, unbroadcast


def _factors(count: Value, table: Sequence[int], dtype: np.dtype) -> Value:
    """The table's entry for each count. The last serves for larger and for negative counts."""
    distinct = unbroadcast(count)
    index = minimum(convert_integer(distinct, unsigned(count.dtype)), len(table) - 1)
    entries = constant(np.array(table, np.uint64).astype(signed(dtype)))
    found = select_rows(entries, reshape(convert_integer(index, INT32), (-1,)))
    return broadcast_to(retag(reshape(found, distinct.shape), dtype), count.shape)


@elementwise("shift_left")
def shift_left(x: Value, count: Value) -> Value:
    powers = [2**n for n in range(bit_width(x.dtype))]
    return multiply(x, _factors(count, [*powers, 0], x.dtype))


@elementwise("shift_right_logical")
def shift_right_logical(x: Value, count: Value) -> Value:
    return retag(_shift_right(retag(x, unsigned(x.dtype)), count), x.dtype)


@elementwise("shift_right_arithmetic")
def _shift_right_arithmetic(x: Value, count: Value) -> Value:
    return retag(_shift_right(retag(x, signed(x.dtype)), count), x.dtype)


def _shift_right(x: Value, count: Value) -> Value:
    """Fills with the sign if ``x`` has one, and else with zeros."""
    bits, is_signed = bit_width(x.dtype), x.dtype.kind == "i"
    if bits <= 32:
        # The high half of x * 2**(32 - n), as a 64-bit number, is x >> n.
        table = [2 ** (32 - n) for n in range(bits)] + ([] if is_signed else [0])
        product = multiply(convert_integer(x, INT64), _factors(count, table, INT64))
        return convert_integer(retag(product, INT32, part=1), x.dtype)
    if count.number == 32:  # as for the counters of `jax.random`
        return convert_integer(retag(x, INT32 if is_signed else UINT32, part=1), x.dtype)
    count = retag(count, unsigned(x.dtype))
    # CANN 8.5 does not broadcast the value, so it is given at its full size.
    operands = reshape(whole(x), (-1,)), reshape(retag(minimum(count, 63), x.dtype), (-1,))
    shifted = reshape(launch_elementwise(kernels.RIGHT_SHIFT, *operands), x.shape)
    return shifted if is_signed else select(less(count, 64), shifted, 0)


@elementwise("popcnt")
def _population_count(x: Value) -> Value:
    """Adds neighbouring fields of 1, 2 and 4 bits, and then all the bytes at once."""
    each_byte = 0x0101010101010101
    x = subtract(x, bitwise_and(shift_right_logical(x, 1), 0x55 * each_byte))
    x = add(*(bitwise_and(part, 0x33 * each_byte) for part in (x, shift_right_logical(x, 2))))
    x = bitwise_and(add(x, shift_right_logical(x, 4)), 0x0F * each_byte)
    top_byte = retag(multiply(x, each_byte), np.dtype(np.uint8), part=x.dtype.itemsize - 1)
    return convert_integer(top_byte, x.dtype)


@elementwise("count_leading_zeros")
def _count_leading_zeros(x: Value) -> Value:
    """Sets every bit below the highest, and counts the others."""
    for count in (1, 2, 4, 8, 16, 32):
        if count < bit_width(x.dtype):
            x = bitwise_or(x, shift_right_logical(x, count))
    return _population_count(bitwise_not(x))
