"""Select kernels, by running each operation's rule in turn."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from jax_aclnn._npu.codegen.target import Target, Use
from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.ir.dtypes import COMPLEX64, COMPLEX128, FLOAT64
from jax_aclnn._npu.ir.graph import Function, Module, Operation
from jax_aclnn._npu.ir.program import ArrayType, Program
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy, whole
from jax_aclnn._npu.select.host import run_on_host
from jax_aclnn._npu.select.targets import is_known_target
from jax_aclnn._npu.select.values import Value, empty, filling

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes the operation and the values of its operands. It returns a value or a list of them.
RULES: dict[str, Callable[..., Any]] = {}


# These have rules that are exact in float64. Their kernels then run on the AI CPU.
_IN_FLOAT64 = """
    add subtract multiply divide remainder negate abs sign maximum minimum clamp compare is_finite
    exponential log sqrt power floor ceil convert bitcast_convert iota reduce scatter sort top_k
""".split()  # noqa: SIM905


def _dtypes_of(op: Operation) -> set[np.dtype]:
    return {var.type.dtype for var in (*op.operands, *op.results)}


def _only_moves(op: Operation) -> bool:
    return op.traits.passes_operands_on or op.name in ("real", "imag", "complex")


def computes_in_double(op: Operation) -> bool:
    is_move = _only_moves(op) or op.name == "bitcast_convert"
    is_folded = op.name == "convert" and op.operands[0].made_by("constant")
    return not (is_move or is_folded) and not _dtypes_of(op).isdisjoint((FLOAT64, COMPLEX128))


def needs_host(op: Operation) -> bool:
    """Whether it has no rule, or none for its dtypes. A rule may still find that it has no form."""
    if op.name == "custom_call":
        return not is_known_target(op["call_target_name"])
    if op.name not in RULES:
        return True
    if op.traits.is_control_flow:
        return False
    if any(needs_host(inner) for region in op.regions for inner in region.body):
        return True
    if computes_in_double(op):
        return op.name not in _IN_FLOAT64 or COMPLEX128 in _dtypes_of(op)
    return COMPLEX64 in _dtypes_of(op) and not (_only_moves(op) or op.regions)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def select_kernels(
    module: Module, device_counts: dict[str, int], target: Target
) -> tuple[Program, dict[str, Use]]:
    """Also returns the generated kernels that it launches, which have no binaries yet."""
    types = [parameter.type for parameter in module.main.parameters]
    with builder.building() as state:
        state.device_counts, state.target = device_counts, target
        arguments = [filling(state.new_slot(each.nbytes), each) for each in types]
        # `jnp.copy` is a program that returns its argument, and must give other memory.
        kept = {x for i, x in enumerate(arguments) if i not in module.donated}
        values = [copy(x) if x in kept else whole(x) for x in emit_function(module.main, arguments)]
        program = to_program(module.name, types, module.donated, values)
    program = dataclasses.replace(program, double_precision=_first_in_double(module.main))
    return program, state.generated


def to_program(
    name: str, parameters: Sequence[ArrayType], donated: Sequence[int], results: Sequence[Value]
) -> Program:
    """Of all that has been emitted. Each result must be whole."""
    state, slots = builder.current(), [(builder.slot_of(x), x.type) for x in results]
    constants = {slot: data for data, slot in state.constant_slots.items()}
    counts = len(state.slot_bytes), state.register_count
    return Program(name, parameters, donated, constants, state.instructions, slots, *counts)


def _first_in_double(main: Function) -> tuple[str, str] | None:
    for op in filter(computes_in_double, main.walk()):
        return str(COMPLEX128 if COMPLEX128 in _dtypes_of(op) else FLOAT64), op.source
    return None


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
    if needs_host(op):
        return run_on_host(op, *operands)
    try:
        results = RULES[op.name](op, *operands)
    except NoKernelError:
        return run_on_host(op, *operands)
    return [results] if isinstance(results, Value) else list(results)
