"""The logistic function's family and the inverse trigonometric functions, right in both tails."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import (
    at_least,
    at_most,
    clip_magnitude,
    odd_series,
    polynomial,
    times_sign,
)
from jax_aclnn._numerics.cpu.fusion import in_one_loop
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import UNDERFLOW, exp_neg_abs

_PI_ROUNDING = float(np.float32(math.pi)) - math.pi


@with_derivatives(lambda t, x: (t * jnp.sign(x.astype(jnp.float32))).astype(t.dtype))
def magnitude(x: Array) -> Array:
    """``|x|``, with slope 0 at 0 where ``jnp.abs`` has 1."""
    return jnp.abs(x)


def _odds(x: Array) -> tuple[Array, Array]:
    """``p`` and ``q`` with ``p / q = exp(x)``, the larger of them 1."""
    e = exp_neg_abs(x)
    return jnp.where(x > 0, 1, e), jnp.where(x > 0, e, 1)


@with_derivatives(lambda t, x: t * (-sigmoid_slope(x) * jnp.tanh(x / 2)))
@in_one_loop
def sigmoid_slope(x: Array) -> Array:
    """``sigmoid(x) * sigmoid(-x)``."""
    e = exp_neg_abs(x)
    return e / (1 + e * (2 + e))


@with_derivatives(lambda t, x: t * sigmoid_slope(x))
@in_one_loop
def sigmoid(x: Array) -> Array:
    return _odds(x)[0] / (1 + exp_neg_abs(x))


@with_derivatives(lambda t, x: t * -sigmoid_slope(x))
@in_one_loop
def sigmoid_of_negative(x: Array) -> Array:
    return _odds(x)[1] / (1 + exp_neg_abs(x))


@with_derivatives(lambda t, x: t * (4 * sigmoid_slope(2 * x)))
def tanh(x: Array) -> Array:
    """Its slope keeps the tails that ``1 - tanh(x)**2`` loses."""
    return jnp.tanh(x)


def log1p_exp_neg_abs(x: Array) -> Array:
    """``log(1 + exp(-|x|))``, for values only: its callers bring their own derivatives."""
    e = exp_neg_abs(x)
    return e + e * e * polynomial(coefficients.LOG1P, e)


@with_derivatives(lambda t, x: t * sigmoid_of_negative(x))
@in_one_loop
def log_sigmoid(x: Array) -> Array:
    return at_most(x, 0) - log1p_exp_neg_abs(x)


@with_derivatives(lambda t, x: t * sigmoid(x))
@in_one_loop
def softplus(x: Array) -> Array:
    return at_least(x, 0) + log1p_exp_neg_abs(x)


@in_one_loop
def _silu_slope(x: Array) -> Array:
    e = exp_neg_abs(x)
    return (_odds(x)[0] * (1 + e) + clip_magnitude(x, UNDERFLOW) * e) / jnp.square(1 + e)


@with_derivatives(lambda t, x: t * _silu_slope(x))
@in_one_loop
def silu(x: Array) -> Array:
    """``x * sigmoid(x)``."""
    return at_least(x, -UNDERFLOW) * sigmoid(x)


def _mish_terms(x: Array) -> tuple[Array, Array, Array]:
    """``n``, ``d`` and ``s``: ``tanh(softplus(x))`` is ``n / d``, with slope ``s / d^2``."""
    p, q = _odds(x)
    numerator = p * (p + 2 * q)
    return numerator, numerator + 2 * q * q, 4 * p * q * q * (p + q)


def _mish_curvature(x: Array) -> Array:
    n, d, s = _mish_terms(x)
    bend = sigmoid_of_negative(x) - 2 * sigmoid(x) * n / d
    return s / (d * d) * (2 + clip_magnitude(x, UNDERFLOW) * bend)


@with_derivatives(lambda t, x: t * _mish_curvature(x))
@in_one_loop
def _mish_slope(x: Array) -> Array:
    n, d, s = _mish_terms(x)
    return (n * d + clip_magnitude(x, UNDERFLOW) * s) / (d * d)


@with_derivatives(lambda t, x: t * _mish_slope(x))
@in_one_loop
def mish(x: Array) -> Array:
    """``x * tanh(softplus(x))``."""
    n, d, _ = _mish_terms(x)
    return at_least(x, -UNDERFLOW) * (n / d)


def _acos_slope(x: Array) -> Array:
    # With the minus sign below the line XLA does not make this `rsqrt`, slow in JAX 0.10.
    return 1 / -jnp.sqrt((1 - x) * (1 + x))


@with_derivatives(lambda t, x: t * _acos_slope(x))
@in_one_loop
def acos(x: Array) -> Array:
    square = 2 - 2 * jnp.abs(x)  # of the chord that the angle spans
    chord = jnp.sqrt(square)
    excess = square * polynomial(coefficients.ACOS, square)
    angle = chord + (chord * excess + jnp.where(x < 0, _PI_ROUNDING, 0))
    return jnp.where(x < 0, math.pi - angle, angle)


@with_derivatives(lambda t, x: t * -_acos_slope(x))
def asin(x: Array) -> Array:
    a = jnp.abs(x)
    outer = a > 0.5
    square = jnp.where(outer, 0.5 - 0.5 * a, a * a)
    angle = odd_series(coefficients.ASIN, jnp.where(outer, jnp.sqrt(square), a), square)
    return times_sign(jnp.where(outer, math.pi / 2 - 2 * angle, angle), x)


@with_derivatives(lambda t, x: t * -2 * clip_magnitude(x, 1e30) * jnp.square(_atan_slope(x)))
def _atan_slope(x: Array) -> Array:
    return 1 / (1 + x * x)


@with_derivatives(lambda t, x: t * _atan_slope(x))
def atan(x: Array) -> Array:
    a = jnp.abs(x)
    small = jnp.where(a > 1, 1 / a, a)
    angle = odd_series(coefficients.ATAN, small, small * small)
    return times_sign(jnp.where(a > 1, math.pi / 2 - angle, angle), x)
