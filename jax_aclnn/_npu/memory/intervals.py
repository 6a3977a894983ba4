"""A set of integers, such as the positions in a program at which a buffer is live."""

import bisect
from collections.abc import Iterator


class Intervals:
    """Each includes its start and not its end. Those that touch are joined."""

    __slots__ = ("bounds",)

    def __init__(self, *bounds: int) -> None:
        self.bounds = list(bounds)  # starts and ends by turns, in order

    def __len__(self) -> int:
        return len(self.bounds) // 2

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def add(self, start: int, end: int) -> None:
        first = bisect.bisect_left(self.bounds, start)
        last = bisect.bisect_right(self.bounds, end)
        self.bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)

    def absorb(self, other: "Intervals") -> None:
        """Add the other's intervals. It may not be used afterwards."""
        if len(self) < len(other):
            self.bounds, other.bounds = other.bounds, self.bounds
        for start, end in other:
            self.add(start, end)

    def overlaps(self, other: "Intervals") -> bool:
        if len(other) > len(self):
            return other.overlaps(self)
        for start, end in other:
            passed = bisect.bisect_right(self.bounds, start)
            if passed % 2 or bisect.bisect_left(self.bounds, end) > passed:
                return True
        return False
