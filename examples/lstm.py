"""An LSTM, in Equinox, learns to predict the next value of a sine wave."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import training


class Forecaster(eqx.Module):
    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.cell, self.head = eqx.nn.LSTMCell(1, 16, key=first), eqx.nn.Linear(16, 1, key=second)

    def __call__(self, series: jax.Array) -> jax.Array:
        def advance(memory: Any, value: jax.Array) -> tuple[Any, jax.Array]:
            memory = self.cell(value, memory)
            return memory, self.head(memory[0])

        blank = jnp.zeros(self.cell.hidden_size, series.dtype)
        return jax.lax.scan(advance, (blank, blank), series)[1]


def make_task(dtype: Any) -> training.Task:
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (8, 1, 1))
    waves = np.sin(phases + np.arange(17)[:, None] / 2).astype(np.float32)

    def loss(model: Forecaster, statistics: None, waves: jax.Array) -> tuple[jax.Array, None]:
        model, past = jax.tree.map(lambda x: x.astype(dtype), (model, waves[:, :-1]))
        return jnp.mean((jax.vmap(model)(past) - waves[:, 1:]) ** 2), None

    return training.Task(loss, jax.jit(Forecaster)(jax.random.key(0)), waves)


if __name__ == "__main__":
    training.main(make_task)
