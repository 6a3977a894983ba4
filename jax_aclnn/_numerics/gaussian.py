"""The normal distribution's tail, and both forms of GELU."""

import math

import jax.numpy as jnp
from jax import Array

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import at_least, at_most, clip_magnitude, polynomial
from jax_aclnn._numerics.cpu.fusion import in_one_loop
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import exp_neg, exp_neg_abs
from jax_aclnn._numerics.special import sigmoid

_REACH = 13.3  # `_bell` is exactly 0 from here on
_PEAK = 1 / math.sqrt(2 * math.pi)


def _bell(x: Array) -> Array:
    return exp_neg(0.5 * x * x)


def _tail_over_bell(a: Array) -> tuple[Array, Array]:
    """As a fraction. A quotient that is used twice would split the loop in two."""
    return (
        polynomial(coefficients.GAUSSIAN_TAIL, a),
        polynomial(coefficients.GAUSSIAN_TAIL_DENOMINATOR, a),
    )


def _gelu_curvature(x: Array) -> Array:
    x = clip_magnitude(x, _REACH)
    return _PEAK * (2 - x * x) * _bell(x)


@with_derivatives(lambda t, x: t * _gelu_curvature(x))
@in_one_loop
def _gelu_slope(x: Array) -> Array:
    a = at_most(jnp.abs(x), _REACH)
    above, below = _tail_over_bell(a)
    left = _bell(a) * (above - _PEAK * a * below)
    return jnp.where(x > 0, below - left, left) / below


@with_derivatives(lambda t, x: t * _gelu_slope(x))
@in_one_loop
def gelu(x: Array) -> Array:
    """``x * Phi(x)``."""
    a = at_most(jnp.abs(x), _REACH)
    above, below = _tail_over_bell(a)
    return at_least(x, 0) - a * above * _bell(a) / below


_LINEAR = 4 * _PEAK
_CUBIC = 0.044715 * _LINEAR


@in_one_loop
def _gelu_tanh_slope(x: Array) -> Array:
    x = clip_magnitude(x, _REACH)
    e = exp_neg_abs(x * (_LINEAR + _CUBIC * (x * x)))
    steepness = x * (_LINEAR + 3 * _CUBIC * (x * x))
    return (jnp.where(x > 0, 1, e) * (1 + e) + steepness * e) / jnp.square(1 + e)


@with_derivatives(lambda t, x: t * _gelu_tanh_slope(x))
@in_one_loop
def gelu_tanh(x: Array) -> Array:
    """GELU's tanh approximation, as ``x * sigmoid(2 u)``: ``1 + tanh(u)`` would lose the tail."""
    x = at_least(x, -_REACH)
    return x * sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


@with_derivatives(
    lambda t, x: t * (-2 / math.sqrt(math.pi) * exp_neg(jnp.square(clip_magnitude(x, 10))))
)
def erfc(x: Array) -> Array:
    above, below = _tail_over_bell(at_most(math.sqrt(2) * jnp.abs(x), _REACH))
    tail = above * exp_neg(x * x)
    return jnp.where(x < 0, -2, 2) * (tail / below) + jnp.where(x < 0, 2, 0)
