"""Drop work that nobody reads, and free each slot after its last use."""

import dataclasses
from collections.abc import Set

from jax_aclnn._npu.ir.program import (
    Allocate,
    Block,
    Case,
    Done,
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
    Transfer,
    While,
)


def insert_frees(program: Program) -> Program:
    body, needed = _plan(program.body, {slot for slot, _ in program.results})
    unused = _free(set(range(len(program.parameters))) - needed)
    constants = {slot: data for slot, data in program.constants.items() if slot in needed}
    return dataclasses.replace(program, body=[*unused, *body], constants=constants)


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
    planned = loop._replace(condition=condition, body=[*_free(after_test - in_body), *body])
    return [planned, *_free(after_test - live_after)], at_start


def _plan_branches(case: Case, live_after: Set[Slot]) -> tuple[list[Instruction], set[Slot]]:
    plans = [_plan(branch, live_after) for branch in case.branches]
    live: set[Slot] = set().union(*(needed for _, needed in plans))
    branches = tuple([*_free(live - needed), *branch] for branch, needed in plans)
    return [Case(case.selector, branches)], live


def _is_needed(instruction: Instruction, live: Set[Slot]) -> bool:
    if isinstance(instruction, Allocate | Share | MakeUnique):
        return instruction.slot in live
    if isinstance(instruction, Transfer):
        return instruction.done.target in live
    if isinstance(instruction, Done):
        return instruction.target in live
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
        case Transfer():
            return set(instruction.done)
        case Done():
            return set(instruction)
        case Share():
            return {instruction.source}
        case MakeUnique() | Fetch():
            return {instruction.slot}
    return set()
