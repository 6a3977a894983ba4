"""Compiles and checks new kernels, several at a time, and remembers the verdicts."""

import concurrent.futures
import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jax_aclnn._native import library, trial
from jax_aclnn._npu.codegen import cache
from jax_aclnn._npu.codegen.check import Check
from jax_aclnn._npu.codegen.kernels import BUDGETS, generate
from jax_aclnn._npu.codegen.plans import Plan
from jax_aclnn._npu.codegen.target import TILES_TOO_LARGE, UnavailableError, Use, Verdict
from jax_aclnn._npu.codegen.toolchain import CompileError, Compiler
from jax_aclnn._npu.errors import warn
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.nests import Node
from jax_aclnn._npu.ir.program import Program
from jax_aclnn._npu.memory.replayable import FEWEST_REPLAYED
from jax_aclnn._npu.plugin.serialize import serialize_for_executor

SECONDS_BETWEEN_REPORTS = 5.0
_MOST_THREADS = 32
_ENDED_IN_CHECK = "a process ended while it was checking this kernel"


def known_kernel() -> Use:
    """``x * number + x``, which has each kind of argument."""
    body = (
        Node("load", FLOAT32),
        Node("scalar", FLOAT32),
        Node("multiply", FLOAT32, (0, 1)),
        Node("add", FLOAT32, (2, 0)),
        Node("store", FLOAT32, (3,)),
    )
    plan = Plan(body, ((0, (1,)), (4, (1,))), 0, False, 1, 1, frozenset())
    kernel = generate((plan,), BUDGETS[-1])
    assert kernel
    return kernel, [{1: np.float32(1.5)}]


class KernelBuilder:
    """For one compiler and one chip."""

    def __init__(self, runtime: str, compiler: Compiler, cores: int, folder: Path) -> None:
        self._runtime, self.compiler, self._cores, self._folder = runtime, compiler, cores, folder
        self._has_passed_probe = False
        # Checks take turns, so that their memory does not add up.
        self._checking = threading.Lock()

    def __call__(self, uses: Sequence[Use], device: int) -> list[Verdict]:
        if not self._has_passed_probe:
            self._use_a_writable_folder()
            if problem := self._probe(device).problem:
                raise UnavailableError(f"a first, known kernel failed: {problem}")
            self._has_passed_probe = True
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        with contextlib.ExitStack() as stack:
            pool = concurrent.futures.ThreadPoolExecutor(threads, "jax_aclnn_compile")
            stack.callback(pool.shutdown, cancel_futures=True)
            futures = [pool.submit(self._verdict, use, device) for use in uses]
            while pending := concurrent.futures.wait(futures, SECONDS_BETWEEN_REPORTS).not_done:
                print(
                    f"jax_aclnn: compiled {len(uses) - len(pending)} of {len(uses)} new kernels. "
                    f"They are kept in {self._folder}.",
                    file=sys.stderr,
                    flush=True,
                )
            return [future.result() for future in futures]

    def _probe(self, device: int) -> Verdict:
        """In another process, since a launch that CANN does not expect can fault the device."""
        return self._verdict(known_kernel(), device, is_probe=True)

    def _use_a_writable_folder(self) -> None:
        try:
            with cache.locked_entry(self._folder, "lock", ""):
                pass
        except OSError as error:
            self._spare_folder = tempfile.TemporaryDirectory(prefix="jax_aclnn_")
            self._folder = Path(self._spare_folder.name)
            warn(
                "jax_aclnn cannot keep its generated kernels, so each process compiles them "
                f"again: {error}. Set {cache.CACHE_VARIABLE} to a folder that it can write in.",
                UserWarning,
            )

    def _verdict(self, use: Use, device: int, is_probe: bool = False) -> Verdict:
        """A failure that may pass, such as a full device, is not remembered."""
        kernel, key = use[0], repr([self._runtime, self.compiler.identity, use[0].text])
        try:
            with cache.locked_entry(self._folder, kernel.name, key) as entry:
                if not (verdict := entry.read()):
                    entry.write(verdict := self._build(use, entry, device, is_probe))
                again = f". Delete {entry.file.name} to try it again."
                return verdict._replace(problem=verdict.problem and verdict.problem + again)
        except (CompileError, trial.TrialError, OSError) as error:
            return Verdict(problem=str(error))

    def _build(self, use: Use, entry: cache.Entry, device: int, is_probe: bool) -> Verdict:
        try:
            binary = self.compiler.compile(use[0].text)
        except CompileError as error:
            if TILES_TOO_LARGE not in str(error):
                raise
            return Verdict(problem=str(error))
        with self._checking:
            problem = self._check(Check(use, binary, self._cores), entry, device, is_probe)
        return Verdict(problem=problem) if problem else Verdict(binary)

    def _check(self, check: Check, entry: cache.Entry, device: int, is_probe: bool) -> str | None:
        """The probe is launched often enough to be replayed as a graph."""
        here = functools.partial(self._run, trial.run, device)
        if is_probe:
            in_child = functools.partial(self._run, trial.run_in_child, device)
            return check.find_problem(here, in_child, FEWEST_REPLAYED)
        entry.write(Verdict(problem=_ENDED_IN_CHECK))
        try:
            return check.find_problem(here, here)
        finally:
            entry.write(None)

    def _run(
        self,
        how: Callable[[trial.Trial], list[list[bytes]]],
        device: int,
        program: Program,
        parameters: Sequence[np.ndarray],
        runs: int,
    ) -> list[list[np.ndarray]]:
        types = [each for _, each in program.results]
        where = str(library.path("handler")), self._runtime, device
        inputs, sizes = [x.tobytes() for x in parameters], [each.nbytes for each in types]
        results = how(trial.Trial(*where, serialize_for_executor(program), inputs, sizes, runs))
        return [
            [
                np.frombuffer(bytearray(data), each.dtype)
                for data, each in zip(run, types, strict=True)
            ]
            for run in results
        ]
