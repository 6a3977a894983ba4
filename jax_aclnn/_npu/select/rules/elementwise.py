"""What all elementwise rules share: broadcasting, folding, registers and the widths of integers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import MAX_RANK, Kernel
from jax_aclnn._npu.ir import constants, dtypes
from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import reshape, retag
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_shapes,
    broadcast_to,
    constant,
    full,
    memory_order,
    merge_axes,
    transpose,
    unbroadcast,
    untranspose,
)


def elementwise(
    name: str = "", on_host: str = "", gives: np.dtype | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Decorate a function of values of one shape, and make it the rule for the operation ``name``.

    The decorated function broadcasts. It also takes Python numbers, which get the dtype of the last
    value. If the operands are integers that the host knows, as in the rules' own arithmetic on
    indices, it computes ``on_host``: now if they are constants, and else in a register. The
    result's dtype is ``gives`` or that of the last operand.
    """

    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        @functools.wraps(function)
        def apply(*operands: Any) -> Value:
            given = [x for x in operands if isinstance(x, Value)]
            dtype, shape = given[-1].dtype, broadcast_shapes(*(x.shape for x in given))
            values = [
                broadcast_to(x, shape) if isinstance(x, Value) else full(shape, x, dtype)
                for x in operands
            ]
            result_type = ArrayType(shape, dtype if gives is None else gives)
            if on_host and _are_small_constants(values) and not dtypes.is_float(dtype):
                return _evaluate(constants.FUNCTIONS[on_host], values, result_type)
            if on_host and _are_on_host(values):
                return _compute(on_host, values, result_type)
            return function(*values)

        if name:
            as_rule = functools.wraps(function)(lambda op, *operands: apply(*operands))
            rule(name)(as_rule)
        return apply

    return decorate


def _are_small_constants(values: list[Value]) -> bool:
    if not all(x.is_constant for x in values) or values[0].ndim > constants.MOST_AXES:
        return False
    return math.prod(broadcast_shapes(*(unbroadcast(x).shape for x in values))) <= MOST_FOLDED


def _evaluate(function: Callable[..., Any], values: list[Value], result_type: ArrayType) -> Value:
    with np.errstate(all="ignore"):
        result = np.asarray(
            function(*(unbroadcast(x).to_numpy() for x in values)), result_type.dtype
        )
    return broadcast_to(constant(constants.as_one_number_if_it_is(result)), result_type.shape)


def _are_on_host(values: list[Value]) -> bool:
    return any(x.is_in_register for x in values) and all(
        dtypes.fits_register(x.dtype) and (x.is_in_register or x.number is not None) for x in values
    )


def _compute(operation: str, values: list[Value], result_type: ArrayType) -> Value:
    operands = map(builder.host_operand, values)
    register = builder.compute(operation, *operands, dtype=result_type.dtype)
    return builder.in_register(register, result_type)


def launch_elementwise(
    kernel: Kernel, *inputs: Any, gives: np.dtype | None = None, broadcasts: bool = True
) -> Value:
    """The values come first, and have one shape. No broadcast axis is computed more than once.

    Past two axes the result has the largest operand's order in memory, since CANN would copy a
    permuted view.
    """
    values = [x for x in inputs if isinstance(x, Value)]
    others, full_shape = inputs[len(values) :], values[0].shape
    dtype = values[-1].dtype if gives is None else gives
    values = list(map(unbroadcast, values))
    out = ArrayType(broadcast_shapes(*(x.shape for x in values)), dtype)
    if not broadcasts:
        values = [broadcast_to(x, out.shape) for x in values]

    if len(out.shape) <= MAX_RANK:
        result = _launch_in_memory_order(kernel, values, others, out)
    else:
        values = merge_axes([broadcast_to(x, out.shape) for x in values])
        if values[0].ndim > MAX_RANK:
            values = [reshape(x, (-1,)) for x in values]
        result = reshape(launch_elementwise(kernel, *values, *others, gives=dtype), out.shape)
    return broadcast_to(result, full_shape)


def _launch_in_memory_order(
    kernel: Kernel, values: list[Value], others: tuple[Any, ...], out: ArrayType
) -> Value:
    if len(out.shape) <= 2 or all(x.is_row_major for x in values):
        return builder.launch(kernel, *values, *others, out=out)
    order = memory_order(max(values, key=lambda x: x.size))
    out = out._replace(shape=tuple(out.shape[axis] for axis in order))
    inputs = (transpose(x, order) for x in values)
    return untranspose(builder.launch(kernel, *inputs, *others, out=out), order)


@builder.memoized
def cast(x: Value, dtype: np.dtype) -> Value:
    """The kernel alone. It is right when ``dtype`` has room for every element."""
    if x.dtype == dtype:
        return x
    if not dtypes.is_float(x.dtype) and _are_small_constants([x]):
        return _evaluate(lambda elements: elements, [x], x.type._replace(dtype=dtype))
    return launch_elementwise(kernels.CAST, x, dtype, gives=dtype)


def at_least_float32(x: Value) -> Value:
    return cast(x, dtypes.FLOAT32) if x.dtype in dtypes.HALVES else x


def convert_integer(x: Value, dtype: np.dtype) -> Value:
    """From an integer or bool to an integer, wrapping. Narrowing is a view of the low bytes."""
    if x.dtype != dtype and x.is_in_register and dtypes.fits_register(dtype):
        return _compute("copy", [x], ArrayType(x.shape, dtype))
    if dtype.itemsize > x.dtype.itemsize:
        x = cast(x, dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32)
    return retag(x, dtype)


def as_wrapping(x: Value) -> Value:
    """An integer as int32 or int64, in which the AI Core has all of its integer arithmetic."""
    if x.dtype.kind not in "iu":
        return x
    return convert_integer(x, dtypes.INT64 if x.dtype.itemsize == 8 else dtypes.INT32)


def from_wrapping(x: Value, dtype: np.dtype) -> Value:
    return convert_integer(x, dtype) if dtype.kind in "iu" else x
