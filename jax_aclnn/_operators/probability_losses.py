"""Losses whose target is a probability."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import Choice
from jax_aclnn._families.pairwise import PairwiseLoss
from jax_aclnn._families.reduction import Reduction
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import losses
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel

_WEIGHTED = "aclTensor* target, aclTensor* weight, aclTensor* posWeight, int64_t reduction"

BINARY_CROSS_ENTROPY_WITH_LOGITS = PairwiseLoss(
    "binary_cross_entropy_with_logits",
    losses.binary_cross_entropy,
    # Both kernels subtract nearly equal terms when a prediction is confident and right.
    Route(
        forward_kernel("aclnnBinaryCrossEntropyWithLogits", _WEIGHTED),
        trusted=lambda x, *_: jnp.abs(x) <= 4,
    ),
    Route(
        backward_kernel("aclnnBinaryCrossEntropyWithLogitsBackward", _WEIGHTED),
        trusted=lambda g, x, *_: jnp.abs(x) <= 4,
    ),
    weights=("weight", "pos_weight"),
)


@BINARY_CROSS_ENTROPY_WITH_LOGITS.function
def binary_cross_entropy_with_logits(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str | int = "mean",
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
    return BINARY_CROSS_ENTROPY_WITH_LOGITS.apply(x, target, weight, pos_weight, reduction)


_KL = "aclTensor* target, int64_t reduction, bool logTarget"

KL_DIV = PairwiseLoss(
    "kl_div",
    losses.kl_div,
    Route(
        forward_kernel("aclnnKlDiv", _KL),
        call=lambda run, x, target, is_log: run(
            *losses.without_zero_targets(x, target, is_log), is_log
        ),
    ),
    Route(backward_kernel("aclnnKlDivBackward", _KL, lacking="910 310P")),
    [Choice("log_target", (False, True))],
    reduction=Reduction(names=("none", "mean", "sum", "batchmean")),
)


@KL_DIV.function
def kl_div(
    x: ArrayLike, target: ArrayLike, reduction: str | int = "mean", log_target: bool = False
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
    return KL_DIV.apply(x, target, reduction, log_target)
