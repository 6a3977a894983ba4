"""Sine, cosine and tangent that vectorize, where XLA on a CPU would call libm for each element."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics import coefficients
from jax_aclnn._numerics.arithmetic import from_bits, odd_series, polynomial, times_sign, to_bits
from jax_aclnn._numerics.cpu.sizes import calls_libm, is_huge_on_cpu, single_cpu
from jax_aclnn._numerics.derivatives import with_derivatives

_NEAR = 4096.0  # below it the count of quarter turns has 12 bits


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


def _reduce_near(a: Array) -> tuple[Array, Array]:
    """``k`` and ``r`` with ``a = k pi/2 + r``, for ``0 <= a < _NEAR``: Cody and Waite's method."""
    quadrant = (a * (2 / math.pi) + 0.5).astype(jnp.int32)
    for part in coefficients.QUARTER_TURN:
        a -= quadrant.astype(jnp.float32) * part
    return quadrant.astype(jnp.uint32), a


def _reduce_far(a: Array) -> tuple[Array, Array]:
    """The same modulo a turn, for any larger ``a``.

    Payne and Hanek's method: integer products wrap around, which drops the whole turns exactly.
    """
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
    return quadrant, jnp.where(a == math.inf, math.nan, r)


def _of_reduced(finish: Callable[[Array, Array, Array], Array], x: Array) -> Array:
    """``finish(x, k, r)``, with ``|x| = k pi/2 + r``. Both branches agree on every near element."""

    def near(x: Array) -> Array:
        return finish(x, *_reduce_near(jnp.abs(x)))

    def anywhere(x: Array) -> Array:
        a = jnp.abs(x)
        pairs = zip(_reduce_far(a), _reduce_near(a), strict=True)
        return finish(x, *(jnp.where(a >= _NEAR, *pair) for pair in pairs))

    if not is_huge_on_cpu(x):
        return anywhere(x)
    return lax.cond(jnp.abs(x).max() < _NEAR, near, anywhere, x)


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
    return _of_reduced(lambda x, quadrant, r: times_sign(_sine(quadrant, r), x), x)


@with_derivatives(lambda t, x: t * -sin(x))
def cos(x: Array) -> Array:
    if not calls_libm():
        return jnp.cos(x)
    return _of_reduced(lambda x, quadrant, r: _sine(quadrant + 1, r), x)


def _tangent(x: Array, quadrant: Array, r: Array) -> Array:
    sine, cosine = _sine_and_cosine(r)
    even = quadrant & 1 == 0
    return times_sign(jnp.where(even, sine, -cosine) / jnp.where(even, cosine, sine), x)


@with_derivatives(lambda t, x: t * (1 + jnp.square(tan(x))))
def tan(x: Array) -> Array:
    return _of_reduced(_tangent, x) if single_cpu() else jnp.tan(x)
