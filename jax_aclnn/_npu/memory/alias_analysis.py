"""Find which buffers each slot may refer to, and so where each buffer is live.

Each instruction is visited once in a pass, however often it runs. After a branch, and at the start
of a loop's step, a slot may refer to any buffer that some path brings there. No path copies one.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax_aclnn._npu.ir.program import (
    Allocate,
    Block,
    Case,
    Free,
    MakeUnique,
    Program,
    Share,
    Slot,
    While,
)
from jax_aclnn._npu.memory.intervals import Intervals


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """A parameter, a constant, or the memory that an instruction gives each time it runs."""

    nbytes: int
    purpose: str = ""
    born: int = 0
    is_writable: bool = True
    is_on_host: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Reference:
    """One of these buffers. Slots that have the same `Reference` surely have the same one."""

    buffers: tuple[Buffer, ...]


class Definition(NamedTuple):
    """What an `Allocate` or a `MakeUnique` chooses among at run time.

    Attributes:
        new: Its own buffers: one, and one more for each that a loop may have kept.
        kept: Those in which a `MakeUnique` may leave its slot.
        live: The other slots that may refer to any of those.
        sources: What it would best share memory with: inputs that die, or what it copies.
    """

    new: Sequence[Buffer]
    kept: Sequence[Buffer]
    live: Mapping[Slot, Reference]
    sources: Sequence[Buffer]


def _union(references: Iterable[Reference]) -> Reference:
    return Reference(tuple(dict.fromkeys(b for each in references for b in each.buffers)))


class AliasAnalysis:
    """The program must free each slot after its last use.

    Attributes:
        arguments: The buffer of each parameter and constant, by slot.
        definitions: One for each `Allocate` and `MakeUnique`, in the order of `walk`.
        joins: The buffers that meet in one slot, after a branch or in a loop.
        live_ranges: Where a buffer's memory may not be given to another. They leave out the
            definitions that may take it: its own, and those that work in place on it.
        results: What each result may be.
        end: A position after the last instruction, at which the results are live.
    """

    def __init__(self, program: Program) -> None:
        sizes = dict(enumerate(parameter.nbytes for parameter in program.parameters))
        sizes |= {slot: len(data) for slot, data in program.constants.items()}
        donated = set(program.donated)
        self.arguments = {s: Buffer(size, is_writable=s in donated) for s, size in sizes.items()}
        for slot, parameter in enumerate(program.parameters):
            self.arguments[slot].is_on_host = parameter.is_on_host
        # By position: an instruction's buffers, and what a loop's step leaves in its carries.
        self._buffers: dict[int, list[Buffer]] = collections.defaultdict(list)
        self._carried: dict[int, dict[Slot, Reference]] = collections.defaultdict(dict)
        self._has_grown = True
        while self._has_grown:
            self._pass_over(program)

    def _pass_over(self, program: Program) -> None:
        self.definitions: list[Definition] = []
        self.joins: list[Sequence[Buffer]] = []
        self.live_ranges: dict[Buffer, Intervals] = collections.defaultdict(Intervals)
        self._held: dict[Slot, Reference] = {}
        self._since: dict[Slot, int] = {}
        self._holders: dict[Buffer, dict[Slot, Reference]] = collections.defaultdict(dict)
        self._has_grown, self._position = False, -2
        self._switch_to({slot: Reference((each,)) for slot, each in self.arguments.items()})
        self._follow(program.body, loop_start=0)
        self.results = [self._held[slot].buffers for slot, _ in program.results]
        self.end = self._position + 1
        self._switch_to({})

    def _put(self, slot: Slot, reference: Reference | None) -> None:
        if previous := self._held.pop(slot, None):
            for buffer in previous.buffers:
                self.live_ranges[buffer].add(self._since[slot] + 1, self._position)
                del self._holders[buffer][slot]
        if reference:
            self._held[slot], self._since[slot] = reference, self._position
            for buffer in reference.buffers:
                self._holders[buffer][slot] = reference

    def _switch_to(self, held: Mapping[Slot, Reference]) -> None:
        self._position += 2
        for slot in self._held.keys() | held.keys():
            if held.get(slot) is not self._held.get(slot):
                self._put(slot, held.get(slot))

    def _holders_of(self, buffers: Iterable[Buffer]) -> dict[Slot, Reference]:
        return {slot: r for buffer in buffers for slot, r in self._holders[buffer].items()}

    def _follow(self, block: Block, loop_start: int) -> None:
        for instruction in block:
            self._position += 2  # so that there is a position between any two instructions
            match instruction:
                case Free(slot):
                    self._put(slot, None)
                case Share(slot, source):
                    self._put(slot, self._held[source])
                case Allocate(slot, nbytes, purpose, reusable, is_on_host):
                    sources = _union(self._held[each] for each in reusable).buffers
                    new, live = self._new_buffers(nbytes, purpose, is_on_host, reusable)
                    self.definitions.append(Definition(new, (), live, sources))
                    self._put(slot, Reference(new))
                case MakeUnique(slot, purpose):
                    self._make_unique(slot, purpose, loop_start)
                case While():
                    self._follow_loop(instruction)
                case Case(_, branches):
                    self._follow_branches(branches, loop_start)

    def _new_buffers(
        self, nbytes: int, purpose: str, is_on_host: bool, reusable: Sequence[Slot] = ()
    ) -> tuple[tuple[Buffer, ...], dict[Slot, Reference]]:
        """Also returns the slots that may still need one of them from an earlier step."""
        buffers = self._buffers[self._position]
        live = {s: r for s, r in self._holders_of(buffers).items() if s not in reusable}
        while len(buffers) <= len(set(live.values())):
            buffers.append(Buffer(nbytes, purpose, self._position, is_on_host=is_on_host))
        for slot in (*live, *reusable):
            self._put(slot, self._held[slot])  # which leaves this position out of its live range
        return tuple(buffers), live

    def _make_unique(self, slot: Slot, purpose: str, loop_start: int) -> None:
        old = self._held[slot]
        self._put(slot, None)
        live = self._holders_of(old.buffers)
        if not live and all(buffer.is_writable for buffer in old.buffers):
            self.definitions.append(Definition((), old.buffers, {}, ()))
            return self._put(slot, old)
        # What is shared from before a loop is left in the first step, and need not outlive that.
        kept = [
            buffer
            for buffer in (() if old in live.values() else old.buffers)
            if buffer.is_writable and not (buffer.born < loop_start and self._holders[buffer])
        ]
        new, earlier = self._new_buffers(old.buffers[0].nbytes, purpose, old.buffers[0].is_on_host)
        self.definitions.append(Definition(new, kept, live | earlier, old.buffers))
        return self._put(slot, Reference(tuple(dict.fromkeys((*new, *kept)))))

    def _join(self, references: Sequence[Reference]) -> Reference:
        self.joins.append((joined := _union(references)).buffers)
        return joined

    def _follow_loop(self, loop: While) -> None:
        start, carried = self._position, self._carried[self._position]
        first = self._held | {s: self._join([self._held[s], r]) for s, r in carried.items()}
        self._switch_to(first)
        self._follow(loop.condition, start)
        after_test = dict(self._held)
        self._follow(loop.body, start)
        for slot, reference in self._held.items():
            is_known = slot in carried and {*reference.buffers} <= {*first[slot].buffers}
            if reference is not first[slot] and not is_known and loop.trip_count != 1:
                carried[slot] = _union([carried.get(slot, reference), reference])
                self._has_grown = True
        # The test of a counted loop touches no slot, so such a loop ends as its last step does.
        self._switch_to(dict(self._held) if loop.trip_count else after_test)

    def _follow_branches(self, branches: Sequence[Block], loop_start: int) -> None:
        before, outcomes = dict(self._held), []
        for branch in branches:
            self._switch_to(before)
            self._follow(branch, loop_start)
            outcomes.append(dict(self._held))
        self._switch_to({
            slot: reference if all(each[slot] is reference for each in outcomes)
            else self._join([each[slot] for each in outcomes])
            for slot, reference in self._held.items()
        })  # fmt: skip
