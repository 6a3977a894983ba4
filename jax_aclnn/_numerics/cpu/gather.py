"""Pick each label's score with the fewest passes that XLA allows."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.cpu.sizes import size_on_single_cpu
from jax_aclnn._numerics.rounding import to_float32


def can_gather(scores: Array) -> bool:
    """Whether it is for one CPU, and int32 holds every offset."""
    return 0 < size_on_single_cpu(scores) < 2**31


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
