"""Start each collective or transfer early and wait for it late, so that kernels run meanwhile.

Matrix work, loops, branches and waits keep their order. A start moves up past them, and takes along
the cheap launches that make its operand. Its `Done` moves down, with the cheap launches that read
the result. Both stop where they would hold more memory than the bound allows.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import (
    Allocate,
    Block,
    Case,
    Compute,
    Done,
    Fetch,
    ForeignCall,
    HostOperation,
    Instruction,
    Launch,
    MakeUnique,
    Program,
    Register,
    Share,
    Slot,
    Transfer,
    While,
    map_blocks,
    walk,
)
from jax_aclnn._npu.memory.replayable import waits

# Starts may hold this share of the arguments' bytes, and so may waits. In a small program that is
# at least room for two of its largest transfers, up to the second figure.
SHARE_OF_ARGUMENTS, ALWAYS_ALLOWED = 1 / 16, 2**28


@dataclasses.dataclass(eq=False)
class _Unit:
    """An instruction, after the allocations that it may work in place on."""

    instructions: list[Instruction]
    reads: set[Hashable] = dataclasses.field(default_factory=set)
    writes: set[Hashable] = dataclasses.field(default_factory=set)

    @property
    def last(self) -> Instruction:
        return self.instructions[-1]


def overlap_transfers(program: Program) -> Program:
    instructions = [each for each, _ in walk(program.body)]
    if not any(map(_is_start, instructions)):
        return program
    sizes = _sizes(instructions)
    dones = filter(None, map(_done_of, instructions))
    largest = max(sizes.get(slot, 0) for done in dones for slot in done)
    arguments = sum(each.nbytes for each in program.parameters if not each.is_on_host)
    bound = max(int(arguments * SHARE_OF_ARGUMENTS), min(2 * largest, ALWAYS_ALLOWED))
    return dataclasses.replace(program, body=_schedule(program.body, bound))


def _sizes(block: Block) -> dict[Hashable, int]:
    """Of the slots that it allocates on the device."""
    return {x.slot: x.nbytes for x in block if isinstance(x, Allocate) and not x.is_on_host}


def _is_start(instruction: Instruction) -> bool:
    return _done_of(instruction) is not None


def _brings_in(instruction: Instruction) -> bool:
    if isinstance(instruction, Launch):
        return instruction.kernel == "HcclAllGather"
    return isinstance(instruction, Transfer) and not instruction.to_host


def _done_of(instruction: Instruction) -> Done | None:
    """If it can run beside the kernels."""
    if isinstance(instruction, Launch) and instruction.collective and not waits(instruction):
        return Done(*(argument.value.slot for argument in instruction.arguments))
    return instruction.done if isinstance(instruction, Transfer) else None


def _schedule(block: Block, bound: int) -> list[Instruction]:
    block = [map_blocks(each, lambda inner: _schedule(inner, bound)) for each in block]
    if not any(map(_is_start, block)):
        return block
    # A program may ask for all its weights at once, but their stream needs them in order of use.
    sizes = _sizes(block)
    units = _delay(_units(block), _brings_in, _is_fixed, sizes, bound)
    block = [each for unit in units for each in unit.instructions]
    units = _units(x for each in block for x in (each, _done_of(each)) if x)
    for unit in units:
        if _brings_in(unit.last):  # It must overtake none of its stream that is needed sooner.
            unit.writes.add(type(unit.last).__name__)
    units = _delay(units[::-1], _is_start, _is_fixed, sizes, bound)[::-1]
    units = _delay(
        units, lambda x: isinstance(x, Done), lambda x: _is_start(x) or _is_fixed(x), sizes, bound
    )
    return _with_overlaps([each for unit in units for each in unit.instructions])


def _is_fixed(instruction: Instruction) -> bool:
    is_matrix_work = isinstance(instruction, Launch) and traits_of(instruction.kernel).is_heavy
    return is_matrix_work or isinstance(instruction, While | Case) or waits(instruction)


def _units(block: Iterable[Instruction]) -> list[_Unit]:
    """A slot also stands for the one that it shares, lest moving turn an update into a copy."""
    units: list[_Unit] = []
    roots: dict[Hashable, Hashable] = {}
    for instruction in block:
        if not units or not isinstance(units[-1].last, Allocate):
            units.append(_Unit([]))
        units[-1].instructions.append(instruction)
        for each, _ in walk([instruction]):
            reads, writes = _accesses(each)
            units[-1].reads.update(reads, (roots.get(x, x) for x in reads))
            if isinstance(each, Share):
                roots[each.slot] = roots.get(each.source, each.source)
            else:
                units[-1].writes.update(roots.get(x, x) for x in writes)
            units[-1].writes.update(writes)
    return units


def _accesses(instruction: Instruction) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """The slots and registers that it reads, and those that it writes."""
    match instruction:
        case Allocate(slot) | MakeUnique(slot):
            return (), [slot]
        case Share(slot, source) | Done(source, slot):
            return [source], [slot]
        case Launch(arguments=arguments):
            slots = [(t.slot, each.is_output) for each in arguments for t in each.tensors]
            registers = [register for each in arguments for register in each.registers]
            return [*(x for x, _ in slots), *registers], [x for x, is_output in slots if is_output]
        case Transfer(offset=offset):
            source, target = instruction.done
            return [source, *[offset] * isinstance(offset, Register)], [target]
        case Compute(register, _, operands):
            return [x for x in operands if isinstance(x, Register)], [register]
        case Fetch(register, slot):
            return [slot], [register]
        case While(predicate=Register() as register) | Case(register):
            return [register], ()
        case HostOperation() | ForeignCall():
            return [x.slot for x in instruction.operands], [x.slot for x in instruction.results]
    return (), ()


def _delay(
    units: Sequence[_Unit],
    wants_delay: Callable[[Instruction], bool],
    is_fixed: Callable[[Instruction], bool],
    sizes: dict[Hashable, int],
    bound: int,
) -> list[_Unit]:
    """Put off the chosen units, and those that must follow them, until a fixed one needs them.

    They hold each slot that they alone still need. That is so in reverse too.
    """
    last_uses = {key: unit for unit in units for key in (*unit.reads, *unit.writes)}
    delayed, order = _Delayed(sizes), list[_Unit]()
    for unit in units:
        before = delayed.conflicts_with(unit)
        if wants_delay(unit.last) or (before and not is_fixed(unit.last)):
            delayed.add(unit, before)
        else:
            order += [*delayed.release(before), unit]
        delayed.hold(key for key in unit.reads | unit.writes if last_uses[key] is unit)
        while delayed.nbytes > bound:
            order += delayed.release([delayed.oldest_holder()])
    return order + delayed.release(list(delayed.follows))


class _Delayed:
    """Units that have been put off, oldest first.

    Attributes:
        follows: For each, those among them that it must come after.
        nbytes: The memory that would be free by now, but for them.
    """

    def __init__(self, sizes: dict[Hashable, int]) -> None:
        self.follows: dict[_Unit, list[_Unit]] = {}
        self.nbytes, self._sizes = 0, sizes
        self._held: dict[_Unit, list[Hashable]] = collections.defaultdict(list)
        self._turns: dict[_Unit, int] = {}
        self._writer: dict[Hashable, _Unit] = {}
        self._readers: dict[Hashable, list[_Unit]] = collections.defaultdict(list)

    def conflicts_with(self, unit: _Unit) -> list[_Unit]:
        found = [self._writer.get(key) for key in (*unit.reads, *unit.writes)]
        found += (reader for key in unit.writes for reader in self._readers.get(key, ()))
        return [each for each in found if each and each in self.follows]

    def add(self, unit: _Unit, before: list[_Unit]) -> None:
        self.follows[unit], self._turns[unit] = before, len(self._turns)
        for key in unit.reads:
            self._readers[key].append(unit)
        for key in unit.writes:
            self._writer[key], self._readers[key] = unit, []

    def hold(self, keys: Iterable[Hashable]) -> None:
        """No later unit uses these."""
        for key in filter(self._sizes.get, keys):
            users = [*self._readers.get(key, ()), self._writer.get(key)]
            if holder := next((each for each in users if each in self.follows), None):
                self._held[holder].append(key)
                self.nbytes += self._sizes[key]

    def oldest_holder(self) -> _Unit:
        return min(self._held, key=self._turns.__getitem__)

    def release(self, wanted: list[_Unit]) -> list[_Unit]:
        """Those, and all that they follow, in their order."""
        released, pending = [], list(wanted)
        while pending:
            if (unit := pending.pop()) in self.follows:
                pending += self.follows.pop(unit)
                released.append(unit)
        freed = [key for unit in released for key in self._held.pop(unit, ())]
        self.nbytes -= sum(self._sizes[key] for key in freed)
        self.hold(freed)
        return sorted(released, key=self._turns.__getitem__)


def _with_overlaps(block: list[Instruction]) -> list[Instruction]:
    """One with no kernel before its `Done` stays on their stream, which takes fewer calls."""
    starts: dict[Slot, tuple[int, int]] = {}
    kernels, needless = 0, set()
    for position, each in enumerate(block):
        if done := _done_of(each):
            starts[done.target] = position, kernels
        elif isinstance(each, Done):
            start, kernels_before = starts[each.target]
            if kernels == kernels_before:
                needless.add(position)
            else:
                block[start] = block[start]._replace(overlaps=True)  # type: ignore[call-arg]
        else:
            kernels += isinstance(each, Launch | While | Case)
    return [each for position, each in enumerate(block) if position not in needless]


def work_beside(block: Block, work_of: Callable[[Instruction], int]) -> Iterator[tuple[int, int]]:
    """The position of each start that overlaps, and the work between it and its end.

    Collectives share one stream, and transfers another. Each has ended once a later one there has.
    """
    for kind in (Launch, Transfer):
        under_way: list[tuple[Slot, int, int]] = []
        work = 0
        for position, each in enumerate(block):
            targets, ended = [target for target, _, _ in under_way], 0
            if (done := _done_of(each)) and getattr(each, "overlaps", False):
                under_way += [(done.target, position, work)] * isinstance(each, kind)
            elif isinstance(each, Done):
                ended = targets.index(each.target) + 1 if each.target in targets else 0
            elif under_way and kind is Launch and _has_collective(each):
                ended = len(targets)
            elif under_way:
                work += work_of(each)
            yield from ((start, work - before) for _, start, before in under_way[:ended])
            del under_way[:ended]


def _has_collective(instruction: Instruction) -> bool:
    return any(isinstance(each, Launch) and each.collective for each, _ in walk([instruction]))
