"""Elementary functions of float32 tiles, from the vector unit's exp, log, sqrt and division.

The vendor's own tanh, log1p and expm1 lose their relative accuracy near 0.
"""

import math
from collections.abc import Sequence

from jax_aclnn._npu.codegen.mlir import Tile, where
from jax_aclnn._numerics import coefficients

# Giles, "Approximating the erfinv function", which XLA follows too. Lowest power first.
_ERF_INV_CENTRE = (
    1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-06,
    -3.5233877e-06, 3.43273939e-07, 2.81022636e-08,
)  # fmt: skip
_ERF_INV_TAIL = (
    2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844,
    0.00134934322, 0.000100950558, -0.000200214257,
)  # fmt: skip
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)
]
_SIGN_BIT = -(2**31)


def _polynomial(factors: Sequence[float], x: Tile) -> Tile:
    total = x * factors[-1]
    for factor in factors[-2:0:-1]:
        total = (total + factor) * x
    return total + factors[0]


def bits_of(x: Tile) -> Tile:
    return x.cast("bitcast", "i32")


def from_bits(bits: Tile) -> Tile:
    return bits.cast("bitcast", "f32")


def _with_sign_of(magnitude: Tile, x: Tile) -> Tile:
    return from_bits(bits_of(magnitude) | (bits_of(x) & _SIGN_BIT))


def exp(x: Tile) -> Tile:
    return x.apply("math.exp")


def log(x: Tile) -> Tile:
    return x.apply("math.log")


def sqrt(x: Tile) -> Tile:
    return x.apply("math.sqrt")


# The vendor's compiler turns `y * (1 / x)` into `y / x`, which rounds otherwise. So that a value is
# the same in every kernel, these two divide -1.


def rsqrt(x: Tile) -> Tile:
    return -1 / -sqrt(x)


def logistic(x: Tile) -> Tile:
    return -1 / (-exp(-x) + -1)


def tanh(x: Tile) -> Tile:
    """Near 0 it is Lambert's continued fraction."""
    size, square = abs(x), x * x
    near = size * (_polynomial((945, 105, 1), square) / _polynomial((945, 420, 15), square))
    return _with_sign_of(where(size < 0.625, near, -2 / (exp(size * 2) + 1) + 1), x)


def expm1(x: Tile) -> Tile:
    near = x * _polynomial((1, *coefficients.EXP), x)
    return where(abs(x) < math.log(2) / 2, near, exp(x) + -1)


def log1p(x: Tile) -> Tile:
    near = x * _polynomial((1, *coefficients.LOG), x)
    return where(abs(x) < 1 - math.sqrt(0.5), near, log(x + 1))


def _erfc_of_size(size: Tile) -> Tile:
    size = size.minimum(10.5)
    # The square of the upper bits is exact, and in the tail its rounding would show.
    upper = from_bits(bits_of(size) & -(2**12))
    bell = exp(-upper * upper) * exp((upper - size) * (upper + size))
    above = _polynomial(coefficients.GAUSSIAN_TAIL, size * math.sqrt(2))
    below = _polynomial(coefficients.GAUSSIAN_TAIL_DENOMINATOR, size * math.sqrt(2))
    return above / below * 2 * bell


def erfc(x: Tile) -> Tile:
    tail = _erfc_of_size(abs(x))
    return where(x < 0, -tail + 2, tail)


def erf(x: Tile) -> Tile:
    size = abs(x)
    near = size * _polynomial(_ERF_SERIES, x * x)
    return _with_sign_of(where(size < 0.7, near, -_erfc_of_size(size) + 1), x)


def erf_inv(x: Tile) -> Tile:
    w = -log1p(-x * x)
    centre = _polynomial(_ERF_INV_CENTRE, w + -2.5)
    tail = _polynomial(_ERF_INV_TAIL, sqrt(w) + -3)
    return x * where(abs(x).equals(1), math.inf, where(w < 5, centre, tail))


def power_of(base: float, exponent: Tile) -> Tile:
    """The logarithm's leading bits times a whole number, such as a step count, are exact."""
    fraction, scale = math.frexp(math.log(base))
    leading = math.ldexp(math.trunc(fraction * 255.5), scale - 8)
    return exp(exponent * leading) * exp(exponent * (math.log(base) - leading))


def round_to_even(x: Tile) -> Tile:
    """From 2**23 on, a float32 has no fraction."""
    size = abs(x)
    return _with_sign_of(where(size < 2**23, size + 2**23 + -(2**23), size), x)


def round_away_from_zero(x: Tile) -> Tile:
    return _with_sign_of((abs(x) + (0.5 - 2**-25)).apply("math.floor"), x)
