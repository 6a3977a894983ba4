"""Arithmetic, logic and comparisons. The other rules are written in terms of these."""

from typing import Any

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.dtypes import BOOL, INT32, is_float
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.select.copies import as_movable, retag
from jax_aclnn._npu.select.rules.elementwise import (
    as_wrapping,
    convert_integer,
    elementwise,
    from_wrapping,
    launch_elementwise,
)
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value


def _wrapping(kernel: Kernel, x: Value, y: Value, *others: Any) -> Value:
    """For a kernel that gives the same low bits whatever the width and sign of its integers."""
    result = launch_elementwise(kernel, as_wrapping(x), as_wrapping(y), *others)
    return from_wrapping(result, x.dtype)


def unit_alpha(dtype: np.dtype) -> np.generic:
    """The factor that adding kernels take. Integer tensors refuse a float."""
    return np.float32(1) if is_float(dtype) else np.int64(1)


@elementwise("add", on_host="add")
def add(x: Value, y: Value) -> Value:
    if not is_float(x.dtype) and 0 in (x.number, y.number):
        return y if x.number == 0 else x
    return _wrapping(kernels.ADD, x, y, unit_alpha(x.dtype))


@elementwise("subtract", on_host="subtract")
def subtract(x: Value, y: Value) -> Value:
    return _wrapping(kernels.SUBTRACT, x, y, unit_alpha(x.dtype))


@elementwise("multiply", on_host="multiply")
def multiply(x: Value, y: Value) -> Value:
    if 1 in (x.number, y.number):
        return y if x.number == 1 else x
    return _wrapping(kernels.MULTIPLY, x, y)


@elementwise("negate")
def negate(x: Value) -> Value:
    return multiply(x, -1)


@elementwise("and", on_host="and")
def bitwise_and(x: Value, y: Value) -> Value:
    if x.number is True or y.number is True:
        return y if x.number is True else x
    return _wrapping(kernels.AND, x, y)


@elementwise("or", on_host="or")
def bitwise_or(x: Value, y: Value) -> Value:
    if 0 in (x.number, y.number):
        return y if x.number == 0 else x
    return _wrapping(kernels.OR, x, y)


@elementwise("xor", on_host="xor")
def bitwise_xor(x: Value, y: Value) -> Value:
    return _wrapping(kernels.XOR, x, y)


@elementwise("not")
def bitwise_not(x: Value) -> Value:
    return bitwise_xor(x, -1)


@elementwise("select", on_host="select")
def select(condition: Value, x: Value, y: Value) -> Value:
    if condition.number is not None:
        return x if condition.number else y
    chosen = launch_elementwise(kernels.WHERE, condition, as_movable(x), as_movable(y))
    return retag(chosen, x.dtype)


def as_ordered(x: Value) -> Value:
    """A float, int32 or int64 whose elements have the same order."""
    if x.dtype in (dtypes.UINT32, dtypes.UINT64):
        return bitwise_xor(as_wrapping(x), dtypes.value_range(dtypes.signed(x.dtype))[0])
    return convert_integer(x, INT32) if x.dtype == BOOL else as_wrapping(x)


def from_ordered(x: Value, dtype: np.dtype) -> Value:
    if dtype in (dtypes.UINT32, dtypes.UINT64):
        x = bitwise_xor(x, dtypes.value_range(x.dtype)[0])
    return retag(x, BOOL) if dtype == BOOL else from_wrapping(x, dtype)


def in_total_order(x: Value) -> Value:
    """A float as an integer that sorts -NaN first, -0 before +0 and NaN last."""
    bits = retag(x, dtypes.signed(x.dtype))
    return select(less(bits, 0), bitwise_xor(bits, dtypes.value_range(bits.dtype)[1]), bits)


def _extreme(kernel: Kernel, x: Value, y: Value) -> Value:
    return from_ordered(launch_elementwise(kernel, as_ordered(x), as_ordered(y)), x.dtype)


@elementwise("maximum", on_host="maximum")
def maximum(x: Value, y: Value) -> Value:
    if -np.inf in (x.number, y.number):
        return y if x.number == -np.inf else x
    return _extreme(kernels.MAXIMUM, x, y)


@elementwise("minimum", on_host="minimum")
def minimum(x: Value, y: Value) -> Value:
    return _extreme(kernels.MINIMUM, x, y)


@elementwise("clamp")
def clamp(low: Value, x: Value, high: Value) -> Value:
    # The kernel's page leaves NaN and crossed bounds in doubt.
    is_plain = x.dtype in (INT32, dtypes.INT64) and not (x.is_in_register or x.is_constant)
    if is_plain and None not in (low.number, high.number) and low.number <= high.number:
        return launch_elementwise(kernels.CLAMP, x, low, high)
    return minimum(maximum(x, low), high)


@elementwise(on_host="equal", gives=BOOL)
def equal(x: Value, y: Value) -> Value:
    return launch_elementwise(kernels.EQUAL, as_wrapping(x), as_wrapping(y), gives=BOOL)


@elementwise(on_host="not_equal", gives=BOOL)
def not_equal(x: Value, y: Value) -> Value:
    return launch_elementwise(kernels.NOT_EQUAL, as_wrapping(x), as_wrapping(y), gives=BOOL)


@elementwise(on_host="less", gives=BOOL)
def less(x: Value, y: Value) -> Value:
    return launch_elementwise(kernels.LESS, as_ordered(x), as_ordered(y), gives=BOOL)


@elementwise(on_host="less_equal", gives=BOOL)
def less_equal(x: Value, y: Value) -> Value:
    return launch_elementwise(kernels.LESS_EQUAL, as_ordered(x), as_ordered(y), gives=BOOL)


def _comparison_key(op: Operation, x: Value) -> Value:
    """What the comparison ``op`` really compares."""
    is_total = op.attributes.get("compare_type") == "TOTALORDER" and is_float(x.dtype)
    return in_total_order(x) if is_total else x


@rule("compare")
def _compare(op: Operation, x: Value, y: Value) -> Value:
    x, y, direction = _comparison_key(op, x), _comparison_key(op, y), op["comparison_direction"]
    if direction in ("GT", "GE"):
        return (less if direction == "GT" else less_equal)(y, x)
    return {"EQ": equal, "NE": not_equal, "LT": less, "LE": less_equal}[direction](x, y)


@elementwise("abs")
def absolute(x: Value) -> Value:
    return launch_elementwise(kernels.ABS, x) if is_float(x.dtype) else maximum(x, negate(x))


@elementwise("sign")
def sign(x: Value) -> Value:
    """The kernel of this name would lose NaN and -0."""
    return select(less(x, 0), -1, select(less(0, x), 1, x))
