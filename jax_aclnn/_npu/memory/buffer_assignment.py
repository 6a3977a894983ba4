"""Give every buffer of a run its place beforehand, so that addresses repeat from run to run."""

import bisect
import collections
import dataclasses
import heapq
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence

from jax_aclnn._npu.ir.program import (
    Allocate,
    ArrayType,
    Copy,
    Free,
    Home,
    Instruction,
    Launch,
    Layout,
    MakeUnique,
    Place,
    Program,
    Share,
    Slot,
)
from jax_aclnn._npu.memory import arena
from jax_aclnn._npu.memory.unroll import unroll

# A shorter program is not worth a graph, of which a device has few.
FEWEST_REPLAYED = 8

# Times are positions among the steps of a run.
_START, _NEVER = -1, sys.maxsize


@dataclasses.dataclass(eq=False, slots=True)
class _Buffer:
    """One allocation. It may be written over one of its ``donors``, whose ``heir`` it is."""

    nbytes: int
    purpose: str = ""
    born: int = _START
    dies: int = _NEVER
    holders: int = 0
    donors: Sequence["_Buffer"] = ()
    heir: "_Buffer | None" = None
    home: int | None = None
    offset: int = 0

    @property
    def place(self) -> Place:
        assert self.home is not None
        return Place(self.home, self.offset)


def lay_out(program: Program) -> Layout | None:
    """None if the steps of a run are not known beforehand."""
    steps = unroll(program)
    return None if steps is None else _Planner(program, steps).finish()


def _pair_donations(program: Program) -> dict[int, int]:
    """For each result that can have one, a donated parameter. They pair in order, as in JAX."""
    pairs: dict[int, int] = {}
    keys: tuple[Callable[[ArrayType], Hashable], ...] = (lambda t: t, lambda t: t.nbytes)
    for key in keys:
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for parameter in sorted(set(program.donated) - set(pairs.values())):
            waiting[key(program.parameters[parameter])].append(parameter)
        for result, (_, array_type) in enumerate(program.results):
            if result not in pairs and array_type.nbytes and waiting[key(array_type)]:
                pairs[result] = waiting[key(array_type)].popleft()
    return pairs


def _follow_references(
    steps: Iterable[Instruction], held: dict[Slot, _Buffer]
) -> Iterable[_Buffer]:
    """Count references as the executor would. Yields for each `Allocate` and `MakeUnique`."""

    def put(slot: Slot, buffer: _Buffer | None, time: int) -> None:
        previous = held.pop(slot, None)
        if buffer:
            held[slot] = buffer
            buffer.holders += 1
        if previous:
            previous.holders -= 1
            previous.dies = _NEVER if previous.holders else time

    for time, step in enumerate(steps):
        if isinstance(step, Free):
            put(step.slot, None, time)
        elif isinstance(step, Allocate):
            offered = (held[slot] for slot in step.reusable)
            donors = [each for each in offered if (each.holders, each.nbytes) == (1, step.nbytes)]
            put(step.slot, _Buffer(step.nbytes, step.purpose, time, donors=donors), time)
            for donor in donors:
                donor.heir = held[step.slot]
            yield held[step.slot]
        elif isinstance(step, Share):
            put(step.slot, held[step.source], time)
        elif isinstance(step, MakeUnique):
            if held[step.slot].holders > 1:
                put(step.slot, _Buffer(held[step.slot].nbytes, step.purpose, time), time)
            yield held[step.slot]


class _Planner:
    """Houses the results first, and then the temporaries in what is left."""

    def __init__(self, program: Program, steps: Sequence[Instruction]) -> None:
        sizes = dict(enumerate(parameter.nbytes for parameter in program.parameters))
        sizes |= {slot: len(data) for slot, data in program.constants.items()}
        donated = set(program.donated)
        # What is not donated has an owner, who holds it too.
        held = {
            slot: _Buffer(nbytes, holders=1 if slot in donated else 2, home=home)
            for home, (slot, nbytes) in enumerate(sizes.items())
        }
        self._donated = {parameter: held[parameter] for parameter in program.donated}
        self._pairs = _pair_donations(program)
        self._buffers = list(_follow_references(steps, held))
        self._results = [held[slot] for slot, _ in program.results]
        self._launches = sum(isinstance(step, Launch) for step in steps)
        self._end, self._arena_home = len(steps), len(sizes)
        self._name = program.name
        self._new_homes: list[Home] = []
        self._copies: list[tuple[_Buffer, _Buffer]] = []
        # For each home that may be written: its size, and between which times it stands empty.
        self._vacancies = {
            parameter: arena.Lifetime(buffer.nbytes, buffer.dies, _NEVER)
            for parameter, buffer in self._donated.items()
        }

    def finish(self) -> Layout:
        is_replayed = self._launches >= FEWEST_REPLAYED
        misplaced = {
            result: parameter
            for result, parameter in self._pairs.items()
            if not self._compute_in(self._results[result], parameter)
        }
        # Only a graph gains from a state that stays where it is.
        rescued = self._copy_at_the_end(misplaced) if is_replayed else []
        for result in self._results:
            if result.home is None:
                self._new_homes.append(Home(result.nbytes, result.purpose))
                self._house(result, self._arena_home + len(self._new_homes), _START)
        temporaries = self._house_temporaries([*self._buffers, *rescued])
        return Layout(
            temporaries,
            self._new_homes,
            [buffer.place for buffer in self._buffers],
            [Copy(to.place, source.place, to.nbytes) for to, source in self._copies],
            [result.place.home for result in self._results],
            self._launches,
            is_replayed,
        )

    def _compute_in(self, result: _Buffer, parameter: int) -> bool:
        """Put the result in the donated parameter's memory, if that needs no copy."""
        line = [self._donated[parameter]]
        if result.home is not None:
            return result is line[0]
        while heir := line[-1].heir:
            line.append(heir)
        if line[-1] is result:
            for buffer in line:
                buffer.home = parameter
            del self._vacancies[parameter]
        elif line[0].dies < result.born:
            self._house(result, parameter, line[0].dies)
        return result.home is not None

    def _house(self, result: _Buffer, home: int, empty_since: int) -> None:
        """What the result is computed over in place lives there too."""
        buffer: _Buffer | None = result
        while buffer:
            buffer.home = home
            self._vacancies[home] = arena.Lifetime(buffer.nbytes, empty_since, buffer.born)
            donors = (d for d in buffer.donors if d.home is None and d.born > empty_since)
            buffer = next(donors, None)

    def _copy_at_the_end(self, misplaced: dict[int, int]) -> list[_Buffer]:
        """Returns the buffers into which results move first, out of the way of these copies."""
        targets = (self._donated[parameter] for parameter in misplaced.values())
        rescued = {
            target: _Buffer(target.nbytes, f"a result of {self._name}", self._end)
            for target in targets
            if target.dies == _NEVER
        }
        self._copies += [(to, source) for source, to in rescued.items()]
        self._results = [rescued.get(result, result) for result in self._results]
        for result, parameter in misplaced.items():
            target = self._donated[parameter]
            self._copies.append((target, self._results[result]))
            self._results[result] = target
            self._vacancies[parameter] = arena.Lifetime(target.nbytes, target.dies, self._end)
        return list(rescued.values())

    def _house_temporaries(self, buffers: Sequence[_Buffer]) -> Home:
        """Returns the arena. A *line* is buffers that are each written over the one before."""
        lines: list[list[_Buffer]] = []
        line_of: dict[_Buffer, list[_Buffer]] = {}
        for buffer in dict.fromkeys(each for each in buffers if each.home is None):
            line = next((line_of[donor] for donor in buffer.donors if donor in line_of), [])
            if not line:
                lines.append(line)
            line.append(buffer)
            line_of[buffer] = line

        vacancies, packed, lifetimes = _Vacancies(self._vacancies), [], []
        for line in sorted(lines, key=lambda line: -line[-1].dies):
            lifetime = arena.Lifetime(line[0].nbytes, line[0].born, line[-1].dies)
            home = vacancies.take(lifetime)
            for buffer in line:
                buffer.home = self._arena_home if home is None else home
            if home is None and lifetime.nbytes:
                packed.append(line)
                lifetimes.append(lifetime)
        offsets, nbytes = arena.pack(lifetimes)
        for line, offset in zip(packed, offsets, strict=True):
            for buffer in line:
                buffer.offset = offset
        largest = max((line[0] for line in packed), key=lambda x: x.nbytes, default=_Buffer(0))
        return Home(nbytes, f"{largest.purpose}, and the other temporaries of {self._name}")


class _Vacancies:
    """Lends the memory of a donated parameter or a result to temporaries of the same size.

    It works back from the end, so that a chain which takes turns in two buffers ends in its result.
    """

    def __init__(self, vacancies: dict[int, arena.Lifetime]) -> None:
        self._earlier = [
            (-until, nbytes, since, home) for home, (nbytes, since, until) in vacancies.items()
        ]
        heapq.heapify(self._earlier)
        self._open: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)

    def take(self, lifetime: arena.Lifetime) -> int | None:
        """The home that fell empty last before its birth. Ask for those that die last first."""
        while self._earlier and -self._earlier[0][0] > lifetime.dies:
            _, nbytes, since, home = heapq.heappop(self._earlier)
            bisect.insort(self._open[nbytes], (since, home))
        homes = self._open[lifetime.nbytes]
        position = bisect.bisect_left(homes, (lifetime.born, 0))
        if position == 0:
            return None
        since, home = homes.pop(position - 1)
        heapq.heappush(self._earlier, (-lifetime.born, lifetime.nbytes, since, home))
        return home
