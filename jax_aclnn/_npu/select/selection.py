"""Select kernels, by running each operation's rule in turn."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.ir.graph import Function, Module, Operation
from jax_aclnn._npu.ir.program import Program
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy, whole
from jax_aclnn._npu.select.host import run_on_host
from jax_aclnn._npu.select.values import Value, empty, filling

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes the operation and the values of its operands. It returns a value or a list of them.
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def select_kernels(module: Module, device_counts: dict[str, int]) -> Program:
    types = [parameter.type for parameter in module.main.parameters]
    with builder.building() as state:
        state.device_counts = device_counts
        arguments = [filling(state.new_slot(each.nbytes), each) for each in types]
        # `jnp.copy` is a program that returns its argument, and must give other memory.
        kept = {x for i, x in enumerate(arguments) if i not in module.donated}
        values = emit_function(module.main, arguments)
        results = [(builder.slot_of(copy(x) if x in kept else whole(x)), x.type) for x in values]
    constants = {slot: data for data, slot in state.constant_slots.items()}
    counts = len(state.slot_bytes), state.register_count
    return Program(
        module.name, types, module.donated, constants, state.instructions, results, *counts
    )


def emit_function(function: Function, arguments: Sequence[Value]) -> list[Value]:
    """Emit the instructions of ``function``, and return the values of its results."""
    state = builder.current()
    state.values.update(zip(function.parameters, arguments, strict=True))
    outer_source = state.source
    for op in function.body:
        state.source = op.source or outer_source
        with state.writing():
            results = _apply(op, [state.values[operand] for operand in op.operands])
        state.values.update(zip(op.results, results, strict=True))
    state.source = outer_source
    return [state.values[result] for result in function.results]


def _apply(op: Operation, operands: list[Value]) -> list[Value]:
    if not any(result.type.size for result in op.results) and not op.has_effects:
        return [empty(result.type) for result in op.results]
    is_complex = any(var.type.dtype.kind == "c" for var in (*op.operands, *op.results))
    if op.name not in RULES or (is_complex and not op.traits.passes_operands_on):
        return run_on_host(op, *operands)
    try:
        results = RULES[op.name](op, *operands)
    except NoKernelError:
        return run_on_host(op, *operands)
    return [results] if isinstance(results, Value) else list(results)
