"""Small pieces that the formulas share, each spelled so that it costs few CPU instructions."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, lowest power first."""
    *lower, second, highest = coefficients
    result = highest * x + second
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result


def odd_series(coefficients: Sequence[float], x: Array, square: Array) -> Array:
    """``x + x^3 P(x^2)``."""
    return x + x * square * polynomial(coefficients, square)


def at_most(x: Array, limit: float | Array) -> Array:
    """``minimum(x, limit)`` in one instruction instead of three. NaN stays NaN."""
    return jnp.where(x > limit, limit, x)


def at_least(x: Array, limit: float | Array) -> Array:
    """``maximum(x, limit)`` in one instruction instead of three. NaN stays NaN."""
    return jnp.where(x < limit, limit, x)


def clip_magnitude(x: Array, limit: float | Array) -> Array:
    """``clip(x, -limit, limit)``."""
    return at_least(at_most(x, limit), -limit)


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def times_sign(value: Array, x: Array) -> Array:
    """``value``, negated where the sign bit of ``x`` is set. Not differentiable."""
    return from_bits(to_bits(value) ^ (to_bits(x) & jnp.uint32(1 << 31)))
