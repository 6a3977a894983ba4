"""Report the versions, CANN's libraries, the chip and the kernels, and what to do next."""

import argparse
import importlib.metadata
import os
import platform
import textwrap
from pathlib import Path

import jax
import jax.extend.backend
import jaxlib
import numpy as np

import jax_aclnn
from jax_aclnn import _settings
from jax_aclnn._cli.machine import NOT_HARDWARE, Machine, check_handler
from jax_aclnn._core.registry import all_operators
from jax_aclnn._kernels import catalogue, probe, targets
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._native import handler, library
from jax_aclnn._npu.codegen.cache import cache_folder
from jax_aclnn._npu.codegen.settings import describe_generation, is_switched_on
from jax_aclnn._npu.select import host
from jax_aclnn._table import table
from jax_aclnn.testing._checker import LIBRARIES

_VARIABLES = ("ASCEND_", "JAX_ACLNN_", "JAX_PLATFORMS")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=LIBRARIES, default="ascend", help="what to examine (default: ascend)"
    )


def run(options: argparse.Namespace) -> int:
    """A finding is not a failure, so this returns 0 whenever it could report."""
    _section("Versions", _versions())
    names = sorted(name for name in os.environ if name.startswith(_VARIABLES))
    _section("Environment", [(name, os.environ[name]) for name in names] or [("nothing set",)])
    try:
        _settings.current()
        host.policy()
        is_switched_on()
    except ValueError as error:
        return _conclude([f"Correct the environment: {error}."])
    try:
        _section("JAX", _platforms())
        _report_handler()
    except (RuntimeError, OSError) as error:
        return _conclude([str(error)])
    machine = Machine.of(options.backend)
    _section("CANN" if machine.backend == "ascend" else "Emulator", _installation(machine))
    kernels = {kernel.name: kernel for operator in all_operators() for kernel in operator.kernels}
    if machine.root:
        _section("Kernels", [_availability(kernels[name], machine) for name in sorted(kernels)])
    if not machine.error:
        _section("The npu platform", _npu_platform(machine))
    return _conclude(_advice(machine, list(kernels.values())))


def _section(title: str, rows: list[tuple[str, ...]]) -> None:
    # Flushed, in case a vendor library takes the process down in the next step.
    print(f"{title}\n{table(rows, '  ')}\n", flush=True)


def _conclude(advice: list[str]) -> int:
    print("What to do next")
    for text in advice:
        print("  - " + textwrap.indent(text, "  ").lstrip())
    return 0


def _versions() -> list[tuple[str, ...]]:
    return [
        *((module.__name__, module.__version__) for module in (jax_aclnn, jax, jaxlib, np)),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
    ]


def _platforms() -> list[tuple[str, ...]]:
    platforms = jax.extend.backend.backends()
    try:
        probe.verify_live_npu()
        plugin = {
            None: "not asked for; JAX_PLATFORMS=npu,cpu selects ours",
            "cann": "ours, on CANN",
            "emulator": "ours, on the emulator",
            "foreign": "another's, which runs our custom calls",
        }[live_npu()]
    except RuntimeError as error:
        plugin = str(error)
    return [("platforms", ", ".join(platforms)), ("npu plugin", plugin)]


def _report_handler() -> None:
    built, offered = (
        ".".join(map(str, version))
        for version in (handler.ffi_version(), targets.jaxlib_ffi_version())
    )
    rows: list[tuple[str, ...]] = [
        ("library", str(library.path("handler"))),
        ("XLA FFI", f"built for {built}; jaxlib offers {offered}"),
    ]
    try:
        check_handler()
        rows.append(("jaxlib", "accepts it"))
    finally:
        _section("Handler", rows)


def _installation(machine: Machine) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("searched", path) for path in machine.searched]
    rows.append(("root", machine.root or "not found"))
    rows += [("loaded", path) for path in machine.libraries]
    if machine.soc:
        rows += [
            ("chip", str(machine)),
            ("dtypes", "float32, float16" + ", bfloat16" * machine.bfloat16),
            ("Inf and NaN", "saturated to finite values" if machine.saturates else "IEEE"),
            ("memory pool", f"keeps up to {machine.pool['limit_bytes'] >> 20} MiB"),
        ]
    return rows


def _npu_platform(machine: Machine) -> list[tuple[str, ...]]:
    names = [kernel.name for kernel in catalogue.COMPILER_KERNELS]
    missing = [name for name in names if not machine.kernels[name]]
    entry_points = importlib.metadata.entry_points(group="jax_plugins", name="jax_aclnn")
    return [
        ("can start", machine.platform_refusal() or "yes"),
        ("JAX finds it", "yes" if entry_points else "only through use_npu(); reinstall with pip"),
        ("its kernels", f"MISSING: {', '.join(missing)}" if missing else f"all {len(names)} found"),
        ("host operations", host.policy()),
        ("generated kernels", describe_generation(LIBRARIES[machine.backend])),
        ("kernel cache", str(cache_folder())),
    ]


def _availability(kernel: Kernel, machine: Machine) -> tuple[str, ...]:
    path = machine.kernels[kernel.name]
    note = f"not listed for the {machine.chip}" if machine.is_unlisted(kernel) else ""
    return kernel.name, Path(path).name if path else "MISSING", note


def _advice(machine: Machine, kernels: list[Kernel]) -> list[str]:
    if machine.error:
        return [machine.error, "`python -m jax_aclnn demo` needs neither CANN nor an NPU."]
    advice = []
    if missing := sum(not machine.kernels[kernel.name] for kernel in kernels):
        advice.append(
            f"{missing} of {len(kernels)} kernels are in no library. Install CANN's operator "
            "(kernels) package for this chip, or upgrade CANN."
        )
    if unlisted := sum(machine.is_unlisted(kernel) for kernel in kernels):
        advice.append(
            f"The vendor does not list {unlisted} of {len(kernels)} kernels for the "
            f'{machine.chip}. Where one fails, run its operator under jax_aclnn.backend("xla").'
        )
    advice.append(f"Run `python -m jax_aclnn selftest --backend {machine.backend}`.")
    return advice + [NOT_HARDWARE] * (machine.backend == "emulator")
