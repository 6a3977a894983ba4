"""The fused layers of a transformer."""

from __future__ import annotations

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.registry import register
from jax_aclnn._families.attention import Attention
from jax_aclnn._families.gated import SwiGlu
from jax_aclnn._families.norm import LayerNorm, RmsNorm
from jax_aclnn._families.rotary import Rotary
from jax_aclnn._kernels import catalogue

LAYER_NORM = LayerNorm(
    "layer_norm",
    catalogue.LAYER_NORM,
    catalogue.LAYER_NORM_BACKWARD,
    eps=1e-5,
)


@register(LAYER_NORM)
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: ArrayLike = 1e-5,
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axis.

    Args:
        x: The result has its shape and dtype.
        weight: A vector as long as the last axis. It may be float32 beside a half-precision `x`.
        bias: Another such vector.
        eps: Keeps a constant row finite. If it is traced, no kernel runs.

    Examples:
        >>> print(jax_aclnn.layer_norm(jnp.array([1.0, 5.0]), eps=0))
        [-1.  1.]
    """
    return LAYER_NORM(x, weight, bias, eps)


RMS_NORM = RmsNorm(
    "rms_norm",
    catalogue.RMS_NORM,
    catalogue.RMS_NORM_BACKWARD,
    eps=1e-6,
)


@register(RMS_NORM)
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, eps: ArrayLike = 1e-6) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis.

    The arguments are those of `layer_norm`.

    Examples:
        >>> print(jax_aclnn.rms_norm(jnp.array([2.0, -2.0]), jnp.array([1.0, 3.0]), eps=0))
        [ 1. -3.]
    """
    return RMS_NORM(x, weight, eps)


SWIGLU = SwiGlu(
    "swiglu",
    catalogue.SWIGLU,
    catalogue.SWIGLU_BACKWARD,
)


@register(SWIGLU)
def swiglu(x: ArrayLike, axis: int = -1) -> Array:
    """`silu(a) * b`, where `a` is the first half of `x` along `axis` and `b` the second.

    Examples:
        >>> print(jax_aclnn.swiglu(jnp.array([0.0, 100.0, 5.0, 2.0])))
        [  0. 200.]
    """
    return SWIGLU(x, axis)


ROTARY_EMBEDDING = Rotary(
    "rotary_embedding",
    catalogue.ROTARY_EMBEDDING,
    catalogue.ROTARY_EMBEDDING_BACKWARD,
)


@register(ROTARY_EMBEDDING)
def rotary_embedding(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, interleaved: bool = False
) -> Array:
    """`x * cos + turn(x) * sin`, where `turn` makes `(-b, a)` of each pair `(a, b)` in a head.

    Args:
        x: Of shape `(batch, length, heads, size)`, with an even size. The result has its dtype.
        cos: Of shape `(length, size)` or `(batch, length, size)`, or with four axes that broadcast
            to `x`. A last axis of `size // 2` has one value for each pair.
        sin: Of the same shape.
        interleaved: Whether neighbours form the pairs, as in GPT-J. Otherwise element `i` pairs
            with `i + size // 2`, as in Llama's Hugging Face form.

    Examples:
        >>> x, cos, sin = jnp.arange(1.0, 5.0).reshape(1, 1, 1, 4), jnp.zeros(4), jnp.ones(4)
        >>> print(jax_aclnn.rotary_embedding(x, cos, sin).ravel())
        [-3. -4.  1.  2.]
    """
    return ROTARY_EMBEDDING(x, cos, sin, interleaved)


DOT_PRODUCT_ATTENTION = Attention(
    "dot_product_attention",
    catalogue.FLASH_ATTENTION,
    catalogue.FLASH_ATTENTION_BACKWARD,
)


@register(DOT_PRODUCT_ATTENTION)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Array:
    """`softmax(scale * query @ key.T + bias) @ value`, as `jax.nn.dot_product_attention`.

    On the kernels it is flash attention, which stores no scores. Without a `bias` or a `mask` it
    then needs no array of queries by keys at all.

    Args:
        query: Of shape `(batch, queries, heads, size)`. Any number of axes may stand for `batch`.
        key: Of shape `(batch, keys, key_heads, size)`. With fewer heads than `query` has,
            neighbouring query heads share one.
        value: Of the shape of `key`.
        bias: Floats that broadcast to `(batch, heads, queries, keys)`. Where it is `-inf` for all
            of a query's keys, the result is finite. If its dtype is not that of `query`, the
            kernels run in float32.
        mask: Booleans that broadcast to the same shape, true where a query may attend. A query
            that may attend nowhere gets the mean of all values.
        is_causal: Whether query `i` is also limited to the keys up to `i`.
        scale: By default `1 / sqrt(size)`. If it is traced, no kernel runs.
        local_window_size: `(left, right)` also limits query `i` to the keys from `i - left` to
            `i + right`. One integer stands for both.

    Examples:
        >>> x, value = jnp.zeros((1, 2, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> print(jax_aclnn.dot_product_attention(x, x, value, is_causal=True).ravel())
        [2. 3.]
    """
    if scale is None:
        size = (1, *getattr(query, "shape", ()))[-1]
        scale = max(size, 1) ** -0.5
    return DOT_PRODUCT_ATTENTION(query, key, value, mask, bias, is_causal, scale, local_window_size)
