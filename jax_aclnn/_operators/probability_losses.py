"""Losses whose target is a probability."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import Choice
from jax_aclnn._families.pairwise import PairwiseLoss
from jax_aclnn._families.reduction import Reduction
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import special
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.fusion import in_one_loop
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel


def _weighted(weight: Array, loss: Array) -> Array:
    """``weight * loss``, where a weight of 0 silences even an infinite loss."""
    return weight * jnp.where((weight == 0) & jnp.isinf(loss), 0, loss)


@with_derivatives(
    lambda t, x, y, p: t * ((1 - y) * special.sigmoid(x) - p * y * special.sigmoid_of_negative(x)),
    lambda t, x, y, p: t * (_weighted(p, special.softplus(-x)) - special.softplus(x)),
    lambda t, x, y, p: t * _weighted(y, special.softplus(-x)),
)
@in_one_loop
def _logistic_loss(x: Array, y: Array, p: Array) -> Array:
    """``(1 - y) softplus(x) + p y softplus(-x)``, from terms that never cancel."""
    linear = _weighted(jnp.where(x > 0, 1 - y, p * y), jnp.abs(x))
    return linear + (1 - y + p * y) * special.log1p_exp_neg_abs(x)


def _binary_cross_entropy(
    x: Array, target: Array, weight: Array | None, pos_weight: Array | None
) -> Array:
    losses = _logistic_loss(x, target, jnp.ones_like(x) if pos_weight is None else pos_weight)
    return losses if weight is None else _weighted(weight, losses)


_WEIGHTED = "aclTensor* target, aclTensor* weight, aclTensor* posWeight, int64_t reduction"

BINARY_CROSS_ENTROPY_WITH_LOGITS = PairwiseLoss(
    "binary_cross_entropy_with_logits",
    _binary_cross_entropy,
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


def _with_mass(x: Array, target: Array, log_target: bool) -> tuple[Array, Array]:
    """Where the target has no mass, make both sides certain: their divergence is 0 too."""
    is_massless = jnp.isneginf(target) if log_target else target == 0
    return jnp.where(is_massless, 0, x), jnp.where(is_massless, 0 if log_target else 1, target)


def _kl_div(x: Array, target: Array, log_target: bool) -> Array:
    x, target = _with_mass(x, target, log_target)
    return jnp.exp(target) * (target - x) if log_target else target * (jnp.log(target) - x)


_KL = "aclTensor* target, int64_t reduction, bool logTarget"

KL_DIV = PairwiseLoss(
    "kl_div",
    _kl_div,
    Route(
        forward_kernel("aclnnKlDiv", _KL),
        call=lambda run, x, target, is_log: run(*_with_mass(x, target, is_log), is_log),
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
