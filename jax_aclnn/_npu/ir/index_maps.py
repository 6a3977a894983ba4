"""Maps from one row-major position to another, which is all that a view is.

A reshape is the identity, so loops of different shapes can be compared and joined.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_aclnn._npu.ir.program import Shape


class IndexMap(NamedTuple):
    """Writes a position as an index into ``shape``, and weighs that by ``strides``.

    It has as few axes as possible, so equal maps are equal tuples. Make one with `index_map`.
    """

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """How many different positions it gives."""
        return math.prod(itertools.compress(self.shape, self.strides))

    @property
    def last(self) -> int:
        """The greatest position that it gives."""
        return self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def cuts(self) -> Iterable[int]:
        """How many positions one step along each axis spans, and last the size."""
        return itertools.accumulate(reversed(self.shape), int.__mul__, initial=1)

    def strides_in(self, shape: Sequence[int]) -> Shape:
        """For a ``shape`` that only splits its axes further."""
        axes, strides = list(zip(self.shape, self.strides, strict=True)), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1:
                left, stride = axes.pop()
            strides.append(stride)
            left, stride = left // size, stride * size
        return tuple(strides[::-1])


def index_map(shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> IndexMap:
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if sizes and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        elif size != 1:
            sizes.append(size)
            steps.append(stride)
    return IndexMap(tuple(sizes), tuple(steps), offset)


def identity(size: int) -> IndexMap:
    return IndexMap((size,), (1,)) if size != 1 else IndexMap((), ())


def dense_strides(shape: Sequence[int], varies: Iterable[object] | None = None) -> Shape:
    """Those of a row-major array that has only the axes along which it ``varies``."""
    flags = [True] * len(shape) if varies is None else list(varies)
    strides, span = [], 1
    for size, flag in zip(reversed(shape), reversed(flags), strict=True):
        strides.append(span if flag else 0)
        span *= size if flag else 1
    return tuple(strides[::-1])


@functools.lru_cache(4096)
def compose(outer: IndexMap, inner: IndexMap) -> IndexMap | None:
    """``outer(inner(i))``, or None if no strides give that."""
    if not outer.shape:
        return index_map([inner.size], [0], outer.offset)
    places, axes = dense_strides(outer.shape), range(len(outer.shape))

    def index_of(position: int) -> list[int]:
        return [position // places[i] % outer.shape[i] for i in axes]

    def weigh(index: Sequence[int]) -> int:
        return sum(map(int.__mul__, index, outer.strides))

    first = index_of(inner.offset)
    last, shape, strides = first, [], []
    for size, stride in zip(inner.shape[::-1], inner.strides[::-1], strict=True):
        while size > 1:
            step = index_of(stride)
            # An axis that runs past the end of one of `outer`'s is split there.
            run = min([size, *(-(-outer.shape[i] // step[i]) for i in axes if step[i])])
            if size % run:
                return None
            last = [last[i] + (run - 1) * step[i] for i in axes]
            shape.append(run)
            strides.append(weigh(step))
            size, stride = size // run, stride * run
    if any(last[i] >= outer.shape[i] for i in axes):
        return None
    return index_map(shape[::-1], strides[::-1], outer.offset + weigh(first))


def invert(index: IndexMap) -> IndexMap | None:
    """None unless it only permutes the positions."""
    order = sorted(range(len(index.shape)), key=lambda axis: -index.strides[axis])
    shape, places = [index.shape[axis] for axis in order], dense_strides(index.shape)
    if index.offset or tuple(index.strides[axis] for axis in order) != dense_strides(shape):
        return None
    return index_map(shape, (places[axis] for axis in order))


def common_shape(maps: Iterable[IndexMap]) -> Shape | None:
    """The fewest axes along which each of these has strides, or None if there are none such."""
    cuts = sorted({cut for each in maps for cut in each.cuts}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None
    return tuple(outer // inner for outer, inner in itertools.pairwise(cuts))
