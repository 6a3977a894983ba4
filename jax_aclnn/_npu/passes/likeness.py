"""Which arrays of a function are computed by the same elementwise steps, whatever their shapes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter


class Step(NamedTuple):
    """How an array is computed from others of its shape.

    Attributes:
        kind: Equal for the same operation with the same scalars.
        formula: Equal for the same steps from what the function is given on. None if it reads none.
            Gradients do not count, since each is computed in its own way.
        depth: The length of the longest chain of steps that ends here.
    """

    operation: Operation
    kind: int
    formula: int | None
    depth: int


class Likeness:
    """Numbers stand for descriptions, so that comparing two costs nothing.

    Attributes:
        scalars: The variables whose elements are all one scalar. Equal numbers mean equal scalars.
        operands: Those of each operation, before any was replaced.
    """

    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._numbers: dict[Hashable, int] = {}
        self.scalars: dict[Var, int] = {}
        self.steps: dict[Var, Step] = {}
        self.operands = {op: op.operands for op in graph.function.body}
        operands = (var for op in graph.function.body for var in op.operands)
        given = (var for var in operands if graph.position_of(var) < 0)
        self._formulas = dict.fromkeys(given, self._number("parameter"))
        for op in graph.function.body:
            for var in op.operands:
                self._note_scalar(var)
            if len(op.results) == 1 and op.type.size and op.type.dtype in dtypes.SUPPORTED:
                self._read(op)

    def _number(self, *description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _note_scalar(self, var: Var) -> None:
        if var in self.scalars or var in self.steps:
            return
        if (number := number_of(var)) is not None:
            self.scalars[var] = self._number(var.type.dtype, repr(number))
        elif not var.type.shape:
            self.scalars[var] = self._number(var)

    def _read(self, op: Operation) -> None:
        [result], scalars = op.results, [self.scalars.get(var) for var in op.operands]
        if op.name in ("broadcast_in_dim", "reshape") and scalars[0] is not None:
            self.scalars[result] = scalars[0]
        elif not result.type.shape and None in scalars:
            self.scalars[result] = self._number(result)
        elif op.keeps_order:
            self._copy(op.operands[0], result)
        elif op.is_elementwise:
            types = tuple(var.type.dtype for var in (*op.operands, result))
            kind = self._number(op.name, repr(op.attributes), types, *scalars)
            if None not in scalars:
                self.scalars[result] = kind
            elif all(dtype in dtypes.SUPPORTED for dtype in types):
                formulas = [self._formulas.get(var) for var in op.operands]
                if any(each is not None for each in formulas):
                    self._formulas[result] = self._number(kind, *formulas)
                depth = 1 + max(map(self.depth, op.operands))
                self.steps[result] = Step(op, kind, self._formulas.get(result), depth)

    def _copy(self, source: Var, alias: Var) -> None:
        if source in self.steps:
            self.steps[alias] = self.steps[source]
        if source in self._formulas:
            self._formulas[alias] = self._formulas[source]

    def step(self, var: Var) -> Step | None:
        """None too if ``var`` has since been replaced."""
        step = self.steps.get(var)
        return step if step and step.operation in self._graph.positions else None

    def depth(self, var: Var) -> int:
        return self.steps[var].depth if var in self.steps else 0

    def formula(self, var: Var) -> Hashable:
        return self.steps[var].kind, self.steps[var].formula

    def is_one_scalar(self, variables: Sequence[Var]) -> bool:
        numbers = set(map(self.scalars.get, variables))
        return len(numbers) == 1 and None not in numbers
