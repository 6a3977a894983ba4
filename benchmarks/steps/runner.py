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
from benchmarks.steps import large, loops
from benchmarks.steps.pieces import PIECES, Piece
from benchmarks.steps.workloads import GPT2_SMALL, WORKLOADS, Step, Workload, gpt_step
from jax_aclnn._npu.explain.records import estimate_seconds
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
    "launches a step": (1, ",.1f"),
    "% replayed": (0.01, ".1f"),
    "CANN calls a step": (1, ",.1f"),
    "peak MiB": (2**20, ",.1f"),
    "GB moved": (1e9, ",.1f"),
    "TFLOP": (1e12, ",.2f"),
    "peak GiB": (2**30, ",.2f"),
    "collective GB": (1e9, ",.1f"),
    "% overlapped": (0.01, ".1f"),
    "roofline": (1, ",.2f"),
    "bytes over the limit": (1, ",.2f"),
    "XLA peak MiB": (2**20, ",.1f"),
    "compile s": (1, ".1f"),
    "XLA compile s": (1, ".1f"),
    "ms": (1e-3, ".2f"),
    "torch ms": (1e-3, ".2f"),
}


def count(workload: Workload, step: Step) -> Row:
    """The counts that need no run."""
    report = jax_aclnn.explain(step.function, step.static, *step.arguments)
    row: Row = {
        "launches": sum(launch.repeats for launch in report.launches),
        "MiB moved": report.device_bytes,
        "waits": len(report.synchronisations),
        "peak MiB": report.peak_bytes,
    }
    if importlib.util.find_spec("torch"):
        from benchmarks.steps import torch_counts, torch_models

        counts = torch_counts.count(getattr(torch_models, workload.peer), workload.sizes)
        row["torch launches"], row["torch MiB moved"] = counts.launches, counts.bytes
    return row


def size_model(model: large.Model) -> dict[str, Row]:
    """A row for us, one for PyTorch and one for the limit."""
    step, work = model.build(**model.options)
    report = jax_aclnn.explain(step.function, step.static, *step.arguments)
    held = large.nbytes(step.arguments)
    # A training step writes its state anew. A decoding step changes little of its cache.
    least = held + (held if step.donated == 0 else 0)

    def row(nbytes: int, flops: int, peak: int, seconds: float) -> Row:
        roofline = seconds / estimate_seconds(0, {"bfloat16": work})
        return {"GB moved": nbytes, "TFLOP": flops, "peak GiB": peak, "roofline": roofline}

    figures = report.device_bytes, sum(report.flops.values()), report.peak_bytes
    launches = {"launches": sum(launch.repeats for launch in report.launches)}
    rows = {"": launches | row(*figures, report.estimated_seconds)}
    if report.collectives:
        rows[""]["collective GB"] = sum(each.repeats * each.nbytes for each in report.collectives)
        rows[""]["% overlapped"] = report.overlapped_share
    if importlib.util.find_spec("torch"):
        from benchmarks.steps import torch_counts, torch_large

        peer = torch_counts.count(getattr(torch_large, model.peer), model.options)
        figures = peer.bytes, peer.flops, peer.peak_bytes
        rows["PyTorch"] = {"launches": peer.launches} | row(*figures, peer.seconds)
    return rows | {"limit": row(least, work, held, estimate_seconds(least, {"bfloat16": work}))}


def size_piece(piece: Piece) -> Row:
    report = piece.explain()
    return {
        "launches": sum(launch.repeats for launch in report.launches),
        "peak GiB": report.peak_bytes,
        "bytes over the limit": report.device_bytes / piece.limit(),
    }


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
    known = [*WORKLOADS, *large.MODELS, *PIECES, *loops.LOOPS]
    parser.add_argument("steps", nargs="*", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=15, help="of timing, on a real NPU")
    parser.add_argument("--growth", action="store_true", help="compile GPT-2 at two depths instead")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.steps if name not in known]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(known)}")
    jax_aclnn.use_npu(emulate="npu" not in os.environ.get("JAX_PLATFORMS", ""))
    print(f"On {jax.devices()[0]!r}, with JAX {jax.__version__}.")
    if options.growth:
        steps = {f"{n} layers": gpt_step(GPT2_SMALL | {"layers": n}) for n in (12, 120)}
        print(_format({name: {"compile s": _compile(x, "npu")[1]} for name, x in steps.items()}))
        return
    names = options.steps or known
    small = {name: _measure(WORKLOADS[name], options.rounds) for name in names if name in WORKLOADS}
    models = {
        f"{name} {whose}".strip(): row
        for name in names
        if name in large.MODELS
        for whose, row in size_model(large.MODELS[name]).items()
    }
    pieces = {name: size_piece(PIECES[name]) for name in names if name in PIECES}
    looped = {name: loops.count(loops.LOOPS[name]) for name in names if name in loops.LOOPS}
    print("\n\n".join(_format(rows) for rows in (small, models, pieces, looped) if rows))
