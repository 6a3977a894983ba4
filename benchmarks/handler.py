"""The native library on the emulator: its soundness under load, and its own cost for each call.

Run `python -m benchmarks.handler` in a checkout, with a C++ compiler. It exits non-zero if a
target is missed. Nothing here says anything about an NPU's speed.
"""

import argparse
import ctypes
import dataclasses
import functools
import operator
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.plugin.conditions import REPLAY_VARIABLE
from jax_aclnn._npu.plugin.registration import make_client
from jax_aclnn.testing import emulator

LOWERING = Path(__file__).parents[1] / "lowering"
THREADS, PERIODS, SHAPES = 8, 10, 32
CHAIN, ROUNDS = 500, 200
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    measured: str
    target: str = ""
    is_met: bool = True

    def __str__(self) -> str:
        verdict = f"{'met' if self.is_met else 'MISSED'}: {self.target}" if self.target else ""
        return f"{self.name:38}{self.measured:52}{verdict}".rstrip()


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def summed_squares(x: Any, target: Any) -> Any:
    return jax_aclnn.mse_loss(x, target, "sum")


def count_wrong_results(calls: int, seed: int) -> int:
    """Small whole numbers, drawn afresh for each call, so that every sum is exact."""
    random, wrong = np.random.default_rng(seed), 0
    with jax_aclnn.backend("emulator"):
        for n in random.integers(1, SHAPES + 1, calls):
            x, target = random.integers(-9, 10, (2, n, 2 * n - 1)).astype(np.float32)
            wrong += float(summed_squares(x, target)) != np.square(x - target).sum()
    return wrong


def steady_state(calls: int) -> list[Finding]:
    count_wrong_results(calls, seed=0)
    emulator.clear_records()
    count_wrong_results(calls, seed=1)
    counts = emulator.call_counts()
    mallocs, waits = counts["aclrtMalloc"], counts["aclrtSynchronizeStream"]
    return [
        Finding("steady state: aclrtMalloc", f"{mallocs} in {calls} calls", "0", mallocs == 0),
        Finding("steady state: waits", f"{waits} in {calls} calls", "one a call", waits == calls),
    ]


def under_load(calls: int) -> list[Finding]:
    each = -(-calls // (THREADS * PERIODS))
    total, wrong, host, device = each * THREADS * PERIODS, 0, [], []
    emulator.clear_records()
    with ThreadPoolExecutor(THREADS) as pool:
        for period in range(PERIODS):
            seeds = range(period * THREADS, (period + 1) * THREADS)
            wrong += sum(pool.map(count_wrong_results, [each] * THREADS, seeds))
            host.append(resident_bytes() / MIB)
            device.append(emulator.live_resources()["device_bytes"] / MIB)
    counts = emulator.call_counts()
    launches, waits = counts["aclnnMseLoss"], counts["aclrtSynchronizeStream"]
    emulator.release()
    problems = len(emulator.violations()) + sum(emulator.live_resources().values())

    def flat(name: str, sizes: list[float]) -> Finding:
        measured = f"{sizes[0]:.2f} MiB after a tenth, {sizes[-1]:.2f} at the end"
        return Finding(name, measured, "grows under 1 MiB", sizes[-1] - sizes[0] < 1)

    return [
        Finding(f"{THREADS} threads, {SHAPES} shapes: launches", str(launches), str(total),
                launches == total),
        Finding("  wrong results", str(wrong), "0", wrong == 0),
        Finding("  leaks and breaches of protocol", str(problems), "0", problems == 0),
        Finding("  waits", str(waits), "one a call", waits == total),
        Finding("  aclrtMalloc, as the pool fills", str(counts["aclrtMalloc"])),
        flat("  resident host memory", host),
        flat("  device memory", device),
    ]  # fmt: skip


def build(name: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"lib{name}.so")
        flags = ["-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", f"-I{LOWERING}"]
        inputs = [LOWERING / f"benchmarks/{name}.cc", library.path("emulator")]
        subprocess.run(
            ["c++", *flags, "-isystem", jax.ffi.include_dir(), *inputs, "-o", path], check=True
        )
        return ctypes.CDLL(str(path))


def build_peer() -> Callable[..., Any]:
    jax.ffi.register_ffi_target("direct", jax.ffi.pycapsule(build("direct_call").DirectCall))
    return lambda x, target: jax.ffi.ffi_call("direct", x)(x, target)


def own_cost() -> list[Finding]:
    """XLA and the emulator do the same work for both handlers, so the difference is ours."""
    x, target = jax.device_put(np.full((2, 16), [[0.5], [0.25]], np.float32))

    def chained(step: Callable[..., Any]) -> Any:
        def chain(x: Any, target: Any) -> Any:
            return jax.lax.fori_loop(0, CHAIN, lambda _, x: step(x, target), x)

        with jax_aclnn.backend("emulator"):
            return jax.jit(chain).lower(x, target).compile()

    programs = [chained(lambda x, target: jax_aclnn.mse_loss(x, target, "none"))]
    programs.append(chained(build_peer()))
    emulator.clear_records()
    np.testing.assert_array_equal(*(program(x, target) for program in programs))
    assert emulator.call_counts()["aclnnMseLoss"] == 2 * CHAIN

    def microseconds(program: Any) -> float:
        start = time.perf_counter()
        program(x, target).block_until_ready()
        return (time.perf_counter() - start) / CHAIN * 1e6

    ours, peer = np.transpose([list(map(microseconds, programs)) for _ in range(ROUNDS)])
    low, cost, high = np.percentile(ours - peer, [25, 50, 75])
    return [
        Finding("a call through our handler", f"{np.median(ours):.2f} us"),
        Finding("a call through a hand-written one", f"{np.median(peer):.2f} us"),
        Finding("  ratio", f"{np.median(ours / peer):.2f}"),
        Finding(
            "  the handler's own cost",
            f"{cost:.2f} us (quartiles {low:.2f} to {high:.2f})",
            "under 5 us",
            cost < 5,
        ),
    ]


def launch_cost() -> list[Finding]:
    """The time to enqueue a program on `npu` without replay, beyond a loop of the same calls."""
    device, peer = make_client("emulator").devices()[0], build("direct_loop")
    x = jax.device_put(np.eye(2, dtype=np.float32), device)

    def products(x: Any) -> Any:
        return functools.reduce(operator.matmul, [x] * (CHAIN + 1))

    with mock.patch.dict(os.environ, {REPLAY_VARIABLE: "0"}):
        program = jax.jit(products).lower(x).compile()
    program(x).block_until_ready()  # The first run is rehearsed.
    runs: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (lambda: peer.EnqueueProducts(CHAIN), lambda status: status | peer.WaitForProducts()),
        (functools.partial(program, x), jax.block_until_ready),
    ]

    def microseconds(enqueue: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
        emulator.clear_records()
        # Both enqueue on this thread. Its own clock leaves out the thread that runs the kernels.
        start = time.thread_time()
        pending = enqueue()
        seconds = time.thread_time() - start
        wait(pending)
        counts = emulator.call_counts()
        assert (counts["aclnnMm"], counts["aclCreateTensor"] // CHAIN) == (CHAIN, 3), counts
        assert not emulator.violations()
        return seconds / CHAIN * 1e6

    by_hand, ours = np.transpose([[microseconds(*run) for run in runs] for _ in range(ROUNDS)])
    low, cost, high = np.percentile(ours - by_hand, [25, 50, 75])
    measured = f"{cost:.2f} us (quartiles {low:.2f} to {high:.2f})"
    return [
        Finding("a launch in a hand-written loop", f"{np.median(by_hand):.2f} us"),
        Finding("  npu's own cost", measured, "under 2 us", cost < 2),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="calls under load")
    calls = parser.parse_args().calls
    print(f"JAX {jax.__version__}, {platform.machine()}, {len(os.sched_getaffinity(0))} cores")
    # The peers never free their memory, so they come after the check for leaks.
    findings = [*steady_state(1000), *under_load(calls), *own_cost(), *launch_cost()]
    print(*findings, sep="\n")
    return int(not all(finding.is_met for finding in findings))


if __name__ == "__main__":
    sys.exit(main())
