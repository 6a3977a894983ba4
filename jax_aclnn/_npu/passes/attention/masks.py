"""What can be known of a mask while compiling, in time linear in its sides."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_aclnn._npu.ir import constants
from jax_aclnn._npu.ir.graph import Operation, Var, without_ones

# A score that is this much lower than another has a weight of exactly 0, unless they are themselves
# so large that float32 rounds them by more than 32. It is -1e9 in bfloat16.
HIDING_SCORE = -998_244_352
_MOST_DEPTH, _MOST_VALUES = 24, 4
_MAGNITUDES: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(["convert", "negate", "abs", "minimum", "maximum"], max),
    **dict.fromkeys(["add", "subtract"], sum),
    "multiply": math.prod,
}


def hides(score: float, dtype: np.dtype) -> bool:
    return score <= HIDING_SCORE or score == float(jnp.finfo(dtype).min)


def possible_values(var: Var, depth: int = _MOST_DEPTH // 3) -> set[float] | None:
    """If there are only a few, as in a mask that is added to the scores."""
    op, found = var.producer, set()
    if var.type.dtype == bool:
        return {0, 1}
    if not op or not depth:
        return None
    if op.name == "constant":
        elements = constants.distinct(op["value"])
        found = {float(elements.min()), float(elements.max())}
        return found if np.isin(elements.astype(np.float64), [*found]).all() else None
    if op.traits.is_view or op.name == "dynamic_slice":
        return possible_values(op.operands[0], depth - 1)
    function = constants.elementwise_function(op)
    choices = [possible_values(each, depth - 1) if function else None for each in op.operands]
    if not function or None in choices:
        return None
    for numbers in itertools.product(*filter(None, choices)):
        operands = (np.array(n, x.type.dtype) for n, x in zip(numbers, op.operands, strict=True))
        with np.errstate(all="ignore"):
            found.add(float(np.asarray(function(*operands), op.type.dtype)))
    return found if len(found) <= _MOST_VALUES else None


def largest_magnitude(var: Var, depth: int = _MOST_DEPTH // 2) -> float:
    """A bound for an array that is made of constants and positions, as ALiBi is. Else infinity."""
    op = var.producer
    if not op or not depth:
        return math.inf
    if op.name == "constant":
        return float(abs(constants.distinct(op["value"]).astype(np.float64)).max())
    if op.name == "iota":
        return op.type.shape[op["iota_dimension"]]
    combine = _MAGNITUDES.get(op.name, max if op.traits.is_view else None)
    if not combine or op.type.dtype.kind in "ub":  # An unsigned difference may wrap.
        return math.inf
    largest = combine([largest_magnitude(x, depth - 1) for x in op.operands])
    is_finite = op.type.dtype.kind == "i" or largest <= float(jnp.finfo(op.type.dtype).max)
    return largest if is_finite else math.inf


class Line(NamedTuple):
    """The number ``query * i + key * j + offset``, for query ``i`` and key ``j``."""

    query: int
    key: int
    offset: int

    def plus(self, other: "Line", times: int = 1) -> "Line":
        return Line(*(a + times * b for a, b in zip(self, other, strict=True)))


QUERY, KEY, _ZERO = Line(1, 0, 0), Line(0, 1, 0), Line(0, 0, 0)
# An index for each axis of an array. None stands for any.
Index = Sequence[Line | None]
# What an array holds there: a line, one element for each distance j - i, or something else.
Elements = Line | np.ndarray | None


def by_distance(var: Var, index: Index, queries: int, keys: int) -> np.ndarray | None:
    """Its element for each distance from ``1 - queries`` to ``keys - 1``, if it has just one."""
    reader = _Reader(queries, keys)
    return reader.as_distances(reader.read(var, tuple(index), _MOST_DEPTH), var.type.dtype)


class _Reader:
    def __init__(self, queries: int, keys: int) -> None:
        self._queries, self._keys = queries, keys
        self._distances = np.arange(1 - queries, keys)
        self._known: dict[tuple[Var, Index], Elements] = {}

    def as_distances(self, x: Elements, dtype: np.dtype) -> np.ndarray | None:
        if not isinstance(x, Line):
            return x
        return (x.key * self._distances + x.offset).astype(dtype) if x.query == -x.key else None

    def read(self, var: Var, index: Index, depth: int) -> Elements:
        if (var, index) not in self._known:
            op = var.producer
            found = self._read(op, index, depth - 1) if op and depth else None
            is_rounded = isinstance(found, Line) and not self._holds(var.type.dtype, found)
            self._known[var, index] = None if is_rounded else found
        return self._known[var, index]

    def _holds(self, dtype: np.dtype, line: Line) -> bool:
        corners = itertools.product((0, self._queries - 1), (0, self._keys - 1))
        values = [line.query * i + line.key * j + line.offset for i, j in corners]
        if dtype.kind in "iu":
            return np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max
        return dtype.kind != "b" and max(map(abs, values)) <= 2 ** (jnp.finfo(dtype).nmant + 1)

    def _read(self, op: Operation, index: Index, depth: int) -> Elements:
        if op.name == "constant":
            return self._read_constant(op["value"], index)
        if op.name == "iota":
            return index[op["iota_dimension"]]
        if op.traits.is_view or op.name == "dynamic_slice":
            before = _index_before(op, index)
            return None if before is None else self.read(op.operands[0], before, depth)
        if not (function := constants.elementwise_function(op)):
            return None
        operands = [self.read(x, index if x.type.shape else (), depth) for x in op.operands]
        lines = [each for each in operands if isinstance(each, Line)]
        if len(lines) == len(operands):
            if op.name in ("add", "subtract", "compare"):
                line = lines[0].plus(lines[1], 1 if op.name == "add" else -1)
                if op.name != "compare":
                    return line
                difference = self.as_distances(line, np.dtype(np.int64))
                return None if difference is None else function(difference, 0)
            if op.name == "convert" and op.type.dtype != bool:
                return lines[0]
        pairs = zip(operands, op.operands, strict=True)
        arrays = [y for x, var in pairs if (y := self.as_distances(x, var.type.dtype)) is not None]
        if len(arrays) < len(operands):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(function(*arrays), op.type.dtype)

    def _read_constant(self, array: np.ndarray, index: Index) -> Elements:
        """It reads at most as many elements as the constant has."""
        array = constants.distinct(array)
        lines = [
            _ZERO if size == 1 else line for size, line in zip(array.shape, index, strict=True)
        ]
        if None in lines:
            return None
        i, j = np.ogrid[: self._queries, : self._keys]
        places = (
            (x.query * i if x.query else 0) + (x.key * j if x.key else 0) + x.offset
            for x in filter(None, lines)
        )
        table = np.atleast_2d(array[tuple(places)])
        if array.dtype.kind != "b" and 1 in table.shape and (line := _as_line(table)):
            return line
        if table.size == 1:
            return np.full(self._distances.shape, table[0, 0])
        is_square = table.shape == (self._queries, self._keys)
        if is_square and np.array_equal(table[1:, 1:], table[:-1, :-1]):
            return np.concatenate([table[:0:-1, 0], table[0]])
        return None


def _as_line(vector: np.ndarray) -> Line | None:
    """For one row or one column."""
    numbers = vector.ravel().astype(np.float64)
    if not (np.all(abs(numbers) < 2**53) and np.all(numbers % 1 == 0)):
        return None
    offset, step = int(numbers[0]), int(numbers[1:2].sum() - numbers[0]) if numbers.size > 1 else 0
    if not np.array_equal(numbers, offset + step * np.arange(numbers.size)):
        return None
    return Line(step, 0, offset) if vector.shape[0] > 1 else Line(0, step, offset)


def _index_before(op: Operation, index: Index) -> Index | None:
    """Where the element lies in the operand of a view."""
    shape = op.operands[0].type.shape
    if op.name == "transpose":
        return tuple(index[op["permutation"].index(axis)] for axis in range(len(shape)))
    if op.name == "broadcast_in_dim":
        places = zip(op["broadcast_dimensions"], shape, strict=True)
        return tuple(_ZERO if size == 1 else index[axis] for axis, size in places)
    if op.name == "reshape":
        if without_ones(shape) != without_ones(op.type.shape):
            return None
        lines = (line for line, size in zip(index, op.type.shape, strict=True) if size != 1)
        return tuple(_ZERO if size == 1 else next(lines) for size in shape)
    starts = op.attributes.get("start_indices") or list(map(constants.number_of, op.operands[1:]))
    steps = op.attributes.get("strides") or [1] * len(shape)
    if None in starts:
        return None
    moved = []
    for line, start, step, size, length in zip(
        index, starts, steps, op.type.shape, shape, strict=True
    ):
        first = Line(0, 0, min(max(start, 0), length - size))
        moved.append(first if size == 1 else line and first.plus(line, step))
    return tuple(moved)
