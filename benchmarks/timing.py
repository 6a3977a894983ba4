"""Time several calls in turn, so that a disturbance reaches them all alike."""

import random
import resource
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Call = Callable[[], Any]
Summary = dict[str, float]

_SHORTEST_SAMPLE = 1e-3  # seconds; quicker calls are repeated


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def interleaved(calls: Mapping[str, Call], rounds: int) -> dict[str, np.ndarray]:
    """Seconds per call in each round. A call must wait for its own result."""
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = int(_SHORTEST_SAMPLE / _seconds(call, 1)) + 1
    samples = {name: np.empty(rounds) for name in calls}
    shuffled = random.Random(0)
    for turn in range(rounds):
        for name in shuffled.sample(list(calls), len(calls)):
            # So that the caches hold this call's data, and its neighbour's threads are asleep.
            _seconds(calls[name], repeats[name])
            samples[name][turn] = _seconds(calls[name], repeats[name])
    return samples


def quartiles(samples: np.ndarray) -> Summary:
    values = np.quantile(samples, (0.25, 0.5, 0.75)).tolist()
    return dict(zip(("low", "median", "high"), values, strict=True))


def compare(calls: Mapping[str, Call], rounds: int) -> dict[str, Any]:
    """Each call's seconds, and its time over that of ``"ours"`` in the same round."""
    faults = _page_faults()
    samples = interleaved(calls, rounds)
    ours = samples["ours"]
    return {
        "page_faults": _page_faults() - faults,
        "seconds": {name: quartiles(times) for name, times in samples.items()},
        "ratio": {name: quartiles(t / ours) for name, t in samples.items() if name != "ours"},
    }
