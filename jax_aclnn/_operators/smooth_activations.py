"""Activations built on the logistic and the normal distribution."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import Choice, Number
from jax_aclnn._families.elementwise import Elementwise
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import activations
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel

LOG_SIGMOID = Elementwise(
    "log_sigmoid",
    activations.log_sigmoid,
    Route(forward_kernel("aclnnLogSigmoid", lacking="310P")),
    Route(
        backward_kernel("aclnnLogSigmoidBackward", "aclTensor* buffer"),
        call=lambda run, g, x: run(g, x, x),  # the buffer must be there, but is never read
    ),
)


@LOG_SIGMOID.function
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(1 / (1 + exp(-x)))`, accurate in both tails.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.log_sigmoid(jnp.array([-300.0, 0.0]))))
        -300.0000 -0.6931
    """
    return LOG_SIGMOID.apply(x)


_SIGMOID = forward_kernel("aclnnSigmoid")

SIGMOID = Elementwise(
    "sigmoid",
    activations.sigmoid,
    Route(_SIGMOID),
    Route(
        backward_kernel("aclnnSigmoidBackward"),
        # It takes the output y and forms 1 - y. The slope is even: use the side where y is small.
        call=lambda run, g, x: run(g, run(-jnp.abs(x), kernel=_SIGMOID)),
        widen=True,
    ),
)


@SIGMOID.function
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    Examples:
        >>> print(jax_aclnn.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])))
        [0.  0.5 1. ]
    """
    return SIGMOID.apply(x)


def _softplus(x: Array, beta: Array, threshold: Array, curve: Callable[[Array], Array]) -> Array:
    is_linear = beta * x > threshold
    return jnp.where(is_linear, x, curve(beta * jnp.where(is_linear, 0, x)) / beta)


_BETA_AND_THRESHOLD = "aclScalar* beta, aclScalar* threshold"

SOFTPLUS = Elementwise(
    "softplus",
    activations.softplus,
    Route(
        forward_kernel("aclnnSoftplus", _BETA_AND_THRESHOLD, lacking="950"),
        folded=lambda run, x, beta, threshold: _softplus(
            x, beta, threshold, lambda z: run(z, 1.0, math.inf)
        ),
        # Its exponential can overflow, and the 950 takes a tiny beta for 0.
        trusted=lambda x, beta, _: (jnp.abs(beta * x) < 80) & (jnp.abs(beta) > 1e-6),
    ),
    Route(
        backward_kernel("aclnnSoftplusBackward", _BETA_AND_THRESHOLD, lacking="310P"),
        folded=lambda run, g, x, beta, threshold: jnp.where(
            beta * x > threshold, g, run(g, beta * x, 1.0, math.inf)
        ),
    ),
    [Number("beta", 1.0), Number("threshold", 20.0)],
)


@SOFTPLUS.function
def softplus(x: ArrayLike, beta: ArrayLike = 1.0, threshold: ArrayLike = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x > threshold`.

    Args:
        x: A float32, float16 or bfloat16 array.
        beta: The sharpness of the bend: a scalar, which may be traced.
        threshold: A scalar, which may be traced. Nothing overflows if it is infinite.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.softplus(jnp.array([0.0, 100.0]))))
        0.6931 100.0000
    """
    return SOFTPLUS.apply(x, beta, threshold)


def _x_is_finite(*arguments: Array) -> Array:
    """The gated activations' kernels would multiply an infinite ``x`` by 0."""
    return jnp.isfinite(arguments[-1])


SILU = Elementwise(
    "silu",
    activations.silu,
    Route(forward_kernel("aclnnSilu"), trusted=_x_is_finite),
    Route(backward_kernel("aclnnSiluBackward", lacking="310P"), trusted=_x_is_finite),
)


@SILU.function
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.silu(jnp.array([0.0, 1.0]))))
        0.0000 0.7311
    """
    return SILU.apply(x)


MISH = Elementwise(
    "mish",
    activations.mish,
    Route(forward_kernel("aclnnMish", lacking="310P"), trusted=_x_is_finite),
    Route(backward_kernel("aclnnMishBackward"), trusted=_x_is_finite),
)


@MISH.function
def mish(x: ArrayLike) -> Array:
    """`x * tanh(log(1 + exp(x)))`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.mish(jnp.array([0.0, 1.0]))))
        0.0000 0.8651
    """
    return MISH.apply(x)


def _gelu_kernels_hold(x: Array) -> Array:
    """The 950's ``1 + erf`` cancels in the negative tail, and the cube of ``x`` can overflow."""
    return (x > -2) & (x < 1e6)


GELU = Elementwise(
    "gelu",
    activations.gelu,
    Route(
        forward_kernel("aclnnGeluV2", "int64_t approximate"),
        call=lambda run, x, approximate: run(x, int(approximate == "tanh")),
        trusted=lambda x, _: _gelu_kernels_hold(x),
    ),
    Route(
        backward_kernel("aclnnGeluBackwardV2", "char* approximate"),
        trusted=lambda g, x, _: _gelu_kernels_hold(x),
    ),
    [Choice("approximate", ("none", "tanh"))],
)


@GELU.function
def gelu(x: ArrayLike, approximate: str = "none") -> Array:
    """`x * Phi(x)`, where `Phi` is the standard normal distribution function.

    Args:
        x: A float32, float16 or bfloat16 array.
        approximate: `"none"`, or `"tanh"` to take `Phi(x)` as
            `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2`, the default of `jax.nn.gelu`.

    Examples:
        >>> print(*(f"{y:.4f}" for y in jax_aclnn.gelu(jnp.array([-1.0, 1.0]))))
        -0.1587 0.8413
    """
    return GELU.apply(x, approximate)
