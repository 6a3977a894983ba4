"""Normalise scores along an axis."""

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._families.along_axis import AlongAxis
from jax_aclnn._lowering.kernel import CHIPS, Kernel
from jax_aclnn._numerics import normalisation
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel

_DIM = "int64_t dim"


SOFTMAX = AlongAxis(
    "softmax",
    normalisation.softmax,
    Kernel("aclnnSoftmax", f"aclTensor* self, {_DIM}, out aclTensor* out", " ".join(CHIPS)),
    backward_kernel("aclnnSoftmaxBackward", _DIM),
)


@SOFTMAX.function
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x), axis)`. A score of `-inf` gets probability 0.

    Examples:
        >>> print(jax_aclnn.softmax(jnp.array([7.0, -jnp.inf, 7.0])))
        [0.5 0.  0.5]
    """
    return SOFTMAX.apply(x, axis)


LOG_SOFTMAX = AlongAxis(
    "log_softmax",
    normalisation.log_softmax,
    forward_kernel("aclnnLogSoftmax", _DIM),
    backward_kernel("aclnnLogSoftmaxBackward", _DIM),
)


@LOG_SOFTMAX.function
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`x - log(sum(exp(x), axis))`, without overflow.

    Examples:
        >>> print(jax_aclnn.log_softmax(jnp.array([1000.0, 0.0])))
        [    0. -1000.]
    """
    return LOG_SOFTMAX.apply(x, axis)
