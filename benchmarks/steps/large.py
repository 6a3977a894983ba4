"""The models that people run, as shapes, each with the least that any implementation must do."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.steps.workloads import BATCH, GPT2_SMALL, Step, transformer

LLAMA_8B = transformer.Config()
# Four layers of Qwen3-30B-A3B.
EXPERTS = transformer.Config(4, 2048, 32, 4, 128, 768, 151936, experts=128)
SHARDS, DECODING_BATCH, CACHE_LENGTH, DROPOUT = 8, 32, 4096, 0.1


class Model(NamedTuple):
    """``peer`` names the same model in `torch_large`. Both it and ``build`` get ``options``.

    Attributes:
        build: Gives the step, and the matrix work that it cannot do without, for one device.
    """

    build: Callable[..., tuple[Step, int]]
    peer: str
    options: dict[str, Any]


def nbytes(tree: Any) -> int:
    """On one device."""
    leaves = jax.tree.leaves(tree)
    shapes = (x.sharding.shard_shape(x.shape) if x.sharding else x.shape for x in leaves)
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, leaves, strict=True))


def _forward_work(config: Any, tokens: int, keys: float, gates: int = 3) -> int:
    """Two operations for each weight that a token meets, and for its share of attention."""
    width, size = config.width, config.head_size
    mlp = gates * width * config.hidden * (config.chosen if config.experts else 1)
    layer = 2 * width * size * (config.heads + config.key_heads) + mlp + width * config.experts
    attention = 2 * config.heads * size * keys
    return int(2 * tokens * (config.layers * (layer + attention) + width * config.vocabulary))


def _training_work(config: Any, batch: int, length: int, gates: int = 3) -> int:
    """Nothing is computed twice, and a causal mask spares half of attention."""
    return 3 * _forward_work(config, batch * length, length / 2, gates)


def _parameters(config: Any, is_stacked: bool) -> Any:
    return jax.eval_shape(lambda: transformer.initialise(config, jax.random.key(0), is_stacked))


def training(config: Any, length: int, shards: int = 1, remat: bool = True) -> tuple[Step, int]:
    """Each device takes one sequence."""
    params = _parameters(config, is_stacked=remat)
    state = params, jax.eval_shape(transformer.OPTIMISER.init, params)
    rows = None
    if shards > 1:
        mesh = jax.sharding.AbstractMesh((shards,), ("fsdp",), (jax.sharding.AxisType.Auto,))
        rows = jax.NamedSharding(mesh, jax.P("fsdp"))
        state = jax.tree.map(lambda x: x.update(sharding=transformer.fully_sharded(mesh, x)), state)
    tokens = jax.ShapeDtypeStruct((shards, length + 1), jnp.int32, sharding=rows)
    step = Step(transformer.train_step, config._replace(batch_sharding=rows), (state, tokens))
    return step, _training_work(config, 1, length)


def decoding(config: Any, is_int8: bool) -> tuple[Step, int]:
    def arguments(params: Any) -> tuple[Any, ...]:
        caches = transformer.empty_caches(config, DECODING_BATCH, CACHE_LENGTH, is_int8)
        tokens = jnp.zeros((DECODING_BATCH, 1), jnp.int32)
        return transformer.for_decoding(config, params, is_int8), caches, tokens, jnp.int32(0)

    shapes = jax.eval_shape(arguments, _parameters(config, is_stacked=False))
    step = Step(transformer.decode, config, shapes, donated=1)
    return step, _forward_work(config, DECODING_BATCH, CACHE_LENGTH)


class _GPT2(nn.Module):
    """With dropout wherever the original has it, on the attention's weights too."""

    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        layers: tuple[Any, ...] = nn.Dense, nn.LayerNorm, nn.Embed, nn.MultiHeadAttention
        dense, norm, embedding, attention = (functools.partial(x, dtype="bfloat16") for x in layers)
        drop = nn.Dropout(DROPOUT, deterministic=False)
        embed, places = embedding(self.vocabulary, self.width), embedding(self.length, self.width)
        x = drop(embed(tokens) + places(jnp.arange(tokens.shape[1])))
        mask = nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            attend = attention(self.heads, dropout_rate=DROPOUT, deterministic=False)
            x += drop(attend(norm()(x), mask=mask))
            x += drop(dense(self.width)(nn.gelu(dense(4 * self.width)(norm()(x)))))
        return embed.attend(norm()(x)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _gpt2_step(model: _GPT2, state: Any, tokens: jax.Array, key: jax.Array) -> Any:
    def loss(params: Any) -> jax.Array:
        logits: Any = model.apply(params, tokens[:, :-1], rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(state[0])
    updates, moments = transformer.OPTIMISER.update(gradients, state[1], state[0])
    return (optax.apply_updates(state[0], updates), moments), value


def gpt2(layers: int, width: int, heads: int, length: int, vocabulary: int) -> tuple[Step, int]:
    def arguments() -> tuple[Any, ...]:
        key, tokens = jax.random.key(0), jnp.zeros((BATCH, length + 1), jnp.int32)
        params = model.init(key, tokens[:, :-1])
        return (params, transformer.OPTIMISER.init(params)), tokens, key

    model = _GPT2(layers, width, heads, length, vocabulary)
    config = transformer.Config(layers, width, heads, heads, width // heads, 4 * width, vocabulary)
    step = Step(_gpt2_step, model, jax.eval_shape(arguments))
    return step, _training_work(config, BATCH, length, gates=2)


def _training(config: Any, length: int, **options: Any) -> Model:
    return Model(training, "training", {"config": config, "length": length, **options})


MODELS = {
    "llama_8b_4096": _training(LLAMA_8B, 4096, shards=SHARDS),
    "llama_8b_8192": _training(LLAMA_8B, 8192, shards=SHARDS),
    "llama_4_layers": _training(LLAMA_8B._replace(layers=4), 8192, remat=False),
    "experts": _training(EXPERTS, 4096, remat=False),
    "gpt2_dropout": Model(gpt2, "gpt2", GPT2_SMALL),
    "decode_bfloat16": Model(decoding, "decoding", {"config": LLAMA_8B, "is_int8": False}),
    "decode_int8": Model(decoding, "decoding", {"config": LLAMA_8B, "is_int8": True}),
}
