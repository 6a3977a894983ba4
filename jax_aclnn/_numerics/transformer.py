"""The norms, SwiGLU and rotary embedding. They take their arrays as given, and give float32."""

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.derivatives import slopes_first
from jax_aclnn._numerics.rounding import to_float32
from jax_aclnn._numerics.special import silu


def normalise(x: Array, eps: Array | float, is_centred: bool) -> tuple[Array, Array, Array]:
    """Along the last axis. Also gives the mean that was subtracted, and the factor."""
    x = to_float32(x)
    mean = x.mean(-1, keepdims=True)
    deviations = x - mean if is_centred else x
    factor = lax.rsqrt((deviations * deviations).mean(-1, keepdims=True) + eps)
    return deviations * factor, mean, factor


def normalise_vjp(x: Array, cotangent: Array, eps: Array | float, is_centred: bool) -> Array:
    """From float32 arrays, in so few steps that XLA's library takes a row through all of them."""
    _, mean, factor = normalise(x, eps, is_centred)
    deviations = x - mean if is_centred else x
    along = (cotangent * deviations).mean(-1, keepdims=True) * factor * factor
    cotangent = cotangent - cotangent.mean(-1, keepdims=True) if is_centred else cotangent
    return (cotangent - deviations * along) * factor


def swiglu(x: Array, axis: int) -> Array:
    gate, value = map(to_float32, jnp.split(x, 2, axis))
    return slopes_first(lambda gate, value: silu(gate) * value)(gate, value)


def rotate(x: Array, cos: Array, sin: Array, is_interleaved: bool) -> Array:
    """Turns each pair of the last axis: neighbours, or else partners in the two halves."""
    x, pair_axis = to_float32(x), -1 if is_interleaved else -2
    half = x.shape[-1] // 2
    pairs = x.reshape(*x.shape[:-1], *((half, 2) if is_interleaved else (2, half)))
    first, second = jnp.split(pairs, 2, pair_axis)
    quarter_turn = jnp.concatenate([-second, first], pair_axis).reshape(x.shape)
    return x * to_float32(cos) + quarter_turn * to_float32(sin)
