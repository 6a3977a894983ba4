"""The formulas of a transformer's layers. They take their arrays as given, and give float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.rounding import to_float32
from jax_aclnn._numerics.special import silu

# What `jax.nn.dot_product_attention` gives a masked score. It is finite, so no row becomes NaN.
_MASKED = -0.7 * float(np.finfo(np.float32).max)
# With more scores than this for one head, the queries are taken a block at a time.
MOST_SCORES = 2**20


def normalise(x: Array, eps: Array | float, is_centred: bool) -> tuple[Array, Array, Array]:
    """Along the last axis. Also gives the mean that was subtracted, and the factor."""
    x = to_float32(x)
    mean = x.mean(-1, keepdims=True)
    deviations = x - mean if is_centred else x
    factor = lax.rsqrt((deviations * deviations).mean(-1, keepdims=True) + eps)
    return deviations * factor, mean, factor


def swiglu(x: Array, axis: int) -> Array:
    gate, value = map(to_float32, jnp.split(x, 2, axis))
    return silu(gate) * value


def rotate(x: Array, cos: Array, sin: Array, is_interleaved: bool) -> Array:
    """Turns each pair of the last axis: neighbours, or else partners in the two halves."""
    x, pair_axis = to_float32(x), -1 if is_interleaved else -2
    half = x.shape[-1] // 2
    pairs = x.reshape(*x.shape[:-1], *((half, 2) if is_interleaved else (2, half)))
    first, second = jnp.split(pairs, 2, pair_axis)
    quarter_turn = jnp.concatenate([-second, first], pair_axis).reshape(x.shape)
    return x * to_float32(cos) + quarter_turn * to_float32(sin)


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    is_causal: bool,
    scale: Array | float,
) -> tuple[Array, Array, Array]:
    """The result, and each query's highest score and sum of weights, as ``(..., length, heads)``.

    ``mask`` has the rank of ``query``, with the axes ``(..., heads, queries, keys)``.
    """
    queries, keys = query.shape[-3], key.shape[-3]
    query, key, value = map(to_float32, (query, key, value))
    whole = functools.partial(_attend_block, key=key, value=value, is_causal=is_causal, scale=scale)
    is_static = isinstance(queries, int) and isinstance(keys, int)
    if not is_static or queries * keys <= MOST_SCORES:
        return whole(query, jnp.arange(queries), mask)

    # The gradient computes a block's scores again, so memory stays linear in the length.
    @jax.checkpoint
    def one_query(position: Array) -> tuple[Array, ...]:
        row = mask
        if mask is not None and mask.shape[-2] > 1:
            row = lax.dynamic_slice_in_dim(mask, position, 1, -2)
        return whole(lax.dynamic_slice_in_dim(query, position, 1, -3), position[None], row)

    parts = lax.map(one_query, jnp.arange(queries), batch_size=max(1, MOST_SCORES // keys))
    axis = query.ndim - 3
    result, peak, mass = (jnp.moveaxis(part.squeeze(axis + 1), 0, axis) for part in parts)
    return result, peak, mass


def _attend_block(
    query: Array,
    positions: Array,
    mask: Array | None,
    *,
    key: Array,
    value: Array,
    is_causal: bool,
    scale: Array | float,
) -> tuple[Array, Array, Array]:
    """Neighbouring query heads share a key head."""
    *batch, queries, heads, size = query.shape
    keys, key_heads = key.shape[-3:-1]
    groups = key_heads, heads // max(key_heads, 1)
    scores = jnp.einsum(
        "...qkgd,...skd->...kgqs", query.reshape(*batch, queries, *groups, size), key
    )
    scores = scores.reshape(*batch, heads, queries, keys) * scale
    if is_causal:
        scores = jnp.where(jnp.arange(keys) <= positions[:, None], scores, _MASKED)
    if mask is not None:
        scores = jnp.where(mask, scores, _MASKED)
    peak = lax.stop_gradient(scores).max(-1, initial=_MASKED, keepdims=True)
    terms = jnp.exp(scores - peak)
    mass = terms.sum(-1, keepdims=True)
    weights = (terms / mass).reshape(*batch, *groups, queries, keys)
    result = jnp.einsum("...kgqs,...skd->...qkgd", weights, value).reshape(query.shape)
    return result, peak.squeeze(-1).mT, mass.squeeze(-1).mT
