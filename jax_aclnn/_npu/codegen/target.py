"""What the compiler knows about the chip, and about the kernels that were made for it so far."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_aclnn._npu.codegen.kernels import BUDGETS, Kernel, generate
from jax_aclnn._npu.codegen.plans import Plan
from jax_aclnn._npu.errors import warn

SWITCH_VARIABLE = "JAX_ACLNN_GENERATED_KERNELS"
# What the vendor's compiler says when a kernel does not fit a core's memory.
TILES_TOO_LARGE = "ub overflow"

# A kernel, with the scalars that a program gave each of its plans.
Use = tuple[Kernel, Sequence[Mapping[int, Any]]]


class UnavailableError(Exception):
    """There can be no generated kernels here."""


class NoGeneratedKernelWarning(UserWarning):
    """Some work takes separate launches, although the user did not choose that."""


class Verdict(NamedTuple):
    """A kernel's binary, or else the ``problem`` with it."""

    binary: bytes = b""
    problem: str = ""


@dataclasses.dataclass
class Target:
    """Without ``build``, a kernel's text is its binary, as the emulator takes it.

    Attributes:
        cores: How many vector cores the chip has, or 0 if there are to be no generated kernels.
        build: Finds the verdicts on new kernels, with the help of a device.
        excuse: Why there are none, unless the user chose that.
        _given_up: For each kernel that a program did without, whether the user has been told.
    """

    cores: int = 0
    build: Callable[[Sequence[Use], int], Sequence[Verdict]] | None = None
    verdicts: dict[str, Verdict] = dataclasses.field(default_factory=dict)
    excuse: str = ""
    _is_excused: bool = False
    _given_up: dict[str, bool] = dataclasses.field(default_factory=dict)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def choose(self, plans: tuple[Plan, ...]) -> Kernel | None:
        """The one with the largest tiles that is not known to fail."""
        kernel = None
        for kernel in filter(None, (generate(plans, budget) for budget in BUDGETS)):
            if not (problem := self.verdicts.get(kernel.name, Verdict()).problem):
                return kernel
            if TILES_TOO_LARGE not in problem:
                break
        if kernel:
            self._given_up.setdefault(kernel.name, False)
        return None

    def binaries(self, uses: Mapping[str, Use], device: int) -> dict[str, bytes] | None:
        """Builds those that are new. None if one fails, so that the program must choose again."""
        if not self.build:
            return {name: kernel.text.encode() for name, (kernel, _) in uses.items()}
        with self._lock:
            new = [name for name in uses if name not in self.verdicts]
            if new and not self.cores:  # as another thread has just found
                raise UnavailableError
            try:
                verdicts = self.build([uses[name] for name in new], device) if new else []
            except UnavailableError as error:
                self.cores, self.excuse = 0, str(error)
                raise
            self.verdicts.update(zip(new, verdicts, strict=True))
        if any(self.verdicts[name].problem for name in uses):
            return None
        return {name: self.verdicts[name].binary for name in uses}

    def warn(self) -> None:
        """Of what has failed since the last time."""
        with self._lock:
            excuse = "" if self._is_excused else self.excuse
            self._is_excused = bool(self.excuse)
            failed = [name for name, is_told in list(self._given_up.items()) if not is_told]
            self._given_up |= dict.fromkeys(failed, True)
        if excuse:
            warn(
                "jax_aclnn's npu platform has no generated kernels, so elementwise work takes "
                f"a launch for each operation. The cause: {excuse} To choose this, and not be "
                f"warned, set {SWITCH_VARIABLE}=0.",
                NoGeneratedKernelWarning,
            )
        elif failed:
            others = f", and so does that of {len(failed) - 1} more" * (len(failed) > 1)
            warn(
                f"The work of the generated kernel {failed[0]} takes separate launches{others}. "
                f"The answers are the same. The cause: {self.verdicts[failed[0]].problem}",
                NoGeneratedKernelWarning,
            )

    def for_planning(self) -> "Target":
        """One that knows the same, and builds nothing."""
        return Target(self.cores, None, self.verdicts)
