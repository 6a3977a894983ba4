"""What each foreach operator does to one float32 member of each of its lists.

``abs``, ``neg``, ``sign`` and ``sqrt`` take half precision as it is.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics import exponential, gaussian, special, trigonometric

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
log10 = jnp.log10
log1p = jnp.log1p
log2 = jnp.log2
neg = jnp.negative
reciprocal = jnp.reciprocal
sigmoid = special.sigmoid
sign = jnp.sign
sin = trigonometric.sin
sinh = exponential.sinh
sqrt = special.sqrt
tan = trigonometric.tan
tanh = special.tanh

add_scalar = jnp.add
sub_scalar = jnp.subtract
mul = jnp.multiply
div = jnp.divide


def add(x: Array, y: Array, alpha: Array) -> Array:
    return x + alpha * y


def sub(x: Array, y: Array, alpha: Array) -> Array:
    return x - alpha * y


def addcmul(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * (a * b)


def addcdiv(x: Array, a: Array, b: Array, value: Array) -> Array:
    return x + value * (a / b)


def lerp(start: Array, end: Array, weight: Array) -> Array:
    """From the nearer end, so that both ends come out exactly."""
    is_early = jnp.abs(weight) < 0.5
    return jnp.where(is_early, start, end) + jnp.where(is_early, weight, weight - 1) * (end - start)
