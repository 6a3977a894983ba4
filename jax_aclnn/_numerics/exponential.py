"""The exponential and its kin, from multiplications and additions alone, and two logarithms.

XLA will not copy a call of its own ``exp`` into two loops, so a value and its gradient would
pass it through memory. This one is also shorter, as each caller bounds its argument.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import (
    at_least,
    at_most,
    from_bits,
    odd_series,
    polynomial,
    times_sign,
    to_bits,
)
from jax_aclnn._numerics.cpu.fusion import end_of_loop, in_one_loop
from jax_aclnn._numerics.derivatives import with_derivatives

UNDERFLOW = 88.0  # `exp_neg_abs` is exactly 0 from here on

_LN2_HIGH = 355 / 512  # so few bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG10_2_HIGH = 1233 / 4096
_LOG10_2_LOW = math.log10(2) - _LOG10_2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_EXPONENT_BIAS = 127


def _split(x: Array, sign: int = 1, shift: int = 0) -> tuple[Array, Array]:
    """A power of two and ``rest``, with ``exp(sign * x) * 2**shift = power * (1 + rest)``.

    The power must lie between 2^-127, which comes out as 0, and 2^127.
    """
    rounder = np.float32(_ROUNDER + _EXPONENT_BIAS + shift)
    bits = to_bits(x * (sign / math.log(2)) + float(rounder))
    # Subtracted as integers: XLA would cancel a float constant against the one just added.
    n = (bits - rounder.view(np.uint32)).astype(jnp.int32).astype(jnp.float32)
    r = (x - n * _LN2_HIGH if sign > 0 else n * -_LN2_HIGH - x) - n * _LN2_LOW
    return from_bits(bits << 23), r + r * r * polynomial(coefficients.EXP, r)


@with_derivatives(lambda t, a: -t * exp_neg(a))
def exp_neg(a: Array) -> Array:
    """``exp(-a)`` for ``a >= 0``."""
    power, rest = _split(at_most(a, UNDERFLOW), sign=-1)
    return power * (1 + rest)


@with_derivatives(lambda t, x: t * jnp.where(x > 0, -exp_neg_abs(x), exp_neg_abs(x)))
def exp_neg_abs(x: Array) -> Array:
    """``exp(-|x|)``. At 0 it has the derivatives of ``exp(x)``: callers branch on ``x > 0``."""
    return exp_neg(jnp.abs(x))


@with_derivatives(lambda t, x: t * jnp.exp(x))
def expm1(x: Array) -> Array:
    half_power, rest = _split(at_least(at_most(x, 89), -20), shift=-1)
    half = half_power * rest + (half_power - 0.5)
    return jnp.where(jnp.abs(x) < 2**-25, x, half + half)


def _half_exp(a: Array) -> Array:
    """``exp(a) / 2`` for ``a >= 0``, which is finite a little beyond where ``exp`` is."""
    power, rest = _split(at_most(a, 89.6), shift=-2)
    return power * (2 + 2 * rest)


@with_derivatives(lambda t, x: t * cosh(x))
def sinh(x: Array) -> Array:
    a = jnp.abs(x)
    half = _half_exp(a)
    near_zero = odd_series(coefficients.SINH, a, a * a)
    # Not the quotient that `cosh` has, which XLA would share through memory.
    return times_sign(jnp.where(a < 1, near_zero, half + -0.25 / half), x)


@with_derivatives(lambda t, x: t * sinh(x))
@in_one_loop
def cosh(x: Array) -> Array:
    half = _half_exp(jnp.abs(x))
    return half + 0.25 / half


def _exponent_and_logarithm(x: Array) -> tuple[Array, Array]:
    """``n`` and ``log(m)``, where ``x = m * 2**n`` and ``m`` is as near to 1 as it can be."""
    bits = to_bits(x).astype(jnp.int32)
    n = (bits - np.float32(math.sqrt(0.5)).view(np.int32)) >> 23
    e = from_bits(bits - (n << 23)) - 1
    limit = jnp.where(x == 0, -math.inf, jnp.where(x < 0, math.nan, x))
    is_ordinary = (x > 0) & (x < math.inf)
    return jnp.where(is_ordinary, n.astype(jnp.float32), limit), e + e * e * polynomial(
        coefficients.LOG, e
    )


@with_derivatives(lambda t, x: t * ((1 / math.log(2)) / x))
def log2(x: Array) -> Array:
    """Exact at the powers of two."""
    n, rest = _exponent_and_logarithm(x)
    return n + rest * (1 / math.log(2))


@with_derivatives(lambda t, x: t * ((1 / math.log(10)) / x))
def log10(x: Array) -> Array:
    """Exact at the powers of ten."""
    n, rest = _exponent_and_logarithm(x)
    return n * _LOG10_2_HIGH + end_of_loop(n * _LOG10_2_LOW + rest * (1 / math.log(10)))
