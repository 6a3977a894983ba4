"""Scaled dot-product attention in float32, with memory linear in the length."""

import itertools
import math
from typing import Any, NamedTuple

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
# The most queries in a block that reads only the keys in their windows.
WINDOWED_BLOCK = 256
# A side of a window that hides nothing. Added to a position, it still fits 32 bits.
UNLIMITED = 2**30

Results = tuple[Array, ...]


class Window(NamedTuple):
    """Query ``i`` sees the keys from ``i - left`` to ``i + right``."""

    left: int = UNLIMITED
    right: int = UNLIMITED

    @property
    def is_limited(self) -> bool:
        return self != Window()

    def hides(self, queries: Any, keys: Any, offset: Array | int = 0) -> Array:
        """A matrix of booleans. The first query is ``offset`` positions after the first key."""
        rows = lax.broadcasted_iota(jnp.int32, (queries, 1), 0)
        columns = lax.broadcasted_iota(jnp.int32, (1, keys), 1)
        is_ahead = columns > _shifted(rows, offset + self.right)
        if self.left == UNLIMITED:
            return is_ahead
        return is_ahead | (columns < _shifted(rows, offset - self.left))

    def may_leave_a_query_empty(self, queries: Any, keys: Any) -> bool:
        if self.right < 0 or self.left + self.right < 0:
            return True
        surplus = queries - keys
        return self.left < UNLIMITED and not (isinstance(surplus, int) and surplus <= self.left)


def _shifted(positions: Array, shift: Array | int) -> Array:
    return positions if isinstance(shift, int) and shift == 0 else positions + shift


def least_bias(dtype: Any) -> float:
    """A lower bias counts as this one, so no row is NaN and no masked key outweighs another key."""
    return max(float(jnp.finfo(dtype).min), -(2.0**126))


class _Block(NamedTuple):
    """Some queries and keys, with the heads first. The last two broadcast to their scores."""

    query: Array
    key: Array
    value: Array
    offset: Array | int
    bias: Array | None
    mask: Array | None

    def of_queries(self, start: Array | int, count: int) -> "_Block":
        query, bias, mask = (_cut(x, start, count, -2) for x in (self.query, self.bias, self.mask))
        return self._replace(query=query, offset=self.offset + start, bias=bias, mask=mask)

    def of_keys(self, start: Array | int, count: int) -> "_Block":
        key, value = (_cut(x, start, count, -2) for x in (self.key, self.value))
        bias, mask = (_cut(x, start, count, -1) for x in (self.bias, self.mask))
        return _Block(self.query, key, value, self.offset - start, bias, mask)


def _cut(x: Any, start: Array | int, count: int, axis: int) -> Any:
    if x is None or x.shape[axis] in (1, count):
        return x
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + count, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, count, axis)


def attend(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    window: Window,
    scale: Array | float,
) -> Results:
    """The result, and each query's highest score and sum of weights, as ``(..., length, heads)``.

    ``bias`` and ``mask`` have the rank of ``query``, with the axes ``(..., heads, queries, keys)``.
    """
    queries, keys = query.shape[-3], key.shape[-3]
    # A query that sees nothing averages even the values outside its window.
    may_skip = mask is None and not window.may_leave_a_query_empty(queries, keys)
    is_large = is_large_on_cpu(query) and is_large_on_cpu(key)
    has_bands = may_skip and window.right < UNLIMITED and is_large
    # Heads first, as the products need them. Otherwise XLA would transpose the scores.
    query, key, value = (to_float32(x).swapaxes(-2, -3) for x in (query, key, value))
    # The values are summed before the weights are normalised. At this scale no sum overflows.
    headroom = 2.0 ** (keys.bit_length() if isinstance(keys, int) else 20)
    whole = _Block(query, key, value * (1 / headroom), 0, bias, mask)
    bands = _bands(whole, window) if has_bands else [whole]
    results = (_in_blocks(band, window, scale, may_skip) for band in bands)
    result, peak, mass = (jnp.concatenate(parts, -2) for parts in zip(*results, strict=True))
    result = result / mass * headroom if keys != 0 else result
    return result.swapaxes(-2, -3), peak.squeeze(-1).mT, mass.squeeze(-1).mT


def _bands(whole: _Block, window: Window) -> list[_Block]:
    queries, keys = whole.query.shape[-2], whole.key.shape[-2]
    count, bands = min(max(queries // LEAST_BAND, 1), MOST_BANDS), []
    for start, end in itertools.pairwise(queries * i // count for i in range(count + 1)):
        first, stop = max(start - window.left, 0), min(end + window.right, keys)
        bands.append(whole.of_queries(start, end - start).of_keys(first, stop - first))
    return bands


def _in_blocks(whole: _Block, window: Window, scale: Array | float, may_skip: bool) -> Results:
    queries, keys = whole.query.shape[-2], whole.key.shape[-2]
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys <= MOST_SCORES:
        return _attend_block(whole, window, scale)
    span = min(keys, window.left + window.right + WINDOWED_BLOCK) if may_skip else keys
    most_rows = min(max(1, MOST_SCORES // span), WINDOWED_BLOCK if span < keys else queries)
    count = math.ceil(queries / most_rows)
    rows = math.ceil(queries / count)
    # The last block overlaps the one before it, so that all have one shape.
    starts = jnp.minimum(jnp.arange(count) * rows, queries - rows)

    def stacked(x: Array) -> Array:
        head = x[..., : (count - 1) * rows, :].reshape(*x.shape[:-2], count - 1, rows, x.shape[-1])
        return jnp.moveaxis(jnp.concatenate([head, x[..., None, -rows:, :]], -3), -3, 0)

    def joined(blocks: Array) -> Array:
        head = lax.collapse(jnp.moveaxis(blocks[:-1], 0, -3), -3, -1)
        return jnp.concatenate([head, blocks[-1, ..., count * rows - queries :, :]], -2)

    # The gradient computes a block's scores again, so memory stays linear in the length.
    @jax.checkpoint
    def starting_at(start: Array, bias: Array | None) -> Results:
        block = (whole if bias is None else whole._replace(bias=bias)).of_queries(start, rows)
        if span < keys:
            block = block.of_keys(jnp.clip(block.offset - window.left, 0, keys - span), span)
        return _attend_block(block, window, scale)

    # Were the bias cut inside the loop, each step would add to the whole of its gradient.
    biases = None if whole.bias is None or whole.bias.shape[-2] == 1 else stacked(whole.bias)
    return tuple(map(joined, lax.map(lambda step: starting_at(*step), (starts, biases))))


def _attend_block(block: _Block, window: Window, scale: Array | float) -> Results:
    """The weighted sum of the values, the highest score and the sum of the weights."""
    query, key, value, offset, bias, mask = block
    *batch, heads, queries, size = query.shape
    key_heads, keys = key.shape[-3:-1]
    grouped = *batch, key_heads, heads // max(key_heads, 1) * queries  # neighbours share a key head
    scores = jnp.einsum("...qd,...kd->...qk", query.reshape(*grouped, size) * scale, key)
    scores = scores.reshape(*batch, heads, queries, keys)
    if bias is not None:
        least, bias = least_bias(bias.dtype), to_float32(bias)
        scores += jnp.where(bias < least, least, bias)
    if window.is_limited:
        scores = jnp.where(window.hides(queries, keys, offset), _MASKED, scores)
    if mask is not None:
        scores = jnp.where(mask, scores, _MASKED)
    peak = lax.stop_gradient(scores).max(-1, initial=_MASKED, keepdims=True)
    terms = jnp.exp(scores - peak)
    weighted = terms.reshape(*grouped, keys) @ value
    return weighted.reshape(query.shape), peak, terms.sum(-1, keepdims=True)
