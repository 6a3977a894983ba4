"""The built-in operators. `primitives`, `selftest`, the manual, tests and benchmark read this."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax_aclnn._core.operator import Operator
from jax_aclnn._core.samples import Sample
from jax_aclnn._kernels import targets

Function = TypeVar("Function", bound=Callable[..., Any])

# The operators of each public function, by its name.
FUNCTIONS: dict[str, tuple[Operator, ...]] = {}


def register(*operators: Operator) -> Callable[[Function], Function]:
    """Decorate the public function of an operator, or of a foreach operator and its scalar twin."""

    def decorate(function: Function) -> Function:
        FUNCTIONS[function.__name__] = operators
        targets.register_early(kernel.name for operator in operators for kernel in operator.kernels)
        return function

    return decorate


def all_operators() -> list[Operator]:
    return [operator for operators in FUNCTIONS.values() for operator in operators]


def all_samples() -> list[Sample]:
    return [sample for operator in all_operators() for sample in operator.samples]
