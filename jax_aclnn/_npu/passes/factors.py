"""Names the axes of arrays, so that they can be followed through transposes and reshapes.

Each axis is a product of *factors*, as in Shardy. A reshape of 32 heads into 8 by 4 splits that
factor everywhere. Two factors are merged when an operation lines them up.
"""

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.passes.rewriter import Rewriter, is_widening


class MismatchError(Exception):
    """The graph is not what was looked for. The message says why, to a user."""


@dataclasses.dataclass(eq=False)
class Factor:
    """``parts`` stand for it once it has been split or merged. Two fixed ones never merge."""

    size: int
    is_fixed: bool = False
    parts: tuple["Factor", ...] = ()


# The factors of each axis of an array, from the outermost. An axis of size 1 has none.
Axes = Sequence[Sequence[Factor]]

VIEWS = "reshape", "transpose", "broadcast_in_dim"
TANGLED = "its axes are mixed in a way that the kernel cannot take"


class Placed(NamedTuple):
    var: Var
    axes: Axes


def new_axes(shape: Iterable[int], is_fixed: bool = False) -> Axes:
    return [[Factor(size, is_fixed)] if size != 1 else [] for size in shape]


def resolved(factors: Iterable[Factor]) -> list[Factor]:
    return [part for each in factors for part in (resolved(each.parts) if each.parts else [each])]


def factors_of(axes: Axes) -> list[Factor]:
    return resolved(factor for axis in axes for factor in axis)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def _split(factor: Factor, outer: int) -> None:
    if factor.size % outer:
        raise MismatchError(TANGLED)
    factor.parts = Factor(outer, factor.is_fixed), Factor(factor.size // outer, factor.is_fixed)


def _pairs(first: Sequence[Factor], second: Sequence[Factor]) -> list[tuple[Factor, Factor]]:
    """Splits factors until both have the same sizes."""
    while True:
        pairs = list(zip(resolved(first), resolved(second), strict=False))
        if not (unequal := next((pair for pair in pairs if pair[0].size != pair[1].size), None)):
            return pairs
        smaller, larger = sorted(unequal, key=lambda factor: factor.size)
        _split(larger, smaller.size)


def can_unify(first: Sequence[Factor], second: Sequence[Factor]) -> bool:
    return all(a is b or not (a.is_fixed and b.is_fixed) for a, b in _pairs(first, second))


def unify(first: Sequence[Factor], second: Sequence[Factor]) -> None:
    if size_of(first) != size_of(second):
        raise MismatchError(TANGLED)
    for pair in _pairs(first, second):
        loose, other = sorted(resolved(pair), key=lambda factor: factor.is_fixed)
        if loose is not other and loose.is_fixed:
            raise MismatchError(TANGLED)
        loose.parts = () if loose is other else (other,)


def reshaped(axes: Axes, shape: Shape) -> Axes:
    result, factors = new_axes(shape), factors_of(axes)
    unify(factors_of(result), factors)
    return result


def after_view(op: Operation, axes: Axes) -> Axes:
    """Those of the result of a reshape, a transpose or a broadcast."""
    if op.name == "reshape":
        return reshaped(axes, op.type.shape)
    if op.name == "transpose":
        return [axes[axis] for axis in op["permutation"]]
    given = dict(zip(op["broadcast_dimensions"], axes, strict=True))
    return [given.get(axis) or new for axis, new in enumerate(new_axes(op.type.shape))]


def _before_view(op: Operation, axes: Axes) -> Axes:
    """The inverse of `after_view`."""
    shape = op.operands[0].type.shape
    if op.name == "reshape":
        return reshaped(axes, shape)
    if op.name == "transpose":
        return [axes[op["permutation"].index(axis)] for axis in range(len(shape))]
    places = zip(op["broadcast_dimensions"], shape, strict=True)
    return [axes[axis] if size != 1 else [] for axis, size in places]


def look_back(used: Placed, stops: Container[Var] = ()) -> Placed:
    """The array of which this is a view or an exact cast."""
    var, axes = used
    while var not in stops and (op := var.made_by("convert", *VIEWS)):
        if op.name == "convert" and not is_widening(op):
            break
        try:
            var, axes = op.operands[0], axes if op.name == "convert" else _before_view(op, axes)
        except MismatchError:  # such as a reshape from 3 by 4 to 4 by 3
            break
    return Placed(var, axes)


def varying_factors(array: Placed, depth: int = 6) -> set[Factor]:
    """Elementwise work on broadcast arrays, as on a mask, is broadcast too."""
    op = array.var.producer
    if op and op.name == "iota":
        return set(resolved(array.axes[op["iota_dimension"]]))
    if number_of(array.var) is not None:
        return set()
    if not op or not op.is_elementwise or not depth:
        return set(factors_of(array.axes))
    operands = (Placed(var, array.axes) for var in op.operands if var.type.shape)
    found = [varying_factors(look_back(each), depth - 1) for each in operands]
    return set(resolved(factor for each in found for factor in each))


def product_axes(op: Operation, lhs: Axes, rhs: Axes) -> tuple[Axes, list[Factor]]:
    """Merges what a product lines up. Gives the result's axes, and the factors that it sums."""
    numbers, shared = op["dot_dimension_numbers"], []
    free = [dict(enumerate(lhs)), dict(enumerate(rhs))]
    for kind in ("batching", "contracting"):
        sides = (numbers[f"{side}_{kind}_dimensions"] for side in ("lhs", "rhs"))
        pairs = [(free[0].pop(i), free[1].pop(j)) for i, j in zip(*sides, strict=True)]
        for left, right in pairs:
            unify(left, right)
        shared.append([left for left, _ in pairs])
    return [*shared[0], *free[0].values(), *free[1].values()], factors_of(shared[1])


def rearrange(graph: Rewriter, var: Var, axes: Axes, wanted: Axes) -> Var:
    """A view of ``var`` with the wanted axes. It must not vary along any other factor."""
    own, others = factors_of(axes), factors_of(wanted)
    kept = [factor for factor in others if factor in own]
    if len(kept) < len(own):
        var = graph.reshape(var, tuple(factor.size for factor in own))
        shape = tuple(factor.size if factor in kept else 1 for factor in own)
        var = graph.slice(var, [0] * len(own), shape)
        own = [factor for factor in own if factor in kept]
    var = graph.reshape(var, tuple(factor.size for factor in own))
    if kept != own:
        types = [var.type._replace(shape=tuple(factor.size for factor in kept))]
        [var] = graph.add("transpose", [var], types, permutation=tuple(map(own.index, kept)))
    var = graph.broadcast(var, tuple(x.size for x in others), list(map(others.index, kept)))
    return graph.reshape(var, tuple(map(size_of, wanted)))
