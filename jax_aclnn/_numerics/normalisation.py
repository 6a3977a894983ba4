"""Softmax and the vector norms."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.context import is_large_on_cpu
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.fusion import sealed, stored
from jax_aclnn._numerics.reductions import add_up, total
from jax_aclnn._numerics.special import magnitude

_LONGEST_UNROLLED = 32


def is_short(x: Array, axis: int) -> bool:
    """Whether to spell out a reduction over ``axis``: XLA's own is slow on many short rows."""
    return is_large_on_cpu(x) and 1 < x.shape[axis] <= _LONGEST_UNROLLED


def peak_and_mass(x: Array, axis: int) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x)))`` in float32. ``axis`` stays, with size 1."""
    if is_short(x, axis):
        columns = [c.astype(jnp.float32) for c in jnp.split(x, x.shape[axis], axis)]
        peak = lax.stop_gradient(functools.reduce(lambda a, b: jnp.where(a > b, a, b), columns))
        return peak, sealed(stored(add_up([exp_neg(peak - column) for column in columns])))
    if x.dtype == jnp.float16:  # XLA's fused reductions read only float32 and bfloat16
        x = x.astype(jnp.float32)
    peak = lax.stop_gradient(jnp.max(x, axis, initial=-math.inf, keepdims=True)).astype(jnp.float32)
    return peak, jnp.exp(x - peak).sum(axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(x: Array, axis: int) -> Array:
    peak, mass = peak_and_mass(x, axis)
    if is_short(x, axis):
        return sealed(exp_neg(stored(peak) - x) * (1 / mass))
    return jnp.exp(x - peak) / mass


@softmax.defjvp
def _softmax_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, t = softmax(*primals, axis), tangents[0].astype(jnp.float32)
    return y, y * (t - (y * t).sum(axis, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_softmax(x: Array, axis: int) -> Array:
    peak, mass = peak_and_mass(x, axis)
    if is_short(x, axis):
        return sealed(x - stored(peak) - jnp.log(mass))
    return x - peak - jnp.log(mass)


@log_softmax.defjvp
def _log_softmax_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y, t = log_softmax(*primals, axis), tangents[0].astype(jnp.float32)
    return y, t - (jnp.exp(y) * t).sum(axis, keepdims=True)


def norm(x: Array, axes: tuple[int, ...], order: float) -> Array:
    """The gradient is 0, not NaN, at the zero vector and at zero elements."""
    if order == 0:
        return total((x != 0).astype(x.dtype), axes)
    if order == 1:
        return total(magnitude(x), axes)
    if order == math.inf:
        return jnp.max(magnitude(x), axes, initial=0)
    if order == -math.inf:
        return jnp.min(magnitude(x), axes, initial=math.inf)
    if order == 2:
        summed = lax.reduce_sum(x * x, axes)  # simple enough for XLA to fuse by itself
    else:
        powers = jnp.abs(jnp.where(x == 0, 1, x)) ** order
        summed = total(jnp.where(x == 0, 0 if order > 0 else math.inf, powers), axes)
    nonzero = jnp.where(summed == 0, 1, summed)
    return jnp.where(summed == 0, 0, jnp.sqrt(nonzero) if order == 2 else nonzero ** (1 / order))
