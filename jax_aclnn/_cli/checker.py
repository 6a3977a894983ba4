"""Check one operator's kernels against the jnp lowering."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn
from jax_aclnn._cli import cases
from jax_aclnn._cli.comparison import TOLERANCES, Difference, difference
from jax_aclnn._cli.machine import LIBRARIES, Machine
from jax_aclnn._cli.operators import DIRECTIONS, kernels_by_operator

STATUSES = {
    "pass": "the kernels ran and agree with the jnp lowering",
    "jnp": "agrees, but is computed in jnp: CANN has no such backward kernel",
    "no kernel": "this chip lacks the kernel",
    "no dtype": "this chip lacks the dtype",
    "MISMATCH": "a result differs from the jnp lowering's",
    "NOT RUN": "a kernel that should have run did not",
    "ERROR": "the call raised",
}

# The programs are run a dozen times on small arrays, so compiling them is nearly all the cost.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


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


def _widened(arguments: Any) -> Any:
    return jax.tree.map(lambda x: x if x.dtype.kind == "i" else x.astype(np.float32), arguments)


class Checker:
    """All of an operator's cases share a program. One float32 reference serves every dtype."""

    def __init__(self, operator: str, machine: Machine) -> None:
        self._operator, self._machine = operator, machine
        self._kernels = kernels_by_operator()[operator]
        self._cases = cases.cases_for(operator)
        # Where no kernel is at stake, the plain form is enough.
        self._checked = {
            d: [i for i, case in enumerate(self._cases) if self._kernels[d] or case.is_plain]
            for d in DIRECTIONS
        }
        self._data = cases.data_for(operator, machine.saturates)
        self._reference = self._program(DIRECTIONS)

    def check(self, dtype: str, with_long_list: bool) -> list[Outcome]:
        if dtype == "bfloat16" and not self._machine.bfloat16:
            return [Outcome(self._operator, dtype, d, "no dtype") for d in DIRECTIONS]
        outcomes: dict[str, Outcome] = {}
        # A failure ends the whole program, so the other direction is run again without it.
        while directions := [d for d in DIRECTIONS if d not in outcomes]:
            try:
                found = self._check(directions, dtype, with_long_list)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                found = [self._failure(directions, dtype, str(error))]
            outcomes |= {outcome.direction: outcome for outcome in found}
        return [outcomes[direction] for direction in DIRECTIONS]

    def _failure(self, directions: Sequence[str], dtype: str, message: str) -> Outcome:
        named = (d for d in directions for k in self._kernels[d] if f"{k.name}: " in message)
        # The handler says this when CANN refuses a kernel that is not listed for the chip.
        status = "no kernel" if f"{self._machine.soc} probably lacks" in message else "ERROR"
        return Outcome(self._operator, dtype, next(named, directions[0]), status, message)

    def _program(self, directions: Sequence[str]) -> Callable[..., Any]:
        def program(arguments: Sequence[Any]) -> dict[tuple[str, int], Any]:
            return {
                (direction, i): getattr(self._cases[i], direction)(*arguments[i])
                for direction in directions
                for i in self._checked[direction]
            }

        return _jit(program)

    def _run_both(
        self, program: Callable[..., Any], given: Any, reference: Callable[..., Any], wide: Any
    ) -> tuple[Any, Any]:
        with jax_aclnn.backend(self._machine.backend):
            results = jax.device_get(program(*given))
        with jax_aclnn.backend("xla"):
            return results, jax.device_get(reference(*_widened(wide)))

    def _check(self, directions: Sequence[str], dtype: str, with_long_list: bool) -> list[Outcome]:
        program = self._program(directions)
        found: dict[str, dict[str, Difference]] = {direction: {} for direction in directions}
        with jax_aclnn.trace() as calls:
            for data in self._data:
                given = ([case.arguments(data, jnp.dtype(dtype)) for case in self._cases],)
                results, references = self._run_both(program, given, self._reference, given)
                for (direction, i), result in results.items():
                    label = f"{self._cases[i]}, {data.name}"
                    found[direction][label] = self._difference(result, references[direction, i])
            if with_long_list and "forward" in directions:
                found["forward"] |= self._check_long_list(dtype)
        ran = [call.kernel for call in calls if call.library == LIBRARIES[self._machine.backend]]
        return [self._verdict(d, dtype, found[d], ran) for d in directions]

    def _check_long_list(self, dtype: str) -> dict[str, Difference]:
        if (case := cases.long_list_for(self._operator)) is None:
            return {}
        stacked = case.arguments(cases.RANDOM, jnp.dtype(dtype))
        lists = [[member for stack in stacks for member in stack] for stacks in stacked]
        pair = self._run_both(_jit(case.call), lists, _jit(case.forward), stacked)
        return {str(case): self._difference(*pair)}

    def _difference(self, result: Any, reference: Any) -> Difference:
        return difference(result, reference, self._machine.saturates)

    def _verdict(
        self, direction: str, dtype: str, found: dict[str, Difference], ran: list[str]
    ) -> Outcome:
        launches = {kernel.name: ran.count(kernel.name) for kernel in self._kernels[direction]}
        wrong = [case for case in found if found[case].size > TOLERANCES[dtype]]
        if wrong:
            worst = max(wrong, key=found.__getitem__)
            status = "MISMATCH"
            detail = f"{len(wrong)} of {len(found)} differ. {worst}: {found[worst].description}"
        elif idle := [kernel for kernel, count in launches.items() if not count]:
            status, detail = "NOT RUN", f"never launched: {', '.join(idle)}"
        else:
            status = "pass" if launches else "jnp"
            detail = f"the largest difference is {max(found.values()).size:.1e}"
        return Outcome(self._operator, dtype, direction, status, detail, len(found), launches)
