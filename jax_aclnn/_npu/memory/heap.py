"""Pack temporaries into the arena, and into other allocations while those hold nothing."""

import bisect
import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_aclnn._npu.memory.intervals import Intervals

# A kernel moves whole blocks of 32 bytes, and may run one block past the end of a tensor. A view
# may start anywhere, so its last block may end up to another 32 bytes further on.
SPARE_BYTES = 64
# What torch_npu gives each tensor. CANN's copies need 64.
ALIGNMENT = 512
_FEW_CHUNKS = 500


class Chunk(NamedTuple):
    """So many bytes, which are needed from the first position of each interval to its last."""

    nbytes: int
    intervals: Sequence[tuple[int, int]]


def padded(nbytes: int) -> int:
    return -(-(nbytes + SPARE_BYTES) // ALIGNMENT) * ALIGNMENT


def pack(chunks: Sequence[Chunk], lenders: Sequence[Chunk]) -> tuple[list[tuple[int, int]], int]:
    """The lender and offset of each chunk, and the size of the arena, which is the last lender.

    The largest are placed first. With few chunks, going back from the end may do better.
    """
    from_the_end = sorted(range(len(chunks)), key=lambda i: -chunks[i].intervals[-1][1])
    by_size = sorted(from_the_end, key=lambda i: -padded(chunks[i].nbytes))
    orders = [by_size, from_the_end] if len(chunks) < _FEW_CHUNKS else [by_size]
    packings = (_pack_in_order(order, chunks, lenders) for order in orders)
    return min(packings, key=lambda packing: packing[1])


def _pack_in_order(
    order: Sequence[int], chunks: Sequence[Chunk], lenders: Sequence[Chunk]
) -> tuple[list[tuple[int, int]], int]:
    """Each goes into the smallest gap that stays free for as long as it is needed."""
    # The lenders lie end to end before the arena, each with a wall after it that nothing crosses.
    bases = [0, *itertools.accumulate(padded(each.nbytes + 1) for each in lenders)]
    heap = _Heap(max((each.intervals[-1][1] for each in (*chunks, *lenders)), default=0))
    for (base, end), (nbytes, intervals) in zip(itertools.pairwise(bases), lenders, strict=True):
        heap.take(base, end, intervals)
        heap.take(base + nbytes + SPARE_BYTES, end, heap.always)

    places, top = [(len(lenders), 0)] * len(chunks), bases[-1]
    for i in order:
        nbytes, intervals = chunks[i]
        start = heap.best_fit(nbytes + SPARE_BYTES, intervals)
        heap.take(start, start + padded(nbytes), intervals)
        lender = bisect.bisect_right(bases, start) - 1
        places[i], top = (lender, start - bases[lender]), max(top, start + padded(nbytes))
    return places, top - bases[-1]


class _Heap:
    """Which addresses are taken, and when.

    It is a binary tree over the positions, in which node ``n`` has the children ``2n`` and
    ``2n + 1``. Any interval is a few whole nodes, so a question need not look at every chunk.
    """

    def __init__(self, last_position: int) -> None:
        self._first_leaf = 1 << last_position.bit_length()
        self.always = [(0, self._first_leaf - 1)]
        # By node, the addresses that are taken for all of its positions, and for some of them.
        self._throughout: dict[int, Intervals] = collections.defaultdict(Intervals)
        self._sometimes: dict[int, Intervals] = collections.defaultdict(Intervals)

    def _nodes(self, intervals: Sequence[tuple[int, int]]) -> tuple[list[int], set[int]]:
        """Those that make up the intervals, and those above them."""
        whole, above = [], set()
        for first, last in intervals:
            low, high = first + self._first_leaf, last + self._first_leaf + 1
            while low < high:
                whole += [low] * (low % 2) + [high - 1] * (high % 2)
                low, high = (low + 1) // 2, high // 2
        for node in whole:
            while (node := node // 2) and node not in above:
                above.add(node)
        return whole, above

    def take(self, start: int, end: int, intervals: Sequence[tuple[int, int]]) -> None:
        whole, above = self._nodes(intervals)
        for node in whole:
            self._throughout[node].add(start, end)
        for node in (*whole, *above):
            self._sometimes[node].add(start, end)

    def best_fit(self, size: int, intervals: Sequence[tuple[int, int]]) -> int:
        """The start of the smallest gap that is large enough, which may be the one at the end."""
        whole, above = self._nodes(intervals)
        bounds = [0, 0]
        for taken in (*map(self._sometimes.get, whole), *map(self._throughout.get, above)):
            bounds += taken.bounds if taken else ()
        # Sorted apart, they still show where nothing is taken, though what is taken may overlap.
        starts, ends = np.sort(np.array(bounds).reshape(-1, 2).T)
        gaps = starts[1:] - ends[:-1]
        fitting = np.flatnonzero(gaps >= size)
        return int(ends[fitting[gaps[fitting].argmin()] if fitting.size else -1])
