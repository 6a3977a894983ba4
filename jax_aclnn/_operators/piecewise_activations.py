"""Activations made of linear and quadratic pieces."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import Number
from jax_aclnn._families.elementwise import Elementwise
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import activations
from jax_aclnn._operators.kernels import backward_kernel, forward_kernel

_LAMBD = "aclScalar* lambd"


HARDSHRINK = Elementwise(
    "hardshrink",
    activations.hardshrink,
    Route(
        forward_kernel("aclnnHardshrink", _LAMBD, lacking="950"),
        folded=lambda run, x, lambd: run(activations.hardshrink(x, lambd), 0.0),
    ),
    Route(
        backward_kernel("aclnnHardshrinkBackward", _LAMBD, lacking="310P"),
        folded=lambda run, g, x, lambd: run(g, activations.hardshrink(x, lambd), 0.0),
        trusted=lambda g, x, lambd: jnp.isfinite(g),  # A2 and A3 multiply by a mask
    ),
    [Number("lambd", 0.5, is_rounded_to_x=True)],
    widens=False,
)


@HARDSHRINK.function
def hardshrink(x: ArrayLike, lambd: ArrayLike = 0.5) -> Array:
    """`0` where `|x| <= lambd`, and `x` elsewhere. NaN stays NaN.

    Args:
        x: A float32, float16 or bfloat16 array.
        lambd: A scalar, which may be traced. It is rounded to the dtype of `x`, and counts as 0
            if it is negative.

    Examples:
        >>> print(jax_aclnn.hardshrink(jnp.array([-1.0, -0.5, 0.25, 2.0])))
        [-1.  0.  0.  2.]
    """
    return HARDSHRINK.apply(x, lambd)


SOFTSHRINK = Elementwise(
    "softshrink",
    activations.softshrink,
    Route(
        forward_kernel("aclnnSoftshrink", _LAMBD),
        folded=lambda run, x, lambd: run(activations.softshrink(x, lambd), 0.0),
        trusted=lambda x, lambd: ~jnp.isnan(x),  # the 950 turns NaN into 0
    ),
    Route(
        backward_kernel("aclnnSoftshrinkBackward", _LAMBD),
        folded=lambda run, g, x, lambd: run(g, activations.hardshrink(x, lambd), 0.0),
    ),
    [Number("lambd", 0.5, low=0.0, is_rounded_to_x=True)],
)


@SOFTSHRINK.function
def softshrink(x: ArrayLike, lambd: ArrayLike = 0.5) -> Array:
    """`sign(x) * max(|x| - lambd, 0)`.

    Args:
        x: A float32, float16 or bfloat16 array.
        lambd: A scalar from 0 up, which may be traced. It is rounded to the dtype of `x`.

    Examples:
        >>> print(jax_aclnn.softshrink(jnp.array([-1.0, 0.25, 2.0])))
        [-0.5  0.   1.5]
    """
    return SOFTSHRINK.apply(x, lambd)


HARDSWISH = Elementwise(
    "hardswish",
    activations.hardswish,
    # The kernels multiply where they should select, so infinities and overflow give NaN or inf.
    Route(forward_kernel("aclnnHardswish", lacking="310P"), trusted=lambda x: jnp.abs(x) < 1e37),
    Route(
        backward_kernel("aclnnHardswishBackwardV2", lacking="310P"),
        trusted=lambda g, x: jnp.isfinite(g) & ~jnp.isnan(x),
    ),
)


@HARDSWISH.function
def hardswish(x: ArrayLike) -> Array:
    """`x * clip(x + 3, 0, 6) / 6`. The slope is 0 at -3 and 1 at 3.

    Examples:
        >>> print(jax_aclnn.hardswish(jnp.array([-1.5, 0.0, 4.0])))
        [-0.375  0.     4.   ]
    """
    return HARDSWISH.apply(x)


_SLOPE = "aclScalar* negativeSlope"

LEAKY_RELU = Elementwise(
    "leaky_relu",
    activations.leaky_relu,
    Route(
        forward_kernel("aclnnLeakyRelu", _SLOPE, lacking="310P"),
        folded=lambda run, x, slope: run(x * activations.leaky_relu_slope(x, slope), 1.0),
        widen=True,  # with float16 data the slope would be rounded to float16
    ),
    Route(
        backward_kernel("aclnnLeakyReluBackward", f"{_SLOPE}, bool selfIsResult"),
        call=lambda run, g, x, slope: run(g, x, slope, False),
        folded=lambda run, g, x, slope: run(
            g * activations.leaky_relu_slope(x, slope), x, 1.0, False
        ),
    ),
    [Number("negative_slope", 0.01)],
)


@LEAKY_RELU.function
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where `x > 0`, and `negative_slope * x` elsewhere.

    Args:
        x: A float32, float16 or bfloat16 array.
        negative_slope: A scalar, which may be traced. It is also the slope at 0.

    Examples:
        >>> print(jax_aclnn.leaky_relu(jnp.array([-2.0, 3.0]), 0.25))
        [-0.5  3. ]
    """
    return LEAKY_RELU.apply(x, negative_slope)
