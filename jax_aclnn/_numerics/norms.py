"""Vector norms, which overflow or underflow only if the result does."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.cpu.sums import sum_over
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.extremes import FLOAT32_TINY, divide, rescued
from jax_aclnn._numerics.rounding import to_float32
from jax_aclnn._numerics.special import magnitude

Axes = tuple[int, ...]

# In a smaller sum of powers, those that underflowed might have mattered.
_LEAST_SAFE_SUM = FLOAT32_TINY * 2.0**55


def norm(x: Array, axes: Axes, order: float) -> Array:
    """The gradient is 0, not NaN, at the zero vector and at zero elements."""
    if order == 0:
        return sum_over((to_float32(x) != 0).astype(jnp.float32), axes)
    if order == 1:
        return sum_over(magnitude(to_float32(x)), axes)
    if math.isinf(order):
        return _extreme_norm(to_float32(x), axes, order)

    def rule(tangent: Array, x: Array) -> Array:
        return lax.reduce_sum(tangent.astype(jnp.float32) * _gradient(x, axes, order), axes)

    return with_derivatives(rule)(lambda x: jnp.multiply(*_factors(x, axes, order)))(x)


def _extreme_magnitude(x: Array, axes: Axes, order: float) -> Array:
    """The largest for a positive ``order``, and else the smallest."""
    size = jnp.abs(x)
    extreme = size.max(axes, initial=0) if order > 0 else size.min(axes, initial=math.inf)
    total = lax.reduce_sum(size, axes)  # XLA's large maximum and minimum drop NaN
    return jnp.where(jnp.isnan(total), total, extreme)


def _extreme_norm(x: Array, axes: Axes, order: float) -> Array:
    def rule(tangent: Array, x: Array) -> Array:
        is_extreme = jnp.abs(x) == lax.expand_dims(value(x), axes)
        summed = lax.reduce_sum(jnp.where(is_extreme, tangent * jnp.sign(x), 0), axes)
        return summed / jnp.sum(is_extreme, axes, jnp.float32)

    value = with_derivatives(rule)(functools.partial(_extreme_magnitude, axes=axes, order=order))
    return value(x)


def _sum_of_powers(x: Array, axes: Axes, order: float) -> Array:
    if order == 2:
        return lax.reduce_sum(x * x, axes)  # simple enough for XLA to fuse by itself
    powers = jnp.abs(jnp.where(x == 0, 1, x)) ** order
    return sum_over(jnp.where(x == 0, 0 if order > 0 else math.inf, powers), axes)


def _root(summed: Array, order: float) -> Array:
    nonzero = jnp.where(summed == 0, 1, summed)
    root = jnp.sqrt(nonzero) if order == 2 else nonzero ** (1 / order)
    return jnp.where(summed == 0, 0 if order > 0 else math.inf, root)


def _factors(x: Array, axes: Axes, order: float) -> tuple[Array, Array]:
    """A scale, and the norm of ``x`` divided by it. These are values only."""

    def scale_of(x: Array) -> Array:
        scale = _extreme_magnitude(to_float32(x), axes, order)
        return jnp.where((scale >= FLOAT32_TINY) & (scale < math.inf), scale, 1)

    def sum_at(scale: Array, x: Array) -> Array:
        return _sum_of_powers(divide(to_float32(x), lax.expand_dims(scale, axes)), axes, order)

    summed = _sum_of_powers(x.astype(jnp.float32), axes, order)
    is_lost = (summed < _LEAST_SAFE_SUM) | (summed == math.inf)
    fast = jnp.ones_like(summed), summed
    scale, summed = rescued(fast, is_lost, lambda x: (s := scale_of(x), sum_at(s, x)), x)
    return scale, _root(summed, order)


def _gradient(x: Array, axes: Axes, order: float) -> Array:
    """``sign(x) * (|x| / norm)**(order - 1)``, even if the norm itself is out of range."""

    def rule(tangent: Array, x: Array, scale: Array, _: Array) -> Array:
        terms = tangent.astype(jnp.float32) * _gradient(x, axes, order)
        return lax.reduce_sum(terms, axes) / scale

    scale, length = _factors(lax.stop_gradient(x), axes, order)
    length = with_derivatives(rule, None, None)(lambda x, scale, length: length)(x, scale, length)
    inverse = 1 / jnp.where(length == 0, math.inf, length)
    ratio = divide(to_float32(x), lax.expand_dims(scale, axes)) * lax.expand_dims(inverse, axes)
    if order == 2:
        return ratio
    return jnp.sign(ratio) * jnp.abs(jnp.where(ratio == 0, 1, ratio)) ** (order - 1)
