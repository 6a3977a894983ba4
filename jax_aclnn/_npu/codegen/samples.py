"""Made-up work for a kernel: several tiles for each core, odd tails, and gaps between the rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_aclnn._npu.codegen.plans import FIRST_ARGUMENT, Loops, Plan
from jax_aclnn._npu.ir.dtypes import BOOL, is_float
from jax_aclnn._npu.ir.nests import stores_parts
from jax_aclnn._npu.ir.program import ArrayType, Register, Shape
from jax_aclnn._npu.select.values import Value

TILES_FOR_A_CORE = 3
_TAIL, _GAP = 5, 8
_SPECIALS = np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0


def sample_loops(
    plan: Plan,
    extents: Mapping[int, int],
    scalars: Mapping[int, Any],
    workers: int,
    arrays: list[ArrayType],
) -> Loops:
    """It adds the types of its arrays to ``arrays``, and their positions there are its slots."""
    shape = _shape(plan, extents, workers)
    strides, views, part_strides = _strides(plan, shape), {}, {}
    for i, pattern in plan.strides:
        node = plan.body[i]
        view = Value(b"", node.dtype, shape, tuple(strides.get(each, each) for each in pattern))
        if node.name in ("load", "store"):
            span = _GAP + 1 + sum((n - 1) * s for n, s in zip(shape, view.strides, strict=True))
            if stores_parts(plan.body, i):
                part_strides[i], span = span, span * workers
            view = Value(len(arrays), node.dtype, shape, view.strides, _GAP)
            arrays.append(ArrayType((_GAP + span,), node.dtype))
        views[i] = view
    numbers = {
        i: plan.body[i].dtype.type(3) if isinstance(x, Register) else x for i, x in scalars.items()
    }
    return Loops(plan.body, shape, views, numbers, workers * bool(part_strides), part_strides)


def _shape(plan: Plan, extents: Mapping[int, int], workers: int) -> Shape:
    column, tiles = plan.rank - 1, dict.fromkeys(range(plan.rank), 2)
    if extents[column] == plan.width:
        del tiles[column]
    shared = plan.axes_of("partial_reduce") or set(range(plan.rank)) - plan.axes_of("reduce")
    if tasks := sorted(shared & tiles.keys()):
        tiles[tasks[0]] = max(2, TILES_FOR_A_CORE * workers // 2 ** (len(tasks) - 1))

    def size_along(axis: int) -> int:
        if axis not in tiles:
            return plan.width if plan.has_full_width else plan.width - _TAIL
        if axis not in extents:
            return tiles[axis]
        return (tiles[axis] - 1) * extents[axis] + min(_TAIL, extents[axis] - 1)

    return tuple(map(size_along, range(plan.rank)))


def _strides(plan: Plan, shape: Shape) -> dict[int, int]:
    """For the number of each argument, a stride that no other has."""
    strides, span = dict[int, int](), 1
    for axis in reversed(range(plan.rank)):
        numbers = sorted({each[axis] for _, each in plan.strides if each[axis] >= FIRST_ARGUMENT})
        own = {number: span + _GAP * i for i, number in enumerate(numbers, 1)}
        strides |= own
        span = shape[axis] * (1 if axis == plan.rank - 1 else max([span, *own.values()]))
    return strides


def sample_inputs(arrays: list[ArrayType], longest_sum: int) -> Iterator[list[np.ndarray]]:
    """Numbers that every function takes. Then any, with so few NaNs that most sums have none."""
    random = np.random.default_rng(0)

    def tame(size: int, dtype: np.dtype) -> np.ndarray:
        if is_float(dtype):
            return random.uniform(0.05, 0.95, size)
        return random.integers(0, 2 if dtype == BOOL else 8, size)

    def wild(size: int, dtype: np.dtype) -> np.ndarray:
        if dtype == BOOL:
            return random.random(size) < 1 / math.sqrt(longest_sum + 3)
        if not is_float(dtype):
            return random.integers(0, 2**32, size) >> random.choice([0, 29], size)
        is_special = random.random(size) < 1 / (4 * longest_sum)
        return np.where(is_special, random.choice(_SPECIALS, size), random.normal(0, 2, size))

    for draw in (tame, wild):
        yield [draw(each.size, each.dtype).astype(each.dtype) for each in arrays]
