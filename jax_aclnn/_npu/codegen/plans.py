"""A loop nest over real arrays, and the part of it that decides a kernel's text.

Lengths, strides and the program's numbers are arguments. So equal layers, and leaves of any size,
have one `Plan`, and share a kernel.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.ir.nests import REDUCTIONS, Body
from jax_aclnn._npu.ir.program import Register, Shape
from jax_aclnn._npu.select.values import Value

# A row of a tile is a multiple of this, so that it fills whole blocks of memory in any dtype.
LANES = 32
# The most elements in a tile.
LARGEST_TILE = 8192
# A small nest gets a small tile.
_SMALL_TILE = 256
# Below so many elements, another core would cost more to start than it saves.
_FEWEST_FOR_A_CORE, _FEWEST_IN_A_BATCH = 2**12, 2**16

# In a plan's strides, the numbers from this one on stand for arguments.
FIRST_ARGUMENT = 2


class Loops(NamedTuple):
    """A nest whose accesses are views, all of one shape.

    The last axis is a tile's *columns*, and the one before it its *rows*. A load or a store has
    stride 1 along the innermost of the two on which it depends.

    Attributes:
        views: By node. That of an iota or of a reduction has only its strides and its offset.
        scalars: By node: a NumPy scalar or a register.
        parts: How many cores share the partial reductions, or 0 if there are none.
        part_strides: For each store of one, how far apart the cores' results lie.
    """

    body: Body
    shape: Shape
    views: Mapping[int, Value]
    scalars: Mapping[int, Any]
    parts: int
    part_strides: Mapping[int, int]

    def extent_of(self, node: int) -> tuple[Shape, Shape]:
        """The shape and the strides that name each element of a load or a store once."""
        view = self.views[node]
        axes = [(self.parts, self.part_strides.get(node, 0))]
        axes += zip(view.shape, view.strides, strict=True)
        return tuple(n for n, stride in axes if stride), tuple(filter(None, (s for _, s in axes)))

    def pattern(self) -> tuple[tuple[tuple[int, Shape], ...], list[int]]:
        """Each view's strides, with numbers for those that are arguments; and the arguments."""
        numbers: dict[tuple[int, int], int] = {}
        patterns = []
        for node, view in sorted(self.views.items()):
            name, flags = self.body[node].name, [int(stride > 0) for stride in view.strides]
            in_tile = [axis for axis in range(len(flags))[-2:] if flags[axis]]
            is_memory = name in ("load", "store")
            for axis, stride in enumerate(view.strides):
                is_unit = is_memory and [axis] == in_tile[-1:]
                if stride and not is_unit and name not in REDUCTIONS:
                    flags[axis] = numbers.setdefault((axis, stride), FIRST_ARGUMENT + len(numbers))
            patterns.append((node, tuple(flags)))
        return tuple(patterns), [stride for _, stride in numbers]


class Plan(NamedTuple):
    """What one or more `Loops` have in common. Each is an *instance*.

    Attributes:
        strides: For each node with a view: 0, 1, or the number of an argument.
        width: No instance has more columns than this multiple of `LANES`. 0 if they are not
            bounded.
        has_full_width: Whether each has exactly that many.
        height: A tile with more rows would be wasted.
        capacity: How many instances the arguments have room for.
        shared: The scalars, and the loads of one element, that are the same in all of them.
    """

    body: Body
    strides: tuple[tuple[int, Shape], ...]
    width: int
    has_full_width: bool
    height: int
    capacity: int
    shared: frozenset[int]

    @property
    def rank(self) -> int:
        return len(self.strides[0][1])

    def axes_of(self, name: str) -> frozenset[int]:
        """Those that the reductions with this name reduce."""
        reduced = (each for node, each in self.strides if self.body[node].name == name)
        return frozenset(axis for each in reduced for axis, flag in enumerate(each) if flag)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _identify(scalar: np.generic | Register) -> Hashable:
    """By its bits, since 0 equals -0, and NaN not even itself."""
    return scalar if isinstance(scalar, Register) else scalar.tobytes()


def plan_for(instances: Sequence[Loops]) -> Plan:
    """They must have one body and one pattern."""
    first, widths = instances[0], {each.shape[-1] for each in instances}
    width = _round_up(max(widths), LANES)
    # A flat loop is tiled like any other of its kind, unless a reduction gains from its width.
    is_flat = len(first.shape) == 1 and all(node.name != "reduce" for node in first.body)
    if is_flat or len(widths) > 1:
        width = _SMALL_TILE if width <= _SMALL_TILE else 0
    width = width if width <= LARGEST_TILE else 0
    rows = max(math.prod(each.shape[-2:-1]) for each in instances)
    height = min(_power_of_two_from(rows), LARGEST_TILE // (width or _SMALL_TILE))

    def is_shared(node: int) -> bool:
        if node in first.scalars:
            return len({_identify(each.scalars[node]) for each in instances}) == 1
        views = {each.views[node].view((), ()) for each in instances}
        return len(views) == 1 and not any(first.views[node].strides)

    leaves = (i for i, node in enumerate(first.body) if node.name in ("scalar", "load"))
    shared = frozenset(filter(is_shared, leaves) if len(instances) > 1 else ())
    capacity = _power_of_two_from(len(instances))
    has_full_width = widths == {width} and not is_flat
    return Plan(first.body, first.pattern()[0], width, has_full_width, height, capacity, shared)


def worker_count(loops: Loops, plan: Plan, cores: int) -> int:
    """How many blocks of the launch work on this instance."""
    if loops.parts:
        return loops.parts
    swept = plan.axes_of("reduce")
    independent = math.prod(size for axis, size in enumerate(loops.shape) if axis not in swept)
    fewest = _FEWEST_FOR_A_CORE if plan.capacity == 1 else _FEWEST_IN_A_BATCH
    return min(cores, independent, -(-math.prod(loops.shape) // fewest))
