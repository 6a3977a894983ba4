"""Division, remainders and powers, which the kernels get right only for some dtypes."""

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT64, bit_width, is_float
from jax_aclnn._npu.select.copies import retag
from jax_aclnn._npu.select.rules.arithmetic import (
    absolute,
    add,
    bitwise_and,
    bitwise_or,
    equal,
    less,
    less_equal,
    multiply,
    negate,
    not_equal,
    select,
    subtract,
)
from jax_aclnn._npu.select.rules.elementwise import (
    at_least_float32,
    cast,
    convert_integer,
    elementwise,
    launch_elementwise,
)
from jax_aclnn._npu.select.rules.shifts import shift_right_logical
from jax_aclnn._npu.select.values import Value, full


@elementwise("divide", on_host="divide")
def divide(x: Value, y: Value) -> Value:
    """Integers truncate, and a zero divisor gives -1. Only in int64 is the kernel exact."""
    if is_float(x.dtype):
        return launch_elementwise(kernels.DIVIDE, x, y)
    is_zero = equal(y, 0)
    dividend, divisor = convert_integer(x, INT64), convert_integer(select(is_zero, 1, y), INT64)
    if x.dtype == UINT64:
        quotient = _divide_uint64(dividend, divisor)
    elif x.dtype.kind == "u":
        quotient = _floor_divide(dividend, divisor)
    else:
        quotient = _divide_signed(dividend, divisor)
    return select(is_zero, -1, convert_integer(quotient, x.dtype))


def _floor_divide(x: Value, y: Value) -> Value:
    return launch_elementwise(kernels.FLOOR_DIVIDE, x, y)


def _divide_signed(x: Value, y: Value) -> Value:
    # The least integer divided by -1 could trap.
    only_negates = equal(y, -1)
    y = select(only_negates, 1, y)
    floor = _floor_divide(x, y)
    was_rounded_down = bitwise_and(less(floor, 0), not_equal(multiply(floor, y), x))
    return select(only_negates, negate(x), add(floor, convert_integer(was_rounded_down, INT64)))


def _divide_uint64(x: Value, y: Value) -> Value:
    """Half of ``x`` fits in int64, and twice its quotient is at most 1 too small."""
    is_huge = less(y, 0)
    halved = _floor_divide(shift_right_logical(x, 1), select(is_huge, 1, y))
    estimate = select(is_huge, 0, multiply(halved, 2))
    rest = subtract(x, multiply(estimate, y))
    return add(estimate, convert_integer(less_equal(retag(y, UINT64), retag(rest, UINT64)), INT64))


@elementwise("remainder", on_host="remainder")
def _remainder(x: Value, y: Value) -> Value:
    if not is_float(x.dtype):
        return subtract(x, multiply(divide(x, y), y))
    # The AI Core subtracts a rounded multiple, which is wrong for a large quotient. The AI CPU,
    # which float64 goes to, calls fmod.
    wide = (cast(at_least_float32(operand), FLOAT64) for operand in (x, y))
    rest = launch_elementwise(kernels.FMOD, *wide)
    return rest if x.dtype == FLOAT64 else cast(cast(rest, FLOAT32), x.dtype)


@elementwise("power")
def power(x: Value, exponent: Value) -> Value:
    if is_float(x.dtype):
        return launch_elementwise(kernels.POWER, x, exponent)
    # The kernel does not promise exact integers, so square and multiply.
    result, square = full(x.shape, 1, x.dtype), x
    for bit in range(bit_width(x.dtype)):
        result = select(equal(bitwise_and(exponent, 2**bit), 0), result, multiply(result, square))
        square = multiply(square, square)
    if x.dtype.kind == "u":
        return result
    return select(bitwise_or(less_equal(0, exponent), equal(absolute(x), 1)), result, 0)
