"""The order of a function's work while its parts are being merged."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.fusion.groups import Group


@dataclasses.dataclass(eq=False, slots=True)
class Unit:
    """Some operations that run as one. ``groups`` is empty if no kernel could take them over."""

    operations: list[Operation]
    reads: Sequence[Var]
    writes: Sequence[Var]
    groups: Sequence[Group] = ()


class Schedule:
    """Keeps each unit after those that it reads, and otherwise as the program had them."""

    def __init__(self, units: Sequence[Unit], results: set[Var]) -> None:
        self._order: list[Unit | None] = list(units)
        self._results = results
        self.positions = {unit: position for position, unit in enumerate(units)}
        self.writers: dict[Var, Unit] = {}
        self.readers: dict[Var, dict[Unit, None]] = collections.defaultdict(dict)
        for unit in units:
            self._link(unit)

    def __iter__(self) -> Iterator[Unit]:
        return filter(None, list(self._order))

    def _link(self, unit: Unit) -> None:
        self.writers |= dict.fromkeys(unit.writes, unit)
        for var in unit.reads:
            self.readers[var][unit] = None

    def is_read_outside(self, var: Var, *units: Unit) -> bool:
        return var in self._results or any(each not in units for each in self.readers[var])

    def _before(self, unit: Unit) -> Iterator[Unit]:
        return filter(None, map(self.writers.get, unit.reads))

    def _after(self, unit: Unit) -> Iterator[Unit]:
        return (each for var in unit.writes for each in self.readers[var])

    def in_the_way(self, first: Unit, second: Unit) -> set[Unit] | None:
        """What must change sides for the two to be neighbours. None if something must stay between.

        The work that ``second`` needs is done sooner. But an update of the state waits, since it
        can be done in place only after the last read of the old state.
        """
        start, stop = self.positions[first], self.positions[second]
        if self._waits(second):
            origin, goal, step = first, second, self._after
        else:
            origin, goal, step = second, first, self._before
        found, pending = set[Unit](), [each for each in step(origin) if each is not goal]
        while pending:
            if (unit := pending.pop()) is goal:
                return None
            if start < self.positions[unit] < stop and unit not in found:
                found.add(unit)
                pending += step(unit)
        return found

    def _waits(self, unit: Unit) -> bool:
        return not self._results.isdisjoint(unit.writes)

    def join(self, first: Unit, second: Unit, joined: Unit, in_the_way: set[Unit]) -> None:
        start, stop = self.positions.pop(first), self.positions.pop(second)
        is_needed_between = any(
            start < self.positions.get(each, -1) < stop for each in self._after(first)
        )
        self._order[start], self._order[stop], self.positions[joined] = None, joined, stop
        if is_needed_between:
            between = list(filter(None, self._order[start:stop]))
            moved = sorted(in_the_way, key=self.positions.__getitem__)
            others = [unit for unit in between if unit not in in_the_way]
            window = [*others, joined, *moved] if self._waits(second) else [*moved, joined, *others]
            self._order[start : stop + 1] = window + [None] * (stop + 1 - start - len(window))
            self.positions |= {unit: position for position, unit in enumerate(window, start)}
        for unit in (first, second):
            for var in unit.reads:
                del self.readers[var][unit]
        self._link(joined)
