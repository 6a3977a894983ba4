"""Single layers at real sizes, in bfloat16. Their bytes are compared with the limit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jax_aclnn
from benchmarks.steps.large import nbytes


class Piece(NamedTuple):
    """The limit reads each argument and writes each result once, unless ``least_bytes`` differs."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    least_bytes: int | None = None

    def explain(self) -> Any:
        return jax_aclnn.explain(self.function, *self.arguments)

    def limit(self) -> int:
        results = jax.eval_shape(self.function, *self.arguments)
        return self.least_bytes or nbytes((self.arguments, results))


def array(*shape: int, dtype: Any = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def with_gradients(function: Callable[..., Array], count: int) -> Callable[..., Any]:
    """It takes the cotangent first, and differentiates by the ``count`` arguments after it."""

    def both(cotangent: Array, *args: Array) -> Any:
        result, pull_back = jax.vjp(lambda *first: function(*first, *args[count:]), *args[:count])
        return result, pull_back(cotangent)

    return both


def _flax_attention(query: Array, key: Array, value: Array) -> Array:
    return nn.dot_product_attention(query, key, value, mask=nn.make_causal_mask(query[..., 0, 0]))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _attend_to_cache(keys: Array, values: Array, new: Array, query: Array, position: Array) -> Any:
    keys, values = (lax.dynamic_update_slice_in_dim(x, new, position, 1) for x in (keys, values))
    mask = jnp.arange(keys.shape[1]) <= position
    return keys, values, jax.nn.dot_product_attention(query, keys, values, mask=mask)


def _optimiser_step(optimiser: Any) -> Piece:
    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params = [array(*shape, dtype=jnp.float32) for shape in _LEAVES]
    state = jax.eval_shape(optimiser.init, params)
    return Piece(jax.jit(step, donate_argnums=(0, 1)), (params, state, params))


def _rotary(x: Array, cos: Array, sin: Array) -> Array:
    """As the transformers library writes it."""
    first, second = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def _dropout(key: Array, x: Array) -> Any:
    return nn.Dropout(0.1, deterministic=False).apply({}, x, rngs={"dropout": key})


def _cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


_LEAVES = (4096, 14336), (14336, 4096), (4096, 4096), (4096,)
_KEY, _HIDDEN = array(2, dtype=jnp.uint32), array(8192, 14336)
_HEADS, _CACHE = (array(1, 8192, 32, 128),) * 4, array(32, 4096, 8, 128)
_GROUPED = array(32768, 768), array(32768, 2048), array(128, 2048, 768)

PIECES = {
    "attention_jax_nn": Piece(
        with_gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True), 3), _HEADS
    ),
    "attention_flax": Piece(with_gradients(_flax_attention, 3), _HEADS),
    # Three products, each of which reads or writes arrays like these three.
    "ragged_dot": Piece(
        with_gradients(lax.ragged_dot, 2),
        (*_GROUPED, array(128, dtype=jnp.int32)),
        3 * nbytes(_GROUPED),
    ),
    "int8_product": Piece(
        functools.partial(jnp.matmul, preferred_element_type=jnp.int32),
        (array(4096, 4096, dtype=jnp.int8), array(4096, 14336, dtype=jnp.int8)),
    ),
    "int8_weights": Piece(
        lambda x, weight, scale: x @ weight.astype(x.dtype) * scale,
        (array(8, 4096), array(4096, 14336, dtype=jnp.int8), array(14336)),
    ),
    # The cache is updated in place, so it need only be read.
    "cached_attention": Piece(
        _attend_to_cache,
        (_CACHE, _CACHE, array(32, 1, 8, 128), array(32, 1, 32, 128), array(dtype=jnp.int32)),
        2 * nbytes(_CACHE),
    ),
    "adamw": _optimiser_step(optax.adamw(1e-3)),
    "lion": _optimiser_step(optax.lion(1e-4)),
    "swiglu": Piece(with_gradients(lambda x, y: jax.nn.silu(x) * y, 2), (_HIDDEN,) * 3),
    "rotary": Piece(_rotary, (_HEADS[0], *[array(8192, 1, 128)] * 2)),
    "dropout": Piece(_dropout, (_KEY, array(8192, 4096))),
    "categorical": Piece(jax.random.categorical, (_KEY, array(256, 128256, dtype=jnp.float32))),
    "cross_entropy": Piece(
        jax.value_and_grad(_cross_entropy),
        (array(8192, 32000, dtype=jnp.float32), array(8192, dtype=jnp.int32)),
    ),
    "foreach_acos": Piece(
        with_gradients(jax_aclnn.foreach_acos, 1), ([array(4096, 4096)] * 4,) * 2
    ),
    "binary_cross_entropy": Piece(
        jax.value_and_grad(jax_aclnn.binary_cross_entropy_with_logits, (0, 1)),
        (array(8192, 4096, dtype=jnp.float32),) * 2,
    ),
}
