"""The examples' steps, with shapes in place of arrays, so that no model is too large to count."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn

sys.path.append(str(Path(__file__).parents[2] / "examples"))
gpt, llama, lstm, resnet, training, transformer, unet = map(
    importlib.import_module, ("gpt", "llama", "lstm", "resnet", "training", "transformer", "unet")
)

THREE_LAYERS = {"layers": 3, "width": 32, "heads": 4, "length": 32, "vocabulary": 128}
GPT2_SMALL = {"layers": 12, "width": 768, "heads": 12, "length": 1024, "vocabulary": 50257}
_WARM_UP_STEPS = 3
BATCH, RESNET_WIDTH, LSTM_STEPS = 8, 64, 16


class Step(NamedTuple):
    """The first result of ``function(static, *arguments)`` replaces the ``donated`` one."""

    function: Any
    static: Any
    arguments: tuple[Any, ...]
    donated: int = 0

    def warm_call(self) -> Callable[[], Any]:
        """Runs it on the default device, on small numbers, and waits. The state moves on."""

        def fill(x: Any) -> Any:
            if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
                return jax.random.key(0)
            return jax.device_put(np.full(x.shape, 0.01).astype(x.dtype))

        arguments = list(jax.tree.map(fill, self.arguments))

        def call() -> None:
            arguments[self.donated], result = self.function(self.static, *arguments)
            result.block_until_ready()

        for _ in range(_WARM_UP_STEPS):
            call()
        return call


class Workload(NamedTuple):
    """A row of the table.

    ``peer`` names the same model in `torch_models`, which gets ``sizes``. A large one is counted,
    but never run on the emulator.
    """

    build: Callable[[], Step]
    peer: str
    sizes: dict[str, int]
    is_large: bool = False


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        return jax_aclnn.layer_norm(
            x, weight, self.param("bias", nn.initializers.zeros, weight.shape)
        )


class FusedGPT(nn.Module):
    """The example's GPT, with our layer norm and attention."""

    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens) + nn.Embed(self.length, self.width)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            heads = nn.DenseGeneral((3 * self.heads, self.width // self.heads))(LayerNorm()(x))
            attended = jax_aclnn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
            x += nn.DenseGeneral(self.width, (-2, -1))(attended)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(LayerNorm()(x))))
        return embed.attend(LayerNorm()(x))


def _fused_loss(model: Any, params: Any, statistics: None, tokens: jax.Array) -> Any:
    return jax_aclnn.cross_entropy(
        model.apply(params, tokens[:, :-1]), tokens[:, 1:], axis=-1
    ), None


def _parameters(model: Any) -> Any:
    tokens = np.zeros((1, model.length), np.int32)
    return jax.eval_shape(lambda: model.init(jax.random.key(0), tokens))


def _training_step(task: Any) -> Step:
    arrays = task.params, task.statistics
    state = jax.eval_shape(
        lambda p, s: training.start(task._replace(params=p, statistics=s)), *arrays
    )
    return Step(training.step, task.loss, (state, jax.eval_shape(lambda x: x, task.batch)))


def gpt_step(sizes: dict[str, Any], is_fused: bool = False) -> Step:
    model = (FusedGPT if is_fused else gpt.GPT)(**sizes)
    loss = functools.partial(_fused_loss if is_fused else gpt.next_token_loss, model)
    tokens = jax.ShapeDtypeStruct((BATCH, model.length + 1), jnp.int32)
    return _training_step(training.Task(loss, _parameters(model), tokens))


def _example_step(example: Any, *options: Any) -> Step:
    return _training_step(example.make_task("float32", *options))


def _decoding_step() -> Step:
    model = gpt.GPT(**THREE_LAYERS)
    rest = jax.eval_shape(
        lambda: (model.empty_cache(1), jnp.int32([0]), jnp.int32(0), jax.random.key(0))
    )
    return Step(gpt.decode, model, (_parameters(model), *rest), donated=1)


def _gpt(sizes: dict[str, int], is_fused: bool = False) -> Workload:
    build = functools.partial(gpt_step, sizes, is_fused)
    return Workload(build, "gpt", sizes, is_large=sizes == GPT2_SMALL)


WORKLOADS = {
    "gpt": _gpt(THREE_LAYERS),
    "gpt_fused": _gpt(THREE_LAYERS, is_fused=True),
    "gpt2_small": _gpt(GPT2_SMALL),
    "gpt2_small_fused": _gpt(GPT2_SMALL, is_fused=True),
    "decode": Workload(_decoding_step, "decode", THREE_LAYERS),
    "llama": Workload(functools.partial(_example_step, llama), "llama", {}),
    "resnet": Workload(
        functools.partial(_example_step, resnet, RESNET_WIDTH), "resnet", {"width": RESNET_WIDTH}
    ),
    "unet": Workload(functools.partial(_example_step, unet), "unet", {}),
    "lstm": Workload(functools.partial(_example_step, lstm), "lstm", {}),
}
