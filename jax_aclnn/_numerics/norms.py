"""Vector norms."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.reductions import sum_over
from jax_aclnn._numerics.special import magnitude


def norm(x: Array, axes: tuple[int, ...], order: float) -> Array:
    """The gradient is 0, not NaN, at the zero vector and at zero elements."""
    x = x.astype(jnp.float32)
    if order == 0:
        return sum_over((x != 0).astype(x.dtype), axes)
    if order == 1:
        return sum_over(magnitude(x), axes)
    if order == math.inf:
        return jnp.max(magnitude(x), axes, initial=0)
    if order == -math.inf:
        return jnp.min(magnitude(x), axes, initial=math.inf)
    if order == 2:
        summed = lax.reduce_sum(x * x, axes)  # simple enough for XLA to fuse by itself
    else:
        powers = jnp.abs(jnp.where(x == 0, 1, x)) ** order
        summed = sum_over(jnp.where(x == 0, 0 if order > 0 else math.inf, powers), axes)
    nonzero = jnp.where(summed == 0, 1, summed)
    return jnp.where(summed == 0, 0, jnp.sqrt(nonzero) if order == 2 else nonzero ** (1 / order))
