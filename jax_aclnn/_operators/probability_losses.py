"""Losses whose target is a probability."""

from __future__ import annotations

from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.options import Choice, Reduction, ReductionName
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import ANY, Draw, Sample, uniform
from jax_aclnn._families.kernel_rule import FLOAT16, HALF_PRECISION, KernelRule, Run, clamp, select
from jax_aclnn._families.pairwise_loss import PairwiseLoss
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import losses


def _launch_binary_cross_entropy(
    run: Run, x: Array, target: Array, weight: Array | None, pos_weight: Array | None
) -> Array:
    """The kernel lets a large logit cancel against itself, and multiplies an infinite one by 0.

    Beyond 17 the loss is a straight line in float32, so the rest of the logit is added here.
    """
    clamped = clamp(x, 17)
    slope = select(x > 0, 1 - target, -(target if pos_weight is None else pos_weight * target))
    slope = slope if weight is None else weight * slope
    return run(clamped, target, weight, pos_weight) + select(slope == 0, 0, slope * (x - clamped))


def _weighted_labels(draw: Draw) -> tuple[ArrayLike, ...]:
    return draw.floats(-6, 6), draw.floats(0, 1), draw.floats(0.5, 2, draw.shape[-1:])


BINARY_CROSS_ENTROPY_WITH_LOGITS = PairwiseLoss(
    "binary_cross_entropy_with_logits",
    losses.binary_cross_entropy,
    KernelRule(
        catalogue.BINARY_CROSS_ENTROPY,
        _launch_binary_cross_entropy,
        widens=HALF_PRECISION,
        can_reduce=False,
    ),
    KernelRule(catalogue.BINARY_CROSS_ENTROPY_BACKWARD),
    weights=["weight", "pos_weight"],
    samples=[
        Sample(uniform(ANY, (0, 1))),
        Sample(_weighted_labels, "weight", reduction="none", pos_weight=2.5),
    ],
)


@register(BINARY_CROSS_ENTROPY_WITH_LOGITS)
def binary_cross_entropy_with_logits(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: ReductionName | int = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """`-weight * (pos_weight * target * log_sigmoid(x) + (1 - target) * log_sigmoid(-x))`.

    An infinite logit on the right side of its label costs 0.

    Args:
        x: Logits: a float32, float16 or bfloat16 array.
        target: Probabilities, or integer or boolean labels, that broadcast with `x`.
        weight: Scales each element's loss. The mean still divides by the number of elements.
        reduction: `"none"`, `"mean"` or `"sum"`.
        pos_weight: Scales the positive term. Both weights broadcast to the shape of the losses.

    Examples:
        >>> logits, labels = jnp.array([0.0, jnp.inf]), jnp.array([1, 1])
        >>> print(f"{jax_aclnn.binary_cross_entropy_with_logits(logits, labels):.4f}")
        0.3466
    """
    return BINARY_CROSS_ENTROPY_WITH_LOGITS(x, target, weight, pos_weight, reduction)


KL_DIV = PairwiseLoss(
    "kl_div",
    losses.kl_div,
    KernelRule(
        catalogue.KL_DIV,
        # It would multiply an infinite x by a target of 0.
        lambda run, x, target, is_log: run(*losses.without_zero_targets(x, target, is_log), is_log),
    ),
    # From CANN 9.0 it holds the mean's 1 / count in float16, where that soon underflows.
    KernelRule(catalogue.KL_DIV_BACKWARD, widens=FLOAT16),
    reduction=Reduction(("none", "mean", "sum", "batchmean")),
    options=[Choice("log_target", False, (False, True))],
    samples=[
        Sample(uniform(ANY, (0.1, 1)), reduction="none"),
        Sample(uniform(ANY, (0.1, 1)), reduction="batchmean"),
        Sample(uniform(ANY, (-3, 0)), log_target=True),
    ],
)


@register(KL_DIV)
def kl_div(
    x: ArrayLike,
    target: ArrayLike,
    reduction: Literal[ReductionName, "batchmean"] | int = "mean",
    log_target: bool = False,
) -> Array:
    """`target * (log(target) - x)`. Where the target has no mass, the loss and its slopes are 0.

    Args:
        x: Log-probabilities: a float32, float16 or bfloat16 array.
        target: Probabilities that broadcast with `x`.
        reduction: `"none"`, `"mean"`, `"sum"` or `"batchmean"`. The last divides the sum by the
            length of axis 0, which makes it the mean divergence of a batch.
        log_target: Whether `target` holds log-probabilities.

    Examples:
        >>> x, target = jnp.log(jnp.array([[0.5, 0.5]])), jnp.array([[1.0, 0.0]])
        >>> print(f"{jax_aclnn.kl_div(x, target, 'batchmean'):.4f}")
        0.6931
    """
    return KL_DIV(x, target, reduction, log_target)
