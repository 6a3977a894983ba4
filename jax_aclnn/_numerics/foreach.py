"""What each foreach operator does to one float32 member of each of its lists.

``abs``, ``neg`` and ``sign`` take half precision as it is.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics import exponential, gaussian, special
from jax_aclnn._numerics.cpu import trigonometric
from jax_aclnn._numerics.cpu.fusion import end_of_loop
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.extremes import divide, is_out_of_range

abs = special.magnitude
acos = special.acos
asin = special.asin
atan = special.atan
cos = trigonometric.cos
cosh = exponential.cosh
erf = lax.erf
erfc = gaussian.erfc
exp = jnp.exp
expm1 = exponential.expm1
log = jnp.log
log10 = exponential.log10
log1p = jnp.log1p
log2 = exponential.log2
neg = jnp.negative
sigmoid = special.sigmoid
sign = jnp.sign
sin = trigonometric.sin
sinh = exponential.sinh
sqrt = jnp.sqrt
tan = trigonometric.tan
tanh = special.tanh

add_scalar = jnp.add
sub_scalar = jnp.subtract
mul = jnp.multiply
div = divide


def add(x: Array, y: Array, alpha: Array) -> Array:
    return x + alpha * y


def sub(x: Array, y: Array, alpha: Array) -> Array:
    return x - alpha * y


# The derivative shares no division with the value, which XLA would store in float32 for both.
@with_derivatives(lambda tangent, x: -end_of_loop(tangent / x) / x)
def reciprocal(x: Array) -> Array:
    return divide(jnp.ones_like(x), x)


@with_derivatives(
    lambda t, value, a, b: t * (a * b),
    lambda t, value, a, b: t * (value * b),
    lambda t, value, a, b: t * (value * a),
)
def _scaled_product(value: Array, a: Array, b: Array) -> Array:
    goes_first = is_out_of_range(a * b) & (b != 0)
    return jnp.where(goes_first, end_of_loop(value * a) * b, value * (a * b))


@with_derivatives(
    lambda t, value, a, b: t * divide(a, b),
    lambda t, value, a, b: t * divide(value, b),
    lambda t, value, a, b: t * -divide(end_of_loop(_scaled_quotient(value, a, b)), b),
)
def _scaled_quotient(value: Array, a: Array, b: Array) -> Array:
    """``value`` goes in first where it brings a quotient back that would be out of range."""
    is_small = jnp.abs(value) < 1
    larger, smaller = jnp.abs(jnp.where(is_small, a, b)), jnp.abs(jnp.where(is_small, b, a))
    goes_first = larger > smaller * 2.0**125
    return jnp.where(goes_first, 1, value) * divide(jnp.where(goes_first, value, 1) * a, b)


def addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + _scaled_product(value, a, b)


def addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + _scaled_quotient(value, a, b)


def lerp(start: Array, end: Array, weight: Array) -> Array:
    """From the nearer end, so that both ends come out exactly."""
    is_early = jnp.abs(weight) < 0.5
    scale = jnp.where(jnp.isinf(end - start), 0.5, 1)
    step = jnp.where(is_early, weight, weight - 1) * jnp.where(scale == 1, 1, 2)
    return jnp.where(is_early, start, end) + step * (scale * end - scale * start)


def _share(tangent: Array, is_beaten: Array, is_tied: Array) -> Array:
    return jnp.where(is_beaten, 0, jnp.where(is_tied, tangent / 2, tangent))


@with_derivatives(
    lambda t, x, y: _share(t, x < y, x == y), lambda t, x, y: _share(t, y < x, x == y)
)
def maximum(x: Array, y: Array) -> Array:
    return jnp.maximum(x, y)


@with_derivatives(
    lambda t, x, y: _share(t, x > y, x == y), lambda t, x, y: _share(t, y > x, x == y)
)
def minimum(x: Array, y: Array) -> Array:
    return jnp.minimum(x, y)


def _slope_of_power(x: Array, y: Array) -> Array:
    # Out here `y` is even and `y - 1` rounds to an even number, which loses the sign of `x`.
    loses_sign = ((y > 2.0**24) | (y <= -(2.0**24))) & jnp.signbit(x)
    return jnp.where(loses_sign, -y, y) * power(jnp.where((y == 0) & (x == 0), 1, x), y - 1)


# Both slopes are 0 where the power is constant, and would otherwise be 0 times infinity.
@with_derivatives(
    lambda t, x, y: t * _slope_of_power(x, y),
    lambda t, x, y: t * (power(x, y) * jnp.log(jnp.where((x == 0) & (y >= 0), 1, x))),
)
def power(x: Array, y: Array) -> Array:
    return lax.pow(x, y)
