"""Activations built on the exponential, the logistic and the normal distribution."""

from __future__ import annotations

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.options import FLOAT32_MAX, Choice, Real
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import Sample
from jax_aclnn._families.elementwise import Elementwise
from jax_aclnn._families.kernel_rule import FLOAT16, HALF_PRECISION, KernelRule, Run, clamp, select
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import activations
from jax_aclnn._numerics.arithmetic import polynomial
from jax_aclnn._numerics.extremes import FLOAT32_TINY, divide

# Beyond this a gate is exactly 0 or 1. The kernels would multiply an infinite `x` by that 0.
_SATURATED = 1e4


LOG_SIGMOID = Elementwise(
    "log_sigmoid",
    activations.log_sigmoid,
    KernelRule(catalogue.LOG_SIGMOID),
    KernelRule(
        catalogue.LOG_SIGMOID_BACKWARD,
        lambda run, g, x: run(g, x, x),  # the buffer must be there, but is never read
    ),
)


@register(LOG_SIGMOID)
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(1 / (1 + exp(-x)))`, accurate in both tails.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.log_sigmoid(jnp.array([-300.0, 0.0]))))
        -300.0000 -0.6931
    """
    return LOG_SIGMOID(x)


SIGMOID = Elementwise(
    "sigmoid",
    activations.sigmoid,
    KernelRule(catalogue.SIGMOID),
    KernelRule(catalogue.SIGMOID_BACKWARD),
    backward_takes_result=True,
)


@register(SIGMOID)
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    Examples:
        >>> print(jax_aclnn.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])))
        [0.  0.5 1. ]
    """
    return SIGMOID(x)


# Above this, softplus is the identity in float32. Further up the kernel's exponential overflows.
_HIGHEST_THRESHOLD = 20.0


def _softplus_at_unit_beta(run: Run, x: Array, beta: Array, threshold: Array) -> Array:
    is_linear = beta * x > jnp.minimum(threshold, _HIGHEST_THRESHOLD)
    return select(is_linear, x, divide(run(beta * x, 1.0, _HIGHEST_THRESHOLD), beta))


def _launch_softplus(run: Run, x: Array, beta: Array, threshold: Array) -> Array:
    is_traced = isinstance(beta, Array) or isinstance(threshold, Array)
    if is_traced or abs(beta) < 1e-6:  # the 950 takes a tiny beta for 0
        return _softplus_at_unit_beta(run, x, beta, threshold)
    return run(x, beta, min(threshold, _HIGHEST_THRESHOLD))


SOFTPLUS = Elementwise(
    "softplus",
    activations.softplus,
    KernelRule(
        catalogue.SOFTPLUS,
        _launch_softplus,
        launch_with_array_option=_softplus_at_unit_beta,
    ),
    KernelRule(
        catalogue.SOFTPLUS_BACKWARD,
        launch_with_array_option=lambda run, g, x, beta, threshold: select(
            beta * x > threshold, g, run(g, beta * x, 1.0, math.inf)
        ),
    ),
    options=[
        Real(
            "beta",
            1.0,
            "a finite float32 other than 0",
            lambda beta: (abs(beta) >= FLOAT32_TINY) & (abs(beta) <= FLOAT32_MAX),
        ),
        Real("threshold", 20.0),
    ],
    samples=[Sample(), Sample(beta=2.5, threshold=6.0)],
)


@register(SOFTPLUS)
def softplus(x: ArrayLike, beta: ArrayLike = 1.0, threshold: ArrayLike = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x > threshold`.

    Args:
        x: A float32, float16 or bfloat16 array.
        beta: The sharpness of the bend: a finite scalar other than 0, which may be traced.
        threshold: A scalar, which may be traced. Nothing overflows if it is infinite.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.softplus(jnp.array([0.0, 100.0]))))
        0.6931 100.0000
    """
    return SOFTPLUS(x, beta, threshold)


def _launch_elu(run: Run, x: Array, alpha: Array) -> Array:
    """The kernel's ``exp(x) - 1`` cancels near 0, so a series takes over there."""
    series = x * polynomial([1, 1 / 2, 1 / 6, 1 / 24], x)
    return select(x > 0, x, alpha * select(x > -0.1, series, run(x, 1.0, 1.0, 1.0)))


def _launch_elu_backward(run: Run, g: Array, x: Array, alpha: Array | float) -> Array:
    """The kernel gives NaN a slope of 1, and starts with ``g * alpha``, which can overflow."""
    if not isinstance(alpha, Array) and abs(alpha) <= 1:
        return select(jnp.isnan(x), x, run(g, alpha, 1.0, 1.0, False, x))
    x = x.astype(jnp.float32)
    # The root of exp(x), which by itself underflows before the slope does.
    root = _launch_elu_backward(run, jnp.ones_like(x), x / 2, 1.0)
    return g * select(x > 0, 1, alpha * root * root)


ELU = Elementwise(
    "elu",
    activations.elu,
    KernelRule(
        catalogue.ELU,
        _launch_elu,
        launch_with_array_option=_launch_elu,
        widens=HALF_PRECISION,  # the series would round at each step
    ),
    KernelRule(
        catalogue.ELU_BACKWARD,
        _launch_elu_backward,
        launch_with_array_option=_launch_elu_backward,
    ),
    options=[Real("alpha", 1.0, "a finite float32", lambda alpha: abs(alpha) <= FLOAT32_MAX)],
    samples=[Sample(), Sample(alpha=0.3)],
)


@register(ELU)
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where `x > 0`, and `alpha * (exp(x) - 1)` elsewhere, accurate near 0.

    Args:
        x: A float32, float16 or bfloat16 array.
        alpha: A finite scalar, which may be traced. It is also the slope at 0.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.elu(jnp.array([-jnp.inf, -1.0, 2.0]))))
        -1.0000 -0.6321 2.0000
    """
    return ELU(x, alpha)


SILU = Elementwise(
    "silu",
    activations.silu,
    KernelRule(
        catalogue.SILU,
        # The A2 caps its exponential where the dtype overflows, so the tail would grow again.
        lambda run, x: select(x < -88, 0, run(x)),
        widens=FLOAT16,
    ),
    KernelRule(
        catalogue.SILU_BACKWARD,
        lambda run, g, x: run(g, clamp(x, _SATURATED)),
    ),
)


@register(SILU)
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.silu(jnp.array([0.0, 1.0]))))
        0.0000 0.7311
    """
    return SILU(x)


MISH = Elementwise(
    "mish",
    activations.mish,
    KernelRule(
        catalogue.MISH,
        lambda run, x: run(jnp.maximum(x, -_SATURATED)),
    ),
    KernelRule(catalogue.MISH_BACKWARD, lambda run, g, x: run(g, clamp(x, _SATURATED))),
)


@register(MISH)
def mish(x: ArrayLike) -> Array:
    """`x * tanh(log(1 + exp(x)))`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.mish(jnp.array([0.0, 1.0]))))
        0.0000 0.8651
    """
    return MISH(x)


GELU = Elementwise(
    "gelu",
    activations.gelu,
    # The gate is saturated at 30, and further out the kernels' powers of x can overflow.
    KernelRule(
        catalogue.GELU,
        lambda run, x, form: select(x > 30, x, run(clamp(x, 30), int(form == "tanh"))),
    ),
    KernelRule(
        catalogue.GELU_BACKWARD,
        lambda run, g, x, form: run(g, clamp(x, 30), form),
    ),
    options=[Choice("approximate", "none", ("none", "tanh"))],
    samples=[Sample(), Sample(approximate="tanh")],
)


@register(GELU)
def gelu(x: ArrayLike, approximate: Literal["none", "tanh"] = "none") -> Array:
    """`x * Phi(x)`, where `Phi` is the standard normal distribution function.

    Args:
        x: A float32, float16 or bfloat16 array.
        approximate: `"none"`, or `"tanh"` to take `Phi(x)` as
            `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, the default of `jax.nn.gelu`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.gelu(jnp.array([-1.0, 1.0]))))
        -0.1587 0.8413
    """
    return GELU(x, approximate)
