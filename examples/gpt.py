"""A GPT, in Flax, learns a sentence by heart, then writes it with a cache of keys and values."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import training

TEXT = "the quick brown fox jumps over the lazy dog. "


class GPT(nn.Module):
    """With ``decode`` it takes one token at a time, and keeps the earlier ones in its cache."""

    dtype: Any = "float32"
    layers: int = 2
    width: int = 32
    heads: int = 4
    length: int = 32
    vocabulary: int = 128

    @nn.compact
    def __call__(self, tokens: jax.Array, start: Any = 0, decode: bool = False) -> jax.Array:
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, dtype=self.dtype)
        embed = nn.Embed(self.vocabulary, self.width, dtype=self.dtype)
        places = nn.Embed(self.length, self.width, dtype=self.dtype)
        x = embed(tokens) + places(start + jnp.arange(tokens.shape[1]))
        mask = None if decode else nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            attend = nn.MultiHeadAttention(self.heads, dtype=self.dtype, decode=decode)
            x += attend(norm()(x), mask=mask)
            x += dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x))))
        return embed.attend(norm()(x)).astype(jnp.float32)

    def empty_cache(self, batch: int) -> Any:
        tokens = jnp.zeros((batch, self.length), jnp.int32)
        shapes = jax.eval_shape(lambda: self.init(jax.random.key(0), tokens, decode=True))
        return jax.tree.map(jnp.zeros_like, shapes["cache"])


def encode(text: str) -> np.ndarray:
    return np.array(list(text.encode()), np.int32)


def next_token_loss(model: Any, params: Any, statistics: None, tokens: jax.Array) -> Any:
    logits = model.apply(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(), None


def make_task(dtype: Any) -> training.Task:
    model = GPT(dtype)
    tokens = np.stack([encode(TEXT * 2)[4 * i :][: model.length + 1] for i in range(8)])
    params = jax.jit(model.init)(jax.random.key(0), tokens[:, :-1])
    return training.Task(functools.partial(next_token_loss, model), params, tokens)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    model: GPT, params: Any, cache: Any, token: jax.Array, position: Any, key: jax.Array
) -> tuple[Any, jax.Array]:
    """Draws the next token from the five most likely. The cache is donated, so it is not copied."""
    variables = params | {"cache": cache}
    logits, changed = model.apply(variables, token[:, None], position, True, mutable="cache")
    scores, candidates = jax.lax.top_k(logits[:, 0], 5)
    choice = jax.random.categorical(jax.random.fold_in(key, position), scores / 0.2)
    return changed["cache"], jnp.take_along_axis(candidates, choice[:, None], 1)[:, 0]


def write(model: GPT, params: Any, prompt: str) -> str:
    cache, key, tokens = model.empty_cache(1), jax.random.key(1), list(encode(prompt)[:, None])
    for position in range(model.length):
        cache, token = decode(model, params, cache, tokens[position], position, key)
        if position + 1 == len(tokens):
            tokens.append(token)
    return bytes(np.concatenate(tokens).tolist()).decode()


if __name__ == "__main__":
    dtype, state = training.main(make_task)
    print(write(GPT(dtype), state.params, "the q"))
