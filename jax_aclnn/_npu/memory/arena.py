"""Pack buffers whose lifetimes are known into one block of memory."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

# A kernel moves whole blocks of 32 bytes, and may run one block past the end of a tensor. A view
# may start anywhere, so its last block may end up to another 32 bytes further on.
SPARE_BYTES = 64
# What torch_npu gives each tensor. CANN's copies need 64.
ALIGNMENT = 512


class Lifetime(NamedTuple):
    """Two buffers may share memory if one dies strictly before the other is born."""

    nbytes: int
    born: int
    dies: int


def padded(nbytes: int) -> int:
    return -(-(nbytes + SPARE_BYTES) // ALIGNMENT) * ALIGNMENT


def pack(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offset of each, and the size of the arena.

    Best fit leaves different holes when time runs backwards, so both directions are tried.
    """
    backwards = [Lifetime(nbytes, -dies, -born) for nbytes, born, dies in lifetimes]
    return min(_best_fit(lifetimes), _best_fit(backwards), key=lambda packed: packed[1])


def _best_fit(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    sizes = [padded(each.nbytes) for each in lifetimes]
    events = [(each.born, False, i) for i, each in enumerate(lifetimes)]
    events += [(each.dies, True, i) for i, each in enumerate(lifetimes)]
    heap, offsets = _Heap(), [0] * len(lifetimes)
    for _, is_death, i in sorted(events):
        if is_death:
            heap.free(offsets[i], offsets[i] + sizes[i])
        else:
            offsets[i] = heap.take(sizes[i])
    return offsets, heap.size


class _Heap:
    """It grows only when no hole is large enough. Holes that touch are joined."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # sizes and starts, in order
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = bisect.bisect_left(self._holes, (size, 0))
        if position < len(self._holes):
            start = self._holes[position][1]
        else:
            start = self._start_of.get(self.size, self.size)
            self.size = start + size
        if start in self._end_of and (end := self._remove(start)) > start + size:
            self.free(start + size, end)
        return start

    def free(self, start: int, end: int) -> None:
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        if end in self._end_of:
            end = self._remove(end)
        bisect.insort(self._holes, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end
