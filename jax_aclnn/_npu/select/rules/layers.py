"""The layers that the passes find. A norm gives its statistics after its result."""

import math

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.select.builder import allocate, launch, launch_into
from jax_aclnn._npu.select.copies import reshape, whole
from jax_aclnn._npu.select.rules.elementwise import launch_elementwise
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, full, memory_order, transpose, untranspose

_ALL_GRADIENTS = True, True, True
# By whether it is the logarithm.
_SOFTMAX_KERNELS = {
    (False, "softmax"): kernels.SOFTMAX,
    (True, "softmax"): kernels.LOG_SOFTMAX,
    (False, "softmax_gradient"): kernels.SOFTMAX_BACKWARD,
    (True, "softmax_gradient"): kernels.LOG_SOFTMAX_BACKWARD,
}


def _feature_shape(op: Operation) -> Shape:
    return tuple(op.type.shape[axis] for axis in op["features"])


def _split_weight(op: Operation, operands: tuple[Value, ...]) -> list[Value]:
    shape = _feature_shape(op)
    weight, *rest = operands if op["has_weight"] else (full(shape, 1, FLOAT32), *operands)
    return [whole(reshape(weight, shape)), *rest]


def _weight_and_bias(op: Operation, operands: tuple[Value, ...]) -> tuple[Value, Value | None]:
    weight, *biases = _split_weight(op, operands)
    return weight, whole(reshape(biases[0], weight.shape)) if biases else None


@rule("norm")
def _norm(op: Operation, x: Value, *affine: Value) -> list[Value]:
    x, (weight, bias) = whole(x), _weight_and_bias(op, affine)
    results = [allocate(var.type) for var in op.results]
    if len(results) == 2:
        launch_into(kernels.RMS_NORM, x, weight, op["eps"], *results)
    else:
        launch_into(kernels.LAYER_NORM, x, weight.shape, weight, bias, op["eps"], *results)
    return results


@rule("norm_gradient")
def _norm_gradient(op: Operation, cotangent: Value, x: Value, *rest: Value) -> list[Value]:
    inputs, (weight, *statistics) = (whole(cotangent), whole(x)), _split_weight(op, rest)
    results = [allocate(var.type) for var in op.results]
    if len(results) == 2:
        launch_into(kernels.RMS_NORM_BACKWARD, *inputs, *statistics, weight, *results)
    else:
        # The bias is never read, but must be there if its gradient is wanted.
        others = weight.shape, *statistics, weight, weight, _ALL_GRADIENTS
        launch_into(kernels.LAYER_NORM_BACKWARD, *inputs, *others, *results)
    return results


def _around_channels(op: Operation, x: Value, like: Value) -> Value:
    """With the axes (before, channel, after), in the order that ``like`` has in memory."""
    order = memory_order(like)
    x, axis = transpose(x, order), order.index(*op["features"])
    return whole(reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1)))


def _shaped_like(y: Value, like: Value) -> Value:
    order = memory_order(like)
    return untranspose(reshape(y, transpose(like, order).shape), order)


@rule("batch_norm")
def _batch_norm(op: Operation, x: Value, *affine: Value) -> list[Value]:
    """On an A2 or A3 the kernel saves the variance, whatever its parameter is called."""
    images, (weight, bias) = _around_channels(op, x, x), _weight_and_bias(op, affine)
    y, mean, variance = map(allocate, (images.type, weight.type, weight.type))
    running, is_training, momentum = (None, None), True, 0.0
    options = *running, is_training, momentum, op["eps"]
    launch_into(kernels.BATCH_NORM, images, weight, bias, *options, y, mean, variance)
    return [_shaped_like(y, x), mean, variance]


@rule("batch_norm_gradient")
def _batch_norm_gradient(op: Operation, cotangent: Value, x: Value, *rest: Value) -> list[Value]:
    inputs = [_around_channels(op, each, x) for each in (cotangent, x)]
    (weight, *statistics), running, is_training = _split_weight(op, rest), (None, None), True
    dx, *totals = map(allocate, (inputs[0].type, weight.type, weight.type))
    options = *running, *statistics, is_training, op["eps"], _ALL_GRADIENTS
    launch_into(kernels.BATCH_NORM_BACKWARD, *inputs, weight, *options, dx, *totals)
    return [_shaped_like(dx, x), *totals]


@rule("softmax", "softmax_gradient")
def _softmax(op: Operation, *operands: Value) -> Value:
    kernel = _SOFTMAX_KERNELS[op["is_log"], op.name]
    order = memory_order(operands[-1])
    inputs = [transpose(x, order) for x in operands]
    return untranspose(launch(kernel, *inputs, order.index(op["axis"]), out=inputs[0].type), order)


@rule("gelu")
def _gelu(op: Operation, x: Value) -> Value:
    return launch_elementwise(kernels.GELU, x, 1)


@rule("gelu_gradient")
def _gelu_gradient(op: Operation, cotangent: Value, x: Value) -> Value:
    """At an infinity the kernel gives the limit, and the program NaN. So this adds ``x * 0``."""
    slope = launch_elementwise(kernels.GELU_BACKWARD, cotangent, x, op["form"], broadcasts=False)
    zero = full(x.shape, 0, x.dtype)
    return launch_elementwise(kernels.ADD_PRODUCT, slope, x, zero, np.float32(1))
