"""What a kernel computes at each position of its loops, with views pushed down to the loads."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.codegen.operations import RULES
from jax_aclnn._npu.ir.constants import MOST_FOLDED, number_of
from jax_aclnn._npu.ir.dtypes import INT32, UINT32
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.index_maps import (
    IndexMap,
    common_shape,
    compose,
    dense_strides,
    identity,
    index_map,
)


@dataclasses.dataclass(eq=False, slots=True)
class Expression:
    """It has the fields of a `Node`. Equal expressions are one object.

    Attributes:
        attribute: For a load it is the variable, and for a scalar the bytes.
        index: That of a load, an iota or a reduction.
        nodes: It and all that it is computed from.
    """

    name: str
    dtype: np.dtype
    operands: tuple["Expression", ...]
    attribute: Any
    index: IndexMap | None
    nodes: frozenset["Expression"] = frozenset()

    @property
    def number(self) -> Any:
        return np.frombuffer(self.attribute, self.dtype)[0] if self.name == "scalar" else None


def cost_of(nodes: Iterable[Expression]) -> int:
    return sum(RULES[each.name].cost for each in nodes if each.name in RULES)


def loads_in(nodes: Iterable[Expression]) -> list[tuple[Var, IndexMap]]:
    return [(each.attribute, each.index) for each in nodes if each.name == "load" and each.index]


def maps_in(nodes: Iterable[Expression]) -> set[IndexMap]:
    return {each.index for each in nodes if each.index is not None}


def view_map(op: Operation) -> IndexMap:
    """From a position in the result to one in the operand."""
    shape, strides = op.type.shape, dense_strides(op.operands[0].type.shape)
    if op.name == "transpose":
        return index_map(shape, (strides[axis] for axis in op["permutation"]))
    if op.name == "slice":
        offset = sum(map(int.__mul__, strides, op["start_indices"]))
        return index_map(shape, map(int.__mul__, strides, op["strides"]), offset)
    if op.name == "broadcast_in_dim":
        axes = zip(op["broadcast_dimensions"], op.operands[0].type.shape, strides, strict=True)
        kept = {axis: stride for axis, size, stride in axes if size > 1}
        return index_map(shape, (kept.get(axis, 0) for axis in range(len(shape))))
    return identity(op.type.size)


class Expressions:
    """Makes each expression once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Expression] = {}

    def make(
        self,
        name: str,
        dtype: np.dtype,
        operands: Sequence[Expression] = (),
        attribute: Hashable = None,
        index: IndexMap | None = None,
    ) -> Expression:
        fields = name, dtype, tuple(operands), attribute, index
        if not (made := self._made.get(fields)):
            made = self._made[fields] = Expression(*fields)
            made.nodes = frozenset([made]).union(*(each.nodes for each in operands))
        return made

    def leaf(self, var: Var) -> Expression:
        """For a variable that no kernel computes, or that one stores."""
        shape, dtype = var.type
        if (number := number_of(var)) is not None:
            return self.make("scalar", dtype, (), np.array(number, dtype).tobytes())
        if op := var.made_by("iota"):
            strides = (int(axis == op["iota_dimension"]) for axis in range(len(shape)))
            counts = self.make("iota", INT32, index=index_map(shape, strides))
            return self.elementwise("convert", dtype, [counts], None)
        if (op := var.made_by("constant")) and (index := _as_iota(op["value"])):
            return self.make("iota", dtype, index=index)
        return self.load(var)

    def load(self, var: Var) -> Expression:
        return self.make("load", var.type.dtype, (), var, identity(var.type.size))

    def elementwise(
        self, name: str, dtype: np.dtype, operands: Sequence[Expression], attribute: Hashable
    ) -> Expression:
        """A sum of iotas is one iota, so that a random draw's counters split no axis."""
        if dtype in (INT32, UINT32) and (index := _fold_iotas(name, operands)):
            return self.make("iota", dtype, index=index)
        return self.make(name, dtype, operands, attribute)

    def reindex(self, roots: Sequence[Expression], index: IndexMap) -> list[Expression] | None:
        """The same values at the positions that ``index`` gives. None if no strides reach them."""
        if index == identity(index.size) and all(
            each.size == index.size for root in roots for each in maps_in(root.nodes)
        ):
            return list(roots)
        moved: dict[Expression, Expression] = {}
        for each in in_order(roots):
            composed = each.index and compose(each.index, index)
            if each.index and not composed:
                return None
            operands = [moved[operand] for operand in each.operands]
            moved[each] = self.make(each.name, each.dtype, operands, each.attribute, composed)
        return [moved[root] for root in roots]


def in_order(roots: Iterable[Expression]) -> list[Expression]:
    """Each after its operands."""
    ordered: dict[Expression, None] = {}

    def visit(each: Expression) -> None:
        if each not in ordered:
            for operand in each.operands:
                visit(operand)
            ordered[each] = None

    for root in roots:
        visit(root)
    return list(ordered)


def _as_iota(value: np.ndarray) -> IndexMap | None:
    """Constant folding leaves short iotas as tables."""
    if value.dtype not in (INT32, UINT32) or value.size > MOST_FOLDED:
        return None
    first, places = int(value.flat[0]), dense_strides(value.shape)
    strides = [int(value.flat[min(place, value.size - 1)]) - first for place in places]
    counts = sum(map(np.multiply, np.indices(value.shape, sparse=True), strides)) + first
    is_iota = min(strides) >= 0 and np.array_equal(counts, value)
    return index_map(value.shape, strides, first) if is_iota else None


def _fold_iotas(name: str, operands: Sequence[Expression]) -> IndexMap | None:
    maps = [each.index for each in operands if each.name == "iota" and each.index]
    numbers = [
        int(each.number) for each in operands if each.name == "scalar" and each.dtype.kind in "iu"
    ]
    if not maps or len(maps) + len(numbers) < len(operands) or min(numbers, default=0) < 0:
        return None
    if name == "convert":
        return maps[0]
    if name == "multiply" and numbers:
        [(shape, strides, offset)], [factor] = maps, numbers
        steps = (stride * factor % 2**32 for stride in strides)
        return index_map(shape, steps, offset * factor % 2**32)
    if name != "add" or (common := common_shape(maps)) is None:
        return None
    totals = map(sum, zip(*(each.strides_in(common) for each in maps), strict=True))
    return index_map(common, totals, sum(each.offset for each in maps) + sum(numbers))
