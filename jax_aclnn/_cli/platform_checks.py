"""What `selftest` finds on the npu platform: assumptions, a training run and the collectives."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_aclnn._cli import collective_checks, mlp
from jax_aclnn._cli.machine import Machine
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach


@dataclasses.dataclass(frozen=True)
class Finding:
    """``status`` is ``pass``, ``MISMATCH``, ``ERROR``, or ``refused`` on a chip that we lack."""

    name: str
    status: str
    detail: str

    @property
    def is_failure(self) -> bool:
        return self.status.isupper()


def check_platform(machine: Machine) -> Iterator[Finding]:
    if refusal := machine.platform_refusal():
        yield Finding("platform", "refused", refusal)
        return
    device, *others = machine.npu_devices()
    for name, probe in ASSUMPTIONS.items():
        yield _finding(name, functools.partial(find_breach, probe, device), probe.__doc__ or "")
    belief = "A network with dropout and our operators trains as on the CPU."
    yield _finding("training", functools.partial(_compare_training, device), belief)
    if others:
        yield from check_collectives([device, *others])


def check_collectives(devices: Sequence[Any]) -> Iterator[Finding]:
    for name, check in collective_checks.CHECKS.items():
        find = functools.partial(collective_checks.find_breach, check, devices)
        yield _finding(name, find, check.belief)


def _finding(name: str, find: Callable[[], str | None], belief: str) -> Finding:
    try:
        breach = find()
    except (
        jax.errors.JaxRuntimeError,
        ValueError,
    ) as error:  # JAX raises a failed launch as either
        return Finding(name, "ERROR", str(error))
    return (
        Finding(name, "MISMATCH", f"{belief} But {breach}")
        if breach
        else Finding(name, "pass", belief)
    )


def _compare_training(device: Any) -> str | None:
    difference = np.abs(mlp.train(device).losses - mlp.train(jax.devices("cpu")[0]).losses).max()
    return None if difference <= mlp.TOLERANCE else f"a loss differs by {difference:.1e}"
