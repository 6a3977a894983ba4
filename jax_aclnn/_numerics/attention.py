"""Scaled dot-product attention in float32, with memory linear in the length."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.rounding import to_float32

# What `jax.nn.dot_product_attention` gives a masked score. It is finite, so no row becomes NaN.
_MASKED = -0.7 * float(np.finfo(np.float32).max)
# With more scores than this for one head, the queries are taken a block at a time.
MOST_SCORES = 2**20
# Causal queries are split into bands, and each band reads only the keys up to its own end.
MOST_BANDS, LEAST_BAND = 8, 64

Results = tuple[Array, ...]


def attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    is_causal: bool,
    scale: Array | float,
) -> Results:
    """The result, and each query's highest score and sum of weights, as ``(..., length, heads)``.

    ``mask`` has the rank of ``query``, with the axes ``(..., heads, queries, keys)``.
    """
    # With a mask a query may see nothing, and then it averages the later values too.
    has_bands = is_causal and mask is None and is_large_on_cpu(query) and is_large_on_cpu(key)
    # Heads first, as the products need them. Otherwise XLA would transpose the scores.
    query, key, value = (to_float32(x).swapaxes(-2, -3) for x in (query, key, value))
    queries, keys = query.shape[-2], key.shape[-2]
    # The values are summed before the weights are normalised. At this scale no sum overflows.
    headroom = 2.0 ** (keys.bit_length() if isinstance(keys, int) else 20)
    value = value * (1 / headroom)
    count = min(max(queries // LEAST_BAND, 1), MOST_BANDS) if has_bands else 1
    bands = []
    for start, end in itertools.pairwise(queries * i // count for i in range(count + 1)):
        seen = [x[..., :end, :] if has_bands else x for x in (key, value)]
        block = functools.partial(_attend_block, *seen, is_causal=is_causal, scale=scale)
        band = lax.slice_in_dim(query, start, end, axis=-2)
        bands.append(_in_blocks(block, band, start, mask, seen[0].shape[-2]))
    result, peak, mass = (jnp.concatenate(parts, -2) for parts in zip(*bands, strict=True))
    result = result / mass * headroom if keys != 0 else result
    return result.swapaxes(-2, -3), peak.squeeze(-1).mT, mass.squeeze(-1).mT


def _in_blocks(
    block: functools.partial[Results], query: Array, first: int, mask: Array | None, keys: int
) -> Results:
    """``block(query, first, mask)``, where ``first`` is the position of the first query."""
    queries = query.shape[-2]
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys <= MOST_SCORES:
        return block(query, first, mask)
    count = math.ceil(queries / max(1, MOST_SCORES // keys))
    rows = math.ceil(queries / count)

    # The gradient computes a block's scores again, so memory stays linear in the length.
    @jax.checkpoint
    def starting_at(start: Array) -> Results:
        cut = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=rows, axis=-2
        )
        own_mask = mask if mask is None or mask.shape[-2] == 1 else cut(mask)
        return block(cut(query), first + start, own_mask)

    def joined(blocks: Array) -> Array:
        whole = lax.collapse(jnp.moveaxis(blocks[:-1], 0, -3), -3, -1)
        return jnp.concatenate([whole, blocks[-1, ..., count * rows - queries :, :]], -2)

    # The last block overlaps the one before it, so that all have one shape.
    starts = jnp.minimum(jnp.arange(count) * rows, queries - rows)
    return tuple(map(joined, lax.map(starting_at, starts)))


def _attend_block(
    key: Array,
    value: Array,
    query: Array,
    first: Array | int,
    mask: Array | None,
    *,
    is_causal: bool,
    scale: Array | float,
) -> Results:
    """The weighted sum of the values, the highest score and the sum of the weights."""
    *batch, heads, queries, size = query.shape
    key_heads, keys = key.shape[-3:-1]
    grouped = *batch, key_heads, heads // max(key_heads, 1) * queries  # neighbours share a key head
    scores = jnp.einsum("...qd,...kd->...qk", query.reshape(*grouped, size) * scale, key)
    scores = scores.reshape(*batch, heads, queries, keys)
    if is_causal:
        scores = jnp.where(
            jnp.arange(keys) <= first + jnp.arange(queries)[:, None], scores, _MASKED
        )
    if mask is not None:
        scores = jnp.where(mask, scores, _MASKED)
    peak = lax.stop_gradient(scores).max(-1, initial=_MASKED, keepdims=True)
    terms = jnp.exp(scores - peak)
    weighted = terms.reshape(*grouped, keys) @ value
    return weighted.reshape(query.shape), peak, terms.sum(-1, keepdims=True)
