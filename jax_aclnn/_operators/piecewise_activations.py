"""Activations made of linear and quadratic pieces."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.options import Real
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import Sample
from jax_aclnn._families.elementwise import Elementwise
from jax_aclnn._families.kernel_rule import FLOAT16, KernelRule, select
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import activations

HARDSHRINK = Elementwise(
    "hardshrink",
    activations.hardshrink,
    KernelRule(catalogue.HARDSHRINK),
    KernelRule(
        catalogue.HARDSHRINK_BACKWARD,
        # The A2 and A3 multiply by a mask, which would turn an infinite cotangent into NaN.
        lambda run, g, x, lambd: select(run(jnp.ones_like(g), x, lambd) == 0, 0, g),
    ),
    options=[Real("lambd", 0.5, is_rounded_to_x=True)],
    samples=[Sample(), Sample(lambd=1.25)],
    has_long_formula=False,
)


@register(HARDSHRINK)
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
    return HARDSHRINK(x, lambd)


SOFTSHRINK = Elementwise(
    "softshrink",
    activations.softshrink,
    KernelRule(
        catalogue.SOFTSHRINK,
        lambda run, x, lambd: select(jnp.isnan(x), x, run(x, lambd)),  # it turns NaN into 0
    ),
    KernelRule(catalogue.SOFTSHRINK_BACKWARD),
    options=[
        Real("lambd", 0.5, "a number from 0 up", lambda lambd: lambd >= 0, is_rounded_to_x=True)
    ],
    samples=[Sample(), Sample(lambd=1.25)],
    has_long_formula=False,
)


@register(SOFTSHRINK)
def softshrink(x: ArrayLike, lambd: ArrayLike = 0.5) -> Array:
    """`sign(x) * max(|x| - lambd, 0)`.

    Args:
        x: A float32, float16 or bfloat16 array.
        lambd: A scalar from 0 up, which may be traced. It is rounded to the dtype of `x`.

    Examples:
        >>> print(jax_aclnn.softshrink(jnp.array([-1.0, 0.25, 2.0])))
        [-0.5  0.   1.5]
    """
    return SOFTSHRINK(x, lambd)


HARDSWISH = Elementwise(
    "hardswish",
    activations.hardswish,
    # Both kernels multiply where they should select, so an infinity would give NaN.
    KernelRule(
        catalogue.HARDSWISH,
        lambda run, x: select(x >= 3, x, run(jnp.maximum(x, -3.0))),
    ),
    KernelRule(
        catalogue.HARDSWISH_BACKWARD,
        # The maximum is 0 in the flat region, and NaN for a NaN, which the kernel gives a slope.
        lambda run, g, x: select(x > -3, run(g, x), jnp.maximum(x, 0.0)),
    ),
    has_long_formula=False,
)


@register(HARDSWISH)
def hardswish(x: ArrayLike) -> Array:
    """`x * clip(x + 3, 0, 6) / 6`. The slope is 0 at -3 and 1 at 3.

    Examples:
        >>> print(jax_aclnn.hardswish(jnp.array([-1.5, 0.0, 4.0])))
        [-0.375  0.     4.   ]
    """
    return HARDSWISH(x)


LEAKY_RELU = Elementwise(
    "leaky_relu",
    activations.leaky_relu,
    # With float16 data both kernels would round the slope to float16.
    KernelRule(catalogue.LEAKY_RELU, widens=FLOAT16),
    KernelRule(
        catalogue.LEAKY_RELU_BACKWARD,
        lambda run, g, x, slope: run(g, x, slope, False),
        widens=FLOAT16,
    ),
    options=[Real("negative_slope", 0.01)],
    samples=[Sample(), Sample(negative_slope=0.3)],
    has_long_formula=False,
)


@register(LEAKY_RELU)
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where `x > 0`, and `negative_slope * x` elsewhere.

    Args:
        x: A float32, float16 or bfloat16 array.
        negative_slope: A scalar, which may be traced. It is also the slope at 0.

    Examples:
        >>> print(jax_aclnn.leaky_relu(jnp.array([-2.0, 3.0]), 0.25))
        [-0.5  3. ]
    """
    return LEAKY_RELU(x, negative_slope)
