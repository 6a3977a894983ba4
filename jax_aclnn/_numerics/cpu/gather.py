"""Pick each label's score with the fewest passes that XLA allows."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.cpu.sizes import size_on_single_cpu
from jax_aclnn._numerics.rounding import to_float32


def can_gather(scores: Array) -> bool:
    """Whether it is for one CPU, and int32 holds every offset."""
    return 0 < size_on_single_cpu(scores) < 2**31


def gather_scores(scores: Array, index: Array, axis: int) -> Array:
    """The float32 score of the class that each ``index`` names, which must be in range."""
    if scores.shape[axis] == 2:  # unlike a gather, this vectorizes
        first, second = map(to_float32, jnp.unstack(scores, axis=axis))
        return jnp.where(index == 0, first, second)
    # One offset for each label: XLA would write a tuple of coordinates to memory.
    strides = [math.prod(scores.shape[i + 1 :]) for i in range(scores.ndim)]
    offset = index * strides.pop(axis)
    for i, stride in enumerate(strides):
        offset += lax.broadcasted_iota(jnp.int32, index.shape, i) * stride
    # As integers, or XLA would widen all of a bfloat16 array first.
    bits = scores.ravel().view(f"uint{8 * scores.dtype.itemsize}")
    return _take(bits, offset).view(scores.dtype).astype(jnp.float32)


def mean_score(
    scores: Array, target: Array, counted: Array, weight: Array | None, axis: int
) -> Array:
    """The weighted mean of the ``counted`` labels' scores, or NaN if one of them is out of range.

    One loop does it all. The fewer instructions a label takes, the more reads are in flight.
    """
    classes = scores.shape[axis]
    # As an unsigned number, a negative label is too large as well.
    unsigned = target.astype(jnp.uint64 if target.dtype.itemsize == 8 else jnp.uint32)
    index = jnp.minimum(unsigned, classes).astype(jnp.int32)
    table = jnp.append(jnp.ones(classes) if weight is None else weight, np.nan).astype(jnp.float32)
    weights = _take(table, index)
    terms = weights * gather_scores(scores, jnp.minimum(index, classes - 1), axis)
    # Only a variadic reduction gives a loop two results. Short runs of it lose no digits.
    runs = [jnp.where(counted, x, 0).reshape(-1, math.gcd(x.size, 16)) for x in (terms, weights)]
    sums = lax.reduce(runs, [np.float32(0)] * 2, lambda a, b: list(map(lax.add, a, b)), (1,))
    return sums[0].sum() / sums[1].sum()


def _take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
