"""Runs a serialised program on arrays of the host, in this process or in one of its own.

The child runs this file as a script. It imports nothing else, and so starts at once.
"""

import ctypes
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

_MOST_SECONDS = 300


class Trial(NamedTuple):
    """``handler`` is the path of our library, and ``runtime`` is "cann" or "emulator"."""

    handler: str
    runtime: str
    device: int
    program: bytes
    parameters: Sequence[bytes]
    result_sizes: Sequence[int]
    runs: int


class TrialError(Exception):
    pass


def run(trial: Trial) -> list[list[bytes]]:
    """The results of each run."""
    results = [
        list(map(ctypes.create_string_buffer, trial.result_sizes)) for _ in range(trial.runs)
    ]
    outputs = [ctypes.addressof(each) for run in results for each in run]
    problem = ctypes.create_string_buffer(4096)
    failed = ctypes.CDLL(trial.handler).jax_aclnn_npu_try(
        trial.runtime.encode(),
        trial.device,
        trial.program,
        ctypes.c_size_t(len(trial.program)),
        (ctypes.c_char_p * len(trial.parameters))(*trial.parameters),
        trial.runs,
        (ctypes.c_void_p * len(outputs))(*outputs),
        problem,
        ctypes.c_size_t(len(problem)),
    )
    if failed:
        raise TrialError(problem.value.decode(errors="replace"))
    return [[each.raw for each in run] for run in results]


def run_in_child(trial: Trial) -> list[list[bytes]]:
    """A fault, a crash or a hang there leaves this process and its device's stream alone."""
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(
            command, input=pickle.dumps(tuple(trial)), capture_output=True, timeout=_MOST_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TrialError(str(error)) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise TrialError(f"the process that ran it ended with status {done.returncode}. {said}")
    return pickle.loads(done.stdout)


if __name__ == "__main__":
    import os

    # CANN may print to standard output.
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        try:
            pickle.dump(run(Trial(*pickle.load(sys.stdin.buffer))), answer)
        except TrialError as error:
            sys.exit(str(error))
