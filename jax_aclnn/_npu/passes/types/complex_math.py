"""Complex functions of real and imaginary parts, with their range and their branch cuts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Pair(NamedTuple):
    re: Any
    im: Any

    def __add__(self, other: Any) -> "Pair":
        return Pair(self.re + other.re, self.im + other.im)

    def __mul__(self, other: Any) -> "Pair":
        (a, b), (c, d) = self, other
        return Pair(a * c - b * d, a * d + b * c)

    def __neg__(self) -> "Pair":
        return Pair(-self.re, -self.im)

    def map(self, function: Callable[..., Array], *args: Any, **kwargs: Any) -> "Pair":
        return Pair(*(function(part, *args, **kwargs) for part in self))

    def times_i(self) -> "Pair":
        return Pair(-self.im, self.re)


def _where(condition: Array, x: Pair, y: Pair) -> Pair:
    return Pair(jnp.where(condition, x.re, y.re), jnp.where(condition, x.im, y.im))


def _one_like(z: Pair) -> Pair:
    return Pair(jnp.ones_like(z.re), jnp.zeros_like(z.re))


def _is_zero(z: Pair) -> Array:
    return (z.re == 0) & (z.im == 0)


def _is_infinite(z: Pair) -> Array:
    return (abs(z.re) == math.inf) | (abs(z.im) == math.inf)


def _with_sign_of(magnitude: Array, x: Array) -> Array:
    """The sign of a zero counts, since it tells the side of a branch cut."""
    return jnp.where(lax.bitcast_convert_type(x, jnp.int32) < 0, -magnitude, magnitude)


def _times(bounded: Array, x: Array) -> Array:
    """An exact zero stays one, even where ``x`` has overflowed."""
    return jnp.where(bounded == 0, bounded, bounded * x)


def _larger_and_ratio(z: Pair) -> tuple[Array, Array]:
    """The magnitude is the first, times the root of 1 plus the second's square."""
    x, y = abs(z.re), abs(z.im)
    larger = jnp.maximum(x, y)
    ratio = jnp.where(x == y, 1, jnp.minimum(x, y) / larger)
    return jnp.where(_is_infinite(z), math.inf, larger), jnp.where(_is_infinite(z), 1, ratio)


def _magnitude(z: Pair) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return larger * jnp.sqrt(1 + ratio * ratio)


def _angle(z: Pair) -> Array:
    return _with_sign_of(jnp.arctan2(abs(z.im), z.re), z.im)


def divide(z: Pair, w: Pair) -> Pair:
    """Both are first divided by the larger part of ``w``, so that no square overflows."""
    is_tall = abs(w.re) < abs(w.im)
    (a, b), (c, d) = (_where(is_tall, x.times_i(), x) for x in (z, w))
    ratio = jnp.where(abs(c) == math.inf, 0, d / c)
    scale = jnp.where(abs(c) == math.inf, c, c + d * ratio)
    quotient = Pair((a + _times(ratio, b)) / scale, (b - _times(ratio, a)) / scale)
    return _where(_is_zero(w), z.map(jnp.divide, w.re), quotient)


def _sign(z: Pair) -> Pair:
    larger, ratio = _larger_and_ratio(z)
    unit = z.map(lambda part: part / larger * lax.rsqrt(1 + ratio * ratio))
    return _where(_is_zero(z), z, unit)


def _exp(z: Pair) -> Pair:
    """The parts may be in range where the magnitude is not."""
    is_large = z.re > 64
    power = jnp.exp(jnp.where(is_large, z.re / 2, z.re))
    turn = Pair(jnp.cos(z.im), jnp.sin(z.im))
    turn = _where(z.re == -math.inf, _one_like(z), turn)
    return turn.map(_times, power).map(_times, jnp.where(is_large, power, 1))


def _expm1(z: Pair) -> Pair:
    power, half_sine = _exp(z), jnp.sin(z.im / 2)
    near_zero = jnp.expm1(z.re) * jnp.cos(z.im) - 2 * half_sine * half_sine
    result = Pair(jnp.where(abs(z.re) < 1, near_zero, power.re - 1), power.im)
    return result.map(lambda part: jnp.where(jnp.isfinite(z.im), part, jnp.nan))


def _log(z: Pair) -> Pair:
    larger, ratio = _larger_and_ratio(z)
    smaller = jnp.minimum(abs(z.re), abs(z.im))
    is_near_one = abs(larger - 1) < 0.5
    excess = jnp.where(is_near_one, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio)
    return Pair(jnp.where(is_near_one, 0, jnp.log(larger)) + jnp.log1p(excess) / 2, _angle(z))


def _log1p(z: Pair) -> Pair:
    far, (x, y) = _log(Pair(1 + z.re, z.im)), z
    is_small = jnp.maximum(abs(x), abs(y)) < 0.5
    return Pair(jnp.where(is_small, jnp.log1p(x * (2 + x) + y * y) / 2, far.re), far.im)


def _sqrt(z: Pair) -> Pair:
    """The larger part of the root is ``sqrt((|x| + |z|) / 2)``, in which nothing cancels."""
    larger, ratio = _larger_and_ratio(z)
    share = jnp.where(abs(z.re) >= abs(z.im), 1, ratio)
    first = jnp.sqrt(larger) * jnp.sqrt((share + jnp.sqrt(1 + ratio * ratio)) / 2)
    second = jnp.where(_is_zero(z), 0, abs(z.im) / first / 2)
    second = jnp.where(abs(z.im) == math.inf, math.inf, second)
    re, im = _where(z.re < 0, Pair(second, first), Pair(first, second))
    return Pair(re, _with_sign_of(im, z.im))


def _power(z: Pair, w: Pair) -> Pair:
    power, one = _exp(w * _log(z)), _one_like(z)
    power = _where(_is_zero(z) & (w.re > 0), z.map(jnp.zeros_like), power)
    return _where(_is_zero(w) | ((z.re == 1) & (z.im == 0)), one, power)


def _hyperbolic(bounded: Array, function: Callable[[Array], Array], x: Array) -> Array:
    """``bounded * function(x)``, for a sinh or a cosh that may overflow by itself."""
    half = jnp.exp(abs(x) / 2)
    large = _times(_times(bounded * jnp.sign(function(x)) / 2, half), half)
    return jnp.where(abs(x) > 64, large, _times(bounded, function(x)))


def _sin(z: Pair) -> Pair:
    re = _hyperbolic(jnp.sin(z.re), jnp.cosh, z.im)
    return Pair(re, _hyperbolic(jnp.cos(z.re), jnp.sinh, z.im))


def _cos(z: Pair) -> Pair:
    re = _hyperbolic(jnp.cos(z.re), jnp.cosh, z.im)
    return Pair(re, -_hyperbolic(jnp.sin(z.re), jnp.sinh, z.im))


def _tanh(z: Pair) -> Pair:
    sinh, cos, sin = jnp.sinh(z.re), jnp.cos(z.im), jnp.sin(z.im)
    near = Pair(sinh * jnp.cosh(z.re), sin * cos).map(jnp.divide, sinh * sinh + cos * cos)
    far = Pair(jnp.sign(z.re), _times(jnp.exp(-2 * abs(z.re)), 4 * sin * cos))
    return _where((abs(z.re) > 20) & (jnp.isfinite(z.im) | jnp.isinf(z.re)), far, near)


def _atan2(y: Pair, x: Pair) -> Pair:
    return -_log(divide(x + y.times_i(), _sqrt(x * x + y * y))).times_i()


# By the name of StableHLO's operation.
FUNCTIONS: dict[str, Callable[..., Pair | Array]] = {
    "multiply": Pair.__mul__,
    "divide": divide,
    "abs": _magnitude,
    "sign": _sign,
    "exponential": _exp,
    "exponential_minus_one": _expm1,
    "exp2": lambda z: _exp(z.map(jnp.multiply, math.log(2))),
    "log": _log,
    "log_plus_one": _log1p,
    "log2": lambda z: _log(z).map(jnp.divide, math.log(2)),
    "sqrt": _sqrt,
    "rsqrt": lambda z: divide(_one_like(z), _sqrt(z)),
    "power": _power,
    "sine": _sin,
    "cosine": _cos,
    "tan": lambda z: -_tanh(z.times_i()).times_i(),
    "tanh": _tanh,
    "logistic": lambda z: divide(_one_like(z), _one_like(z) + _exp(-z)),
    "atan2": _atan2,
    "EQ": lambda z, w: (z.re == w.re) & (z.im == w.im),
    "NE": lambda z, w: (z.re != w.re) | (z.im != w.im),
}


def apply(*parts: Array, name: str) -> Pair | Array:
    return FUNCTIONS[name](*map(Pair, parts[::2], parts[1::2]))


def _as_real(a: Pair) -> Array:
    """Each element becomes the 2 by 2 block that multiplies a pair as it does."""
    rows = (jnp.stack(row, -1) for row in ((a.re, -a.im), (a.im, a.re)))
    return jnp.stack(list(rows), -3).reshape(*a.re.shape[:-2], *(2 * n for n in a.re.shape[-2:]))


def _transposed(a: Pair, conjugates: bool = False) -> Pair:
    return Pair(a.re.mT, -a.im.mT if conjugates else a.im.mT)


def cholesky(re: Array, im: Array, lower: bool) -> Pair:
    """The factor of the real form is the real form of the factor."""
    flip = functools.partial(_transposed, conjugates=True) if not lower else lambda a: a
    a = flip(Pair(re, im))
    real = _as_real(Pair(a.re, jnp.tril(a.im, -1)))
    factor = lax.linalg.cholesky(real, symmetrize_input=False)
    return flip(Pair(factor[..., ::2, ::2], jnp.tril(factor[..., 1::2, ::2], -1)))


def triangular_solve(
    *parts: Array, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Pair:
    """With ones on its diagonal, the real form of a triangle is a triangle."""
    a, b = Pair(*parts[:2]), Pair(*parts[2:])
    if transpose_a != "NO_TRANSPOSE":
        a, lower = _transposed(a, conjugates=transpose_a == "ADJOINT"), not lower
    if not left_side:
        a, b, lower = _transposed(a), _transposed(b), not lower
    diagonal = a.map(lambda part: jnp.diagonal(part, 0, -2, -1)[..., None])
    a = a if unit_diagonal else divide(a, _transposed(diagonal))
    a = a.map(jnp.tril, -1) if lower else a.map(jnp.triu, 1)
    rows = jnp.stack(b, -2).reshape(*b.re.shape[:-2], -1, b.re.shape[-1])
    rows = lax.linalg.triangular_solve(
        _as_real(a), rows, left_side=True, lower=lower, unit_diagonal=True
    )
    x = Pair(rows[..., ::2, :], rows[..., 1::2, :])
    x = x if unit_diagonal else divide(x, diagonal)
    return x if left_side else _transposed(x)
