"""The losses of class labels.

``x`` comes in its own dtype, with its classes along ``axis``. It and ``target`` have all
``batch_rank`` leading axes of `vmap`. ``weight`` is None or has those axes too, each in full or of
size 1. ``label_smoothing`` is the Python number 0, or float32 that broadcasts against ``target``.
Every loss is float32.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.arithmetic import at_least
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.extremes import headroom, mean_of
from jax_aclnn._numerics.labels import (
    Labels,
    classify,
    is_label,
    label_weights,
    negated_scores,
    sum_over_labels,
    total_weight,
)
from jax_aclnn._numerics.normalisation import (
    log_softmax,
    peak_and_excess,
    softmax,
    softmax_minus_one_hot,
)
from jax_aclnn._numerics.reductions import MEAN, NONE, element_count
from jax_aclnn._numerics.rounding import to_float32


def nll_loss(
    x: Array,
    target: Array,
    weight: Array | None,
    *,
    axis: int,
    batch_rank: int,
    reduction: int,
    ignore_index: int,
) -> Array:
    labels = classify(target, x.shape[axis], ignore_index)
    x = to_float32(x)
    picked = negated_scores(x, labels, axis)
    return loss_of_picked(picked, x, labels, weight, axis, batch_rank, reduction)


def cross_entropy(
    x: Array,
    target: Array,
    weight: Array | None,
    *,
    axis: int,
    batch_rank: int,
    reduction: int,
    ignore_index: int,
    label_smoothing: Any = 0,
) -> Array:
    labels = classify(target, x.shape[axis], ignore_index)
    scores = to_float32(x)
    if _is_static_zero(label_smoothing):
        picked = _surprisals(scores, x, labels, axis)
    else:
        scores = log_softmax(without_ignored(scores, labels, axis), axis)
        picked = negated_scores(scores, labels, axis)
    return loss_of_picked(
        picked, scores, labels, weight, axis, batch_rank, reduction, label_smoothing
    )


def loss_of_picked(
    picked: Array,
    scores: Array,
    labels: Labels,
    weight: Array | None,
    axis: int,
    batch_rank: int,
    reduction: int,
    label_smoothing: Any = 0,
) -> Array:
    """Weigh, smooth and reduce ``picked``, the `negated_scores` of log-probabilities ``scores``.

    The result is linear in those two. Without smoothing only the shape of ``scores`` is read.
    """
    classes = scores.shape[axis]
    weight = None if weight is None else weight.astype(jnp.float32)
    # Not a mask of ones and zeros: XLA would make a select of the product, and lose a NaN.
    losses = picked if weight is None else label_weights(labels, weight) * picked
    if not _is_static_zero(label_smoothing):
        smoothing = jnp.broadcast_to(jnp.asarray(label_smoothing, jnp.float32), picked.shape)
        shares = jnp.expand_dims(smoothing, axis) / element_count([classes])
        # A smoothing that turns out to be 0 must not meet an infinite weight or a masked class.
        is_off = shares == 0 if isinstance(label_smoothing, Array) else None
        terms = jnp.where(jnp.expand_dims(labels.kept, axis), _finite_if(is_off, scores), 0)
        if weight is not None:
            others = [i for i in range(batch_rank, scores.ndim) if i != axis]
            terms *= _finite_if(is_off, jnp.expand_dims(weight, others))
        # Summed first, two classes that are masked by the lowest float would overflow.
        losses = (1 - smoothing) * losses - (shares * terms).sum(axis)
    if reduction == NONE:
        return losses
    if reduction != MEAN:
        return sum_over_labels(losses, batch_rank, classes)
    scale = headroom(losses.shape[batch_rank:])
    summed = sum_over_labels(losses * scale, batch_rank, classes)
    # The mean of nothing is NaN, and its derivatives are 0 in both modes.
    divisor = total_weight(labels, weight, batch_rank)
    safe_divisor = jnp.where(divisor == 0, 1, divisor) * scale
    mean = mean_of(summed, safe_divisor)
    return jnp.where(divisor == 0, lax.stop_gradient(summed / divisor), mean)


def _finite_if(condition: Array | None, values: Array) -> Array:
    return values if condition is None else jnp.where(condition & jnp.isinf(values), 0, values)


def _is_static_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def without_ignored(values: Array, labels: Labels, axis: int) -> Array:
    """The scores of an ignored label may hold anything, NaN included."""
    return jnp.where(jnp.expand_dims(labels.kept | labels.invalid, axis), values, 0)


def _slopes(x: Array, as_given: Array, labels: Labels, axis: int) -> Array:
    """The softmax minus the one-hot label, and 0 at ignored labels.

    Only its derivative needs a masked copy of ``x``.
    """

    def rule(tangent: Array, x: Array, _: Array, labels: Labels) -> Array:
        def masked(x: Array) -> Array:
            return without_ignored(softmax(without_ignored(x, labels, axis), axis), labels, axis)

        return jax.jvp(masked, (x,), (tangent,))[1]

    @with_derivatives(rule, None, None)
    def value(x: Array, as_given: Array, labels: Labels) -> Array:
        slopes = softmax_minus_one_hot(
            as_given, is_label(x, labels.index, axis), axis, labels.index
        )
        return without_ignored(slopes, labels, axis)

    return value(x, as_given, labels)


def _surprisals(x: Array, as_given: Array, labels: Labels, axis: int) -> Array:
    """``negated_scores(log_softmax(x))``, without the log-probabilities of the other classes.

    Only derivatives go through the float32 ``x``: with several readers XLA would store it.
    """

    def rule(tangent: Array, x: Array, as_given: Array, labels: Labels) -> Array:
        terms = without_ignored(tangent, labels, axis) * _slopes(x, as_given, labels, axis)
        return terms.sum(axis) / jnp.where(labels.invalid, np.float32("nan"), np.float32(1))

    @with_derivatives(rule, None, None)
    def value(_: Array, as_given: Array, labels: Labels) -> Array:
        statistics = peak_and_excess(as_given, axis, labels.index)
        peak, excess = (statistic.squeeze(axis) for statistic in statistics)
        picked = negated_scores(as_given, labels, axis)
        return jnp.where(labels.kept, at_least(peak + picked, 0) + jnp.log1p(excess), picked)

    return value(x, as_given, labels)
