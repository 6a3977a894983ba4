"""A Llama, written with jax_aclnn's fused operators, learns a sentence by heart."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import training
from gpt import TEXT, encode

import jax_aclnn

LAYERS, WIDTH, HEADS, KEY_HEADS, SIZE, HIDDEN, LENGTH, VOCABULARY = 2, 32, 4, 2, 8, 64, 32, 128


def _rms_norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def _rotary_embedding(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    (a, b), cos, sin = jnp.split(x, 2, -1), cos[:, None], sin[:, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _cross_entropy(logits: jax.Array, labels: jax.Array, axis: int) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits, axis), labels[..., None], axis).mean()


# The same operators in plain JAX, to compare with.
PLAIN = SimpleNamespace(
    rms_norm=_rms_norm,
    rotary_embedding=_rotary_embedding,
    dot_product_attention=jax.nn.dot_product_attention,
    swiglu=lambda x: jax.nn.silu(x[..., :HIDDEN]) * x[..., HIDDEN:],
    cross_entropy=_cross_entropy,
)


def initialise() -> dict[str, Any]:
    random = np.random.default_rng(0)

    def matrix(*shape: int) -> np.ndarray:
        return random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)

    def layer() -> dict[str, np.ndarray]:
        return {
            "norms": np.ones((2, WIDTH), np.float32),
            "qkv": matrix(WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE),
            "out": matrix(HEADS * SIZE, WIDTH),
            "up": matrix(WIDTH, 2 * HIDDEN),
            "down": matrix(HIDDEN, WIDTH),
        }

    ends = {"embed": matrix(VOCABULARY, WIDTH), "head": matrix(WIDTH, VOCABULARY)}
    return ends | {"layers": [layer() for _ in range(LAYERS)], "norm": np.ones(WIDTH, np.float32)}


def loss(ops: Any, dtype: Any, params: Any, statistics: None, tokens: jax.Array) -> Any:
    params = jax.tree.map(lambda x: x.astype(dtype), params)
    angles = np.outer(np.arange(LENGTH), 1e4 ** -(np.arange(0, SIZE, 2) / SIZE))
    cos, sin = (jnp.asarray(table, dtype) for table in (np.cos(angles), np.sin(angles)))
    x = params["embed"][tokens[:, :-1]]
    for layer in params["layers"]:
        heads = (ops.rms_norm(x, layer["norms"][0]) @ layer["qkv"]).reshape(*x.shape[:2], -1, SIZE)
        query, key, value = jnp.split(heads, [HEADS, HEADS + KEY_HEADS], 2)
        query, key = (ops.rotary_embedding(each, cos, sin) for each in (query, key))
        attended = ops.dot_product_attention(query, key, value, is_causal=True)
        x += attended.reshape(*x.shape[:2], -1) @ layer["out"]
        x += ops.swiglu(ops.rms_norm(x, layer["norms"][1]) @ layer["up"]) @ layer["down"]
    logits = ops.rms_norm(x, params["norm"]) @ params["head"]
    return ops.cross_entropy(logits.astype(jnp.float32), tokens[:, 1:], axis=-1), None


def make_task(dtype: Any, ops: Any = jax_aclnn) -> training.Task:
    tokens = np.stack([encode(TEXT * 2)[4 * i :][: LENGTH + 1] for i in range(8)])
    return training.Task(functools.partial(loss, ops, dtype), jax.device_put(initialise()), tokens)


if __name__ == "__main__":
    training.main(make_task)
