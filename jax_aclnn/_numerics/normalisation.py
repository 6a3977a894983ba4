"""Softmax and the vector norms."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.reductions import total
from jax_aclnn._numerics.special import magnitude


def _below_peak(x: Array, axis: int) -> Array:
    return lax.stop_gradient(jnp.max(x, axis, initial=-math.inf, keepdims=True)) - x


def softmax(x: Array, axis: int) -> Array:
    shares = exp_neg(_below_peak(x, axis))
    return shares / shares.sum(axis, keepdims=True)


def log_softmax(x: Array, axis: int) -> Array:
    gap = _below_peak(x, axis)
    return 0 - gap - jnp.log(exp_neg(gap).sum(axis, keepdims=True))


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
        powers = x * x
    else:
        powers = jnp.abs(jnp.where(x == 0, 1, x)) ** order
        powers = jnp.where(x == 0, 0 if order > 0 else math.inf, powers)
    summed = total(powers, axes)
    nonzero = jnp.where(summed == 0, 1, summed)
    return jnp.where(summed == 0, 0, jnp.sqrt(nonzero) if order == 2 else nonzero ** (1 / order))
