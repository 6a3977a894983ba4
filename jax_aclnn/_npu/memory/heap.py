"""Pack temporaries into the arena, and into other allocations while those hold nothing."""

import bisect
import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A kernel moves whole blocks of 32 bytes, and may run one block past the end of a tensor. A view
# may start anywhere, so its last block may end up to another 32 bytes further on.
SPARE_BYTES = 64
# What torch_npu gives each tensor. CANN's copies need 64.
ALIGNMENT = 512


class Chunk(NamedTuple):
    """So many bytes, which are needed from the first position of each interval to its last."""

    nbytes: int
    intervals: Sequence[tuple[int, int]]


def padded(nbytes: int) -> int:
    return -(-(nbytes + SPARE_BYTES) // ALIGNMENT) * ALIGNMENT


def pack(chunks: Sequence[Chunk], lenders: Sequence[Chunk]) -> tuple[list[tuple[int, int]], int]:
    """The lender and offset of each chunk, and the size of the arena, which is the last lender.

    It is nearly always best to place the largest first, but going back from the end is tried too.
    """
    from_the_end = sorted(range(len(chunks)), key=lambda i: -chunks[i].intervals[-1][1])
    by_size = sorted(from_the_end, key=lambda i: -padded(chunks[i].nbytes))
    packings = (_pack_in_order(order, chunks, lenders) for order in (by_size, from_the_end))
    return min(packings, key=lambda packing: packing[1])


def _pack_in_order(
    order: Sequence[int], chunks: Sequence[Chunk], lenders: Sequence[Chunk]
) -> tuple[list[tuple[int, int]], int]:
    """Each goes into the smallest gap that stays free for as long as it is needed."""
    # The lenders lie end to end before the arena, each with a wall after it that nothing crosses.
    bases = [0, *itertools.accumulate(padded(each.nbytes + 1) for each in lenders)]
    heap = _Heap(len(lenders) + 1 + sum(len(each.intervals) for each in (*chunks, *lenders)))
    heap.take(0, 0, [(0, sys.maxsize)])
    for (base, end), (nbytes, intervals) in zip(itertools.pairwise(bases), lenders, strict=True):
        heap.take(base, end, intervals)
        heap.take(base + nbytes + SPARE_BYTES, end, [(0, sys.maxsize)])

    places, top = [(len(lenders), 0)] * len(chunks), bases[-1]
    for i in order:
        nbytes, intervals = chunks[i]
        start = heap.best_fit(nbytes + SPARE_BYTES, intervals, top)
        heap.take(start, start + padded(nbytes), intervals)
        lender = bisect.bisect_right(bases, start) - 1
        places[i], top = (lender, start - bases[lender]), max(top, start + padded(nbytes))
    return places, top - bases[-1]


class _Heap:
    """Which addresses are taken, and when."""

    def __init__(self, capacity: int) -> None:
        self._taken, self._count = np.empty((4, capacity), np.int64), 0

    def take(self, start: int, end: int, intervals: Sequence[tuple[int, int]]) -> None:
        for first, last in intervals:
            self._taken[:, self._count] = start, end, first, last
            self._count += 1

    def best_fit(self, size: int, intervals: Sequence[tuple[int, int]], top: int) -> int:
        """The start of a gap. If none below ``top`` is large enough, that of the last."""
        starts, ends, firsts, lasts = self._taken[:, : self._count]
        in_the_way = np.zeros(self._count, bool)
        for first, last in intervals:
            in_the_way |= (firsts <= last) & (first <= lasts)
        # Sorted apart, they still show where nothing is taken, though what is taken may overlap.
        gap_starts = np.sort(ends[in_the_way])
        gaps = np.append(np.sort(starts[in_the_way])[1:], top) - gap_starts
        fitting = np.flatnonzero(gaps >= size)
        return int(gap_starts[fitting[gaps[fitting].argmin()] if fitting.size else -1])
