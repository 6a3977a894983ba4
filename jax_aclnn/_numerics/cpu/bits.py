"""Work on the bits of half-precision numbers, which XLA would widen first."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.derivatives import replace_value
from jax_aclnn._numerics.rounding import to_float32


def on_bits(plain: Callable[[Array], Array], bitwise: Callable[[Array], Array], x: Array) -> Array:
    """``plain(x)``, or for many bfloat16 the equal ``bitwise`` function of their 16 bits.

    XLA would widen each number and round it again, even to change only its sign.
    """
    if x.dtype != jnp.bfloat16 or not is_large_on_cpu(x):
        return plain(x)
    return replace_value(plain(x), bitwise(x.view(jnp.uint16)).view(x.dtype))


def gather_scores(scores: Array, index: Array, axis: int) -> Array:
    """Each label's float32 score, and any score for a skipped label."""
    if scores.shape[axis] == 2:  # unlike a gather, this vectorizes
        first, second = map(to_float32, jnp.unstack(scores, axis=axis))
        return jnp.where(index == 0, first, second)
    # One offset for each label: XLA would write a tuple of coordinates to memory.
    strides = [math.prod(scores.shape[i + 1 :]) for i in range(scores.ndim)]
    offset = jnp.maximum(index, 0) * strides.pop(axis)
    for i, stride in enumerate(strides):
        offset += lax.broadcasted_iota(jnp.int32, index.shape, i) * stride
    # As integers, or XLA would widen all of a bfloat16 array first.
    bits = scores.ravel().view(f"uint{8 * scores.dtype.itemsize}")
    taken = bits.at[offset].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return taken.view(scores.dtype).astype(jnp.float32)
