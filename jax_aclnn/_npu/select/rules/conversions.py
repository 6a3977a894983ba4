"""Conversions between dtypes, by value and by bits."""

import jax.numpy as jnp
import numpy as np

from jax_aclnn._npu.ir import constants, dtypes
from jax_aclnn._npu.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    UINT32,
    UINT64,
    is_float,
)
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.select.copies import retag, whole
from jax_aclnn._npu.select.rules.arithmetic import (
    add,
    bitwise_and,
    bitwise_or,
    clamp,
    equal,
    less,
    less_equal,
    multiply,
    not_equal,
    select,
    subtract,
)
from jax_aclnn._npu.select.rules.elementwise import (
    as_wrapping,
    at_least_float32,
    cast,
    convert_integer,
)
from jax_aclnn._npu.select.rules.shifts import shift_right_logical
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, broadcast_to, constant, filling, unbroadcast


@rule("convert")
def _convert(op: Operation, x: Value) -> Value:
    if not x.is_constant or FLOAT64 not in (x.dtype, op.type.dtype):
        return convert(x, op.type.dtype)
    # With x64 on, JAX writes each Python float as a float64, which must not cost the AI CPU.
    with np.errstate(all="ignore"):
        return broadcast_to(
            constant(constants.convert(unbroadcast(x).to_numpy(), op.type.dtype)), x.shape
        )


@rule("reinterpret")
def _reinterpret(op: Operation, x: Value) -> Value:
    return retag(x, op.type.dtype)


@rule("real", "imag")
def _part(op: Operation, x: Value) -> Value:
    return retag(x, op.type.dtype, part=op.name == "imag")


def convert(x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return not_equal(x, 0)
    if FLOAT64 in (x.dtype, dtype) and {x.dtype, dtype} & {*HALVES}:
        x = cast(x, FLOAT32)
    if is_float(dtype):
        return cast(x, dtype) if is_float(x.dtype) or x.dtype == BOOL else _to_float(x, dtype)
    if is_float(x.dtype):
        return _to_integer(at_least_float32(x), dtype)
    return convert_integer(x, dtype)


def _to_float(x: Value, dtype: np.dtype) -> Value:
    if x.dtype != UINT64:
        return cast(convert_integer(x, INT64) if x.dtype == UINT32 else as_wrapping(x), dtype)
    # Halve what int64 cannot hold. Keeping the lowest bit keeps the rounding right.
    x = retag(x, INT64)
    halved = bitwise_or(shift_right_logical(x, 1), bitwise_and(x, 1))
    wide = max(dtype, FLOAT32, key=dtypes.bit_width)
    return cast(select(less(x, 0), multiply(cast(halved, wide), 2), cast(x, wide)), dtype)


def _to_integer(x: Value, dtype: np.dtype) -> Value:
    """Saturates and makes NaN 0, as XLA does. The kernel promises neither."""
    low, high = dtypes.value_range(dtype)
    too_large = x.dtype.type(high + 1)
    inside = select(equal(x, x), clamp(low, x, np.nextafter(too_large, too_large * 0)), 0)
    if dtype == UINT64:
        inside = select(less(inside, 2.0**63), inside, subtract(inside, 2.0**64))
    result = convert_integer(cast(inside, INT32 if high < 2**31 else INT64), dtype)
    # Below 32 bits, the greatest float that fits already truncates to the greatest integer.
    return result if dtype.itemsize < 4 else select(less_equal(too_large, x), high, result)


@rule("bitcast_convert")
def _bitcast_convert(op: Operation, x: Value) -> Value:
    if x.dtype.itemsize == op.type.dtype.itemsize:
        return retag(x, op.type.dtype)
    return filling(whole(x).storage, op.type)


@rule("reduce_precision")
def _reduce_precision(op: Operation, x: Value) -> Value:
    """Rounds the bits to even, then takes what the exponent cannot hold to infinity or to 0."""
    own, dtype = jnp.finfo(x.dtype), dtypes.signed(x.dtype)
    dropped, exponent_bits = own.nmant - op["mantissa_bits"], op["exponent_bits"]
    if dropped <= 0 and exponent_bits >= own.nexp:
        return x
    bits = retag(x, dtype)
    if dropped > 0:
        is_odd = bitwise_and(shift_right_logical(bits, dropped), 1)
        bits = bitwise_and(add(add(bits, 2 ** (dropped - 1) - 1), is_odd), -(2**dropped))
    if exponent_bits < own.nexp:
        infinity = (2**own.nexp - 1) << own.nmant
        bias, new_bias = 2 ** (own.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        exponent = bitwise_and(bits, infinity)
        zero = bitwise_and(bits, dtypes.value_range(dtype)[0])
        overflows = less((bias + new_bias) << own.nmant, exponent)
        bits = select(overflows, bitwise_or(zero, infinity), bits)
        bits = select(less_equal(exponent, (bias - new_bias) << own.nmant), zero, bits)
    return select(equal(x, x), retag(bits, x.dtype), x)
