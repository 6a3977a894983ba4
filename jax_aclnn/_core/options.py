"""The kinds of option that an operator can declare. Each one's ``parse`` is its only check."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax import Array

from jax_aclnn._core.arguments import as_scalar, one_of, unwrapped
from jax_aclnn._errors import AclnnTypeError, AclnnValueError
from jax_aclnn._numerics.attention import UNLIMITED
from jax_aclnn._numerics.reductions import MEAN

ReductionName = Literal["none", "mean", "sum"]

FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_static(owner: str, name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise AclnnTypeError(
            f"{owner}: {name} is traced, but must be known when tracing. Mark it static, as in "
            f'jax.jit(f, static_argnames="{name}"), or close over it.'
        )


def as_integer(owner: str, name: str, value: Any) -> int:
    if value.__class__ is int:
        return value
    check_static(owner, name, value)
    try:
        return operator.index(value)
    except TypeError:
        raise AclnnTypeError(f"{owner}: {name} is {value!r}, but must be an integer.") from None


@dataclasses.dataclass(frozen=True)
class Integer:
    """A static integer."""

    name: str
    default: int

    def parse(self, owner: str, value: Any) -> int:
        return as_integer(owner, self.name, value)


DEFAULT_AXIS = "default"


@dataclasses.dataclass(frozen=True)
class OptionalAxis:
    """A static integer, or None for the operator's own choice."""

    name: str = "axis"
    default: None = None

    def parse(self, owner: str, value: Any) -> int | str:
        is_default = value is None or value is DEFAULT_AXIS
        return DEFAULT_AXIS if is_default else as_integer(owner, self.name, value)


@dataclasses.dataclass(frozen=True)
class WindowSize:
    """A static integer, a pair of them, or None for no limit."""

    name: str = "local_window_size"
    default: None = None

    def parse(self, owner: str, value: Any) -> int | tuple[int, ...]:
        def side(size: Any) -> int:
            return max(-UNLIMITED, min(as_integer(owner, self.name, size), UNLIMITED))

        if not isinstance(value, tuple | list):
            return UNLIMITED if value is None else side(value)
        if len(value) != 2:
            raise AclnnValueError(
                f"{owner}: {self.name} is {value!r}, but must be an integer or (left, right)."
            )
        return tuple(map(side, value))


@dataclasses.dataclass(frozen=True)
class Choice:
    """A static option with a few allowed values."""

    name: str
    default: Any
    values: tuple[Any, ...]

    def parse(self, owner: str, value: Any) -> Any:
        check_static(owner, self.name, value)
        if not (isinstance(value, str | int) or np.ndim(value) == 0) or value not in self.values:
            allowed = one_of([repr(choice) for choice in self.values])
            raise AclnnValueError(f"{owner}: {self.name} is {value!r}, but must be {allowed}.")
        return self.values[self.values.index(value)]


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A loss's static ``reduction``. It is stored as the kernels' code: its name's position."""

    names: tuple[str, ...] = ("none", "mean", "sum")
    name: str = "reduction"
    default: int = MEAN

    def parse(self, owner: str, value: Any) -> int:
        if isinstance(value, str) and value in self.names:
            return self.names.index(value)
        check_static(owner, self.name, value)
        is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
        if is_integer and 0 <= as_integer(owner, self.name, value) < len(self.names):
            return int(value)
        raise AclnnValueError(
            f"{owner}: reduction is {value!r}, but must be "
            f"{one_of([repr(name) for name in self.names])} "
            f"(or the kernels' {one_of(range(len(self.names)))})."
        )


@dataclasses.dataclass(frozen=True)
class Real:
    """A real number, which may be traced, mapped and differentiated.

    Attributes:
        requirement: What it must be, for the error message.
        allows: Tests that, on a Python number or an array, and is false for NaN. A traced value
            cannot be refused, so one that fails makes the result NaN.
        is_rounded_to_x: Whether it is rounded to the dtype of ``x``, as a threshold is.
    """

    name: str
    default: float
    requirement: str = "a number"
    allows: Callable[[Any], Any] = lambda value: value == value
    is_rounded_to_x: bool = False

    def parse(self, owner: str, value: Any) -> float | Array:
        if not isinstance(value, int | float | np.integer | np.floating):
            value = unwrapped(value)
            scalar = as_scalar(owner, self.name, value)
            if isinstance(value, jax.core.Tracer):
                return scalar
        if not self.allows(float(value)):
            raise AclnnValueError(
                f"{owner}: {self.name} is {value}, but must be {self.requirement}."
            )
        return float(value)


Option = Integer | OptionalAxis | WindowSize | Choice | Reduction | Real
