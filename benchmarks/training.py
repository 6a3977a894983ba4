"""One training step of a small classifier: gelu, cross-entropy and Adam."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jax_aclnn


class Adam(NamedTuple):
    rate: float = 1e-2
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-4  # large enough for float16
    step: int = 100

    @property
    def step_size(self) -> float:
        return self.rate / (1 - self.b1**self.step)

    @property
    def second_correction(self) -> float:
        return 1 - self.b2**self.step


ADAM = Adam()


def step(parameters: Any, first: Any, second: Any, x: jax.Array, labels: jax.Array) -> Any:
    def loss(parameters: Any) -> jax.Array:
        w1, b1, w2, b2 = parameters
        return jax_aclnn.cross_entropy(jax_aclnn.gelu(x @ w1 + b1) @ w2 + b2, labels)

    value, gradients = jax.value_and_grad(loss)(parameters)
    first = jax_aclnn.foreach_lerp(first, gradients, 1 - ADAM.b1)
    second = jax_aclnn.foreach_mul(second, ADAM.b2)
    second = jax_aclnn.foreach_addcmul(second, gradients, gradients, value=1 - ADAM.b2)
    scale = jax_aclnn.foreach_sqrt(jax_aclnn.foreach_div(second, ADAM.second_correction))
    scale = jax_aclnn.foreach_add(scale, ADAM.eps)
    parameters = jax_aclnn.foreach_addcdiv(parameters, first, scale, value=-ADAM.step_size)
    return value, parameters, first, second


def plain_step(parameters: Any, first: Any, second: Any, x: jax.Array, labels: jax.Array) -> Any:
    def loss(parameters: Any) -> jax.Array:
        w1, b1, w2, b2 = parameters
        logits = jax.nn.gelu(x @ w1 + b1, approximate=False) @ w2 + b2
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, gradients = jax.value_and_grad(loss)(parameters)
    state = optax.ScaleByAdamState(jnp.int32(ADAM.step - 1), first, second), optax.EmptyState()
    adam = optax.adam(ADAM.rate, ADAM.b1, ADAM.b2, ADAM.eps)
    updates, (moments, _) = adam.update(gradients, state)
    return value, optax.apply_updates(parameters, updates), moments.mu, moments.nu
