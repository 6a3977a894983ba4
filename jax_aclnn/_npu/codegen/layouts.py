"""Orders a nest's loops to suit its operands' strides, and lays out its results.

A core copies only runs of neighbouring elements at speed. So one axis must have stride 1 in every
array that depends on it, and an array that disagrees is copied before or after the kernel.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_aclnn._npu.codegen.plans import LANES, Loops
from jax_aclnn._npu.ir.dtypes import INT32
from jax_aclnn._npu.ir.index_maps import IndexMap, common_shape, compose, dense_strides, index_map
from jax_aclnn._npu.ir.nests import REDUCTIONS, Nest, Node, stores_parts
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy_into, reshape, whole
from jax_aclnn._npu.select.values import Value, memory_order, merge_axes, unbroadcast

# Up to this many elements, it is quicker to move them one by one than to launch a copy.
MOST_MOVED_SINGLY = 2**12
_USUAL_TILE = 4096


class LaidOut(NamedTuple):
    """What a nest needs, once its operands are known.

    Attributes:
        results: For each result that it allocated, what gives its value after the launch.
        copies: The targets and sources of those that must follow the launch.
    """

    loops: Loops
    results: dict[int, Callable[[], Value]]
    copies: list[tuple[Value, Value]]


def _view_through(x: Value, index: IndexMap, others: Iterable[IndexMap]) -> IndexMap | None:
    """Where ``index`` leads in the memory of ``x``, if that can share loops with the ``others``."""
    composed = compose(index_map(x.shape, x.strides), index)
    return composed if composed and common_shape([composed, *others]) is not None else None


def lay_out(
    nest: Nest, operands: Sequence[Value], targets: Mapping[int, Value], types: Sequence[ArrayType]
) -> LaidOut:
    """``targets`` has the results that have their memory already."""
    return _Layout(nest, operands, targets, types).finish()


def _nbytes(view: Value) -> int:
    return unbroadcast(view).type.nbytes


class _Layout:
    """Until a result is allocated, its view has the strides that would make it row-major."""

    def __init__(
        self,
        nest: Nest,
        operands: Sequence[Value],
        targets: Mapping[int, Value],
        types: Sequence[ArrayType],
    ) -> None:
        self._nest, self._types = nest, types
        self._body, self._scalars = list(nest.body), dict(nest.scalars)
        self._new = [i for i in self._nodes("store") if nest.accesses[i].array not in targets]
        self._part_strides = {i: 0 for i in self._new if stores_parts(self._body, i)}
        self._copies: list[tuple[Value, Value]] = []
        maps = {i: access.positions for i, access in nest.accesses.items()}
        arrays = {i: targets.get(nest.accesses[i].array) for i in self._nodes("store")}
        arrays |= {i: operands[nest.accesses[i].array] for i in self._nodes("load")}
        # A partial reduction that keeps the swept axis has a total for each column.
        self._needs_whole_rows = all(
            any(any(maps[i].strides[-1:]) for i in nodes)
            for nodes in (self._part_strides, self._nodes("reduce"))
        )
        for i, x in arrays.items():
            if x and self._body[i].name == "load" and (x.is_in_register or x.number is not None):
                self._body[i] = Node("scalar", x.dtype)
                self._scalars[i] = x.storage if x.is_in_register else x.to_numpy().flat[0]
                del maps[i]
            elif x:
                arrays[i], maps[i] = self._reach(x, maps[i], maps.values(), i)
        shape = common_shape(maps.values())
        assert shape is not None
        unplaced = {i: Value(b"", self._body[i].dtype, (), ()) for i in maps}
        self._views = {
            i: (arrays.get(i) or unplaced[i]).view(shape, index.strides_in(shape), index.offset)
            for i, index in maps.items()
        }

    def _reach(
        self, x: Value, index: IndexMap, maps: Iterable[IndexMap], node: int
    ) -> tuple[Value, IndexMap]:
        found = _view_through(x, index, maps := list(maps))
        splits_axes = found and common_shape([found, *maps]) != common_shape(maps)
        if not found or (splits_axes and self._needs_whole_rows):
            if self._body[node].name == "load":
                return whole(x), index
            self._copies.append((x, spare := builder.allocate(x.type)))
            return spare, index
        return x, found

    def _nodes(self, *names: str) -> list[int]:
        return [i for i, node in enumerate(self._body) if node.name in names]

    @property
    def _shape(self) -> Shape:
        return next(iter(self._views.values())).shape

    def _in_memory(self) -> dict[int, Value]:
        return {i: self._views[i] for i in self._nodes("load", "store")}

    def _transpose(self, order: Sequence[int]) -> None:
        self._views = {i: _permuted(view, order) for i, view in self._views.items()}

    def finish(self) -> LaidOut:
        size, moves_singly = math.prod(self._shape), not self._shape
        if self._shape and not self._needs_whole_rows:
            self._order_axes()
            is_strided = any(view.strides[-1] > 1 for view in self._in_memory().values())
            moves_singly = is_strided and size <= MOST_MOVED_SINGLY
        repeated = self._repeated_axes() if size > MOST_MOVED_SINGLY else []
        results = {
            self._nest.accesses[i].array: self._allocate(i, repeated, moves_singly)
            for i in self._new
        }
        shape = [1 if axis in repeated else size for axis, size in enumerate(self._shape)]
        self._views = {i: view.view(shape, view.strides) for i, view in self._views.items()}
        if not moves_singly and self._shape:
            self._give_unit_strides(lambda view: len(shape) - 1)
        self._merge_axes()
        if moves_singly or not self._shape:
            self._add_single_column()
        self._choose_rows()
        parts = self._nest.parts if self._part_strides else 0
        loops = Loops(
            tuple(self._body), self._shape, self._views, self._scalars, parts, self._part_strides
        )
        return LaidOut(loops, results, self._copies[::-1])

    def _order_axes(self) -> None:
        """As the largest array has them, but with the axis last that needs the fewest copies."""
        views = self._in_memory()
        largest = max(views, key=lambda i: (i not in self._new, _nbytes(views[i])))
        order = memory_order(views[largest])

        def cost(axis: int) -> tuple[int, int]:
            strided = [i for i, view in views.items() if view.strides[axis] > 1]
            copied = sum(_nbytes(views[i]) for i in strided if i not in self._new)
            return 4 * copied + sum(_nbytes(views[i]) for i in strided), -order.index(axis)

        column = min(order, key=cost)
        self._transpose([*(axis for axis in order if axis != column), column])

    def _repeated_axes(self) -> list[int]:
        """Those along which all results would be the same, so that they can be broadcasts."""
        others = [view for i, view in self._views.items() if i not in self._new]
        return [
            axis for axis in range(len(self._shape)) if not any(x.strides[axis] for x in others)
        ]

    def _allocate(
        self, store: int, repeated: Sequence[int], moves_singly: bool
    ) -> Callable[[], Value]:
        """Row-major if the kernel can write that, and else in the order of the loops."""
        wanted, result_type = self._views[store], self._types[self._nest.accesses[store].array]
        shape, strides = wanted.shape, wanted.strides
        varies = [stride and axis not in repeated for axis, stride in enumerate(strides)]
        is_strided = strides[-1:] > (1,) and not moves_singly
        if is_strided or any(strides[axis] for axis in repeated):
            strides = dense_strides(shape, varies)
        count = math.prod(size for size, flag in zip(shape, varies, strict=True) if flag)
        parts = self._nest.parts if store in self._part_strides else 1
        memory = builder.allocate(result_type._replace(shape=(parts * count,)))
        self._views[store] = memory.view(shape, strides)
        if store in self._part_strides:
            self._part_strides[store] = count
        order = sorted(range(len(shape)), key=lambda axis: -wanted.strides[axis])
        axes = [(parts, count), *((shape[i], strides[i]) for i in order if wanted.strides[i])]
        result = memory.view([size for size, _ in axes], [stride for _, stride in axes])
        return lambda: reshape(result, result_type.shape)

    def _give_unit_strides(self, axis_of: Callable[[Value], int | None]) -> None:
        """Each array with a longer stride along its axis is replaced by a copy."""
        for i, view in self._in_memory().items():
            if (axis := axis_of(view)) is None or view.strides[axis] <= 1:
                continue
            parts = self._nest.parts if i in self._part_strides else 1
            strides = dense_strides(view.shape, view.strides)
            count = unbroadcast(view).size
            memory = builder.allocate(ArrayType((parts * count,), view.dtype))
            self._views[i], shape = memory.view(view.shape, strides), unbroadcast(view).shape
            old = view.view((parts, *shape), (self._part_strides.get(i, 0), *view.strides))
            new = memory.view(old.shape, (count, *strides))
            if self._body[i].name == "load":
                copy_into(new, old)
            else:
                self._copies.append((old, new))
            if i in self._part_strides:
                self._part_strides[i] = count

    def _merge_axes(self) -> None:
        for i in self._nodes(*REDUCTIONS):
            mask = self._views[i]
            self._views[i] = Value(b"", INT32, mask.shape, dense_strides(mask.shape, mask.strides))
        self._views = dict(zip(self._views, merge_axes([*self._views.values()]), strict=True))

    def _add_single_column(self) -> None:
        """Each element is then a run of its own."""
        in_memory, stores = self._in_memory(), self._nodes("store") if self._shape else []
        for i, view in self._views.items():
            strides = *view.strides, int(i in stores or (i in in_memory and any(view.strides)))
            self._views[i] = dataclasses.replace(view, shape=(*view.shape, 1), strides=strides)

    def _choose_rows(self) -> None:
        """The axis that fills a tile best. An array that has no columns must be dense along it."""
        shape, column = self._shape, len(self._shape) - 1
        narrow = [view for view in self._in_memory().values() if not view.strides[column]]
        room = max(1, _USUAL_TILE // max(shape[column], LANES))

        def merit(axis: int) -> tuple[float, int]:
            needs_copies = any(view.strides[axis] > 1 for view in narrow)
            is_small = math.prod(shape) <= MOST_MOVED_SINGLY
            return min(shape[axis], room) / (1 + needs_copies * (room if is_small else 8)), axis

        if column:
            row = max(range(column), key=merit)
            self._transpose([*(axis for axis in range(column) if axis != row), row, column])
            self._give_unit_strides(lambda view: None if view.strides[column] else column - 1)


def _permuted(view: Value, order: Sequence[int]) -> Value:
    """Unlike `transpose`, it keeps the stride of a single column."""
    shape, strides = (tuple(each[axis] for axis in order) for each in (view.shape, view.strides))
    return dataclasses.replace(view, shape=shape, strides=strides)
