"""The normal distribution's tail, and both forms of GELU."""

import math

import jax.numpy as jnp
from jax import Array

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import at_least, at_most, polynomial, within
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import decay, exp_neg
from jax_aclnn._numerics.special import sigmoid

_REACH = 13.3  # `_bell` is exactly 0 from here on
_PEAK = 1 / math.sqrt(2 * math.pi)


def _bell(x: Array) -> Array:
    return exp_neg(0.5 * x * x)


def _tail_over_bell(a: Array) -> Array:
    t = 1 / (a + 3)
    return t * polynomial(coefficients.GAUSSIAN_TAIL, t)


def _gelu_curvature(x: Array) -> Array:
    x = within(x, _REACH)
    return _PEAK * (2 - x * x) * _bell(x)


@with_derivatives(lambda t, x: t * _gelu_curvature(x))
def _gelu_slope(x: Array) -> Array:
    a = at_most(jnp.abs(x), _REACH)
    left = _bell(a) * (_tail_over_bell(a) - _PEAK * a)
    return jnp.where(x > 0, 1 - left, jnp.where(x == 0, 0.5, left))


@with_derivatives(lambda t, x: t * _gelu_slope(x))
def gelu(x: Array) -> Array:
    """``x * Phi(x)``."""
    a = at_most(jnp.abs(x), _REACH)
    return at_least(x, 0) - a * _tail_over_bell(a) * _bell(a)


_LINEAR = 4 * _PEAK
_CUBIC = 0.044715 * _LINEAR


def _gelu_tanh_slope(x: Array) -> Array:
    x = within(x, _REACH)
    e = decay(x * (_LINEAR + _CUBIC * (x * x)))
    steepness = x * (_LINEAR + 3 * _CUBIC * (x * x))
    return (jnp.where(x > 0, 1, e) * (1 + e) + steepness * e) / jnp.square(1 + e)


@with_derivatives(lambda t, x: t * _gelu_tanh_slope(x))
def gelu_tanh(x: Array) -> Array:
    """GELU's tanh approximation, as ``x * sigmoid(2 u)``: ``1 + tanh(u)`` would lose the tail."""
    x = at_least(x, -_REACH)
    return x * sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


@with_derivatives(lambda t, x: t * (-2 / math.sqrt(math.pi) * exp_neg(jnp.square(within(x, 10)))))
def erfc(x: Array) -> Array:
    tail = 2 * _tail_over_bell(math.sqrt(2) * jnp.abs(x)) * exp_neg(x * x)
    return jnp.where(x < 0, 2 - tail, jnp.where(x == 0, 1, tail))
