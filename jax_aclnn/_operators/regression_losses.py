"""Losses of the difference between `x` and `target`."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.options import FLOAT32_MAX, Real, ReductionName
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import Sample
from jax_aclnn._families.kernel_rule import HALF_PRECISION, KernelRule, Run, clamp, select
from jax_aclnn._families.pairwise_loss import PairwiseLoss
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import losses
from jax_aclnn._numerics.extremes import FLOAT32_TINY, divide

_MSE_BACKWARD = KernelRule(catalogue.MSE_LOSS_BACKWARD)


MSE_LOSS = PairwiseLoss(
    "mse_loss",
    losses.squared_error,
    KernelRule(catalogue.MSE_LOSS),
    _MSE_BACKWARD,
    samples=[
        Sample(),
        Sample(reduction="none"),
        Sample(reduction="sum"),
        Sample(lambda draw: (draw.floats(shape=draw.shape[-1:]), draw.floats()), "x grows"),
    ],
    depends_on_difference=True,
    degree=2,
)


@register(MSE_LOSS)
def mse_loss(x: ArrayLike, target: ArrayLike, reduction: ReductionName | int = "mean") -> Array:
    """`(x - target)**2`, reduced over every axis.

    Args:
        x: A float32, float16 or bfloat16 array.
        target: An array that broadcasts with `x`. Integers take the dtype of `x`.
        reduction: `"none"`, `"mean"` or `"sum"`, or the kernels' 0, 1 or 2.

    Examples:
        >>> print(jax_aclnn.mse_loss(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.ones((2, 2))))
        1.5
    """
    return MSE_LOSS(x, target, reduction)


MSE_LOSS_OUT = PairwiseLoss(
    "mse_loss_out",
    losses.squared_error,
    # It would store the squares in half precision before it sums them.
    KernelRule(catalogue.MSE_LOSS_OUT, widens=HALF_PRECISION),
    _MSE_BACKWARD,
    samples=[Sample(), Sample(reduction="none"), Sample(reduction="sum")],
    depends_on_difference=True,
    degree=2,
    reduces_first_axis_only=True,
)


@register(MSE_LOSS_OUT)
def mse_loss_out(x: ArrayLike, target: ArrayLike, reduction: ReductionName | int = "mean") -> Array:
    """`(x - target)**2`, reduced over axis 0 only. The arguments are those of `mse_loss`.

    Examples:
        >>> print(jax_aclnn.mse_loss_out(jnp.array([[0.0, 1.0], [2.0, 3.0]]), jnp.ones((2, 2))))
        [1. 2.]
    """
    return MSE_LOSS_OUT(x, target, reduction)


L1_LOSS = PairwiseLoss(
    "l1_loss",
    losses.absolute_error,
    KernelRule(catalogue.L1_LOSS),
    KernelRule(
        catalogue.L1_LOSS_BACKWARD,
        # It gives NaN a sign.
        lambda run, g, x, target: select(jnp.isnan(x - target), jnp.nan, run(g, x, target)),
    ),
    samples=[Sample(), Sample(reduction="none")],
    depends_on_difference=True,
    degree=1,
)


@register(L1_LOSS)
def l1_loss(x: ArrayLike, target: ArrayLike, reduction: ReductionName | int = "mean") -> Array:
    """`|x - target|`, with slope 0 where they are equal. The arguments are those of `mse_loss`.

    Examples:
        >>> print(jax_aclnn.l1_loss(jnp.array([1.0, -2.0]), 0.0))
        1.5
    """
    return L1_LOSS(x, target, reduction)


def _in_units_of(beta: Array, x: Array, target: Array) -> Array:
    return divide(x - target, jnp.maximum(beta, FLOAT32_TINY))


def _smooth_l1_at_unit_beta(run: Run, x: Array, target: Array, beta: Array) -> Array:
    ratio = clamp(_in_units_of(beta, x, target), 1)
    quadratic_part = select(
        jnp.abs(ratio) < 2.0**-60,  # the kernel's square would underflow
        0.5 * ratio * (ratio * beta),
        beta * run(ratio, jnp.zeros_like(x), 1.0),
    )
    return quadratic_part + jnp.maximum(jnp.abs(x - target) - beta, 0.0)


def _slope_at_unit_beta(run: Run, g: Array, x: Array, target: Array, beta: Array) -> Array:
    """The kernel divides by ``beta + 1e-6``, and on the 950 gives NaN for a tiny ``beta``."""
    return run(g, _in_units_of(beta, x, target), jnp.zeros_like(x), 1.0)


SMOOTH_L1_LOSS = PairwiseLoss(
    "smooth_l1_loss",
    losses.smooth_l1,
    KernelRule(catalogue.SMOOTH_L1_LOSS, launch_with_array_option=_smooth_l1_at_unit_beta),
    KernelRule(
        catalogue.SMOOTH_L1_LOSS_BACKWARD,
        _slope_at_unit_beta,
        launch_with_array_option=_slope_at_unit_beta,
        widens=HALF_PRECISION,
    ),
    options=[
        Real(
            "beta",
            1.0,
            "a finite float32 from 0 up",
            lambda beta: (beta >= 0) & (beta <= FLOAT32_MAX),
        )
    ],
    samples=[Sample(), Sample(reduction="none", beta=2.5), Sample(reduction="sum", beta=0.0)],
    depends_on_difference=True,
)


@register(SMOOTH_L1_LOSS)
def smooth_l1_loss(
    x: ArrayLike, target: ArrayLike, reduction: ReductionName | int = "mean", beta: ArrayLike = 1.0
) -> Array:
    """With `d = |x - target|`: `d**2 / (2 * beta)` where `d < beta`, and `d - beta / 2` elsewhere.

    Args:
        x: A float32, float16 or bfloat16 array.
        target: An array that broadcasts with `x`. Integers take the dtype of `x`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        beta: A finite scalar from 0 up, which may be traced. 0 gives `l1_loss`.

    Examples:
        >>> print(jax_aclnn.smooth_l1_loss(jnp.array([0.5, -3.0]), 0.0, "none"))
        [0.125 2.5  ]
    """
    return SMOOTH_L1_LOSS(x, target, reduction, beta)


# CANN 9.1 has no Huber kernel, so the loss is `delta` times the smooth L1 loss at `beta = delta`.
# That underflows if `delta` is huge. Capping `delta` here changes only losses that overflow anyway.
_HIGHEST_DELTA = 2.0**80


def _launch_huber(run: Run, x: Array, target: Array, delta: float) -> Array:
    delta = min(delta, _HIGHEST_DELTA)
    return delta * run(x, target, delta)


def _huber_at_unit_beta(run: Run, x: Array, target: Array, delta: Array) -> Array:
    delta = jnp.minimum(delta, _HIGHEST_DELTA)
    return delta * _smooth_l1_at_unit_beta(run, x, target, delta)


def _launch_huber_backward(run: Run, g: Array, x: Array, target: Array, delta: Array) -> Array:
    """The slope is that of a squared error, so no kernel has to divide by ``delta``."""
    return run(g, 0.5 * jnp.clip(x - target, -delta, delta), jnp.zeros_like(x))


HUBER_LOSS = PairwiseLoss(
    "huber_loss",
    losses.huber,
    # In half precision, the operations around both kernels would round a second time.
    KernelRule(
        catalogue.SMOOTH_L1_LOSS,
        _launch_huber,
        launch_with_array_option=_huber_at_unit_beta,
        widens=HALF_PRECISION,
    ),
    KernelRule(
        _MSE_BACKWARD.kernel,
        _launch_huber_backward,
        launch_with_array_option=_launch_huber_backward,
        widens=HALF_PRECISION,
    ),
    options=[
        Real(
            "delta",
            1.0,
            "a finite float32 above 0",
            lambda delta: (delta >= FLOAT32_TINY) & (delta <= FLOAT32_MAX),
        )
    ],
    samples=[Sample(), Sample(reduction="none", delta=2.5), Sample(reduction="sum", delta=0.3)],
    depends_on_difference=True,
    degree=2,
)


@register(HUBER_LOSS)
def huber_loss(
    x: ArrayLike, target: ArrayLike, reduction: ReductionName | int = "mean", delta: ArrayLike = 1.0
) -> Array:
    """With `d = |x - target|`: `d**2 / 2` where `d < delta`, else `delta * (d - delta / 2)`.

    Args:
        x: A float32, float16 or bfloat16 array.
        target: An array that broadcasts with `x`. Integers take the dtype of `x`.
        reduction: `"none"`, `"mean"` or `"sum"`.
        delta: The steepest slope: a finite scalar above 0, which may be traced.

    Examples:
        >>> print(jax_aclnn.huber_loss(jnp.array([0.5, -3.0]), 0.0, "none", delta=2.0))
        [0.125 4.   ]
    """
    return HUBER_LOSS(x, target, reduction, delta)
