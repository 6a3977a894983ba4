"""What the examples share: a training step with optax, and a command line.

Each runs on JAX's default device. For the NPU, or its emulator, choose the platform:

    JAX_PLATFORMS=npu,cpu JAX_ACLNN_BACKEND=emulator python examples/resnet.py --dtype bfloat16
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))


class Task(NamedTuple):
    """``loss(params, statistics, batch)`` gives the loss and new statistics, as of batch norm."""

    loss: Callable[[Any, Any, Any], tuple[jax.Array, Any]]
    params: Any
    batch: Any
    statistics: Any = None


class State(NamedTuple):
    params: Any
    statistics: Any
    moments: Any


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(loss: Callable[..., Any], state: State, batch: Any) -> tuple[State, jax.Array]:
    differentiate = jax.value_and_grad(loss, has_aux=True)
    (value, statistics), gradients = differentiate(state.params, state.statistics, batch)
    updates, moments = OPTIMISER.update(gradients, state.moments, state.params)
    return State(optax.apply_updates(state.params, updates), statistics, moments), value


def start(task: Task) -> State:
    return State(task.params, task.statistics, jax.jit(OPTIMISER.init)(task.params))


def train(task: Task, steps: int) -> tuple[State, list[float]]:
    state, batch, losses = start(task), jax.device_put(task.batch), []
    for _ in range(steps):
        state, loss = step(task.loss, state, batch)
        losses.append(loss)
    return state, list(map(float, losses))


def main(make_task: Callable[[Any], Task]) -> tuple[Any, State]:
    """Returns the chosen dtype and the trained state."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    state, losses = train(make_task(arguments.dtype), arguments.steps)
    print(f"On {jax.devices()[0]}, the loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    return arguments.dtype, state
