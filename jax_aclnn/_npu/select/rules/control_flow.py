"""Loops and branches. The host decides them, so it keeps the integers that they depend on."""

from collections.abc import Sequence

from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import Allocate, Case, Register, Share, While, walk
from jax_aclnn._npu.memory.replayable import count_waits, reads_registers, should_replay_steps
from jax_aclnn._npu.memory.trip_counts import annotate_trip_counts
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.builder import emit, host_operand, slot_of
from jax_aclnn._npu.select.copies import alias, fetch, whole
from jax_aclnn._npu.select.loops import assign
from jax_aclnn._npu.select.selection import emit_function, rule
from jax_aclnn._npu.select.values import Value, empty, filling

# What an integer is computed from: carries, by position, and variables from outside the loop. None
# stands for anything that only the device can compute.
Inputs = set[int | Var] | None

# A slice at a position that the device holds is a copy. A step may take this much for those.
MOST_COPIED_BYTES = 2**24


def _inputs_of_results(function: Function) -> list[Inputs]:
    known: dict[Var, Inputs] = {var: {i} for i, var in enumerate(function.parameters)}

    def inputs_of(var: Var) -> Inputs:
        return known.get(var, {var}) if var.fits_register else None

    for op in function.body:
        found = [inputs for var in op.operands if (inputs := inputs_of(var)) is not None]
        is_on_host = op.traits.runs_in_registers and len(found) == len(op.operands)
        known |= dict.fromkeys(op.results, set().union(*found) if is_on_host else None)
    return list(map(inputs_of, function.results))


def _over_all_steps(inputs: Inputs, next_carries: Sequence[Inputs]) -> Inputs:
    """Add what each of these carries is computed from in the step before, and so on."""
    if inputs is None:
        return None
    found, pending = set(inputs), list(inputs)
    while pending:
        if isinstance(position := pending.pop(), int):
            if (more := next_carries[position]) is None:
                return None
            pending += more - found
            found |= more
    return found


def _keep_on_host(op: Operation, initial: list[Value]) -> set[int]:
    """The carries that can live in registers. Fetches what the condition needs, once, if it can."""
    (condition, body), values = op.regions, builder.current().values
    next_carries = _inputs_of_results(body)
    needed = _over_all_steps(_inputs_of_results(condition)[0], next_carries) or set()
    for position, value in enumerate(initial):
        initial[position] = fetch(value) if position in needed else value
    for var in op.captures():
        if var in needed:
            values[var] = fetch(values[var])

    def is_known(source: int | Var) -> bool:
        value = initial[source] if isinstance(source, int) else values[source]
        return value.is_in_register or value.is_constant

    closures = (_over_all_steps({i}, next_carries) for i in range(len(initial)))
    return {i for i, inputs in enumerate(closures) if inputs and all(map(is_known, inputs))}


@rule("while")
def _while(op: Operation, *operands: Value) -> list[Value]:
    state, initial = builder.current(), list(operands)
    on_host = _keep_on_host(op, initial)
    carries, start = list(initial), len(state.instructions)
    for i in _changing(op):
        if i in on_host:
            carries[i] = builder.in_register(state.new_register(), initial[i].type)
        else:
            carries[i] = _new_carry(initial[i])

    assign((carries[i], initial[i]) for i in _changing(op))
    *_, loop = annotate_trip_counts([*state.instructions[start:], _loop(op, carries)])
    assert isinstance(loop, While)
    if should_replay_steps(loop, state.has_waited):
        loop, carries = _with_equal_steps(op, loop, carries)
        loop = loop._replace(replays_steps=True)
    emit(loop)
    return carries


def _changing(op: Operation) -> list[int]:
    body = op.regions[1]
    return [i for i, var in enumerate(body.parameters) if body.results[i] is not var]


def _new_carry(like: Value) -> Value:
    state = builder.current()
    carry = filling(state.new_slot(like.type.nbytes), like.type)
    state.loop_carried.add(slot_of(carry))
    return carry


def _loop(op: Operation, carries: Sequence[Value], hidden: Sequence[int] = ()) -> While:
    """The host counts in the ``hidden`` carries, but the body reads them from the device."""
    (condition, body), state = op.regions, builder.current()
    with state.block() as test:
        predicate = host_operand(fetch(*emit_function(condition, carries)))
    with state.block() as step:
        counted = emit_function(_only(body, hidden), carries)
        given = [builder.off_register(x) if i in hidden else x for i, x in enumerate(carries)]
        results = dict(enumerate(emit_function(body, given)))
        results |= zip(hidden, counted, strict=True)
        assign((carries[i], results[i]) for i in _changing(op))
    return While(test, predicate, step)


def _only(function: Function, positions: Sequence[int]) -> Function:
    """The part of it that computes these results."""
    results = [function.results[i] for i in positions]
    needed, body = set(results), []
    for op in reversed(function.body):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            body.append(op)
    return Function(function.parameters, body[::-1], results)


def _with_equal_steps(
    op: Operation, loop: While, carries: list[Value]
) -> tuple[While, list[Value]]:
    """The loop again, with its counters on the device, so that one graph serves every step.

    It stays as it is if that would add a wait, as for a branch on a counter, or copy large slices.
    """
    counters = [i for i in _changing(op) if carries[i].is_in_register]
    if not counters or not any(reads_registers(each) for each, _ in walk([loop])):
        return loop, carries
    # A condition that waits anyway has no use for counters on the host.
    moved = {i: _new_carry(carries[i]) for i in counters if count_waits(loop.condition)}
    with builder.current().block() as before:
        assign((carry, carries[i]) for i, carry in moved.items())
    new_carries = [moved.get(i, carry) for i, carry in enumerate(carries)]
    new = _loop(op, new_carries, () if moved else counters)
    copied = _allocated_bytes(new) - _allocated_bytes(loop)
    if count_waits([new]) > count_waits([loop]) or copied > MOST_COPIED_BYTES:
        return loop, carries
    builder.current().instructions += before
    return new, new_carries


def _allocated_bytes(loop: While) -> int:
    return sum(each.nbytes for each, _ in walk([loop]) if isinstance(each, Allocate))


@rule("case")
def _case(op: Operation, index: Value) -> list[Value]:
    state, selector = builder.current(), host_operand(fetch(index))
    if not isinstance(selector, Register):
        return emit_function(op.regions[selector if 0 <= selector < len(op.regions) else -1], [])
    results = [filling(state.new_slot(var.type.nbytes), var.type) for var in op.results]
    branches = []
    for region in op.regions:
        with state.block() as branch:
            for result, value in zip(results, emit_function(region, []), strict=True):
                emit(Share(slot_of(result), slot_of(whole(value))))
        branches.append(branch)
    emit(Case(selector, tuple(branches)))
    return results


@rule("optimization_barrier")
def _optimization_barrier(op: Operation, *operands: Value) -> list[Value]:
    """`jax.checkpoint` wants its work done again, so these must share nothing with earlier work."""
    return [x if x.is_constant or x.is_in_register else alias(x) for x in operands]


@rule("after_all", "create_token")
def _token(op: Operation, *tokens: Value) -> Value:
    return empty(op.type)
