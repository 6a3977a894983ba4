"""Run the vendor's five examples, train on both lowerings, then train on the npu platform."""

import argparse
import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_aclnn
from jax_aclnn._cli import mlp, pixel_classifier
from jax_aclnn._cli.machine import NOT_HARDWARE, Machine
from jax_aclnn._table import table
from jax_aclnn.testing._checker import LIBRARIES

_TOLERANCE = 1e-4
_COUNTING = np.arange(1.0, 10.0)
_floats = functools.partial(np.array, dtype=np.float32)

# Each call, and its answer worked out apart from this package.
_EXAMPLES: dict[str, tuple[Callable[[], Any], Any]] = {
    "mse_loss_out": (
        lambda: jax_aclnn.mse_loss_out(_floats([[0, 1], [2, 3]]), _floats([[1, 1], [1, 1]])),
        [1, 2],
    ),
    "nll_loss2d": (
        lambda: jax_aclnn.nll_loss2d(
            _floats(0.1 + np.arange(12)).reshape(1, 2, 3, 2),
            np.array([[[1, 0], [1, 1], [2, 1]]], np.int32),
            _floats([1.1, 1.2]),
            "none",
        ),
        [-7.32, -1.21, -9.72, -10.92, np.nan, -13.32],
    ),
    "log_sigmoid": (
        lambda: jax_aclnn.log_sigmoid(_floats(_COUNTING[:8])),
        -np.log1p(np.exp(-_COUNTING[:8])),
    ),
    "hardshrink": (
        lambda: jax_aclnn.hardshrink(_floats(_COUNTING[:8] / 10), 0.5),
        [0, 0, 0, 0, 0, 0.6, 0.7, 0.8],
    ),
    "foreach_acos": (
        lambda: jax_aclnn.foreach_acos(np.split(_floats(_COUNTING / 10).reshape(3, 3), [2])),
        np.arccos(_COUNTING / 10),
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=LIBRARIES,
        default="emulator",
        help="what runs the kernels (default: emulator)",
    )


def run(options: argparse.Namespace) -> int:
    machine = Machine.of(options.backend)
    machine.check()
    print(f"'xla' is the tuned jnp lowering. {machine.backend!r} calls aclnn kernels on {machine}.")
    with jax.default_device(jax.devices("cpu")[0]), jax_aclnn.trace() as calls:
        problems = _run_examples(machine.backend) + _compare_training(machine.backend)
    counts = collections.Counter(call.kernel for call in calls)
    print("\nKernels really called")
    print(table([(kernel, str(n)) for kernel, n in sorted(counts.items())], "  "))
    if not calls:
        problems.append("no kernel was called")
    problems += _train_on_the_platform(machine)
    if machine.backend == "emulator":
        print(f"\n{NOT_HARDWARE}")
    print(f"FAILED: {'; '.join(problems)}." if problems else "The runs agree.")
    return int(bool(problems))


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _run_examples(backend: str) -> list[str]:
    rows, problems = [], []
    for operator, (call, expected) in _EXAMPLES.items():
        for name in ("xla", backend):
            with jax_aclnn.backend(name):
                result = _flat(call())
            is_right = np.allclose(result, expected, _TOLERANCE, 1e-6, equal_nan=True)
            values = " ".join(f"{value:.4g}" for value in result)
            rows.append((operator, name, "ok" if is_right else "WRONG", values))
            if not is_right:
                problems.append(f"{operator} is wrong on {name!r}")
    print("\nThe examples of the vendor's pages (the NaN marks a label that is out of range)")
    print(table(rows, "  "))
    return problems


def _compare_training(backend: str) -> list[str]:
    (expected, expected_weights), (losses, weights) = map(pixel_classifier.train, ("xla", backend))
    differences = np.abs(losses - expected)
    images, side = pixel_classifier.IMAGES, pixel_classifier.SIDE
    print(f"\nA per-pixel classifier with jit, vmap and grad: {images} images of {side}x{side}")
    rows = [
        (str(step), f"{expected[step]:.6f}", f"{losses[step]:.6f}", f"{differences[step]:.1e}")
        for step in range(0, len(losses), 5)
    ]
    print(table([("step", "loss, xla", f"loss, {backend}", "difference"), *rows], "  "))
    in_loss, in_weights = differences.max(), np.abs(_flat(weights) - _flat(expected_weights)).max()
    print(f"  Largest difference: {in_loss:.1e} in a loss, {in_weights:.1e} in a trained weight.")
    demands = {
        f"the runs differ by more than {_TOLERANCE}": np.maximum(in_loss, in_weights) <= _TOLERANCE,
        "the loss did not fall": losses[-1] < losses[0],
    }
    return [problem for problem, is_met in demands.items() if not is_met]


def _train_on_the_platform(machine: Machine) -> list[str]:
    if refusal := machine.platform_refusal():
        print(f"\nThe npu platform is left out: {refusal}")
        return []
    device = machine.npu_devices()[0]
    expected, (losses, step) = mlp.train(jax.devices("cpu")[0]).losses, mlp.train(device)
    sizes = "-".join(map(str, mlp.SIZES))
    print(f"\nA network of {sizes} units with dropout, whose arrays stay on {device!r}")
    rows = [(str(i), f"{expected[i]:.6f}", f"{losses[i]:.6f}") for i in range(0, len(losses), 5)]
    print(table([("step", "loss, cpu", "loss, npu"), *rows], "  "))
    print(f"Its last step: {step.summary()}")
    demands = {
        "the npu platform's losses are not the CPU's": abs(losses - expected).max()
        <= mlp.TOLERANCE,
        "a step crossed the bus": step.bytes_to_device == step.bytes_to_host == 0,
    }
    return [problem for problem, is_met in demands.items() if not is_met]
