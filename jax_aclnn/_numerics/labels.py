"""Class labels: which ones count, what they weigh, and which scores they pick."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.context import on_npu
from jax_aclnn._numerics.cpu.gather import can_gather, gather_scores
from jax_aclnn._numerics.cpu.sizes import single_cpu
from jax_aclnn._numerics.cpu.sums import plain_sum, sum_over
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.rounding import to_float32

SKIPPED = -100


class Labels(NamedTuple):
    """``index`` is int32, and ``SKIPPED`` for a label that is ignored or out of range."""

    index: Array  # type: ignore[assignment]  # it hides `tuple.index`
    invalid: Array
    kept: Array


def is_counted(target: Array, ignore_index: int) -> Array:
    """Whether each label differs from ``ignore_index``, which its dtype may be unable to hold."""
    limits = jnp.iinfo(target.dtype)
    if not limits.min <= ignore_index <= limits.max:
        return jnp.ones_like(target, bool)
    return target != np.asarray(ignore_index, target.dtype)


def classify(target: Array, classes: Any, ignore_index: int) -> Labels:
    """Compare in a dtype that holds both sides, so that no label wraps.

    The kernel lowering shares this and `label_weights`, so both use as few operations as they can.
    """
    counted = is_counted(target, ignore_index)
    wide = target.astype(jnp.int32) if target.dtype.itemsize < 4 else target
    invalid = counted & ((wide < 0) | (wide >= jnp.asarray(classes, wide.dtype)))
    index, kept = wide.astype(jnp.int32), counted ^ invalid
    return Labels(lax.select(kept, index, lax.full_like(index, SKIPPED)), invalid, kept)


def label_weights(labels: Labels, weight: Array | None) -> Array:
    """Each label's float32 weight; 0 where it is skipped.

    The leading axes of ``weight`` are batch axes, each of size 1 or as long as that of the labels.
    """
    if weight is None or weight.shape[-1] == 0:
        return labels.kept.astype(jnp.float32)
    if weight.ndim > 1:
        if weight.shape[0] == 1:
            return jax.vmap(label_weights, (0, None))(labels, weight[0])
        return jax.vmap(label_weights)(labels, weight)
    weight = weight.astype(jnp.float32)
    if weight.shape == (2,) and single_cpu():  # unlike a gather, this vectorizes
        picked = jnp.where(labels.index == 0, weight[0], weight[1])
    else:
        # `checkify` reports even an index that is clipped.
        index = labels.index if on_npu() else jnp.maximum(labels.index, 0)
        picked = weight.at[index].get(mode="clip", wrap_negative_indices=False)
    return lax.select(labels.kept, picked, lax.full_like(picked, 0))


def sum_over_labels(values: Array, batch_rank: int, classes: Any) -> Array:
    """A value for each label is worth keeping out of memory only beside very few classes."""
    axes = tuple(range(batch_rank, values.ndim))
    return sum_over(values, axes, parts=4) if classes == 2 else plain_sum(values, axes)


def total_weight(labels: Labels, weight: Array | None, batch_rank: int) -> Array:
    """The float32 sum of `label_weights`, for each example of the batch."""
    weights = label_weights(labels, weight)
    if weight is None:
        return sum_over(weights, tuple(range(batch_rank, weights.ndim)))
    return sum_over_labels(weights, batch_rank, weight.shape[-1])


def is_label(scores: Array, index: Array, axis: int) -> Array:
    """True at each label's class."""
    return lax.broadcasted_iota(jnp.int32, scores.shape, axis) == jnp.expand_dims(index, axis)


def negated_scores(scores: Array, labels: Labels, axis: int) -> Array:
    """Minus each label's score: 0 where it is ignored, and NaN where it is out of range.

    Selecting, not multiplying by a mask, keeps the other classes' infinities out.
    """

    # This transposes to a select, which is faster than the scatter that a gather would give.
    def rule(tangent: Array, scores: Array, index: Array, invalid: Array) -> Array:
        at_label = jnp.where(is_label(scores, index, axis), tangent, 0)
        summed = (at_label + jnp.where(jnp.expand_dims(invalid, axis), tangent, 0)).sum(axis)
        # XLA would repeat a product for every class, but it stores a quotient.
        return summed / jnp.where(invalid, np.float32("nan"), np.float32(-1))

    @with_derivatives(rule, None, None)
    def pick(scores: Array, index: Array, invalid: Array) -> Array:
        if can_gather(scores):
            picked = jnp.where(index >= 0, -gather_scores(scores, index, axis), 0)
        else:
            picked = jnp.where(is_label(scores, index, axis), -to_float32(scores), 0).sum(axis)
        return jnp.where(invalid, jnp.nan, picked)

    return pick(scores, labels.index, labels.invalid)
