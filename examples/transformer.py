"""A Llama in plain JAX, which knows nothing of jax_aclnn. It may have experts, or int8 weights.

Layers that are stacked run as a `scan` with remat. A list of layers is unrolled, and saves all.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

Params = dict[str, Any]
OPTIMISER = optax.adamw(1e-4)


class Config(NamedTuple):
    """The defaults are Llama-3-8B's. With `experts`, each token goes to `chosen` of them.

    Attributes:
        dtype: What it computes in, whatever the parameters are stored in.
        batch_sharding: How the activations' first axis is split.
    """

    layers: int = 32
    width: int = 4096
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    hidden: int = 14336
    vocabulary: int = 128256
    experts: int = 0
    chosen: int = 8
    rope_theta: float = 500_000
    norm_epsilon: float = 1e-5
    dtype: str = "bfloat16"
    batch_sharding: jax.NamedSharding | None = None


class Quantised(NamedTuple):
    values: Array
    scale: Array


def quantise(x: Array, axis: int) -> Quantised:
    scale = (abs(x).max(axis, keepdims=True) / 127 + 1e-9).astype(x.dtype)
    return Quantised(jnp.round(x / scale).clip(-127, 127).astype(jnp.int8), scale)


def initialise(config: Config, key: Array, is_stacked: bool = True) -> Params:
    width, experts = config.width, (config.experts,) if config.experts else ()
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
    shapes = {
        "query": (width, queries),
        "key": (width, keys),
        "value": (width, keys),
        "out": (queries, width),
        "gate": (*experts, width, config.hidden),
        "up": (*experts, width, config.hidden),
        "down": (*experts, config.hidden, width),
    } | ({"router": (width, config.experts)} if experts else {})

    def matrices(key: Array, shapes: dict[str, Any]) -> Params:
        pairs = zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True)
        return {name: jax.random.normal(k, shape) * shape[-2] ** -0.5 for k, (name, shape) in pairs}

    def layer(key: Array) -> Params:
        return matrices(key, shapes) | {"norm1": jnp.ones(width), "norm2": jnp.ones(width)}

    first, *_ = keys_of_layers = jax.random.split(key, 1 + config.layers)
    layers = jax.vmap(layer)(keys_of_layers[1:])
    ends = {"embed": (config.vocabulary, width), "head": (width, config.vocabulary)}
    rest = {"layers": layers if is_stacked else unstack(layers), "norm": jnp.ones(width)}
    return matrices(first, ends) | rest


def unstack(layers: Params) -> list[Params]:
    return [{name: x[i] for name, x in layers.items()} for i in range(len(layers["norm1"]))]


def for_decoding(config: Config, params: Params, is_int8: bool = False) -> Params:
    def convert(x: Array) -> Any:
        return quantise(x.astype(config.dtype), 0) if is_int8 and x.ndim == 2 else narrow(x)

    def narrow(x: Array) -> Array:
        return x.astype(config.dtype)

    return jax.tree.map(convert, params) | {"embed": narrow(params["embed"])}


def _project(x: Array, weight: Array | Quantised) -> Array:
    if isinstance(weight, Quantised):
        return x @ weight.values.astype(x.dtype) * weight.scale
    return x @ weight.astype(x.dtype)


def _normalise(config: Config, x: Array, weight: Array) -> Array:
    wide = x.astype(jnp.float32)
    scaled = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.norm_epsilon)
    return scaled.astype(x.dtype) * weight.astype(x.dtype)


def _rotate(config: Config, x: Array, positions: Array) -> Array:
    exponents = jnp.arange(0, config.head_size, 2, dtype=jnp.float32) / config.head_size
    angles = positions[:, None, None] * config.rope_theta**-exponents
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _experts(config: Config, layer: Params, x: Array) -> Array:
    tokens = x.reshape(-1, config.width)
    scores, chosen = lax.top_k(_project(tokens, layer["router"]), config.chosen)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=config.experts)

    def project(rows: Array, name: str) -> Array:
        return lax.ragged_dot(rows, layer[name].astype(x.dtype), sizes)

    rows = tokens[order // config.chosen]
    rows = project(jax.nn.silu(project(rows, "gate")) * project(rows, "up"), "down")
    rows = rows[jnp.argsort(order)].reshape(-1, config.chosen, config.width)
    return (rows * jax.nn.softmax(scores)[..., None]).sum(1).reshape(x.shape)


def _cached(cache: Any, x: Array, start: Array) -> tuple[Any, Array]:
    """The cache with ``x`` in it, and all that it holds."""
    is_int8 = isinstance(cache, Quantised)
    update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    cache = jax.tree.map(update, cache, quantise(x, -1) if is_int8 else x)
    return cache, cache.values.astype(x.dtype) * cache.scale if is_int8 else cache


def _layer(config: Config, layer: Params, x: Array, positions: Array, cache: Any) -> Any:
    if config.batch_sharding:
        x = lax.with_sharding_constraint(x, config.batch_sharding)
    with jax.named_scope("attention"):
        normal = _normalise(config, x, layer["norm1"])
        query, key, value = (
            _project(normal, layer[name]).reshape(*x.shape[:2], -1, config.head_size)
            for name in ("query", "key", "value")
        )
        query, key = _rotate(config, query, positions), _rotate(config, key, positions)
        if cache:
            pairs = zip(cache, (key, value), strict=True)
            cache, (key, value) = zip(
                *(_cached(*pair, positions[0]) for pair in pairs), strict=True
            )
        mask = jnp.arange(key.shape[1]) <= positions[:, None]
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask)
        x += _project(attended.reshape(*x.shape[:2], -1), layer["out"])
    with jax.named_scope("mlp"):
        normal = _normalise(config, x, layer["norm2"])
        if config.experts:
            return x + _experts(config, layer, normal), cache
        hidden = jax.nn.silu(_project(normal, layer["gate"])) * _project(normal, layer["up"])
        return x + _project(hidden, layer["down"]), cache


def forward(
    config: Config, params: Params, tokens: Array, start: Any = 0, caches: Any = None
) -> tuple[Array, Any]:
    """The logits, and the caches with the tokens in them. These are at ``start`` and after."""
    with jax.named_scope("embedding"):
        x = params["embed"].astype(config.dtype)[tokens]
    positions, layers = start + jnp.arange(tokens.shape[1]), params["layers"]

    def run(x: Array, pair: tuple[Params, Any]) -> Any:
        return _layer(config, pair[0], x, positions, pair[1])

    if isinstance(layers, list):
        caches = list(caches or [None] * len(layers))
        for i, layer in enumerate(layers):
            x, caches[i] = run(x, (layer, caches[i]))
    else:
        x, caches = lax.scan(jax.checkpoint(run), x, (layers, caches))
    with jax.named_scope("head"):
        head = params["head"] if "head" in params else params["embed"].T
        return _project(_normalise(config, x, params["norm"]), head), caches


def loss(config: Config, params: Params, tokens: Array) -> Array:
    logits, _ = forward(config, params, tokens[:, :-1])
    with jax.named_scope("loss"):
        wide = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(wide, tokens[:, 1:]).mean()


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(config: Config, state: tuple[Params, Any], tokens: Array) -> tuple[Any, Array]:
    params, moments = state
    value, gradients = jax.value_and_grad(loss, 1)(config, params, tokens)
    with jax.named_scope("optimiser"):
        updates, moments = OPTIMISER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), value


def fully_sharded(mesh: Any, x: Any) -> jax.NamedSharding:
    """A matrix is split along its rows, over the mesh's one axis."""
    spec = [None] * (x.ndim - 2) + [*mesh.axis_names] if x.ndim >= 2 else []
    is_even = x.ndim >= 2 and x.shape[-2] % mesh.size == 0
    return jax.NamedSharding(mesh, jax.P(*spec) if is_even else jax.P())


def empty_caches(config: Config, batch: int, length: int, is_int8: bool = False) -> list[Any]:
    def empty() -> Any:
        zeros = jnp.zeros((batch, length, config.key_heads, config.head_size), config.dtype)
        return quantise(zeros, -1) if is_int8 else zeros

    return [(empty(), empty()) for _ in range(config.layers)]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(config: Config, params: Params, caches: Any, tokens: Array, start: Any) -> Any:
    """The caches with ``tokens`` in them, and the likeliest token to follow."""
    logits, caches = forward(config, params, tokens, start, caches)
    return caches, logits[:, -1:].argmax(-1)
