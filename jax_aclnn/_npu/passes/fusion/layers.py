"""Writes a norm, a softmax or a GELU as arithmetic again, if it can then share a kernel.

Alone, each keeps its aclnn kernel, but for GELU's gradient, whose rule needs a second launch. These
forms compute in float32 and round once, as the kernels do.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.passes.fusion.fusible import Fusible
from jax_aclnn._npu.passes.rewriter import Rewriter

# A longer row would not fit a tile, and would be read again for each reduction.
LONGEST_NORM, LONGEST_NORM_GRADIENT = 4096, 2048

_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _widened(*arrays: Array) -> list[Array]:
    return [x.astype(jnp.float32) for x in arrays]


def _along_rows(parameter: Array, x: Array, features: Shape) -> Array:
    return parameter.reshape(x.shape[features[0] :])


def _norm(
    x: Array, *affine: Array, features: Shape, has_weight: bool, eps: float, is_centred: bool
) -> list[Array]:
    [wide] = _widened(x)
    means = [wide.mean(features, keepdims=True)] if is_centred else []
    deviation = wide - means[0] if means else wide
    factor = lax.rsqrt((deviation * deviation).mean(features, keepdims=True) + eps)
    y = deviation * factor
    if has_weight:
        y *= _along_rows(affine[0], x, features)
    if len(affine) > has_weight:
        y += _along_rows(affine[-1], x, features)
    return [y.astype(x.dtype), *means, factor]


def _norm_gradient(
    cotangent: Array, x: Array, *rest: Array, features: Shape, has_weight: bool, **unused: Any
) -> list[Array]:
    (dy, wide), (*means, factor) = _widened(cotangent, x), rest[has_weight:]
    normal = (wide - means[0] if means else wide) * factor
    slope = dy * _along_rows(rest[0], x, features) if has_weight else dy
    level = slope - slope.mean(features, keepdims=True) if means else slope
    dx = factor * (level - normal * (slope * normal).mean(features, keepdims=True))
    rows = tuple(range(features[0]))
    return [dx.astype(x.dtype), (dy * normal).sum(rows), *([dy.sum(rows)] if means else [])]


def _softmax(x: Array, axis: int, is_log: bool) -> Array:
    [wide] = _widened(x)
    shifted = wide - wide.max(axis, keepdims=True)
    power = jnp.exp(shifted)
    total = power.sum(axis, keepdims=True)
    return (shifted - jnp.log(total) if is_log else power / total).astype(x.dtype)


def _softmax_gradient(cotangent: Array, result: Array, axis: int, is_log: bool) -> Array:
    dy, y = _widened(cotangent, result)
    if is_log:
        return (dy - jnp.exp(y) * dy.sum(axis, keepdims=True)).astype(result.dtype)
    return (y * (dy - (y * dy).sum(axis, keepdims=True))).astype(result.dtype)


def _gate(x: Array) -> Array:
    """It equals (1 + tanh(u)) / 2, and keeps its digits in the negative tail."""
    return lax.logistic(x * (_SCALE + _SCALE * _CUBIC * (x * x)))


def _gelu(x: Array) -> Array:
    [wide] = _widened(x)
    return (wide * _gate(wide)).astype(x.dtype)


def _gelu_gradient(cotangent: Array, given: Array, form: str) -> Array:
    dy, x = _widened(cotangent, given)
    if form == "tanh":
        gate = _gate(x)
        slope = gate * (1 - gate) * (_SCALE + 3 * _SCALE * _CUBIC * (x * x))
    else:
        gate = 0.5 * lax.erfc(x * -math.sqrt(0.5))
        slope = jnp.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return (dy * (gate + x * slope)).astype(given.dtype)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "norm": _norm, "norm_gradient": _norm_gradient, "softmax": _softmax,
    "softmax_gradient": _softmax_gradient, "gelu": _gelu, "gelu_gradient": _gelu_gradient,
}  # fmt: skip


def expand_layers(graph: Rewriter) -> None:
    fusible = Fusible(graph)
    for op in graph.operations(*_FORMULAS):
        if not _suits_a_kernel(op, fusible):
            graph.remark("its rows are too long, too few, or not along the last axes")
        elif op.name != "gelu_gradient" and not fusible.has_neighbour(op):
            graph.remark("there is nothing to share a kernel with")
        else:
            options = {"is_centred": len(op.results) == 3} if op.name == "norm" else {}
            results = graph.call(_FORMULAS[op.name], *op.operands, **op.attributes, **options)
            graph.replace_operation(op, results)


def _suits_a_kernel(op: Operation, fusible: Fusible) -> bool:
    if op.name.startswith("gelu"):
        return True
    shape, axes = op.type.shape, op.attributes.get("features") or (op["axis"],)
    length = math.prod(shape[axis] for axis in axes)
    longest = {"norm": LONGEST_NORM, "norm_gradient": LONGEST_NORM_GRADIENT}.get(op.name, length)
    is_last = math.prod(shape[axes[0] :]) == length
    return is_last and length <= longest and fusible.sweeps_rows(op.type.size // length, length)
