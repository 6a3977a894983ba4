"""Count what decides a step's time on the npu platform, beside PyTorch eager and XLA's CPU plan.

It uses the emulator, unless JAX_PLATFORMS=npu,cpu chooses a real NPU, where it times them too.
"""

import argparse
import importlib.util
import os
import time
from collections.abc import Sequence
from typing import Any

import jax

import jax_aclnn
from benchmarks import devices, timing
from benchmarks.steps.workloads import GPT2_SMALL, WORKLOADS, Step, Workload, gpt_step
from jax_aclnn._table import table
from jax_aclnn.testing import emulator

Row = dict[str, float]

# By heading, the unit and the format.
_COLUMNS = {
    "launches": (1, ",.0f"),
    "torch launches": (1, ",.0f"),
    "MiB moved": (2**20, ",.1f"),
    "torch MiB moved": (2**20, ",.1f"),
    "CANN calls": (1, ",.0f"),
    "waits": (1, ".0f"),
    "peak MiB": (2**20, ",.1f"),
    "XLA peak MiB": (2**20, ",.1f"),
    "compile s": (1, ".1f"),
    "XLA compile s": (1, ".1f"),
    "ms": (1e-3, ".2f"),
    "torch ms": (1e-3, ".2f"),
}


def count(workload: Workload, step: Step) -> Row:
    """The counts that need no run."""
    report = jax_aclnn.explain(step.function, step.static, *step.arguments)
    runs = [(workload.loop_steps if each.in_loop else 1, each) for each in report.launches]
    row: Row = {
        "launches": sum(times for times, _ in runs),
        "MiB moved": sum(times * launch.device_bytes for times, launch in runs),
        "waits": len(report.synchronisations),
        "peak MiB": report.peak_bytes,
    }
    if importlib.util.find_spec("torch"):
        from benchmarks.steps import torch_counts

        row["torch launches"], row["torch MiB moved"] = torch_counts.count(workload)
    return row


def _compile(step: Step, platform: str) -> tuple[Any, float]:
    """Tracing and lowering are JAX's, so they are left out of the seconds."""
    with jax.default_device(jax.devices(platform)[0]), jax_aclnn.backend("auto"):
        lowered = step.function.lower(step.static, *step.arguments)
    start = time.perf_counter()
    return lowered.compile(), time.perf_counter() - start


def _compare_with_xla(step: Step) -> Row:
    compiled, seconds = _compile(step, "cpu")
    plan = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    row = {"XLA peak MiB": held + plan.temp_size_in_bytes, "XLA compile s": seconds}
    return row | {"compile s": _compile(step, "npu")[1]}


def count_calls(step: Step) -> Row:
    """Every call into CANN during a warm step, the wait for its result included."""
    call = step.warm_call()
    emulator.clear_records()
    call()
    return {"CANN calls": len(emulator.calls())}


def time_beside_torch(workload: Workload, step: Step, rounds: int) -> Row:
    calls = {"ms": step.warm_call()}
    if device := devices.torch_device():
        import torch

        from benchmarks.steps import torch_models
        from benchmarks.torch_calls import waiting_for

        with torch.device(device):
            calls["torch ms"] = waiting_for(getattr(torch_models, workload.peer)(**workload.sizes))
    samples = timing.interleaved(calls, rounds)
    return {name: timing.quartiles(seconds)["median"] for name, seconds in samples.items()}


def _measure(workload: Workload, rounds: int) -> Row:
    step = workload.build()
    row = count(workload, step) | _compare_with_xla(step)
    if not devices.is_emulated():
        return row | time_beside_torch(workload, step, rounds)
    return row if workload.is_large else row | count_calls(step)


def _format(rows: dict[str, Row]) -> str:
    def cell(row: Row, name: str) -> str:
        unit, form = _COLUMNS[name]
        return format(row[name] / unit, form) if name in row else "-"

    names = [name for name in _COLUMNS if any(name in row for row in rows.values())]
    body = [[step, *(cell(row, name) for name in names)] for step, row in rows.items()]
    return table([["step", *names], *body])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.steps", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15, help="of timing, on a real NPU")
    parser.add_argument("--growth", action="store_true", help="compile GPT-2 at two depths instead")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.steps if name not in WORKLOADS]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(WORKLOADS)}")
    jax_aclnn.use_npu(emulate="npu" not in os.environ.get("JAX_PLATFORMS", ""))
    print(f"On {jax.devices()[0]!r}, with JAX {jax.__version__}.")
    if options.growth:
        steps = {f"{n} layers": gpt_step(GPT2_SMALL | {"layers": n}) for n in (12, 120)}
        rows = {name: {"compile s": _compile(step, "npu")[1]} for name, step in steps.items()}
    else:
        rows = {
            name: _measure(WORKLOADS[name], options.rounds) for name in options.steps or WORKLOADS
        }
    print(_format(rows))
