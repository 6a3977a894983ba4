"""Evaluates a part of the graph on tiny random arrays, to tell which formula it computes.

Two different rational functions almost never agree at a random point. So this finds a gradient
however autodiff has ordered its terms, and sees a term that cancels, such as that of a maximum.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.passes.factors import Factor, MismatchError, resolved

_MOST_FACTORS = 10
_TOLERANCE = 1e-9


@dataclasses.dataclass(eq=False)
class Term:
    """Its value in a trial is ``function(trial, *values of the operands)``."""

    function: Callable[..., Any]
    operands: Sequence["Term"] = ()


def apply(function: Callable[..., Any], *operands: Term) -> Term:
    return Term(lambda trial, *values: function(*values), operands)


class Trial:
    """Every array has the same axes, one for each factor, so views need no evaluation.

    Attributes:
        keys: The factors of the keys. They are longer, so that masks can hide some.
        has_empty_rows: Whether some query is to see no key.
    """

    def __init__(self, keys: Iterable[Factor], length: int, has_empty_rows: bool = False) -> None:
        self.keys, self.has_empty_rows, self._length = resolved(keys), has_empty_rows, length
        self._random = np.random.default_rng(length)
        self._axes: dict[Factor, int] = {}
        self._values: dict[Term, np.ndarray] = {}

    def value(self, term: Term) -> np.ndarray:
        if term not in self._values:
            with np.errstate(all="ignore"):
                self._values[term] = term.function(self, *map(self.value, term.operands))
        return self._values[term]

    def are_equal(self, first: Term, second: Term) -> bool:
        values = self.value(first), self.value(second)
        return bool(np.allclose(*values, _TOLERANCE, _TOLERANCE * 1e-3, self.has_empty_rows))

    def axes(self, factors: Iterable[Factor]) -> tuple[int, ...]:
        axes = tuple(self._axes.setdefault(each, len(self._axes)) for each in resolved(factors))
        if len(self._axes) > _MOST_FACTORS:
            raise MismatchError("it has too many axes")
        return axes

    def shape(self, factors: Iterable[Factor]) -> list[int]:
        factors, shape = resolved(factors), [1] * _MOST_FACTORS
        for factor, axis in zip(factors, self.axes(factors), strict=True):
            shape[axis] = self._length + 3 * (factor in self.keys)
        return shape

    def random(self, factors: Iterable[Factor]) -> np.ndarray:
        return self._random.uniform(-1, 1, self.shape(factors))

    def reduce(self, function: Any, x: np.ndarray, factors: Sequence[Factor]) -> np.ndarray:
        full = np.broadcast_to(x, np.broadcast_shapes(np.shape(x), self.shape(factors)))
        return function(full, self.axes(factors), keepdims=True)

    def visibility(self, factors: Sequence[Factor], number: int) -> np.ndarray:
        """Of the mask with this number. All show two keys, and each hides one of the next."""
        visible = self.random(factors) > 0
        keys = self.axes(factor for factor in resolved(factors) if factor in self.keys)
        if not keys:
            visible[...] = True
        else:
            by_key = np.moveaxis(visible, keys, range(len(keys)))[(0,) * (len(keys) - 1)]
            by_key[:2], by_key[2 + number] = True, False
        if self.has_empty_rows and number == 0:
            first_row = tuple(slice(None if axis in keys else 1) for axis in range(visible.ndim))
            visible[first_row] = False
        return visible


def summed(term: Term, factors: Callable[[], Sequence[Factor]]) -> Term:
    """The factors are asked for in each trial, since more may be known of them by then."""
    return Term(lambda trial, x: trial.reduce(np.sum, x, factors()), [term])
