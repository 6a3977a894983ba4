"""Matches the shape of a graph, looking through views and through casts between floats.

A pattern is made of `Op`, `Reduced`, names and Python numbers::

    Op("divide", "x", Reduced("add", Op("abs", "x")))

A name takes any array. Where it stands twice, both must be the same array, lined up in the same
way. A number takes a constant that has exactly that value everywhere. An operation that is
commutative takes its operands in either order.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.ir.constants import number_of, plain_combiner
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var, without_ones
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.passes.rewriter import Rewriter, is_widening


class Op:
    """An elementwise operation, with these attributes among its own."""

    def __init__(self, name: str, *operands: "Pattern", **attributes: Any) -> None:
        self.name, self.operands, self.attributes = name, operands, attributes


class Reduced(NamedTuple):
    """A reduction of floats that is broadcast back. All in a pattern reduce the same axes."""

    combiner: str
    operand: "Pattern"


Pattern = Op | Reduced | str | float


class View(NamedTuple):
    """``axes`` has, for each axis of ``var``, the matched array's axis that it runs along.

    That is None for an axis of size 1.
    """

    var: Var
    axes: tuple[int | None, ...]

    @property
    def span(self) -> Shape:
        """The matched array's axes along which it varies."""
        return tuple(axis for axis in self.axes if axis is not None)


@dataclasses.dataclass(frozen=True)
class Match:
    """It is false if the pattern did not fit.

    Attributes:
        reason: Why not.
        views: What each name took, as far back as views and exact casts go.
        axes: Those that the pattern's reductions reduce.
        operations: Those that the pattern's `Op` and `Reduced` took.
    """

    root: Var
    reason: str = ""
    views: dict[str, View] = dataclasses.field(default_factory=dict)
    axes: Shape = ()
    operations: tuple[Operation, ...] = ()

    def __bool__(self) -> bool:
        return not self.reason

    @property
    def dtype(self) -> np.dtype:
        """A replacement must compute in this, which holds every number that the operations use.

        Integers count only if there is nothing else, since beside floats they are indices.
        """
        used = {var.type.dtype for op in self.operations for var in (*op.operands, *op.results)}
        inexact = {dtype for dtype in used if dtype.kind not in "biu"}
        widest = max(inexact or used, key=lambda dtype: (dtype.itemsize, dtype.kind))
        return FLOAT32 if len(inexact) > 1 and widest in FLOATS else widest

    def array(self, graph: Rewriter, name: str) -> Var:
        """What a name took, in its own dtype, and broadcast to the shape of the root."""
        view, shape = self.views[name], self.root.type.shape
        var = graph.reshape(view.var, tuple(shape[axis] for axis in view.span))
        return graph.broadcast(var, shape, view.span)

    def escapes(self, graph: Rewriter) -> bool:
        """Whether something else reads one of its steps, which would then be computed twice."""
        if any(op not in graph.positions for op in self.operations):
            return True  # It stands outside this loop or branch, where its readers are unknown.
        pending = [op.results[0] for op in self.operations]
        while pending:
            if (var := pending.pop()) is self.root:
                continue
            others = graph.users[var].keys() - set(self.operations)
            if var in graph.results or not all(map(_is_transparent, others)):
                return True
            pending += (op.results[0] for op in others)
        return False


def match(pattern: Pattern, root: Var) -> Match:
    """The first way in which the pattern fits, or else the attempt that got furthest."""
    attempts = []
    for attempt in _match(pattern, whole_view(root), Match(root)):
        if attempt:
            return attempt
        attempts.append(attempt)
    return max(attempts, key=lambda attempt: len(attempt.operations))


def whole_view(var: Var) -> View:
    return View(var, tuple(None if n == 1 else axis for axis, n in enumerate(var.type.shape)))


def _is_transparent(op: Operation) -> bool:
    if op.name == "convert":
        return {op.type.dtype, op.operands[0].type.dtype} <= set(FLOATS)
    if op.name == "reshape":
        return without_ones(op.type.shape) == without_ones(op.operands[0].type.shape)
    if op.name == "maximum":  # as `jnp.max` writes its `initial`
        return -np.inf in map(number_of, op.operands)
    return op.name in ("broadcast_in_dim", "transpose")


def _rounded(number: float, dtype: np.dtype) -> float:
    """The number as a program in this dtype has it, unless that is 0 or infinite."""
    with np.errstate(all="ignore"):
        rounded = float(dtype.type(number)) if dtype in FLOATS else number
    return rounded if 0 < abs(rounded) < np.inf else number


def _spread(axes: Shape, var: Var) -> View:
    """``axes`` are for those of its axes that are longer than 1."""
    remaining = iter(axes)
    return View(var, tuple(None if size == 1 else next(remaining) for size in var.type.shape))


def look_through(view: View, through_rounding: bool = False) -> View:
    """The same elements, further back. Skipping a rounding is right only inside a computation."""
    while (op := view.var.producer) and _is_transparent(op):
        if op.name == "convert" and not (through_rounding or is_widening(op)):
            break
        operand = op.operands[op.name == "maximum" and number_of(op.operands[0]) == -np.inf]
        if op.name == "broadcast_in_dim":
            places = zip(op["broadcast_dimensions"], operand.type.shape, strict=True)
            view = View(operand, tuple(None if n == 1 else view.axes[i] for i, n in places))
        elif op.name == "transpose":
            order = op["permutation"]
            view = View(operand, tuple(view.axes[order.index(i)] for i in range(len(order))))
        else:
            view = _spread(view.span, operand)
    return view


def _match(pattern: Pattern, view: View, found: Match) -> Iterator[Match]:
    """Yields each attempt, whether it fits or not."""

    def refusal(expected: str) -> Match:
        actual = view.var.producer.name if view.var.producer else "an argument"
        return dataclasses.replace(found, reason=f"expected {expected}, but found {actual}")

    view = look_through(view, through_rounding=isinstance(pattern, Op | Reduced))
    op = view.var.producer
    if isinstance(pattern, str):
        is_same = found.views.get(pattern, view) == view
        views = found.views | {pattern: view}
        yield dataclasses.replace(found, views=views) if is_same else refusal(f"{pattern} again")
    elif isinstance(pattern, Reduced):
        operand = _reduced_view(pattern, view, found)
        if not op or not operand:
            yield refusal(f"a reduction by {pattern.combiner}, broadcast back along the same axes")
            return
        axes = tuple(sorted(set(operand.span) - set(view.span)))
        found = dataclasses.replace(found, axes=axes, operations=(*found.operations, op))
        yield from _match(pattern.operand, operand, found)
    elif not isinstance(pattern, Op):
        is_same = number_of(view.var) in (pattern, _rounded(pattern, view.var.type.dtype))
        yield found if is_same else refusal(f"the number {pattern}")
    elif not op or op.name != pattern.name or not _has_attributes(op, pattern):
        yield refusal(" ".join([pattern.name, *map(str, pattern.attributes.values())]))
    else:
        found = dataclasses.replace(found, operations=(*found.operations, op))
        for operands in [op.operands, op.operands[::-1]][: 1 + op.traits.is_associative]:
            # A select's predicate may be a scalar.
            aligned = [View(var, view.axes if var.type.shape else ()) for var in operands]
            yield from _match_all(list(zip(pattern.operands, aligned, strict=True)), found)


def _has_attributes(op: Operation, pattern: Op) -> bool:
    return all(op.attributes.get(name) == value for name, value in pattern.attributes.items())


def _match_all(pairs: list[tuple[Pattern, View]], found: Match) -> Iterator[Match]:
    if not pairs or not found:
        yield found
        return
    for attempt in _match(*pairs[0], found):
        yield from _match_all(pairs[1:], attempt)


def _reduced_view(pattern: Reduced, view: View, found: Match) -> View | None:
    """The reduction's operand. Its reduced axes line up with those that ``view`` lacks."""
    op = view.var.producer
    if not op or plain_combiner(op) != pattern.combiner:
        return None
    operand, shape = op.operands[0], found.root.type.shape
    lacking = tuple(axis for axis in whole_view(found.root).span if axis not in view.span)
    sizes = without_ones(tuple(operand.type.shape[axis] for axis in sorted(op["dimensions"])))
    fits = sizes == tuple(shape[axis] for axis in lacking) and found.axes in ((), lacking)
    if not fits or not lacking:
        return None
    kept, reduced = iter(view.axes), iter(lacking)
    axes = (
        next(kept) if axis not in op["dimensions"] else None if size == 1 else next(reduced)
        for axis, size in enumerate(operand.type.shape)
    )
    return View(operand, tuple(axes))
