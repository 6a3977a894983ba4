"""The arrays that an attention reads, and the way back from its softmax to its first product."""

import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes import factors
from jax_aclnn._npu.passes.attention.trial import Term
from jax_aclnn._npu.passes.factors import VIEWS, Axes, Factor, Placed, factors_of, look_back

_MOST_STEPS = 20


@dataclasses.dataclass(eq=False)
class Input:
    """An array that the attention reads, such as the keys.

    Attributes:
        used: The array as it is first used.
        root: The one of which that is a view, an exact cast or, by ``multiplier``, a multiple.
        varying: The factors along which a trial gives it different elements.
    """

    used: Placed
    root: Placed
    multiplier: float
    varying: list[Factor]
    term: Term

    def is_same(self, used: Axes, root: Placed) -> bool:
        """If so, the factors of that use are merged with those of the first."""
        number = number_of(root.var)
        if number is not None and number == number_of(self.root.var):
            own, other = [], []
        elif root.var is self.root.var:
            own, other = factors_of(self.root.axes), factors_of(root.axes)
        else:
            return False
        if not factors.can_unify(own, other):
            return False
        factors.unify(own, other)
        # It is constant along any others, so it makes no difference how they are paired.
        rest = [
            [x for x in factors_of(axes) if not x.is_fixed and x not in factors.resolved(own)]
            for axes in (self.used.axes, used)
        ]
        if factors.size_of(rest[0]) == factors.size_of(rest[1]):
            factors.unify(*rest)
        return True


def new_input(used: Placed, root: Placed, multiplier: float = 1) -> Input:
    term = Term(lambda trial: trial.random(made.varying))
    made = Input(used, root, multiplier, factors_of(used.axes), term)
    return made


class Mask(NamedTuple):
    """``fill`` is the score of a hidden key, or what is added to it.

    Attributes:
        shown_if: The value that ``array`` has for a visible key, if it is not added.
    """

    array: Input
    fill: float
    shown_if: bool | None
    visible: Term


def look_through_scales(used: Placed, stops: Container[Var] = ()) -> tuple[Placed, float]:
    """The root of an array, and the multiplier between them."""
    root, multiplier = look_back(used, stops), 1.0
    while root.var not in stops and (op := root.var.producer) and (scaled := constant_scale(op)):
        root, multiplier = look_back(Placed(scaled[0], root.axes), stops), multiplier * scaled[1]
    return root, multiplier


def constant_scale(op: Operation) -> tuple[Var, float] | None:
    """The operand and the factor, if the operation scales by a positive constant."""
    orders = {"multiply": [op.operands, op.operands[::-1]], "divide": [op.operands]}
    for x, constant in orders.get(op.name, ()):
        number = number_of(constant)
        if op.type.dtype in FLOATS and number is not None and 0 < number < math.inf:
            return x, number if op.name == "multiply" else 1 / number
    return None


def path_from_product(scores: Var) -> list[Operation] | None:
    """The shortest chain of cheap operations from a matrix product to the scores."""
    paths: dict[Var, list[Operation]] = {scores: []}
    pending = [scores]
    for var in pending:
        op = var.producer
        if not op or len(paths[var]) > _MOST_STEPS or var.type.dtype not in FLOATS:
            continue
        if op.name == "dot_general":
            return [op, *paths[var]]
        if op.is_elementwise or op.name in (*VIEWS, "concatenate"):
            for operand in op.operands:
                # Sinks add a few columns, but a bias or a mask may be much smaller.
                if operand not in paths and 2 * operand.type.size > var.type.size:
                    paths[operand] = [op, *paths[var]]
                    pending.append(operand)
    return None
