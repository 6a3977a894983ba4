"""Losses of the difference between `x` and `target`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import Number
from jax_aclnn._families.pairwise import PairwiseLoss
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import losses
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel

_PAIR = "aclTensor* target, int64_t reduction"
_MSE_BACKWARD = Route(backward_kernel("aclnnMseLossBackward", _PAIR, lacking="910"))


MSE_LOSS = PairwiseLoss(
    "mse_loss",
    losses.squared_error,
    Route(forward_kernel("aclnnMseLoss", _PAIR)),
    _MSE_BACKWARD,
    of_difference=True,
)


@MSE_LOSS.function
def mse_loss(x: ArrayLike, target: ArrayLike, reduction: str | int = "mean") -> Array:
    """`(x - target)**2`, reduced over every axis.

    Args:
        x: A float32, float16 or bfloat16 array.
        target: An array that broadcasts with `x`. Integers take the dtype of `x`.
        reduction: `"none"`, `"mean"` or `"sum"`, or the kernels' 0, 1 or 2.

    Examples:
        >>> print(jax_aclnn.mse_loss(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.ones((2, 2))))
        1.5
    """
    return MSE_LOSS.apply(x, target, reduction)


MSE_LOSS_OUT = PairwiseLoss(
    "mse_loss_out",
    losses.squared_error,
    # It would store the squares in half precision before it sums them.
    Route(forward_kernel("aclnnMseLossOut", _PAIR), widen=True),
    _MSE_BACKWARD,
    of_difference=True,
    first_axis_only=True,
)


@MSE_LOSS_OUT.function
def mse_loss_out(x: ArrayLike, target: ArrayLike, reduction: str | int = "mean") -> Array:
    """`(x - target)**2`, reduced over axis 0 only. The arguments are those of `mse_loss`.

    Examples:
        >>> print(jax_aclnn.mse_loss_out(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.ones((2, 2))))
        [1. 2.]
    """
    return MSE_LOSS_OUT.apply(x, target, reduction)


L1_LOSS = PairwiseLoss(
    "l1_loss",
    losses.absolute_error,
    Route(forward_kernel("aclnnL1Loss", _PAIR)),
    Route(
        backward_kernel("aclnnL1LossBackward", _PAIR),
        trusted=lambda g, x, target: ~jnp.isnan(x - target),  # it gives NaN a sign
    ),
    of_difference=True,
)


@L1_LOSS.function
def l1_loss(x: ArrayLike, target: ArrayLike, reduction: str | int = "mean") -> Array:
    """`|x - target|`, with slope 0 where they are equal. The arguments are those of `mse_loss`.

    Examples:
        >>> print(jax_aclnn.l1_loss(jnp.array([1.0, -2.0]), 0.0))
        1.5
    """
    return L1_LOSS.apply(x, target, reduction)


def _smooth_l1_at_unit_beta(
    run: Callable[..., Array], x: Array, target: Array, beta: Array
) -> Array:
    near = beta * run(losses.smooth_l1_slope(x - target, beta), jnp.zeros_like(x), 1.0)
    return near + jnp.maximum(jnp.abs(x - target) - beta, 0)


def _slope_at_unit_beta(
    run: Callable[..., Array], g: Array, x: Array, target: Array, beta: Array
) -> Array:
    """The kernel divides by ``beta + 1e-6``, and on the 950 gives NaN for a tiny ``beta``."""
    ratio = losses.smooth_l1_slope(x - target, beta)
    return run(g, jnp.where(jnp.abs(ratio) < 1, ratio, 2 * ratio), jnp.zeros_like(x), 1.0)


SMOOTH_L1_LOSS = PairwiseLoss(
    "smooth_l1_loss",
    losses.smooth_l1,
    Route(
        forward_kernel("aclnnSmoothL1Loss", f"{_PAIR}, float beta"), folded=_smooth_l1_at_unit_beta
    ),
    Route(
        backward_kernel("aclnnSmoothL1LossBackward", f"{_PAIR}, float beta"),
        call=_slope_at_unit_beta,
        folded=_slope_at_unit_beta,
        widen=True,
    ),
    [Number("beta", 1.0, low=0.0)],
    of_difference=True,
)


@SMOOTH_L1_LOSS.function
def smooth_l1_loss(
    x: ArrayLike, target: ArrayLike, reduction: str | int = "mean", beta: ArrayLike = 1.0
) -> Array:
    """With `d = |x - target|`: `d**2 / (2 * beta)` where `d < beta`, and `d - beta / 2` elsewhere.

    Args:
        x: A float32, float16 or bfloat16 array.
        target: An array that broadcasts with `x`. Integers take the dtype of `x`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        beta: A scalar from 0 up, which may be traced. 0 gives `l1_loss`.

    Examples:
        >>> print(jax_aclnn.smooth_l1_loss(jnp.array([0.5, -3.0]), 0.0, "none"))
        [0.125 2.5  ]
    """
    return SMOOTH_L1_LOSS.apply(x, target, reduction, beta)
