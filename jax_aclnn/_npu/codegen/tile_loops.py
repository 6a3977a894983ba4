"""The loops over one nest's tiles.

From the outside in, they run over the axes that partial reductions keep; over the *tasks*, which
the cores share; and, once for each level of reductions, over the axes that those sweep. A row that
fits one tile needs no such sweep, and is read only once.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.codegen import memory, operations
from jax_aclnn._npu.codegen.mlir import Tile, Writer, where
from jax_aclnn._npu.codegen.plans import FIRST_ARGUMENT, LANES, Plan
from jax_aclnn._npu.ir.dtypes import BOOL, FLOAT32, identity_of, is_float
from jax_aclnn._npu.ir.nests import REDUCTIONS, inputs_of

Axes = frozenset[int]
# Where the tile at hand starts, along the axes whose loops are open.
Position = Mapping[int, Tile]

_COMBINERS = {
    "add": ("addf", "addi"),
    "maximum": ("maximumf", "maxsi"),
    "minimum": ("minimumf", "minsi"),
}
_NO_INDEX = 2**31 - 1


class Arguments(NamedTuple):
    """Those of the instance that this block works on.

    Attributes:
        by_node: A pointer, a scalar, or an iota's first value.
        worker: This block's number among the ``workers`` that share the instance.
    """

    sizes: Sequence[Tile]
    strides: Sequence[Tile]
    by_node: Mapping[int, Tile]
    part_strides: Mapping[int, Tile]
    worker: Tile
    workers: Tile


class _Known(NamedTuple):
    """A node's value, and the axes of the tile that it has. With none, only one lane counts."""

    tile: Tile
    axes: Axes


class TileLoops:
    """``extents`` has the tile's size along the last axis or the last two.

    Attributes:
        reads: How often each load is repeated, for one sweep after another.
    """

    def __init__(
        self, writer: Writer, plan: Plan, extents: Mapping[int, int], arguments: Arguments
    ) -> None:
        self._writer, self._plan, self._body = writer, plan, plan.body
        self._extents, self._arguments, self._strides = extents, arguments, dict(plan.strides)
        self._column, self._swept = plan.rank - 1, plan.axes_of("reduce")
        self._is_row_whole = extents[self._column] == plan.width
        self._loads: dict[int, set[Tile]] = collections.defaultdict(set)

    @property
    def reads(self) -> dict[int, int]:
        return {node: len(tiles) for node, tiles in self._loads.items()}

    def write(self) -> None:
        shared = self._plan.axes_of("partial_reduce")
        others = frozenset(range(self._plan.rank)) - self._swept
        self._over(others - shared if shared else frozenset(), {}, self._write_tasks)

    def _nodes(self, *names: str) -> list[int]:
        return [i for i, node in enumerate(self._body) if node.name in names]

    def _axes(self, node: int) -> Axes:
        return frozenset(axis for axis, stride in enumerate(self._strides[node]) if stride)

    def _shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self._extents[axis] for axis in sorted(axes)) or (LANES,)

    def _over(
        self,
        axes: Axes,
        at: Position,
        step: Callable[..., Sequence[Tile]],
        initial: Sequence[Tile] = (),
        is_shared: bool = False,
    ) -> Sequence[Tile]:
        """``carries = step(position, *carries)`` for each tile along these axes."""
        sizes, extents, zero = self._arguments.sizes, self._extents, self._writer.constant(0)
        looped = sorted(axes - {self._column} if self._is_row_whole else axes)
        at = {**at, **dict.fromkeys(axes, zero)}
        if not looped and not is_shared:
            return step(at, *initial)
        counts = [
            (sizes[axis] + (extents[axis] - 1)) // extents[axis] if axis in extents else sizes[axis]
            for axis in looped
        ]

        def one_tile(number: Tile, *carries: Tile) -> Sequence[Tile]:
            position = dict(at)
            for axis, count in zip(looped[::-1], counts[::-1], strict=True):
                index = number if axis == looped[0] else number % count
                position[axis] = index * extents[axis] if axis in extents else index
                number = number if axis == looped[0] else number // count
            return step(position, *carries)

        total = functools.reduce(operator.mul, counts) if counts else 1
        first, stride = (self._arguments.worker, self._arguments.workers) if is_shared else (0, 1)
        return self._writer.loop((first, total, stride), one_tile, initial)

    def _write_tasks(self, at: Position) -> list[Tile]:
        partials = self._nodes("partial_reduce")
        axes = frozenset(range(self._plan.rank)) - self._swept - at.keys()
        initial = [each for node in partials for each in self._start(node)]
        totals = self._over(axes, at, self._write_task, initial, is_shared=True)
        known = {node: self._finish(node, [x]) for node, x in zip(partials, totals, strict=True)}
        at = {**at, **dict.fromkeys(self._swept, self._writer.constant(0))}
        self._store(self._arguments.part_strides, at, known)
        return []

    def _write_task(self, at: Position, *totals: Tile) -> Sequence[Tile]:
        known: dict[int, _Known] = {}
        pending = self._nodes("reduce")
        while pending:
            ready = [node for node in pending if not self._needs_any(node, pending)]
            known |= self._sweep(ready, at, known)
            pending = [node for node in pending if node not in ready]

        def finish(stores: Sequence[int], at: Position) -> list[Tile]:
            self._store(stores, at, dict(known))
            return []

        stores = [i for i in self._nodes("store") if i not in self._arguments.part_strides]
        if along_rows := [i for i in stores if self._axes(i) & self._swept]:
            self._over(self._swept, at, functools.partial(finish, along_rows))
        # A partial reduction that keeps the swept axis has whole rows in its tile.
        at = {**at, **dict.fromkeys(self._swept, self._writer.constant(0))}
        finish([i for i in stores if i not in along_rows], at)
        pairs = zip(self._nodes("partial_reduce"), totals, strict=True)
        return [self._accumulate(node, [total], at, known)[0] for node, total in pairs]

    def _needs_any(self, node: int, others: Iterable[int]) -> bool:
        operands = self._body[node].operands
        return any(not inputs_of(self._body, each).isdisjoint(others) for each in operands)

    def _sweep(self, nodes: list[int], at: Position, known: dict[int, _Known]) -> dict[int, _Known]:
        if self._is_row_whole and self._swept == {self._column}:
            at = {**at, self._column: self._writer.constant(0)}
            return {node: self._finish(node, self._terms(node, at, known)) for node in nodes}
        starts = list(map(self._start, nodes))

        def by_node(tiles: Iterable[Tile]) -> Iterable[tuple[int, list[Tile]]]:
            rest = iter(tiles)
            return zip(nodes, ([next(rest) for _ in start] for start in starts), strict=True)

        def step(at: Position, *totals: Tile) -> list[Tile]:
            values = dict(known)
            return [x for n, each in by_node(totals) for x in self._accumulate(n, each, at, values)]

        totals = self._over(self._swept, at, step, [x for start in starts for x in start])
        return {node: self._finish(node, each) for node, each in by_node(totals)}

    def _term_axes(self, node: int) -> Axes:
        """Those of the tile along which a reduction's terms lie."""
        if self._body[node].name == "reduce":
            return frozenset(self._extents)
        # Equal reductions are one node, whose stores all keep the same axes.
        store = next(i for i in self._arguments.part_strides if self._body[i].operands == (node,))
        return (self._axes(node) | self._axes(store)).intersection(self._extents)

    def _combiner(self, node: int) -> tuple[str, float, str]:
        """The name of its operation, its identity, and the element in which it is computed."""
        combiner = self._body[node].attribute
        dtype = self._body[self._body[node].operands[0]].dtype
        combiner = {"argmax": "maximum", "argmin": "minimum"}.get(combiner, combiner)
        in_floats = is_float(dtype) or dtype == BOOL
        # A core that gets no terms stores this, so a narrow integer must be able to hold it.
        identity = identity_of(combiner, FLOAT32 if in_floats else dtype)
        return _COMBINERS[combiner][not in_floats], identity, "f32" if in_floats else "i32"

    def _start(self, node: int) -> list[Tile]:
        """Each lane has its own total. An argmax also has the position of its best."""
        _, identity, element = self._combiner(node)
        starts = [(identity, element), (_NO_INDEX, "i32")][: len(self._body[node].operands)]
        shape = self._shape(self._term_axes(node))
        return [self._writer.constant(*each).fill(shape) for each in starts]

    def _terms(self, node: int, at: Position, known: dict[int, _Known]) -> list[Tile]:
        axes = self._term_axes(node)
        values = (self._widened(i, self._value(i, at, known)) for i in self._body[node].operands)
        terms = [self._spread(each, axes) for each in values]
        terms = [where(x, 1, 0) if x.element == "i1" else x for x in terms]
        for axis in sorted(axes & self._axes(node)):
            if isinstance(inside := self._inside(axis, at), Tile):
                lanes = self._writer.arange(self._extents[axis]).cast("sitofp", "f32")
                lanes = self._spread(_Known(lanes, frozenset([axis])), axes)
                limit = inside.cast("index_cast", "i32").cast("sitofp", "f32").fill(lanes.shape)
                pairs = zip(terms, self._start(node), strict=True)
                terms = [where(lanes < limit, x, identity) for x, identity in pairs]
        return terms

    def _accumulate(
        self, node: int, totals: list[Tile], at: Position, known: dict[int, _Known]
    ) -> list[Tile]:
        x, *indices = self._terms(node, at, known)
        total = totals[0].apply(f"arith.{self._combiner(node)[0]}", x)
        if not indices:
            return [total]
        candidates = map(_index_if_best, [total] * 2, [totals[0], x], [totals[1], *indices])
        return [total, Tile.minimum(*candidates)]

    def _finish(self, node: int, totals: list[Tile]) -> _Known:
        """Combine the lanes."""
        (name, identity, _), axes = self._combiner(node), self._term_axes(node)

        def across_lanes(x: Tile, name: str, identity: float) -> _Known:
            for axis in sorted(axes & self._axes(node), reverse=True):
                x = x.reduce(name, sorted(axes).index(axis), identity)
            return _Known(x, axes - self._axes(node))

        total = across_lanes(totals[0], name, identity)
        if len(totals) == 2:
            candidates = _index_if_best(self._spread(total, axes), *totals)
            return across_lanes(candidates, "minsi", _NO_INDEX)
        x, dtype = self._spread(total, total.axes), self._body[node].dtype
        return total._replace(tile=x > 0 if dtype == BOOL else operations.narrow(x, dtype))

    def _inside(self, axis: int, at: Position) -> Tile | int:
        """How much of the tile is inside the array."""
        size, extent = self._arguments.sizes[axis], self._extents[axis]
        if axis == self._column and self._is_row_whole:
            return extent if self._plan.has_full_width else size
        return (size - at[axis]).minimum(extent)

    def _stride(self, node: int, axis: int) -> Tile | int:
        stride = self._strides[node][axis]
        return self._arguments.strides[stride - FIRST_ARGUMENT] if stride > 1 else stride

    def _offset(self, node: int, at: Position) -> Tile:
        zero = self._writer.constant(0)
        steps = ((at[axis], self._stride(node, axis)) for axis in sorted(self._axes(node)))
        terms = [i if stride == 1 else i * stride for i, stride in steps if i is not zero]
        return functools.reduce(operator.add, terms) if terms else zero

    def _window(self, node: int, at: Position) -> memory.Window:
        axes, offset = sorted(self._axes(node).intersection(self._extents)), self._offset(node, at)
        if part_stride := self._arguments.part_strides.get(node):
            offset += self._arguments.worker * part_stride
        return memory.Window(
            self._arguments.by_node[node],
            operations.stored_element(self._body[node].dtype),
            offset,
            self._shape(frozenset(axes)),
            tuple(self._inside(axis, at) for axis in axes) or (1,),
            tuple(self._stride(node, axis) for axis in axes) or (1,),
        )

    def _store(self, nodes: Iterable[int], at: Position, known: dict[int, _Known]) -> None:
        tiles = {}
        for node in nodes:
            value = self._value(self._body[node].operands[0], at, known)
            x = self._spread(value, self._axes(node).intersection(self._extents))
            tiles[node] = operations.to_memory(x, self._body[node].dtype)
        for node, x in tiles.items():
            memory.store(x, self._window(node, at))

    def _spread(self, value: _Known, axes: Axes) -> Tile:
        x, shape = value.tile, self._shape(axes)
        if x.shape and value.axes == axes:
            return x
        if x.element == "i1":
            return self._spread(value._replace(tile=where(x, 1, 0)), axes).differs(0)
        if value.axes:
            return x.broadcast(shape, new_axis=int(self._column not in value.axes))
        return (x.first() if x.shape else x).fill(shape)

    def _value(self, node: int, at: Position, known: dict[int, _Known]) -> _Known:
        for i in sorted(inputs_of(self._body, node) - known.keys()):
            known[i] = self._compute(i, at, known)
        return known[node]

    def _compute(self, i: int, at: Position, known: Mapping[int, _Known]) -> _Known:
        node = self._body[i]
        assert node.name not in REDUCTIONS
        if node.name == "scalar":
            return _Known(self._scalar(self._arguments.by_node[i], node.dtype), frozenset())
        if node.name == "iota":
            return self._iota(i, at)
        if node.name == "load":
            self._loads[i].add(x := memory.load(self._window(i, at)))
            axes = self._axes(i).intersection(self._extents)
            return _Known(operations.from_memory(x, node.dtype), axes)
        axes = frozenset().union(*(known[each].axes for each in node.operands))
        takes_bits = operations.RULES[node.name].takes_bits
        values = (known[j] if takes_bits else self._widened(j, known[j]) for j in node.operands)
        operands = [self._spread(each, axes) for each in values]
        return _Known(operations.apply(node, self._body[node.operands[-1]].dtype, operands), axes)

    def _widened(self, node: int, value: _Known) -> _Known:
        return value._replace(tile=operations.widen(value.tile, self._body[node].dtype))

    def _scalar(self, argument: Tile, dtype: np.dtype) -> Tile:
        x = argument if is_float(dtype) else argument.cast("trunci", "i32")
        return x.fill((LANES,)).differs(0) if dtype == BOOL else x

    def _iota(self, node: int, at: Position) -> _Known:
        axes = self._axes(node).intersection(self._extents)
        first = (self._arguments.by_node[node] + self._offset(node, at)).cast("index_cast", "i32")
        terms = []
        for axis in sorted(axes):
            stride: Any = self._stride(node, axis)
            lanes = self._writer.arange(self._extents[axis])
            lanes *= stride.cast("index_cast", "i32").fill(lanes.shape)
            terms.append(self._spread(_Known(lanes, frozenset([axis])), axes))
        return _Known(functools.reduce(operator.add, [*terms, first.fill(self._shape(axes))]), axes)


def _index_if_best(best: Tile, x: Tile, index: Tile) -> Tile:
    """A NaN is better than any number, so the best is one if ``x`` is."""
    is_best = x.equals(best) | x.differs(x) if x.is_float else x.equals(best)
    return where(is_best, index, _NO_INDEX)
