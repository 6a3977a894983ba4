"""Give every buffer its slice of an allocation, so that a run can take all its memory beforehand.

Buffers that gain from sharing a slice are *colocated* first, where their live ranges allow it.
Then results get allocations, and `heap.py` finds room for the rest.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jax_aclnn._npu.ir.program import (
    Allocate,
    Allocation,
    ArrayType,
    Assign,
    Block,
    Free,
    Instruction,
    MakeUnique,
    Program,
    Share,
    Slice,
    map_blocks,
    walk,
)
from jax_aclnn._npu.memory import heap
from jax_aclnn._npu.memory.alias_analysis import AliasAnalysis, Buffer, Definition
from jax_aclnn._npu.memory.in_place import offer_dying_inputs
from jax_aclnn._npu.memory.intervals import Intervals
from jax_aclnn._npu.memory.liveness import insert_frees
from jax_aclnn._npu.memory.replayable import is_replayable
from jax_aclnn._npu.memory.trip_counts import annotate_trip_counts


def assign_buffers(program: Program) -> Program:
    """The program with `Assign` in place of `Allocate` and `MakeUnique`, and its allocations."""
    program = insert_frees(program)
    body = offer_dying_inputs(annotate_trip_counts(program.body))
    return _Assigner(
        dataclasses.replace(program, body=body, is_replayable=is_replayable(body))
    ).run()


def _pair_donations(program: Program) -> dict[int, int]:
    """For each result that can have one, a donated parameter. They pair in order, as in JAX."""
    pairs: dict[int, int] = {}
    keys: tuple[Callable[[ArrayType], Hashable], ...] = (
        lambda t: t,
        lambda t: (t.nbytes, t.is_on_host),
    )
    for key in keys:
        waiting: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
        for parameter in sorted(set(program.donated) - set(pairs.values())):
            waiting[key(program.parameters[parameter])].append(parameter)
        for result, (_, array_type) in enumerate(program.results):
            if result not in pairs and array_type.nbytes and waiting[key(array_type)]:
                pairs[result] = waiting[key(array_type)].popleft()
    return pairs


@dataclasses.dataclass(eq=False, slots=True)
class _Colocation:
    """Buffers that share a slice. None is defined while another is live."""

    buffers: list[Buffer]
    live: Intervals
    definitions: Intervals
    slice: Slice | None = None

    @property
    def chunk(self) -> heap.Chunk:
        """A live range leaves out the instructions at its ends, which need the memory too."""
        needed = Intervals()
        for start, end in self.live:
            needed.add(start - 1, end)
        return heap.Chunk(self.buffers[0].nbytes, list(needed))

    def may_join(self, other: "_Colocation") -> bool:
        mine, theirs = self.buffers[0], other.buffers[0]
        return (
            mine.nbytes == theirs.nbytes
            and mine.is_on_host == theirs.is_on_host
            and mine.is_writable
            and theirs.is_writable
            and not self.definitions.overlaps(other.definitions)
            and not self.definitions.overlaps(other.live)
            and not other.definitions.overlaps(self.live)
        )


class _Assigner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._analysis = analysis = AliasAnalysis(program)
        self._colocations = {
            buffer: _Colocation([buffer], live, Intervals(buffer.born, buffer.born + 1))
            for buffer, live in analysis.live_ranges.items()
        }
        for allocation, buffer in enumerate(analysis.arguments.values()):
            self._colocations[buffer].slice = Slice(allocation, 0)
        self._arena = len(analysis.arguments)
        self._results = list(analysis.results)
        # Each result that is copied after the last instruction, and where to.
        self._final_copies: list[tuple[int, Buffer]] = []

    def run(self) -> Program:
        program, analysis = self._program, self._analysis
        # The most valuable come first: those that spare a loop or an update a copy or a buffer.
        for buffers in analysis.joins:
            for i, buffer in enumerate(buffers):
                self._colocate(buffer, buffers[:i])
        instructions = (i for i, _ in walk(program.body) if isinstance(i, Allocate | MakeUnique))
        definitions = list(zip(instructions, analysis.definitions, strict=True))
        self._work_in_place(each for i, each in definitions if isinstance(i, MakeUnique))
        self._return_in_donated_parameters()
        self._work_in_place(each for i, each in definitions if isinstance(i, Allocate))
        results = self._allocate_results()
        arena = self._pack_temporaries(self._arena, is_on_host=False)
        on_host = self._pack_temporaries(self._arena + len(results) + 1, is_on_host=True)

        body = self._rewrite(program.body, iter(analysis.definitions))
        slots, slot_count = [slot for slot, _ in program.results], program.slot_count
        for result, target in self._final_copies:
            body.append(Share(slot_count, slots[result]))
            body.append(Assign(slot_count, target.nbytes, self._slices([target]), (), True))
            slots[result], slot_count = slot_count, slot_count + 1
        return dataclasses.replace(
            program,
            body=body,
            results=[(slot, each) for slot, (_, each) in zip(slots, program.results, strict=True)],
            slot_count=slot_count,
            allocations=[arena, *results, *[on_host] * bool(on_host.nbytes)],
        )

    def _colocate(self, buffer: Buffer, choices: Sequence[Buffer]) -> None:
        """With the first that will do."""
        own, others = self._colocations[buffer], self._colocations_of(choices)
        if own in others or not (other := next(filter(own.may_join, others), None)):
            return
        small, large = sorted((own, other), key=lambda each: len(each.buffers))
        large.buffers += small.buffers
        large.live.absorb(small.live)
        large.definitions.absorb(small.definitions)
        large.slice = large.slice or small.slice
        self._colocations |= dict.fromkeys(small.buffers, large)

    def _colocations_of(self, buffers: Iterable[Buffer]) -> list[_Colocation]:
        return list(dict.fromkeys(self._colocations[buffer] for buffer in buffers))

    def _work_in_place(self, definitions: Iterable[Definition]) -> None:
        for definition in definitions:
            for buffer in definition.new:
                self._colocate(buffer, definition.sources)

    def _return_in_donated_parameters(self) -> None:
        targets: dict[int, Buffer] = {}
        for result, parameter in _pair_donations(self._program).items():
            target = self._analysis.arguments[parameter]
            for buffer in self._results[result]:
                self._colocate(buffer, [target])
            targets[result] = target
        # Only a graph gains from a state that stays where it is.
        if self._program.is_replayable:
            self._copy_at_the_end({
                result: target
                for result, target in targets.items()
                if self._colocations_of(self._results[result]) != [self._colocations[target]]
            })  # fmt: skip

    def _copy_at_the_end(self, targets: dict[int, Buffer]) -> None:
        """A result that lies where another must go moves out of the way first."""
        end = self._analysis.end
        incoming = {self._colocations[target]: result for result, target in targets.items()}
        for result, buffers in enumerate(self._results):
            if any(incoming.get(each, result) != result for each in self._colocations_of(buffers)):
                spare = Buffer(buffers[0].nbytes, f"a result of {self._program.name}", end)
                spare.is_on_host = buffers[0].is_on_host
                self._colocations[spare] = _Colocation([spare], Intervals(), Intervals())
                self._final_copies.append((result, spare))
        self._final_copies += targets.items()
        for result, target in self._final_copies:
            self._colocations[target].definitions.add(end, end + 1)
            self._colocations[target].live.add(end, end + 1)
            self._results[result] = (target,)

    def _allocate_results(self) -> list[Allocation]:
        """A result that may end up in several buffers needs an allocation for each."""
        allocations: list[Allocation] = []
        for buffer in itertools.chain(*self._results):
            if not self._colocations[buffer].slice:
                allocations.append(Allocation(buffer.nbytes, buffer.purpose, buffer.is_on_host))
                self._colocations[buffer].slice = Slice(self._arena + len(allocations), 0)
        return allocations

    def _pack_temporaries(self, arena: int, is_on_host: bool) -> Allocation:
        """Returns the arena of that memory, which is to be the allocation with that number."""
        everything = self._colocations_of(
            x for x in self._colocations if x.is_on_host == is_on_host
        )
        writable = [each for each in everything if each.buffers[0].is_writable]
        temporaries = [each for each in writable if not each.slice and each.buffers[0].nbytes]
        whole_run = [(0, self._analysis.end + 1)]
        lenders = {
            e.slice.allocation: chunk
            for e in writable
            if e.slice and (chunk := e.chunk).intervals != whole_run
        }
        places, nbytes = heap.pack([each.chunk for each in temporaries], list(lenders.values()))
        allocations = [*lenders, arena]
        for temporary, (lender, offset) in zip(temporaries, places, strict=True):
            temporary.slice = Slice(allocations[lender], offset)
        in_arena = (e.buffers[0] for e in temporaries if e.slice and e.slice[0] == arena)
        largest = max(in_arena, key=lambda buffer: buffer.nbytes, default=Buffer(0))
        purpose = f"{largest.purpose}, and the other temporaries of {self._program.name}"
        return Allocation(nbytes, purpose, is_on_host, is_arena=True)

    def _slices(self, buffers: Iterable[Buffer]) -> tuple[Slice, ...]:
        """An empty temporary may lie anywhere."""
        return tuple(each.slice or Slice(self._arena, 0) for each in self._colocations_of(buffers))

    def _rewrite(self, block: Block, definitions: Iterator[Definition]) -> list[Instruction]:
        rewritten: list[Instruction] = []
        for instruction in block:
            if isinstance(instruction, Allocate | MakeUnique):
                new, kept, holders, _ = next(definitions)
                slices = self._slices(buffers := (*new, *kept))
                live = (s for s, r in holders.items() if {*slices} & {*self._slices(r.buffers)})
                keeps = isinstance(instruction, MakeUnique)
                rewritten.append(
                    Assign(instruction.slot, buffers[0].nbytes, slices, (*live,), keeps)
                )
            elif not isinstance(instruction, Free):
                rewritten.append(map_blocks(instruction, lambda b: self._rewrite(b, definitions)))
        return rewritten
