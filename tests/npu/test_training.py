"""Unmodified Flax and Equinox networks train on the platform as they do on the CPU."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from against_cpu import array

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn.testing import emulator

INPUTS = array((32, 10))
LABELS = INPUTS[:, :4].argmax(1).astype(np.int32)


class FlaxMlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        for activation in (nn.relu, nn.gelu):
            x = nn.Dropout(0.1, deterministic=False)(activation(nn.Dense(24)(x)))
        return nn.Dense(4)(x)


def flax_model(key):
    def apply(params, key, x):
        return FlaxMlp().apply(params, x, rngs={"dropout": key})

    return FlaxMlp().init(key, INPUTS), apply


def equinox_model(key):
    first, second = jax.random.split(key)
    layers = [eqx.nn.Linear(10, 24, key=first), eqx.nn.LayerNorm(24), eqx.nn.Lambda(jax.nn.silu)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.1), eqx.nn.Linear(24, 4, key=second)])
    params, rest = eqx.partition(model, eqx.is_array)

    def apply(params, key, x):
        return jax.vmap(eqx.combine(params, rest))(x, key=jax.random.split(key, len(x)))

    return params, apply


def losses_of(model):
    """Yields after each step."""
    params, apply = model(jax.random.key(0))
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 2e-2, 3, 40)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, labels):
        params, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params):
            logits = apply(params, dropout_key, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = optimiser.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments, key), value

    state, data = (
        (params, optimiser.init(params), jax.random.key(1)),
        jax.device_put((INPUTS, LABELS)),
    )
    while True:
        state, loss = step(state, *data)
        yield loss


@pytest.mark.parametrize("model", [flax_model, equinox_model])
def test_the_losses_are_the_cpus_and_a_warm_step_stays_on_the_device(model):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = [float(loss) for _, loss in zip(range(20), losses_of(model), strict=False)]
    steps = losses_of(model)
    losses = [float(next(steps)) for _ in range(20)]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < losses[0] / 2

    # The thread that read the last loss may still hold its memory.
    library.load("handler").jax_aclnn_npu_drain()
    emulator.clear_records()
    with jax_aclnn.trace() as calls:
        for _ in range(3):
            assert next(steps).device.platform == "npu"
    assert (calls.bytes_to_device, calls.bytes_to_host) == (0, 0)
    assert "aclnnMm" in {call.kernel for call in calls}
    assert not [name for name in emulator.call_counts() if "Malloc" in name or "Free" in name]
