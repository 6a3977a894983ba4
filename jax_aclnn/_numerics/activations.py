"""The activations. Each takes float32 ``x``, then its options, which broadcast against ``x``."""

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics import gaussian, special
from jax_aclnn._numerics.arithmetic import at_most, clip_magnitude
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import UNDERFLOW, exp_neg_abs, expm1

log_sigmoid = special.log_sigmoid
mish = special.mish
sigmoid = special.sigmoid
silu = special.silu


def hardshrink(x: Array, lambd: Array) -> Array:
    return jnp.where(jnp.abs(x) <= jnp.maximum(lambd, 0), 0, x)


def softshrink(x: Array, lambd: Array) -> Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x - clip_magnitude(lax.stop_gradient(x), lambd))


def _hardswish_rule(tangent: Array, x: Array) -> Array:
    return jnp.where(
        x <= -3, 0, tangent * jnp.where(x >= 3, 1, (clip_magnitude(x, 3) + 1.5) * (1 / 3))
    )


@with_derivatives(_hardswish_rule)
def hardswish(x: Array) -> Array:
    inner = clip_magnitude(x, 3)
    return jnp.where(x >= 3, x, inner * (inner + 3) * (1 / 6))


def leaky_relu_slope(x: Array, negative_slope: Array) -> Array:
    return jnp.where(x > 0, 1, negative_slope)


def leaky_relu(x: Array, negative_slope: Array) -> Array:
    return x * leaky_relu_slope(x, negative_slope)


@with_derivatives(
    lambda t, x, alpha: t * jnp.where(x > 0, 1, alpha * exp_neg_abs(x)),
    lambda t, x, alpha: t * expm1(at_most(x, 0)),
)
def elu(x: Array, alpha: Array) -> Array:
    return jnp.where(x > 0, x, alpha * expm1(x))


def softplus(x: Array, beta: Array, threshold: Array) -> Array:
    is_linear = beta * x > jnp.minimum(threshold, UNDERFLOW)  # the product may overflow
    return jnp.where(is_linear, x, special.softplus(beta * jnp.where(is_linear, 0, x)) / beta)


def gelu(x: Array, approximate: str) -> Array:
    return gaussian.gelu_tanh(x) if approximate == "tanh" else gaussian.gelu(x)
