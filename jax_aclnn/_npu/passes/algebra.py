"""Reads a part of the graph as polynomials in a few arrays, such as a layer's input."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name, without_ones
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.passes.polynomials import Atom, Polynomial, as_polynomial
from jax_aclnn._npu.passes.rewriter import Rewriter

# No layer is this large, and the limits keep the search short in any other program.
_MOST_DEPTH, _MOST_TERMS = 24, 64
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_MOVES = ("broadcast_in_dim", "reshape", "convert")


class Formula(NamedTuple):
    """``span`` has the layer's axis for each axis of the variable that is longer than 1.

    A constant has no span, since it fits any shape.
    """

    polynomial: Polynomial
    span: Shape | None = None


class Algebra:
    """For a layer whose input has the type ``array``, and which reduces along ``axes``.

    Conversions between floats count for nothing, since a kernel may keep more precision.

    Attributes:
        constants: Those of the layer that a dtype may not hold. A constant of the program stands
            for one, times a power of 2, only if it is that number correctly rounded.
        divisors: The atoms that are never 0. Dividing by any other could hide a NaN.
        functions: By an operation's name, its argument and the atom that stands for its result.
        everywhere: The span of the input. ``along`` has its reduced axes, and ``across`` the rest.
    """

    def __init__(self, graph: Rewriter, array: ArrayType, axes: Shape = ()) -> None:
        self.graph, self.shape = graph, array.shape
        self.length = math.prod(array.shape[axis] for axis in axes)
        self.everywhere = tuple(axis for axis, size in enumerate(array.shape) if size != 1)
        self.along = tuple(axis for axis in self.everywhere if axis in axes)
        self.across = tuple(axis for axis in self.everywhere if axis not in axes)
        self.constants: Sequence[float] = self.length, 1 / self.length
        self.divisors: set[Atom] = set()
        self.functions: dict[str, tuple[Polynomial, Polynomial]] = {}
        self._defined: dict[Var, Formula | None] = {}
        self._found: dict[Var, Formula | None] = {}

    def define(self, var: Var, polynomial: Polynomial | None, span: Shape | None = None) -> None:
        """The span is the input's by default. With no polynomial, ``var`` is not looked into."""
        span = self.everywhere if span is None else span
        self._defined[var] = Formula(polynomial, span) if polynomial else None
        self._found = {each: formula for each, formula in self._found.items() if formula}

    def equals(self, formula: Formula | None, expected: Polynomial, span: Shape | None) -> bool:
        if formula is None or formula.span != span:
            return False
        return formula.polynomial.is_close(expected)

    def holds(self, var: Var, statistic: Polynomial) -> bool:
        """Whether ``var`` is this, with an element for each row that is reduced."""
        return self.equals(self.formula(var), statistic, self.across)

    def formula(self, var: Var, depth: int = 0) -> Formula | None:
        if var in self._defined:
            return self._defined[var]
        if var not in self._found:
            if depth > _MOST_DEPTH:
                return None
            op = var.producer
            found = self._read(op, depth) if op and len(op.results) == 1 else None
            is_short = found and len(found.polynomial.terms) <= _MOST_TERMS
            self._found[var] = found if is_short else None
        return self._found[var]

    def _read(self, op: Operation, depth: int) -> Formula | None:
        if op.type.dtype not in FLOATS:
            return None
        if (number := number_of(op.results[0])) is not None:
            return Formula(as_polynomial(self._unrounded(number, op.type.dtype)))
        known = (*_ARITHMETIC, *_MOVES, "negate", "divide", "reduce", "maximum", *self.functions)
        if op.name not in known:
            return None
        operands = []
        for var in op.operands:
            if not (formula := self.formula(var, depth + 1)):
                return None
            operands.append(formula)
        if op.name in _MOVES:
            return self._move(op, operands[0])
        if op.name == "reduce":
            return self._reduce(op, *operands)
        spans = {each.span for each in operands} - {None}
        polynomial = self._apply(op, [each.polynomial for each in operands])
        return Formula(polynomial, *spans) if polynomial and len(spans) <= 1 else None

    def _unrounded(self, number: float, dtype: np.dtype) -> float:
        mantissa, exponent = math.frexp(number)
        for constant in self.constants if abs(mantissa) != 0.5 else ():
            candidate = math.copysign(math.ldexp(math.frexp(constant)[0], exponent), number)
            if math.isfinite(number) and float(dtype.type(candidate)) == number:
                return candidate
        return number

    def _apply(self, op: Operation, operands: list[Polynomial]) -> Polynomial | None:
        numbers = [each.number for each in operands]
        if op.name == "multiply" and 0 in numbers:  # which would hide an infinity
            return None
        if op.name in _ARITHMETIC:
            return _ARITHMETIC[op.name](*operands)
        if op.name == "negate":
            return operands[0] * -1
        if op.name == "divide":
            is_safe = len(operands[1].terms) == 1 and operands[1].atoms <= self.divisors
            return operands[0] * operands[1] ** -1 if is_safe else None
        if op.name == "maximum" and -math.inf in numbers:
            return operands[numbers[0] == -math.inf]
        return self._function(op.name, operands[0])

    def _function(self, name: str, argument: Polynomial) -> Polynomial | None:
        if name not in self.functions:
            return None
        expected, result = self.functions[name]
        return result if argument.is_close(expected) else None

    def _move(self, op: Operation, x: Formula) -> Formula | None:
        before, after = op.operands[0].type.shape, op.type.shape
        if x.span is None or op.name == "convert":
            return x
        if op.name == "reshape":
            return x if without_ones(before) == without_ones(after) else None
        places = zip(op["broadcast_dimensions"], before, strict=True)
        moved = tuple(axis for axis, size in places if size != 1)
        if without_ones(before) == without_ones(after):
            return x if moved == tuple(sorted(moved)) else None
        span = tuple(axis for axis, size in enumerate(after) if size != 1)
        fits = len(after) == len(self.shape) and all(after[i] == self.shape[i] for i in span)
        return Formula(x.polynomial, span) if fits and moved == x.span else None

    def _reduce(self, op: Operation, x: Formula, initial: Formula) -> Formula | None:
        if x.span is None:
            return None
        wide = (axis for axis, size in enumerate(op.operands[0].type.shape) if size != 1)
        axes = tuple(a for a, own in zip(x.span, wide, strict=True) if own in op["dimensions"])
        span = tuple(axis for axis in x.span if axis not in axes)
        combiner, start = combiner_name(op.regions[0]), initial.polynomial.number
        if (combiner, start) == ("maximum", -math.inf) and axes == self.along:
            highest = self._function("highest", x.polynomial)
            return Formula(highest, span) if highest else None
        if (combiner, start) != ("add", 0):
            return None
        if not axes:
            return x
        if axes == self.along:
            return Formula(x.polynomial.sum_along(self.length), span)
        return Formula(x.polynomial.sum_across(), span) if axes == self.across else None

    def sum(self, formulas: list[Formula]) -> Formula | None:
        spans = {each.span for each in formulas}
        if len(spans) != 1:
            return None
        return Formula(functools.reduce(operator.add, (f.polynomial for f in formulas)), *spans)


def possible_inputs(var: Var, depth: int) -> Iterator[Var]:
    """The floats that ``var`` is made from by a little arithmetic, nearest first."""
    names = (*_ARITHMETIC, *_MOVES, "negate", "divide", "reduce", "maximum")
    seen, level = {var}, [var]
    for _ in range(depth):
        ops = filter(None, (each.made_by(*names) for each in level))
        operands = (x for op in ops for x in op.operands)
        level = [x for x in dict.fromkeys(operands) if x not in seen and x.type.dtype in FLOATS]
        seen.update(level)
        yield from level
