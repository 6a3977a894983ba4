"""The activations. Each takes float32 ``x``, then its options, which broadcast against ``x``."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics import gaussian, special
from jax_aclnn._numerics.arithmetic import at_most, clip_magnitude
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import UNDERFLOW, exp_neg_abs, expm1
from jax_aclnn._numerics.extremes import divide, divide_twice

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


def _elu_slope(x: Array, alpha: Array) -> Array:
    """Where ``exp(x)`` underflows, a large ``alpha`` can bring it back, and so takes a share."""
    is_far = x < -87
    share = jnp.where(is_far, alpha * math.exp(-87), alpha)
    return jnp.where(x > 0, 1, share * exp_neg_abs(jnp.where(is_far, x + 87, x)))


@with_derivatives(
    lambda t, x, alpha: t * _elu_slope(x, alpha),
    lambda t, x, alpha: t * expm1(at_most(x, 0)),
)
def elu(x: Array, alpha: Array) -> Array:
    return jnp.where(x > 0, x, alpha * expm1(x))


def _is_linear(x: Array, beta: Array, threshold: Array) -> Array:
    return beta * x > jnp.minimum(threshold, UNDERFLOW)  # the product may overflow


def _softplus_x_rule(tangent: Array, x: Array, beta: Array, threshold: Array) -> Array:
    return tangent * jnp.where(_is_linear(x, beta, threshold), 1, sigmoid(beta * x))


def _softplus_beta_rule(tangent: Array, x: Array, beta: Array, threshold: Array) -> Array:
    """The slope is even in ``beta * x``, and its terms do not cancel on the negative side."""
    z = -jnp.abs(beta * x)
    slope = divide_twice(silu(z) - special.softplus(z), beta)
    return tangent * jnp.where(_is_linear(x, beta, threshold), 0, slope)


@with_derivatives(_softplus_x_rule, _softplus_beta_rule, None)
def softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return jnp.where(_is_linear(x, beta, threshold), x, divide(special.softplus(beta * x), beta))


def gelu(x: Array, approximate: str) -> Array:
    return gaussian.gelu_tanh(x) if approximate == "tanh" else gaussian.gelu(x)
