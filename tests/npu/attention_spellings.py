"""Attention as libraries write it. Each takes `(batch, length, heads, size)` arrays, and a mask."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

F32 = jnp.float32


def repeated(q, *others):
    return [jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in others]


def jax_nn(q, k, v, mask):
    return jax.nn.dot_product_attention(q, k, v, mask=mask)


def flax_linen(q, k, v, mask):
    return nn.dot_product_attention(q, *repeated(q, k, v), mask=mask)


def flax_with_float32_softmax(q, k, v, mask):
    y = nn.dot_product_attention(q, *repeated(q, k, v), mask=mask, force_fp32_for_softmax=True)
    return y.astype(q.dtype)


def equinox(q, k, v, mask):
    def of_head(q, k, v, mask):
        return eqx.nn._attention.dot_product_attention(q, k, v, mask)

    def of_example(q, k, v, mask):
        return jax.vmap(lambda *head: of_head(*head, mask), 1, 1)(q, k, v)

    masks = None if mask is None else jnp.broadcast_to(mask[:, 0], (len(q), *mask.shape[2:]))
    return jax.vmap(of_example)(q, *repeated(q, k, v), masks)


def transformers(q, k, v, mask):
    """The mask becomes a bias."""
    k, v = repeated(q, k, v)
    bias = None
    if mask is not None:
        lowest = jnp.full(mask.shape, jnp.finfo(q.dtype).min).astype(q.dtype)
        bias = lax.select(mask > 0, jnp.full(mask.shape, 0.0).astype(q.dtype), lowest)
    weights = nn.dot_product_attention_weights(q, k, bias=bias, dtype=q.dtype)
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def divided_last(q, k, v, mask):
    """As MaxText: the maximum has a gradient, and the sum divides the second product."""
    (b, t, n, d), (s, kv) = q.shape, k.shape[1:3]
    scores = jnp.einsum("btkgd,bskd->bkgts", (q * d**-0.5).reshape(b, t, kv, -1, d), k).astype(F32)
    if mask is not None:
        lowest = -0.7 * float(jnp.finfo(F32).max)
        scores = jnp.where(jnp.where(mask[:, None], 0.0, lowest) >= lowest / 2, scores, lowest)
    scores = scores.reshape(b, n, t, s)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = powers.sum(-1, keepdims=True).transpose(0, 2, 1, 3)
    y = jnp.einsum("bkgts,bskd->btkgd", powers.reshape(b, kv, -1, t, s), v)
    return (y.reshape(b, t, n, -1) / total).astype(q.dtype)


def heads_first(q, k, v, mask):
    """As jax-llm-examples."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    (b, n, t, d), (kv, s) = q.shape, k.shape[1:3]
    scores = jnp.einsum("bhgtd,bhsd->bhgts", q.reshape(b, kv, -1, t, d), k) * d**-0.5
    scores = scores.reshape(b, n, t, s)
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30 if q.dtype != jnp.float16 else -jnp.inf)
    weights = jax.nn.softmax(scores.astype(F32)).reshape(b, kv, -1, t, s)
    y = jnp.einsum("bhgts,bhsd->bhgtd", weights, v).astype(q.dtype)
    return y.reshape(b, n, t, -1).swapaxes(1, 2)


def with_matmul(q, k, v, mask, hide=lambda scores, mask: jnp.where(mask, scores, -jnp.inf)):
    """As nanoGPT."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, *repeated(q, k, v)))
    scores = q @ k.mT / jnp.sqrt(q.shape[-1]).astype(q.dtype)
    return (jax.nn.softmax(scores if mask is None else hide(scores, mask)) @ v).swapaxes(1, 2)


def adding_infinity(q, k, v, mask):
    return with_matmul(
        q, k, v, mask, lambda x, mask: x + jnp.where(mask, 0, -jnp.inf).astype(x.dtype)
    )


def masked_softmax(q, k, v, mask):
    """With the keys before the queries."""
    k, v = repeated(q, k, v)
    scores = jnp.einsum("bsnd,btnd->snbt", k * 0.25, q)
    where = None if mask is None else mask.transpose(3, 1, 0, 2)
    return jnp.einsum("bsnd,snbt->btnd", v, jax.nn.softmax(scores, 0, where))


SPELLINGS = [
    jax_nn,
    flax_linen,
    flax_with_float32_softmax,
    equinox,
    transformers,
    divided_last,
    heads_first,
    with_matmul,
    adding_infinity,
    masked_softmax,
]
