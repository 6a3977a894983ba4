"""Time jax_aclnn's operators beside plain JAX, PyTorch and the memory limit."""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import jax_aclnn
from benchmarks import baseline, devices, processes, report
from benchmarks.cases import CASES, MODES, TARGET_SIZE, Case
from benchmarks.measure import PEERS, TORCH_PEERS, Row, measure, measure_eager

DTYPES = ("float32", "bfloat16", "float16")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # On an NPU, torch.compile needs a backend of the vendor's.
    missing_peers = {"cpu": (), "npu": ("compile",), None: TORCH_PEERS}[devices.torch_device()]
    at_hand = [peer for peer in PEERS if peer not in missing_peers]
    modes = (*MODES, "eager")
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=[".*"], help="regular expressions for whole operator names")
    add("--backend", choices=("auto", "xla", "ascend", "emulator"), default="auto")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES[:2])
    add("--mode", nargs="+", choices=modes, default=modes)
    add(
        "--size",
        nargs="+",
        type=_positive,
        default=[TARGET_SIZE],
        help="elements in the first argument",
    )
    quick = [peer for peer in at_hand if peer != "compile"]
    add("--peer", nargs="+", choices=PEERS, default=quick, help="default: all at hand but compile")
    add("--baseline", type=Path, help="another checkout of jax-aclnn, as one more peer")
    add("--rounds", type=_positive, default=5)
    add("--processes", type=_positive, default=3, help="how many fresh processes repeat the run")
    add("--json", type=Path, default=Path("build/benchmark.json"))
    add("--plot", type=Path, default=Path("build/benchmark.png"))
    add("--no-plot", dest="plot", action="store_const", const=None)
    options = parser.parse_args(argv)
    if missing := [peer for peer in options.peer if peer not in at_hand]:
        parser.error(
            f"the peer {missing[0]} needs PyTorch on this device: the `torch` extra, or torch_npu"
        )
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: install the `bench` extra, or pass --no-plot")
    if options.baseline and not (options.baseline / "jax_aclnn/__init__.py").exists():
        parser.error(f"{options.baseline} is no checkout of jax-aclnn")
    options.cases = {}
    for pattern in options.patterns:
        try:
            found = [case for case in CASES.values() if _matches(pattern, case)]
        except re.error as error:
            parser.error(f"{pattern!r} is no regular expression: {error}")
        if not found:
            parser.error(f"{pattern!r} matches none of {', '.join(CASES)}")
        options.cases |= {case.name: case for case in found}
    return options


def _matches(pattern: str, case: Case) -> bool:
    if pattern in CASES and "[" in pattern:
        return pattern == case.name
    return re.fullmatch(pattern, case.operator) is not None


def _rows(options: argparse.Namespace) -> Iterator[Row]:
    other = options.baseline and baseline.load(options.baseline)
    for case in options.cases.values():
        other_form = baseline.form_of(case, other) if other else None
        sizes = [case.only_size] if case.only_size else options.size
        modes = [mode for mode in case.modes if mode in options.mode]
        # torch.compile would spend minutes on each list of a thousand arrays.
        peers = [peer for peer in options.peer if not (case.only_size and peer == "compile")]
        for size, dtype, mode in itertools.product(sizes, options.dtype, modes):
            yield measure(case, mode, dtype, size, peers, options.rounds, other_form)
        if "eager" in options.mode and case.modes == MODES and not case.only_size:
            yield measure_eager(case, options.rounds)


def _setting(options: argparse.Namespace) -> dict[str, Any]:
    packages = ["jax", "optax"] + ["torch"] * any(peer in TORCH_PEERS for peer in options.peer)
    return {
        "backend": options.backend,
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    setting, rows = _setting(options), []
    title = ", ".join(f"{name} {value}" for name, value in setting.items())
    options.json.parent.mkdir(parents=True, exist_ok=True)
    if devices.is_emulated():
        print("These are the emulator's times. They say nothing about an NPU.")
    if options.processes == 1:
        measured: Iterable[Row] = _rows(options)
    else:
        measured = processes.repeated(sys.argv[1:] if argv is None else argv, options.processes)
    print(title, report.header(options.processes), sep="\n")
    with jax_aclnn.backend(options.backend):
        for row in measured:
            rows.append(row)
            print(report.line(row), flush=True)
            # After every row, so that an interrupted run in one process keeps what it has.
            options.json.write_text(json.dumps({"setting": setting, "rows": rows}))
    print(report.summary(rows))
    if options.plot and any(row["mode"] in MODES for row in rows):
        from benchmarks import plot

        options.plot.parent.mkdir(parents=True, exist_ok=True)
        plot.save(rows, title, options.plot)
