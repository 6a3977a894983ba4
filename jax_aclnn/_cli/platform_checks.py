"""What `selftest` finds on the npu platform: assumptions, a training run and the collectives."""

import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

from jax_aclnn._cli import collective_checks, mlp
from jax_aclnn._cli.machine import Machine
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach
from jax_aclnn._npu.codegen.cache import CACHE_VARIABLE
from jax_aclnn._npu.codegen.settings import describe_generation, target_for
from jax_aclnn._npu.codegen.target import SWITCH_VARIABLE, NoGeneratedKernelWarning
from jax_aclnn.testing._checker import LIBRARIES

_GENERATED = "generated kernels hold"


@dataclasses.dataclass(frozen=True)
class Finding:
    """``status`` is one of the operators', ``refused`` on a chip that we lack, or ``off``."""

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
        find = functools.partial(find_breach, probe, device)
        run = functools.partial(_finding, name, find, probe.__doc__ or "")
        yield _with_new_kernels(run, machine) if name == _GENERATED else _on_aclnn_kernels(run)
    belief = "A network with dropout and our operators trains as on the CPU."
    yield _finding("training", functools.partial(_compare_training, device), belief)
    if others:
        yield from check_collectives([device, *others])


def check_collectives(devices: Sequence[Any]) -> Iterator[Finding]:
    for name, check in collective_checks.CHECKS.items():
        find = functools.partial(collective_checks.find_breach, check, devices)
        yield _finding(name, find, check.belief)


def _on_aclnn_kernels(run: Callable[[], Finding]) -> Finding:
    with mock.patch.dict(os.environ, {SWITCH_VARIABLE: "0"}):
        return run()


def _with_new_kernels(run: Callable[[], Finding], machine: Machine) -> Finding:
    """No earlier verdict counts. Right answers from separate launches are no pass."""
    runtime = LIBRARIES[machine.backend]
    with (
        tempfile.TemporaryDirectory(prefix="jax_aclnn_") as folder,
        mock.patch.dict(os.environ, {CACHE_VARIABLE: folder}),
        warnings.catch_warnings(record=True) as caught,
    ):
        if not target_for(runtime).cores:
            return Finding(_GENERATED, "off", describe_generation(runtime))
        warnings.simplefilter("always", NoGeneratedKernelWarning)
        finding = run()
    causes = [str(each.message) for each in caught if each.category is NoGeneratedKernelWarning]
    is_idle = causes and not finding.is_failure
    return Finding(_GENERATED, "NOT RUN", causes[0]) if is_idle else finding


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
