"""Loops that no graph can hold whole, and how much of a warm run is replayed even so."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_aclnn
from benchmarks import devices
from benchmarks.steps.workloads import transformer
from jax_aclnn.testing import emulator

TOKENS, RECURRENCES = 64, 2000
_CONFIG = transformer.Config(2, 32, 4, 2, 16, 64, 128)


class Loop(NamedTuple):
    build: Callable[[], Callable[[], Any]]
    steps: int


@functools.partial(jax.jit, static_argnums=0)
def generate(config: Any, params: Any, first: Array, stop: Array) -> Array:
    """As in transformers: until each row has had the token ``stop``, or there is no room left."""

    def goes_on(state: Any) -> Array:
        position, _, _, has_stopped = state
        return (position < TOKENS) & ~has_stopped.all()

    def step(state: Any) -> Any:
        position, tokens, caches, has_stopped = state
        last = lax.dynamic_slice_in_dim(tokens, position, 1, 1)
        caches, new = transformer.decode(config, params, caches, last, position)
        tokens = lax.dynamic_update_slice_in_dim(tokens, new, position + 1, 1)
        return position + 1, tokens, caches, has_stopped | (new[:, 0] == stop)

    tokens = jnp.pad(first, ((0, 0), (0, TOKENS)))
    caches = transformer.empty_caches(config, len(first), TOKENS)
    return lax.while_loop(goes_on, step, (0, tokens, caches, jnp.zeros(len(first), bool)))[1]


def _generation() -> Callable[[], Any]:
    with jax.default_device(jax.devices("cpu")[0]):
        params = transformer.initialise(_CONFIG, jax.random.key(0), False)
        params = jax.device_get(transformer.for_decoding(_CONFIG, params, False))
    params = jax.device_put(params)
    return lambda: generate(_CONFIG, params, np.array([[1], [2]], np.int32), np.int32(-1))


@jax.jit
def _gated_recurrence(weights: Array, xs: Array) -> Array:
    """A GRU of two layers."""

    def cell(weights: Array, state: Array, x: Array) -> Array:
        reset, update, new = (x @ weights[i] for i in range(3))
        reset = jax.nn.sigmoid(reset + state @ weights[3])
        update = jax.nn.sigmoid(update + state @ weights[4])
        return state + update * (jnp.tanh(new + reset * (state @ weights[5])) - state)

    def step(states: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        first = cell(weights[0], states[0], x)
        second = cell(weights[1], states[1], first)
        return (first, second), second

    return lax.scan(step, (jnp.zeros_like(xs[0]),) * 2, xs)[1]


def _recurrence() -> Callable[[], Any]:
    shapes = (2, 6, 8, 8), (RECURRENCES, 2, 8)
    arrays = jax.device_put([np.full(shape, 0.1, np.float32) for shape in shapes])
    return lambda: _gated_recurrence(*arrays)


def count(loop: Loop) -> dict[str, float]:
    """Of the third call, with all that comes before and after the loop. Every result is held."""
    call = loop.build()
    held = [call().block_until_ready() for _ in range(2)]
    is_emulated = devices.is_emulated()
    before = sum(emulator.call_counts().values()) if is_emulated else 0
    with jax_aclnn.trace() as launches:
        held.append(call().block_until_ready())
    row = {
        "launches a step": len(launches) / loop.steps,
        "% replayed": sum(launch.replayed for launch in launches) / len(launches),
    }
    if is_emulated:
        row["CANN calls a step"] = (sum(emulator.call_counts().values()) - before) / loop.steps
    return row


LOOPS = {"generate": Loop(_generation, TOKENS), "long_scan": Loop(_recurrence, RECURRENCES)}
