"""Roots that are computed in the same loops, and when two such groups can become one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_aclnn._npu.codegen.kernels import BUDGETS
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.ir.index_maps import (
    IndexMap,
    common_shape,
    compose,
    dense_strides,
    identity,
    index_map,
    invert,
)
from jax_aclnn._npu.ir.nests import Access, Nest, Node
from jax_aclnn._npu.passes.fusion.expressions import (
    Expression,
    Expressions,
    cost_of,
    in_order,
    loads_in,
    maps_in,
)
from jax_aclnn._npu.passes.fusion.roots import MOST_ARRAYS, MOST_COST, Root, array_count

# What a tile needs for each element besides its arrays, if it must hold a whole row.
_WORKING_BYTES = 48


class Group:
    """Its roots come each after those that it reads."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self.roots, self.size = roots, roots[0].place.size
        self.nodes = frozenset().union(*(root.value.nodes for root in roots))
        self.own = {root.var: root for root in roots}

    @functools.cached_property
    def loads(self) -> list[tuple[Var, IndexMap]]:
        """Those of its own roots too."""
        return loads_in(in_order(root.value for root in self.roots))

    @functools.cached_property
    def shape(self) -> tuple[int, ...] | None:
        return common_shape([*maps_in(self.nodes), *(root.place for root in self.roots)])

    def index_of(self, var: Var) -> IndexMap | None:
        """Where it has the variable's elements, or else where it first reads them."""
        if root := self.own.get(var):
            return root.place
        return next((index for each, index in self.loads if each is var), None)

    def moved(self, made: Expressions, index: IndexMap) -> "Group | None":
        values = made.reindex([root.value for root in self.roots], index)
        places = [place for root in self.roots if (place := compose(root.place, index))]
        if not values or len(places) < len(values):
            return None
        fields = zip(self.roots, values, places, strict=True)
        return Group([root._replace(value=value, place=place) for root, value, place in fields])

    def is_valid(self, is_stored: Callable[[Var], bool]) -> bool:
        """Whether a kernel can run it, with each result computed once."""
        if self.shape is None or cost_of(self.nodes) > MOST_COST:
            return False
        for var, index in self.loads:
            if (root := self.own.get(var)) and not (root.is_readable and root.place == index):
                return False
        arrays = [(var, index) for var, index in self.loads if var not in self.own]
        arrays += [(root.var, root.place) for root in self.roots if is_stored(root.var)]
        has_few_arrays = array_count([index for _, index in arrays]) <= MOST_ARRAYS
        return has_few_arrays and self._reduces_well(arrays)

    def _axes(self, index: Any) -> frozenset[int]:
        return frozenset(i for i, stride in enumerate(index.strides_in(self.shape)) if stride)

    def _reduces_well(self, arrays: list[tuple[Var, IndexMap]]) -> bool:
        """All sweeps are along the same axes, and all partial reductions along some of the rest."""
        shape, none = self.shape or (), frozenset[int]()
        values = (root.value for root in self.roots)
        sweeps = {self._axes(value.index) for value in values if value.name == "reduce"}
        shares = {(self._axes(root.value.index), root.parts) for root in self.roots if root.parts}
        if len(sweeps) > 1 or len(shares) > 1:
            return False
        swept, (shared, _) = next(iter(sweeps), none), next(iter(shares), (none, 0))
        for root in self.roots:
            repeated = frozenset(range(len(shape))) - self._axes(root.place)
            repeated -= shared if root.parts else none
            if repeated != swept and (repeated or root.value.name == "reduce"):
                return False
            if root.parts and swept and not repeated:
                row = [var.type.dtype.itemsize for var, index in arrays if index.strides[-1]]
                fits = shape[-1] * (2 * sum(row) + _WORKING_BYTES) <= BUDGETS[0]
                if swept != {len(shape) - 1} or not fits:
                    return False
        return not swept & shared

    def to_nest(
        self, is_stored: Callable[[Var], bool], operands: dict[Var, int], results: dict[Var, int]
    ) -> Nest:
        """It numbers the arrays that are new to ``operands`` and ``results``."""
        nest, body, positions = Nest((), {}, {}, 0), list[Node](), dict[Expression, int]()

        def position_of(each: Expression) -> int:
            if each.name == "load" and each.attribute in self.own:
                return position_of(self.own[each.attribute].value)
            if each not in positions:
                inputs, attribute = tuple(map(position_of, each.operands)), each.attribute
                positions[each] = len(body)
                if each.index and each.name == "load":
                    array = operands.setdefault(attribute, len(operands))
                    nest.accesses[len(body)] = Access(each.index, array)
                elif each.index:
                    nest.accesses[len(body)] = Access(each.index)
                elif each.name == "scalar":
                    nest.scalars[len(body)] = each.number
                body.append(Node(each.name, each.dtype, inputs, attribute if inputs else None))
            return positions[each]

        for root in (root for root in self.roots if is_stored(root.var)):
            body.append(Node("store", root.var.type.dtype, (position_of(root.value),)))
            array = results.setdefault(root.var, len(results))
            nest.accesses[len(body) - 1] = Access(root.place, array)
        return nest._replace(body=tuple(body), parts=max(root.parts for root in self.roots))


def merge(made: Expressions, first: Group, second: Group, shared: Var | None) -> Group | None:
    """Both in the loops of the larger, so that they meet at the elements of ``shared``."""
    keeps_first = (first.size, len(first.nodes)) >= (second.size, len(second.nodes))
    kept, other = (first, second) if keeps_first else (second, first)
    if shared:
        index = _translation(kept.index_of(shared), other.index_of(shared), shared.type.size)
    else:
        index = identity(kept.size) if kept.size == other.size else None
    if not (moved := other.moved(made, index) if index else None):
        return None
    return Group([*kept.roots, *moved.roots] if keeps_first else [*moved.roots, *kept.roots])


def _translation(source: Any, target: Any, size: int) -> IndexMap | None:
    """From a position of one nest to that of another at which it has the same element."""
    if source[:2] == target[:2]:
        return identity(source.size)
    if source.size == target.size:
        source, target = _completed(source, size), _completed(target, size)
    if target.size != target.distinct or source.distinct != target.distinct:
        return None
    inverse, is_onto = invert(target), invert(_completed(source, source.distinct))
    return compose(inverse, source) if inverse and is_onto else None


def _completed(index: IndexMap, size: int) -> IndexMap:
    """It counts along its broadcast axes too, in steps of ``size``."""
    counts = dense_strides(index.shape, (not stride for stride in index.strides))
    strides = (stride + size * count for stride, count in zip(index.strides, counts, strict=True))
    return index_map(index.shape, strides, index.offset)
