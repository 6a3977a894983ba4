"""What `selftest` finds for one operator, in each dtype and direction."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_aclnn._cli import cases
from jax_aclnn._cli.machine import Machine
from jax_aclnn._core.operator import Operator
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn.testing._checker import HALF_PRECISION_TOLERANCES, Checker, Difference, difference

DIRECTIONS = ("forward", "backward")

# float32 has room for the chips' own approximations.
TOLERANCES = {"float32": 1e-4, **HALF_PRECISION_TOLERANCES}

STATUSES = {
    "pass": "the kernels ran and agree with the jnp lowering",
    "jnp": "agrees, but is computed in jnp: CANN has no such backward kernel",
    "no kernel": "this chip lacks the kernel",
    "no dtype": "this chip lacks the dtype",
    "MISMATCH": "a result differs from the jnp lowering's",
    "NOT RUN": "a kernel that should have run did not",
    "ERROR": "the call raised",
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    operator: str
    dtype: str
    direction: str
    status: str
    detail: str = ""
    comparisons: int = 0
    launches: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def is_failure(self) -> bool:
        return self.status.isupper()


def measured_difference(result: Any, reference: Any, saturates: bool) -> Difference:
    """Relative where a result is large, and absolute where it is small.

    The gradient of a mean is small throughout, and must not pass for that.
    """
    is_one_number = sum(map(np.size, jax.tree.leaves(result))) == 1
    return difference(result, reference, (1 if is_one_number else 1e-3, 1), saturates)


class DirectionCheck:
    """The ``operators`` of one public function, forward or backward. All cases share a program."""

    def __init__(self, operators: Sequence[Operator], direction: str, machine: Machine) -> None:
        self._operators, self._direction, self._machine = operators, direction, machine
        self._kernels = self._kernels_for(direction)
        samples = [sample for operator in operators for sample in operator.samples]
        # Where no kernel is at stake, the plain form is enough.
        self._cases = [case for case in cases.cases_for(samples) if self._kernels or case.is_plain]
        self._data = cases.data_for(samples, machine.saturates)
        self._long_list = cases.long_list_for(samples) if direction == "forward" else None
        self._checker = Checker(self._program, machine.backend)

    def _kernels_for(self, direction: str) -> list[Kernel]:
        return [
            k for operator in self._operators for k in getattr(operator, f"{direction}_kernels")
        ]

    def _program(self, arguments: Sequence[Any]) -> list[Any]:
        pairs = zip(self._cases, arguments, strict=True)
        return [getattr(case, self._direction)(*arrays) for case, arrays in pairs]

    def outcome(self, dtype: str, with_long_list: bool) -> Outcome:
        outcome = functools.partial(
            Outcome, self._operators[0].function_name, dtype, self._direction
        )
        if dtype == "bfloat16" and not self._machine.bfloat16:
            return outcome("no dtype")
        self._checker.launches.clear()
        try:
            found = dict(self._differences(dtype, with_long_list))
        except (
            jax.errors.JaxRuntimeError,
            ValueError,
        ) as error:  # JAX raises a failed launch as either
            return outcome("no kernel" if self._needs_unlisted_kernel() else "ERROR", str(error))
        launches = {kernel.name: self._checker.launches[kernel.name] for kernel in self._kernels}
        if wrong := [case for case in found if found[case].size > TOLERANCES[dtype]]:
            worst = max(wrong, key=found.__getitem__)
            status = "MISMATCH"
            detail = f"{len(wrong)} of {len(found)} differ. {worst}: {found[worst].description}"
        elif idle := [kernel for kernel, count in launches.items() if not count]:
            status, detail = "NOT RUN", f"never launched: {', '.join(idle)}"
        else:
            status = "pass" if launches else "jnp"
            detail = f"the largest difference is {max(found.values()).size:.1e}"
        return outcome(status, detail, len(found), launches)

    def _needs_unlisted_kernel(self) -> bool:
        needs_forward = any(operator.has_residuals for operator in self._operators)
        kernels = self._kernels + self._kernels_for("forward") * needs_forward
        return any(map(self._machine.is_unlisted, kernels))

    def _differences(self, dtype: str, with_long_list: bool) -> Iterator[tuple[str, Difference]]:
        compare = functools.partial(measured_difference, saturates=self._machine.saturates)
        for data in self._data:
            given = [case.arguments(data, jnp.dtype(dtype)) for case in self._cases]
            results, references = (
                self._checker.on_kernels(given),
                self._checker.in_jnp(_wide(given)),
            )
            for case, result, reference in zip(self._cases, results, references, strict=True):
                yield f"{case}, {data.name}", compare(result, reference)
        if with_long_list and (long := self._long_list):
            # The reference maps a short list, which compiles much faster than a long one.
            stacked = long.arguments(cases.RANDOM, jnp.dtype(dtype))
            lists = [[member for stack in stacks for member in stack] for stacks in stacked]
            kernels, mapped = (Checker(f, self._machine.backend) for f in (long.call, long.forward))
            yield str(long), compare(kernels.on_kernels(*lists), mapped.in_jnp(*_wide(stacked)))
            self._checker.launches += kernels.launches


def _wide(arguments: Any) -> Any:
    """In float32, so that one compiled reference serves every dtype."""
    return jax.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(np.float32), arguments)
