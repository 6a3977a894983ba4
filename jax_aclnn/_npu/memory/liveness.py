"""Drop work that nobody reads, free each slot after its last use, and reuse it."""

import collections
import dataclasses
from collections.abc import Set

from jax_aclnn._npu.ir.program import (
    Allocate,
    Block,
    Case,
    Fetch,
    ForeignCall,
    Free,
    HostOperation,
    Instruction,
    Launch,
    MakeUnique,
    Program,
    Share,
    Slot,
    While,
)
from jax_aclnn._npu.memory.buffer_assignment import lay_out
from jax_aclnn._npu.memory.in_place import offer_dying_inputs


def plan_memory(program: Program) -> Program:
    body, needed = _plan(program.body, {slot for slot, _ in program.results})
    unused = _free(set(range(len(program.parameters))) - needed)
    constants = {slot: data for slot, data in program.constants.items() if slot in needed}
    body = offer_dying_inputs([*unused, *body])
    program = dataclasses.replace(program, body=body, constants=constants)
    return dataclasses.replace(program, layout=lay_out(program))


def _free(slots: Set[Slot]) -> list[Instruction]:
    return [Free(slot) for slot in sorted(slots)]


def _plan(block: Block, live_after: Set[Slot]) -> tuple[list[Instruction], set[Slot]]:
    """The new block and the slots that it needs. A slot is *live* while it will still be read."""
    backwards: list[Instruction] = []
    live = set(live_after)
    for instruction in reversed(block):
        if isinstance(instruction, While | Case):
            plan = _plan_loop if isinstance(instruction, While) else _plan_branches
            planned, live = plan(instruction, live)  # type: ignore[arg-type]
            backwards += reversed(planned)
        elif _is_needed(instruction, live):
            used = _used_slots(instruction)
            backwards += [*_free(used - live), instruction]
            if isinstance(instruction, Allocate | Share):
                live.discard(instruction.slot)
            live |= used
    return backwards[::-1], live


def _plan_loop(loop: While, live_after: Set[Slot]) -> tuple[list[Instruction], set[Slot]]:
    # What one step needs, the step before it must give. So repeat until nothing is added.
    at_start = set(live_after)
    while True:
        body, in_body = _plan(loop.body, at_start)
        after_test = in_body | live_after
        condition, in_condition = _plan(loop.condition, after_test)
        if in_condition <= at_start:
            break
        at_start |= in_condition
    planned = While(condition, loop.predicate, [*_free(after_test - in_body), *body])
    return [planned, *_free(after_test - live_after)], at_start


def _plan_branches(case: Case, live_after: Set[Slot]) -> tuple[list[Instruction], set[Slot]]:
    plans = [_plan(branch, live_after) for branch in case.branches]
    live: set[Slot] = set().union(*(needed for _, needed in plans))
    branches = tuple([*_free(live - needed), *branch] for branch, needed in plans)
    return [Case(case.selector, branches)], live


def _is_needed(instruction: Instruction, live: Set[Slot]) -> bool:
    if isinstance(instruction, Allocate | Share | MakeUnique):
        return instruction.slot in live
    if isinstance(instruction, Launch):
        outputs = (argument for argument in instruction.arguments if argument.is_output)
        return any(tensor.slot in live for output in outputs for tensor in output.tensors)
    return True


def _used_slots(instruction: Instruction) -> set[Slot]:
    match instruction:
        case Launch():
            return {t.slot for argument in instruction.arguments for t in argument.tensors}
        case HostOperation() | ForeignCall():
            return {tensor.slot for tensor in instruction.operands + instruction.results}
        case Share():
            return {instruction.source}
        case MakeUnique() | Fetch():
            return {instruction.slot}
    return set()


def peak_bytes(program: Program) -> int:
    """The most that arguments, constants, temporaries and results hold at once."""
    sizes = dict(enumerate(parameter.nbytes for parameter in program.parameters))
    sizes |= {slot: len(data) for slot, data in program.constants.items()}
    if layout := program.layout:
        return sum(sizes.values()) + sum(x.nbytes for x in (layout.arena, *layout.new_results))
    memory = _Memory()
    for slot, nbytes in sizes.items():
        memory.allocate(slot, nbytes)
        if slot not in program.donated:  # its owner holds it too
            memory.share(-1 - slot, slot)
    memory.run(program.body)
    return memory.peak


class _Memory:
    """Follows the executor's counted references. An allocation is an identity and a size."""

    def __init__(self) -> None:
        self.held: dict[Slot, tuple[object, int]] = {}
        self.holders: collections.Counter[tuple[object, int]] = collections.Counter()
        self.in_use = self.peak = 0

    def allocate(self, slot: Slot, nbytes: int) -> None:
        self.in_use += nbytes
        self.peak = max(self.peak, self.in_use)
        self._hold(slot, (object(), nbytes))

    def _reuse_or_allocate(self, slot: Slot, nbytes: int, reusable: tuple[Slot, ...]) -> None:
        for source in reusable:
            if self.held[source][1] == nbytes and self.holders[self.held[source]] == 1:
                return self.share(slot, source)
        return self.allocate(slot, nbytes)

    def share(self, slot: Slot, source: Slot) -> None:
        self._hold(slot, self.held[source])

    def _hold(self, slot: Slot, allocation: tuple[object, int]) -> None:
        self.holders[allocation] += 1
        self._release(slot)
        self.held[slot] = allocation

    def _release(self, slot: Slot) -> None:
        if allocation := self.held.pop(slot, None):
            self.holders[allocation] -= 1
            self.in_use -= 0 if self.holders[allocation] else allocation[1]

    def run(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case Allocate(slot, nbytes, _, reusable):
                    self._reuse_or_allocate(slot, nbytes, reusable)
                case Free(slot):
                    self._release(slot)
                case Share(slot, source):
                    self.share(slot, source)
                case MakeUnique(slot) if self.holders[self.held[slot]] > 1:
                    self.allocate(slot, self.held[slot][1])
                case While(condition, _, body):
                    # The first step may still share its carry with the loop's operands.
                    self.run([*condition, *body, *condition, *body, *condition])
                case Case(_, branches):
                    self._run_the_largest(branches)

    def _run_the_largest(self, branches: tuple[Block, ...]) -> None:
        held, holders, in_use = self.held, self.holders, self.in_use
        outcomes = []
        for branch in branches:
            self.held, self.holders, self.in_use = held.copy(), holders.copy(), in_use
            self.run(branch)
            outcomes.append((self.held, self.holders, self.in_use))
        self.held, self.holders, self.in_use = max(outcomes, key=lambda outcome: outcome[2])
