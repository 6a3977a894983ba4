"""Elementary functions of floats."""

import math

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.arithmetic import (
    absolute,
    add,
    equal,
    less,
    multiply,
    select,
    sign,
    subtract,
)
from jax_aclnn._npu.select.rules.division import divide, power
from jax_aclnn._npu.select.rules.elementwise import cast, elementwise, launch_elementwise
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, broadcast_to, unbroadcast

# Past this the kernel can time out, if the last two axes are short.
_MOST_LOGARITHMS = 10**6


def apply_function(name: str, x: Value) -> Value:
    kernel, distinct = kernels.FUNCTIONS[name], unbroadcast(x)
    if name == "log" and distinct.size > _MOST_LOGARITHMS and math.prod(distinct.shape[-2:]) < 16:
        flat = launch_elementwise(kernel, reshape(distinct, (-1,)))
        return broadcast_to(reshape(flat, distinct.shape), x.shape)
    result = launch_elementwise(kernel, x)
    if name == "round_nearest_even":  # whose kernel gives 0 for -0
        return select(equal(result, 0), multiply(x, 0), result)
    return result


@rule(*kernels.FUNCTIONS)
def _one_kernel(op: Operation, x: Value) -> Value:
    return apply_function(op.name, x)


@elementwise("atan2")
def _atan2(y: Value, x: Value) -> Value:
    return launch_elementwise(kernels.ATAN2, y, x)


@elementwise("fma")
def _multiply_add(x: Value, y: Value, z: Value) -> Value:
    """No kernel promises to round once, so in float32 this rounds twice."""
    return cast(add(multiply(cast(x, FLOAT32), cast(y, FLOAT32)), cast(z, FLOAT32)), x.dtype)


@elementwise("exp2")
def _exp2(x: Value) -> Value:
    return power(2, x)


@elementwise("log2")
def _log2(x: Value) -> Value:
    return cast(divide(apply_function("log", cast(x, FLOAT32)), math.log(2)), x.dtype)


@elementwise("tan")
def _tan(x: Value) -> Value:
    """The kernel of this name is promised for a narrower range than those of sine and cosine."""
    wide = cast(x, FLOAT32)
    return cast(divide(apply_function("sine", wide), apply_function("cosine", wide)), x.dtype)


@elementwise("cbrt")
def _cbrt(x: Value) -> Value:
    wide = cast(x, FLOAT32)
    return cast(multiply(sign(wide), power(absolute(wide), 1 / 3)), x.dtype)


@elementwise("is_finite")
def _is_finite(x: Value) -> Value:
    return less(absolute(x), math.inf)


@elementwise("round_nearest_afz")
def _round_away_from_zero(x: Value) -> Value:
    even = apply_function("round_nearest_even", x)
    is_tie = equal(absolute(subtract(x, even)), 0.5)
    return select(is_tie, add(x, multiply(sign(x), 0.5)), even)
