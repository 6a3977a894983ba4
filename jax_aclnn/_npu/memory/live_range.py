"""A set of positions in a program."""

import bisect
from collections.abc import Iterator


class LiveRange:
    """Intervals that include their start and not their end. Those that touch are joined."""

    __slots__ = ("_bounds",)

    def __init__(self, *bounds: int) -> None:
        self._bounds = list(bounds)  # starts and ends by turns, in order

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._bounds[::2], self._bounds[1::2], strict=True)

    def add(self, start: int, end: int) -> None:
        first = bisect.bisect_left(self._bounds, start)
        last = bisect.bisect_right(self._bounds, end)
        self._bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)

    def absorb(self, other: "LiveRange") -> None:
        """Add the other's intervals. It may not be used afterwards."""
        if len(self) < len(other):
            self._bounds, other._bounds = other._bounds, self._bounds
        for start, end in other:
            self.add(start, end)

    def overlaps(self, other: "LiveRange") -> bool:
        if len(other) > len(self):
            return other.overlaps(self)
        for start, end in other:
            passed = bisect.bisect_right(self._bounds, start)
            if passed % 2 or bisect.bisect_left(self._bounds, end) > passed:
                return True
        return False
