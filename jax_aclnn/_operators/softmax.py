"""Normalise scores along an axis."""

from __future__ import annotations

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.registry import register
from jax_aclnn._families.along_axis import AlongAxis
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import normalisation

SOFTMAX = AlongAxis(
    "softmax",
    normalisation.rounded_softmax,
    normalisation.softmax_derivative,
    catalogue.SOFTMAX,
    catalogue.SOFTMAX_BACKWARD,
)


@register(SOFTMAX)
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x), axis)`. A score of `-inf` gets probability 0.

    Examples:
        >>> print(jax_aclnn.softmax(jnp.array([7.0, -jnp.inf, 7.0])))
        [0.5 0.  0.5]
    """
    return SOFTMAX(x, axis)


LOG_SOFTMAX = AlongAxis(
    "log_softmax",
    lambda x, axis: normalisation.log_softmax(x, axis, x.dtype),
    normalisation.log_softmax_vjp,
    catalogue.LOG_SOFTMAX,
    catalogue.LOG_SOFTMAX_BACKWARD,
)


@register(LOG_SOFTMAX)
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`x - log(sum(exp(x), axis))`, without overflow.

    Examples:
        >>> print(jax_aclnn.log_softmax(jnp.array([1000.0, 0.0])))
        [    0. -1000.]
    """
    return LOG_SOFTMAX(x, axis)
