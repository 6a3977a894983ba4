"""The GPT trains on all devices: data-parallel, fully sharded or tensor-parallel.

    JAX_PLATFORMS=npu,cpu JAX_ACLNN_BACKEND=emulator JAX_ACLNN_EMULATOR_DEVICES=4 \\
        python examples/sharded_gpt.py tensor

docs/first-hour.md shows how to start it on several servers, and from a checkpoint.
"""

import argparse
import functools
import importlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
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


def _place(x: Any, sharding: NamedSharding) -> jax.Array:
    """Every process has the whole array, and gives its own devices their shards."""
    return jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__)


def prepare(task: training.Task, plan: str, devices: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The step, and the state and the batch on the devices."""
    mesh = Mesh(np.reshape(devices, (-1, 2 - len(devices) % 2)), BOTH_AXES)
    (split_state, batch_spec), state = PLANS[plan], training.start(task)

    def sharding_of(path: Any, x: jax.Array) -> NamedSharding:
        return NamedSharding(mesh, split_state(mesh, jax.tree_util.keystr(path), x.shape))

    shardings = jax.tree.map_with_path(sharding_of, state)
    one_step = functools.partial(training.step, task.loss)
    step = jax.jit(one_step, out_shardings=(shardings, None), donate_argnums=0)
    # Repeating the batch changes no mean, and lets any number of devices share it.
    copies = math.lcm(len(task.batch), mesh.size) // len(task.batch)
    batch = _place(np.tile(task.batch, (copies, 1)), NamedSharding(mesh, batch_spec))
    return step, jax.tree.map(_place, state, shardings), batch


def train(plan: str, steps: int, checkpoints: Any = None) -> Iterator[tuple[int, jax.Array]]:
    """Yields each step's number and loss. It resumes from Orbax's latest checkpoint, if any."""
    step, state, batch = prepare(gpt.make_task("float32"), plan, jax.devices())
    done = (checkpoints and checkpoints.latest_step()) or 0
    if done:
        # The new state tells how to shard the stored one, whichever devices wrote that.
        state = checkpoints.restore(done, args=_orbax().args.StandardRestore(state))
    for number in range(done + 1, steps + 1):
        state, loss = step(state, batch)
        if checkpoints:
            checkpoints.save(number, args=_orbax().args.StandardSave(state))
        yield number, loss
    if checkpoints:
        checkpoints.close()


def open_checkpoints(folder: Path, interval: int) -> Any:
    options = _orbax().CheckpointManagerOptions(save_interval_steps=interval, max_to_keep=2)
    return _orbax().CheckpointManager(folder.absolute(), options=options)


def _orbax() -> Any:
    """Only checkpoints need it."""
    return importlib.import_module("orbax.checkpoint")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("plan", choices=PLANS)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoints", type=Path, help="a folder that all processes share")
    parser.add_argument("--coordinator", help="HOST:PORT, on which process 0 is to listen")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int, help="this one's number, from 0")
    arguments = parser.parse_args()
    if arguments.coordinator:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.process,
            cluster_detection_method="deactivate",
            coordinator_bind_address=arguments.coordinator,
        )
    folder = arguments.checkpoints
    losses = dict(train(arguments.plan, arguments.steps, folder and open_checkpoints(folder, 10)))
    if not losses:
        parser.exit(message=f"The checkpoint has done {arguments.steps} steps already.\n")
    first, last = losses[min(losses)], losses[max(losses)]
    print(f"On {jax.device_count()} devices, the loss went from {first:.4f} to {last:.4f}.")
