"""Whole models, beside the same models written with `jax.nn` and optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from table import assert_close

import jax_aclnn as ja
from jax_aclnn.testing import emulator

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 6)).astype(np.float32)
LABELS = X[:, :3].argmax(1).astype(np.int32)


def plain_gelu(x):
    return jax.nn.gelu(x, approximate=False)


def plain_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def losses_of(step, state, steps=20):
    losses = []
    for _ in range(steps):
        loss, state = step(state)
        losses.append(loss)
    assert losses[-1] < 0.5 * losses[0]
    return losses


def test_a_classifier_trained_by_adam_in_foreach_operators(on_emulator):
    shapes = {"hidden": (6, 16), "bias": (16,), "output": (16, 3)}
    start = {name: np.float32(RANDOM.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    zeros, rate = jax.tree.map(np.zeros_like, start), 0.02

    def loss_and_gradients(params, gelu, cross_entropy):
        return jax.value_and_grad(
            lambda p: cross_entropy(gelu(X @ p["hidden"] + p["bias"]) @ p["output"], LABELS)
        )(params)

    @jax.jit
    def our_step(state):
        params, mean, square, count = state
        loss, grads = loss_and_gradients(params, ja.gelu, ja.cross_entropy)
        mean = ja.foreach_lerp(mean, grads, 0.1)
        square = ja.foreach_addcmul(ja.foreach_mul(square, 0.999), grads, grads, 0.001)
        spread = ja.foreach_add(ja.foreach_sqrt(ja.foreach_div(square, 1 - 0.999**count)), 1e-8)
        params = ja.foreach_addcdiv(params, mean, spread, -rate / (1 - 0.9**count))
        return loss, (params, mean, square, count + 1)

    @jax.jit
    def plain_step(state):
        loss, grads = loss_and_gradients(state[0], plain_gelu, plain_cross_entropy)
        updates, moments = optax.adam(rate).update(grads, state[1])
        return loss, (optax.apply_updates(state[0], updates), moments)

    ours = losses_of(our_step, (start, zeros, zeros, jnp.float32(1)))
    assert_close(ours, losses_of(plain_step, (start, optax.adam(rate).init(start))), 1e-4)
    launched = {launch.kernel for launch in emulator.launches()}
    assert {"aclnnGeluBackwardV2", "aclnnNLLLossBackward", "aclnnForeachAddcdivScalar"} < launched


def test_flax_nnx(backend):
    # Flax imports JAX's private modules, and is at times broken by the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def train(activation, cross_entropy):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(6, 16, rngs=rngs), activation, nnx.Linear(16, 3, rngs=rngs)
        )

        @nnx.jit
        def update(model, optimizer):
            loss, grads = nnx.value_and_grad(lambda m: cross_entropy(m(X), LABELS))(model)
            optimizer.update(model, grads)
            return loss

        optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)
        return losses_of(lambda _: (update(model, optimizer), None), None)

    assert_close(train(ja.silu, ja.cross_entropy), train(jax.nn.silu, plain_cross_entropy), 1e-4)


def test_equinox(backend):
    def train(activation, mse_loss):
        model = eqx.nn.MLP(6, 3, 16, 1, activation, key=jax.random.key(0))
        adam = optax.adam(0.03)

        @eqx.filter_jit
        def step(state):
            loss = eqx.filter_value_and_grad(lambda m: mse_loss(jax.vmap(m)(X), X[:, :3]))
            value, grads = loss(state[0])
            updates, moments = adam.update(grads, state[1])
            return value, (eqx.apply_updates(state[0], updates), moments)

        return losses_of(step, (model, adam.init(eqx.filter(model, eqx.is_array))))

    plain = train(jax.nn.mish, lambda x, y: optax.squared_error(x, y).mean())
    assert_close(train(ja.mish, ja.mse_loss), plain, 1e-4)
