"""The GPT trains on all devices: data-parallel, fully sharded or tensor-parallel.

    JAX_PLATFORMS=npu,cpu JAX_ACLNN_BACKEND=emulator JAX_ACLNN_EMULATOR_DEVICES=4 \\
        python examples/sharded_gpt.py tensor
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import gpt
import jax
import numpy as np
import training
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BOTH_AXES = "data", "model"


def _replicated(mesh: Mesh, name: str, shape: tuple[int, ...]) -> PartitionSpec:
    return PartitionSpec()


def _fully_sharded(mesh: Mesh, name: str, shape: tuple[int, ...]) -> PartitionSpec:
    """Every array is split over all devices, along the first axis that allows it."""
    axes = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    return PartitionSpec(*[None] * axes[0], BOTH_AXES) if axes else PartitionSpec()


def _tensor_parallel(mesh: Mesh, name: str, shape: tuple[int, ...]) -> PartitionSpec:
    """Attention is split by heads, and the other layers by their hidden units."""
    split = gpt.GPT.heads if "Attention" in name else 4 * gpt.GPT.width if "Dense" in name else None
    return PartitionSpec(*("model" if size == split else None for size in shape))


# How each array of the state is split, and how the batch is.
PLANS = {
    "data": (_replicated, PartitionSpec(BOTH_AXES)),
    "fully": (_fully_sharded, PartitionSpec(BOTH_AXES)),
    "tensor": (_tensor_parallel, PartitionSpec("data")),
}


def prepare(task: training.Task, plan: str, devices: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The step, and the state and the batch on the devices."""
    mesh = Mesh(np.reshape(devices, (-1, min(len(devices), 2))), BOTH_AXES)
    (split_state, batch_spec), state = PLANS[plan], training.start(task)

    def sharding_of(path: Any, x: jax.Array) -> NamedSharding:
        return NamedSharding(mesh, split_state(mesh, jax.tree_util.keystr(path), x.shape))

    shardings = jax.tree.map_with_path(sharding_of, state)
    one_step = functools.partial(training.step, task.loss)
    step = jax.jit(one_step, out_shardings=(shardings, None), donate_argnums=0)
    batch = jax.device_put(task.batch, NamedSharding(mesh, batch_spec))
    return step, jax.device_put(state, shardings, may_alias=False), batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("plan", choices=PLANS)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if 8 % jax.device_count():
        parser.error(f"a batch of 8 cannot be split over {jax.device_count()} devices")
    step, state, batch = prepare(gpt.make_task("float32"), arguments.plan, jax.devices())
    losses = []
    for _ in range(arguments.steps):
        state, loss = step(state, batch)
        losses.append(loss)
    print(f"On {jax.device_count()} devices, the loss went from {losses[0]:.4f} to {loss:.4f}.")
