"""What an attention becomes: our operator, and what makes it right for a query that sees no key."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._numerics.attention import least_bias
from jax_aclnn._operators.transformer import dot_product_attention


class Options(NamedTuple):
    """The arrays after query, key and value are a multiplier, a bias and a mask, where they exist.

    Attributes:
        window: How many keys a query sees before its own position, and how many after it.
        empty_rows: What a query that sees no key gets: the ``"mean"`` of the values, ``"zeros"`` or
            ``"nan"``.
        adds_mask: Whether the program adds its mask. Then even hidden scores have a gradient.
        bias_may_hide: Whether the bias may be as low as a mask's, or -inf. Then there is no mask.
    """

    scale: float
    window: tuple[int, int] | None
    has_multiplier: bool
    has_bias: bool
    has_mask: bool
    empty_rows: str
    adds_mask: bool
    bias_may_hide: bool


def attend(*arrays: Array, options: Options, is_differentiated: bool) -> Array:
    """If it is differentiated, it repeats the forward pass of `gradients`, and the two merge."""
    inputs, others = arrays[:3], _Others(arrays[3:], options)
    result = jax.vjp(others.attend, *inputs)[0] if is_differentiated else others.attend(*inputs)
    if options.empty_rows == "mean":
        return result
    return scale_empty_rows(others.is_empty(*inputs[:2]), result, options.empty_rows)


def scale_empty_rows(is_empty: Array, result: Array, empty_rows: str) -> Array:
    """Their weights are all 0 or all NaN. Even 0 passes on a value that is not finite."""
    weight = jnp.nan if empty_rows == "nan" else 0
    return result * jnp.where(is_empty, weight, jnp.ones((), result.dtype))


def gradients(cotangent: Array, *arrays: Array, options: Options) -> tuple[Array, ...]:
    (query, key, value), others = arrays[:3], _Others(arrays[3:], options)
    pull_back = jax.vjp(others.attend, query, key, value)[1]
    if options.empty_rows == "mean" and not options.adds_mask:
        return pull_back(cotangent)
    is_empty = others.is_empty(query, key)
    if options.empty_rows == "mean":
        of_even_weights = jax.vjp(lambda q, k: others.linearised(q, k, value), query, key)[1]
        more = of_even_weights(jnp.where(is_empty, cotangent, 0))
        of_query, of_key, of_value = pull_back(cotangent)
        return of_query + more[0], of_key + more[1], of_value
    of_query, of_key, of_value = pull_back(jnp.where(is_empty, 0, cotangent))
    if options.empty_rows == "zeros":
        return of_query, of_key, of_value
    # Weights of NaN spoil all that their head sums over the queries.
    by_head = jnp.broadcast_to(is_empty, (*query.shape[:3], 1)).any(1, keepdims=True)
    is_spoilt = by_head.reshape(len(key), 1, key.shape[2], -1).any(-1, keepdims=True)
    if options.adds_mask:
        of_query = jnp.where(is_empty, jnp.nan, of_query)
        of_key = jnp.where(is_spoilt, jnp.nan, of_key)
    return of_query, of_key, jnp.where(is_spoilt, jnp.nan, of_value)


class _Others:
    def __init__(self, arrays: tuple[Array, ...], options: Options) -> None:
        rest, self._options = iter(arrays), options
        flags = options.has_multiplier, options.has_bias, options.has_mask
        self._multiplier, self._bias, self._mask = (next(rest) if flag else None for flag in flags)

    def _multiplied(self, query: Array) -> Array:
        return query if self._multiplier is None else (query * self._multiplier).astype(query.dtype)

    def _kernel_bias(self) -> Array | None:
        """The operator takes all very low biases for one, so they are raised and kept in order."""
        if self._bias is None or not self._options.bias_may_hide:
            return self._bias
        knee = least_bias(self._bias.dtype) / 4
        return jnp.maximum(self._bias, knee + (self._bias - knee) / 8)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        # The operator has one size for all heads. Zeros change no score.
        size, window = max(key.shape[-1], value.shape[-1]), self._options.window
        is_causal = window == (query.shape[1] - 1, 0)
        padded_query, padded_key, padded_value = (
            jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])]) if x.shape[-1] < size else x
            for x in (self._multiplied(query), key, value)
        )
        result = dot_product_attention(
            padded_query,
            padded_key,
            padded_value,
            bias=self._kernel_bias(),
            mask=self._mask,
            scale=self._options.scale,
            is_causal=is_causal,
            local_window_size=None if is_causal else window,
        )
        return result[..., : value.shape[-1]]

    def is_empty(self, query: Array, key: Array) -> Array:
        """With the axes of the result."""
        visible = self._mask
        if visible is None:
            assert self._bias is not None
            visible = self._bias != -jnp.inf
        if window := self._options.window:
            keys, queries = (jnp.arange(x.shape[1], dtype="int32") for x in (key, query))
            distances = keys - queries[:, None]
            visible = visible & (-window[0] <= distances) & (distances <= window[1])
        return ~visible.any(-1).mT[..., None]

    def linearised(self, query: Array, key: Array, value: Array) -> Array:
        """How the result changes with the scores where all weights are equal, in linear time."""
        (batch, length, heads, size), dtype = query.shape, query.dtype
        deviations = (value - value.mean(1, jnp.float32, keepdims=True)) / key.shape[1]
        covariance = jnp.einsum("bskd,bske->bkde", key.astype(jnp.float32), deviations)
        grouped = self._multiplied(query).reshape(batch, length, key.shape[2], -1, size)
        change = jnp.einsum("btkgd,bkde->btkge", grouped.astype(jnp.float32), covariance)
        return (self._options.scale * change).reshape(batch, length, heads, -1).astype(dtype)
