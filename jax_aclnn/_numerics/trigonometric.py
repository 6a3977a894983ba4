"""Sine, cosine and tangent that vectorize, where XLA on a CPU would call libm for each element."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import from_bits, odd_series, polynomial, times_sign, to_bits
from jax_aclnn._numerics.context import calls_libm, single_cpu
from jax_aclnn._numerics.derivatives import with_derivatives


def _float(bits: Array) -> Array:
    return bits.astype(jnp.int32).astype(jnp.float32)


def _turns_per_unit(exponent: Array) -> list[Array]:
    """The first three words after the binary point of ``2**(exponent - 150) / (2 pi)``."""
    position = exponent - 118  # the table starts one word before the point
    words = []
    for first in range(4):
        word = jnp.uint32(coefficients.TURNS_PER_RADIAN[first])
        for skip in range(1, 5):
            later = np.uint32(coefficients.TURNS_PER_RADIAN[first + skip])
            word = jnp.where(position >= 32 * skip, later, word)
        words.append(word)
    shift = position & 31
    return [(words[i] << shift) | ((words[i + 1] >> 1) >> (shift ^ 31)) for i in range(3)]


def _reduce(x: Array) -> tuple[Array, Array]:
    """``k`` and ``r`` with ``|x| = k pi/2 + r`` modulo a turn, for any finite ``x``.

    Payne and Hanek's method: integer products wrap around, which drops the whole turns exactly.
    """
    a = jnp.abs(x)
    bits = to_bits(a)
    significand = (bits & 0x7FFFFF) | 0x800000
    first, second, third = _turns_per_unit(bits >> 23)

    # The angle in turns, in 64-bit fixed point. `second` goes in by bytes, so that nothing is lost.
    carried = (_float(significand) * _float(third >> 8) * 2.0**-24).astype(jnp.int32)
    carried = carried.astype(jnp.uint32)
    low = significand * second + carried
    for shift in (0, 8, 16, 24):
        carried = (significand * ((second >> shift) & 0xFF) + carried) >> 8
    high = significand * first + carried

    quadrant = (high + (1 << 29)) >> 30
    high = high - (quadrant << 30)
    coarse = _float(high & np.uint32(0xFFFFFF00))
    fine = _float(((high & 0xFF) << 23) | (low >> 9)) * 2.0**-23
    r = (coarse + fine) * (2 * math.pi / 2**32)
    small = ~(a > math.pi / 4)
    return jnp.where(small, 0, quadrant), jnp.where(small, a, jnp.where(a == math.inf, math.nan, r))


def _sine_and_cosine(r: Array) -> tuple[Array, Array]:
    square = r * r
    return odd_series(coefficients.SIN, r, square), 1 + square * polynomial(
        coefficients.COS, square
    )


def _sine(quadrant: Array, r: Array) -> Array:
    value = jnp.where(quadrant & 1 == 0, *_sine_and_cosine(r))
    return times_sign(value, from_bits(quadrant << 30))


@with_derivatives(lambda t, x: t * cos(x))
def sin(x: Array) -> Array:
    if not calls_libm():
        return jnp.sin(x)
    return times_sign(_sine(*_reduce(x)), x)


@with_derivatives(lambda t, x: t * -sin(x))
def cos(x: Array) -> Array:
    if not calls_libm():
        return jnp.cos(x)
    quadrant, r = _reduce(x)
    return _sine(quadrant + 1, r)


@with_derivatives(lambda t, x: t * (1 + jnp.square(tan(x))))
def tan(x: Array) -> Array:
    if not single_cpu():
        return jnp.tan(x)
    quadrant, r = _reduce(x)
    sine, cosine = _sine_and_cosine(r)
    even = quadrant & 1 == 0
    return times_sign(jnp.where(even, sine, -cosine) / jnp.where(even, cosine, sine), x)
