"""Decides which values are computed once, the *roots*, and writes each as an expression.

Any other value is computed again by each root that needs it. That is right if it has one reader,
or if reading what it is made from costs less than writing it and reading it back.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jax_aclnn._npu.codegen.operations import RULES, describe
from jax_aclnn._npu.ir.dtypes import is_float
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.index_maps import (
    IndexMap,
    common_shape,
    compose,
    dense_strides,
    identity,
    index_map,
)
from jax_aclnn._npu.passes.fusion.expressions import (
    Expression,
    Expressions,
    cost_of,
    loads_in,
    maps_in,
    view_map,
)
from jax_aclnn._npu.passes.fusion.fusible import MOST_FOR_ONE_CORE, Fusible, Reduction
from jax_aclnn._npu.passes.rewriter import Rewriter

# A kernel's limits: in vector instructions, which bound the time to compile, and in arrays, each
# of which makes the tiles smaller. A scalar in memory counts as part of an array.
MOST_COST, MOST_ARRAYS, SCALARS_IN_AN_ARRAY = 320, 16, 4
# About as many instructions take as long as a value's way to memory and back.
_MOST_RECOMPUTED = 48
# A value that is broadcast along outer axes is computed again for each of their steps.
_MOST_REPEATED = 8
_MOST_SCALARS_REREAD = 4


class Root(NamedTuple):
    """The element of ``var`` at ``place`` is ``value``.

    Attributes:
        is_readable: Whether the nest has the element itself, and not a piece or a partial sum.
    """

    var: Var
    value: Expression
    place: IndexMap
    is_readable: bool = True
    parts: int = 0


def array_count(maps: list[IndexMap]) -> float:
    return sum(1 if each.distinct > 1 else 1 / SCALARS_IN_AN_ARRAY for each in maps)


def find_roots(graph: Rewriter, fusible: Fusible, made: Expressions) -> dict[Operation, list[Root]]:
    finder = _Finder(graph, fusible, made)
    while not finder.run():
        pass
    return finder.roots


class _Finder:
    """``_stored`` has the variables that are read from memory, unless their kernels merge."""

    def __init__(self, graph: Rewriter, fusible: Fusible, made: Expressions) -> None:
        self._graph, self._fusible, self._made = graph, fusible, made
        self._views = set(filter(fusible.is_view, graph.function.body))
        self._elementwise = set(filter(fusible.is_elementwise, graph.function.body))
        self._stored, self._compared = set(graph.results), set[Var]()
        for op in reversed(graph.function.body):
            if op in self._views or op in self._elementwise:
                if op in self._views and op.results[0] in self._stored:
                    self._stored.add(op.operands[0])
                if op.name == "compare" or op.results[0] in self._compared:
                    self._compared.update(op.operands)
            elif fusible.stores_pieces(op) and op.name != "concatenate":
                self._stored.update([op.operands[0], *op.operands[2:]])
            elif not (fusible.reduction(op) or fusible.stores_pieces(op)):
                self._stored.update([*op.operands, *op.captures()])

    def run(self) -> bool:
        """False if it had to store a value that an earlier reader had computed again."""
        self.roots: dict[Operation, list[Root]] = {}
        self._inlined: dict[Var, Expression] = {}
        self._is_settled = True
        for op in self._graph.function.body:
            if op in self._views:
                self._read_view(op)
            elif op in self._elementwise:
                self._read_elementwise(op)
            elif reduction := self._fusible.reduction(op):
                self.roots[op] = list(self._reduction_roots(op, reduction))
            elif self._fusible.stores_pieces(op):
                self.roots[op] = list(self._piece_roots(op))
        return self._is_settled

    def _expression(self, var: Var) -> Expression:
        return self._inlined.get(var) or self._made.leaf(var)

    def _store(self, var: Var, with_views: bool = False) -> None:
        """Make a root of what ``var`` views. ``with_views`` leaves the views to their rules."""
        if not (op := var.producer) or var not in self._inlined:
            return
        self._is_settled &= len(self._graph.users[var]) == 1
        if op in self._views:
            self._store(op.operands[0], with_views)
            del self._inlined[var]
            if with_views:
                self._views.remove(op)
            else:
                self._read_view(op)
        else:
            self._stored.add(var)
            self._add_root(op, var, self._inlined.pop(var))

    def _add_root(self, op: Operation, var: Var, value: Expression) -> None:
        self.roots.setdefault(op, []).append(Root(var, value, identity(var.type.size)))

    def _read_view(self, op: Operation) -> None:
        x, index = op.operands[0], view_map(op)
        is_repeated = 1 < index.distinct < index.size and index.strides[-1]
        is_large = index.size > MOST_FOR_ONE_CORE
        if is_repeated and is_large and cost_of(self._expression(x).nodes) > _MOST_REPEATED:
            self._store(x)
        moved = self._made.reindex([self._expression(x)], index)
        if not moved or common_shape(maps_in(moved[0].nodes)) is None:
            self._store(x, with_views=True)
            moved = self._made.reindex([self._expression(x)], index)
        if moved:
            self._inlined[op.results[0]] = self._inside_a_piece(moved[0]) or moved[0]

    def _inside_a_piece(self, view: Expression) -> Expression | None:
        """A view of a join that stays within a cheap piece is that piece, as half a key is."""
        join = view.attribute.made_by("concatenate") if view.name == "load" else None
        if not (join and view.index and join in self.roots):
            return None
        shape, axis, start = join.type.shape, join["dimension"], 0
        along = compose(index_map(shape, (int(i == axis) for i in range(len(shape)))), view.index)
        for piece in join.operands:
            strides, stop = dense_strides(piece.type.shape), start + piece.type.shape[axis]
            value = self._expression(piece)
            if along and start <= along.offset and along.last < stop:
                index = compose(index_map(shape, strides, -start * strides[axis]), view.index)
                is_cheap = cost_of(value.nodes) <= _MOST_REPEATED
                moved = self._made.reindex([value], index) if index and is_cheap else None
                has_loops = moved and common_shape(maps_in(moved[0].nodes)) is not None
                return moved[0] if moved and has_loops else None
            start = stop
        return None

    def _operands(self, variables: list[Var], *others: IndexMap) -> list[Expression]:
        """As much of them as one kernel can compute."""
        while True:
            operands = list(map(self._expression, variables))
            nodes = frozenset().union(*(each.nodes for each in operands))
            has_loops = common_shape([*maps_in(nodes), *others]) is not None
            count = array_count([index for _, index in loads_in(nodes)])
            if has_loops and count < MOST_ARRAYS and cost_of(nodes) <= MOST_COST - _MOST_RECOMPUTED:
                return operands
            inlined = [var for var in variables if var in self._inlined]
            if not inlined:
                return [self._made.load(var) for var in variables]
            largest = max(inlined, key=lambda var: len(self._inlined[var].nodes))
            self._store(largest, with_views=not has_loops)

    def _read_elementwise(self, op: Operation) -> None:
        description = describe(op)
        assert description
        name, positions, attribute = description
        variables, everywhere = [op.operands[i] for i in positions], index_map([op.type.size], [0])
        # A selection and a clamp may have scalars among their arrays.
        operands = [
            x if var.type.size == op.type.size else (self._made.reindex([x], everywhere) or [])[0]
            for var, x in zip(variables, self._operands(variables), strict=True)
        ]
        for word, var in enumerate(op.results):
            attribute = word if len(op.results) > 1 else attribute
            value = self._made.elementwise(name, var.type.dtype, operands, attribute)
            # A kernel that read an element of a large array could not write over that array.
            is_apart = var.type.size == 1 and any(
                x.type.size > MOST_FOR_ONE_CORE for x, _ in loads_in(value.nodes)
            )
            is_worth_storing = not (self._is_read_once(var) or self._is_cheap(var, value))
            if var in self._stored or is_apart or is_worth_storing:
                self._add_root(op, var, value)
            else:
                self._inlined[var] = value

    def _is_read_once(self, var: Var) -> bool:
        """Whether its readers together take no more elements than it has."""

        def elements_read(var: Var) -> int:
            total, size = 0, var.type.size
            for op in self._graph.users[var]:
                if op in self._views:  # The repeats of a broadcast count once.
                    total += elements_read(op.results[0]) * min(size, op.type.size) // op.type.size
                else:
                    total += size
            return total

        return elements_read(var) <= var.type.size

    def _is_cheap(self, var: Var, value: Expression) -> bool:
        if cost_of(value.nodes) > _MOST_RECOMPUTED:
            return False
        # If one of its kernels had to run unfused, the comparison could tell the copies apart.
        rules = (RULES.get(each.name) for each in value.nodes)
        is_compared = var in self._compared and is_float(var.type.dtype)
        if is_compared and any(rule and rule.is_inexact for rule in rules):
            return False
        loads = loads_in(value.nodes)
        if var.type.size == 1:
            return len(loads) <= _MOST_SCALARS_REREAD
        loaded_bytes = sum(index.distinct * x.type.dtype.itemsize for x, index in loads)
        return loaded_bytes < 2 * var.type.nbytes

    def _reduction_roots(self, op: Operation, reduction: Reduction) -> Iterator[Root]:
        (combiner, axes, parts), shape = reduction, op.operands[0].type.shape
        is_reduced = [axis in axes for axis in range(len(shape))]
        mask = index_map(shape, dense_strides(shape, is_reduced))
        place = index_map(shape, dense_strides(shape, (not flag for flag in is_reduced)))
        operands = self._operands(list(op.operands[: len(op.results)]), mask, place)
        combiners = [{"argmax": "maximum", "argmin": "minimum"}.get(combiner, combiner), combiner]
        for i, var in enumerate(op.results):
            name = "partial_reduce" if parts else "reduce"
            value = self._made.make(name, var.type.dtype, operands[: i + 1], combiners[i], mask)
            yield Root(var, value, place, not parts, parts)

    def _piece_roots(self, op: Operation) -> Iterator[Root]:
        [result] = op.results
        if op.name != "concatenate":
            update = op.operands[1]
            yield Root(result, self._operands([update])[0], identity(update.type.size), False)
            return
        strides, start = dense_strides(op.type.shape), 0
        for piece in op.operands:
            place = index_map(piece.type.shape, strides, start * strides[op["dimension"]])
            yield Root(result, self._operands([piece], place)[0], place, False)
            start += piece.type.shape[op["dimension"]]
