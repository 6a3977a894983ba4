"""A small network in plain JAX, which `demo` and `selftest` train on the npu platform."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_aclnn
from jax_aclnn._trace import Trace

Layers = list[tuple[Array, Array]]

STEPS, SIZES, TOLERANCE = 20, (8, 32, 3), 1e-4
_EXAMPLES, _KEPT, _LEARNING_RATE = 64, 0.9, 0.5


class Run(NamedTuple):
    losses: np.ndarray
    last_step: Trace


@jax.jit
def _initialise(seed: int) -> tuple[Any, Array, Array]:
    key, data_key, *keys = jax.random.split(jax.random.key(seed), len(SIZES) + 1)
    layers = [
        (
            jax.random.normal(each, (rows, columns), "float32") / rows**0.5,
            jnp.zeros(columns, "float32"),
        )
        for each, rows, columns in zip(keys, SIZES, SIZES[1:], strict=False)
    ]
    inputs = jax.random.normal(data_key, (_EXAMPLES, SIZES[0]), "float32")
    return (layers, key), inputs, inputs[:, : SIZES[-1]].argmax(axis=1)


def _loss(layers: Layers, key: Array, inputs: Array, labels: Array) -> Array:
    (first, first_bias), (second, second_bias) = layers
    hidden = jax_aclnn.silu(inputs @ first + first_bias)
    hidden = jnp.where(
        jax.random.bernoulli(key, np.float32(_KEPT), hidden.shape), hidden / _KEPT, 0
    )
    return jax_aclnn.cross_entropy(hidden @ second + second_bias, labels)


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: tuple[Layers, Array], inputs: Array, labels: Array) -> tuple[Any, Array]:
    layers, (key, dropout_key) = state[0], jax.random.split(state[1])
    loss, gradients = jax.value_and_grad(_loss)(layers, dropout_key, inputs, labels)
    return (jax_aclnn.foreach_add(layers, gradients, alpha=-_LEARNING_RATE), key), loss


def train(device: Any) -> Run:
    """With the kernels on an ``npu`` device, and in jnp on any other."""
    with jax_aclnn.backend("auto"), jax.default_device(device):
        state, *data = _initialise(0)
        losses = []
        for _ in range(STEPS):
            state, loss = _step(state, *data)
            losses.append(loss)
        with jax_aclnn.trace() as last_step:
            state, loss = _step(state, *data)
        return Run(np.array(jax.device_get([*losses, loss])), last_step)
