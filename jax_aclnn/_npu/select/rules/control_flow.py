"""Loops and branches. The host decides them, so it keeps the integers that they depend on."""

from collections.abc import Sequence

from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import Case, Register, Share, While
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.builder import emit, host_operand, slot_of
from jax_aclnn._npu.select.copies import alias, fetch, whole
from jax_aclnn._npu.select.loops import assign
from jax_aclnn._npu.select.selection import emit_function, rule
from jax_aclnn._npu.select.values import Value, empty, filling

# What an integer is computed from: carries, by position, and variables from outside the loop. None
# stands for anything that only the device can compute.
Inputs = set[int | Var] | None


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
    (condition, body), state, initial = op.regions, builder.current(), list(operands)
    on_host = _keep_on_host(op, initial)
    changing = [i for i, var in enumerate(body.parameters) if body.results[i] is not var]
    carries = list(initial)
    for i in changing:
        if i in on_host:
            carries[i] = builder.in_register(state.new_register(), initial[i].type)
        else:
            carries[i] = filling(state.new_slot(initial[i].type.nbytes), initial[i].type)
            state.loop_carried.add(slot_of(carries[i]))

    assign((carries[i], initial[i]) for i in changing)
    with state.block() as test:
        predicate = host_operand(fetch(*emit_function(condition, carries)))
    with state.block() as step:
        results = emit_function(body, carries)
        assign((carries[i], results[i]) for i in changing)
    emit(While(test, predicate, step))
    return carries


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
