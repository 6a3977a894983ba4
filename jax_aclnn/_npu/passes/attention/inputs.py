"""The arrays that an attention reads, and the way back from its softmax to its first product."""

import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.attention import factors
from jax_aclnn._npu.passes.attention.factors import Axes, Factor, factors_of
from jax_aclnn._npu.passes.attention.trial import Term
from jax_aclnn._npu.passes.rewriter import is_widening

VIEWS = "reshape", "transpose", "broadcast_in_dim"
_MOST_STEPS = 20


class Placed(NamedTuple):
    var: Var
    axes: Axes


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


def look_back(
    used: Placed, through_scales: bool, stops: Container[Var] = ()
) -> tuple[Placed, float]:
    """The root of an array, and the multiplier between them."""
    (var, axes), multiplier = used, 1.0
    while (op := var.producer) and var not in stops:
        if op.name in VIEWS:
            var, axes = op.operands[0], factors.before_view(op, axes)
        elif op.name == "convert" and is_widening(op):
            [var] = op.operands
        elif through_scales and (scaled := constant_scale(op)):
            var, multiplier = scaled[0], multiplier * scaled[1]
        else:
            break
    return Placed(var, axes), multiplier


def varying_factors(array: Placed, depth: int = 6) -> set[Factor]:
    """Elementwise work on broadcast arrays, as on a mask, is broadcast too."""
    op = array.var.producer
    if op and op.name == "iota":
        return set(factors.resolved(array.axes[op["iota_dimension"]]))
    if number_of(array.var) is not None:
        return set()
    if not op or not op.is_elementwise or not depth:
        return set(factors_of(array.axes))
    operands = (Placed(var, array.axes) for var in op.operands if var.type.shape)
    found = [varying_factors(look_back(each, False)[0], depth - 1) for each in operands]
    return set(factors.resolved(factor for each in found for factor in each))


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


def product_axes(op: Operation, lhs: Axes, rhs: Axes) -> tuple[Axes, list[Factor]]:
    """Merges what a product lines up. Gives the result's axes, and the factors that it sums."""
    numbers, shared = op["dot_dimension_numbers"], []
    free = [dict(enumerate(lhs)), dict(enumerate(rhs))]
    for kind in ("batching", "contracting"):
        sides = (numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs"))
        pairs = [(free[0].pop(i), free[1].pop(j)) for i, j in zip(*sides, strict=True)]
        for left, right in pairs:
            factors.unify(left, right)
        shared.append([left for left, _ in pairs])
    return [*shared[0], *free[0].values(), *free[1].values()], factors_of(shared[1])
