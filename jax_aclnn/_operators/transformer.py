"""The fused layers of a transformer."""

from __future__ import annotations

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.registry import register
from jax_aclnn._families.attention import Attention
from jax_aclnn._families.gated import SwiGlu
from jax_aclnn._families.norm import LayerNorm, RmsNorm
from jax_aclnn._families.rotary import Rotary
from jax_aclnn._kernels.kernel import CHIPS, Kernel
from jax_aclnn._kernels.shorthand import chips_except

LAYER_NORM = LayerNorm(
    "layer_norm",
    Kernel(
        "aclnnLayerNorm",
        """aclTensor* input, aclIntArray* normalizedShape, aclTensor* weight, aclTensor* bias,
        double eps, out aclTensor* out, out aclTensor* mean, out aclTensor* rstd""",
        " ".join(chip for chip in CHIPS if chip != "310P"),
    ),
    Kernel(
        "aclnnLayerNormBackward",
        """aclTensor* gradOut, aclTensor* input, aclIntArray* normalizedShape, aclTensor* mean,
        aclTensor* rstd, aclTensor* weight, aclTensor* bias, aclBoolArray* outputMask,
        out aclTensor* gradInput, out aclTensor* gradWeight, out aclTensor* gradBias""",
        chips_except(),
    ),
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
    Kernel(
        "aclnnRmsNorm",
        "aclTensor* x, aclTensor* gamma, double epsilon, out aclTensor* y, out aclTensor* rstd",
        chips_except("910"),
    ),
    Kernel(
        "aclnnRmsNormGrad",
        """aclTensor* dy, aclTensor* x, aclTensor* rstd, aclTensor* gamma, out aclTensor* dx,
        out aclTensor* dgamma""",
        chips_except("910"),
    ),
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
    Kernel("aclnnSwiGlu", "aclTensor* x, int64_t dim, out aclTensor* out", chips_except("910")),
    Kernel(
        "aclnnSwiGluGrad",
        "aclTensor* yGrad, aclTensor* x, int64_t dim, out aclTensor* out",
        chips_except("910"),
    ),
)


@register(SWIGLU)
def swiglu(x: ArrayLike, axis: int = -1) -> Array:
    """`silu(a) * b`, where `a` is the first half of `x` along `axis` and `b` the second.

    Examples:
        >>> print(jax_aclnn.swiglu(jnp.array([0.0, 100.0, 5.0, 2.0])))
        [  0. 200.]
    """
    return SWIGLU(x, axis)


_TABLES = "aclTensor* cos, aclTensor* sin"
ROTARY_EMBEDDING = Rotary(
    "rotary_embedding",
    Kernel(
        "aclnnRotaryPositionEmbedding",
        f"aclTensor* x, {_TABLES}, int64_t mode, out aclTensor* out",
        chips_except("910"),
    ),
    Kernel(
        "aclnnRotaryPositionEmbeddingGrad",
        f"""aclTensor* dy, {_TABLES}, aclTensor* x = null, int64_t mode, out aclTensor* dx,
        out aclTensor* dcos, out aclTensor* dsin""",
        chips_except("910 310P"),
    ),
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


_INPUTS = "aclTensor* query, aclTensor* key, aclTensor* value"
_MASKS = """aclTensor* bias = null, aclTensor* dropMask = null, aclTensor* paddingMask = null,
    aclTensor* mask"""
# No band limits the keys, and with an innerPrecise of 2 a query that sees nothing gives zeros.
_OPTIONS = """aclIntArray* prefix = null, double scale, double keepProb = 1,
    int64_t preTokens = 2147483647, int64_t nextTokens = 2147483647, int64_t heads,
    char* layout = "BSND", int64_t innerPrecise = 2, int64_t sparseMode"""
DOT_PRODUCT_ATTENTION = Attention(
    "dot_product_attention",
    Kernel(
        "aclnnFlashAttentionScore",
        f"""{_INPUTS}, {_MASKS}, {_OPTIONS}, out aclTensor* max, out aclTensor* sum,
        out aclTensor* softmax = null, out aclTensor* out""",
        "A2 A3",
    ),
    Kernel(
        "aclnnFlashAttentionScoreGrad",
        f"""{_INPUTS}, aclTensor* dy, {_MASKS}, aclTensor* max, aclTensor* sum,
        aclTensor* softmax = null, aclTensor* result, {_OPTIONS}, out aclTensor* dq,
        out aclTensor* dk, out aclTensor* dv, out aclTensor* dBias = null""",
        "A2 A3",
    ),
)


@register(DOT_PRODUCT_ATTENTION)
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
) -> Array:
    """`softmax(scale * query @ key.T) @ value` for each head, as `jax.nn.dot_product_attention`.

    On the kernels it is flash attention, which stores no scores. Without a `mask` it then needs no
    array of queries by keys at all.

    Args:
        query: Of shape `(batch, queries, heads, size)`. Any number of axes may stand for `batch`.
        key: Of shape `(batch, keys, key_heads, size)`. With fewer heads than `query` has,
            neighbouring query heads share one.
        value: Of the shape of `key`.
        mask: Booleans that broadcast to `(batch, heads, queries, keys)`, true where a query may
            attend. A query that may attend nowhere gets the mean of all values.
        is_causal: Whether query `i` is also limited to the keys up to `i`.
        scale: By default `1 / sqrt(size)`. If it is traced, no kernel runs.

    Examples:
        >>> x, value = jnp.zeros((1, 2, 1, 1)), jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
        >>> print(jax_aclnn.dot_product_attention(x, x, value, is_causal=True).ravel())
        [2. 3.]
    """
    if scale is None:
        size = (1, *getattr(query, "shape", ()))[-1]
        scale = max(size, 1) ** -0.5
    return DOT_PRODUCT_ATTENTION(query, key, value, mask, is_causal, scale)
