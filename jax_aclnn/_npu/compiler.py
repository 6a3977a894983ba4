"""The compiler's passes, in order."""

from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Function, Module, Var
from jax_aclnn._npu.ir.program import TOKEN, Program
from jax_aclnn._npu.memory.liveness import plan_memory
from jax_aclnn._npu.passes import fuse
from jax_aclnn._npu.passes.hoist import hoist_loop_invariants
from jax_aclnn._npu.passes.simplify import simplify
from jax_aclnn._npu.select import builder, rules
from jax_aclnn._npu.select.copies import copy, whole
from jax_aclnn._npu.select.host import name_of
from jax_aclnn._npu.select.selection import evaluate
from jax_aclnn._npu.select.values import filling


def compile_stablehlo(artifact: bytes, replicas: int = 1, partitions: int = 1) -> Program:
    """The program that each device runs."""
    module = read(artifact, rules.RULES)
    simplify(module.main)
    _check_dtypes(module.main)
    fuse(module.main)
    hoist_loop_invariants(module.main)
    return plan_memory(
        _select_kernels(module, {"replica_id": replicas, "partition_id": partitions})
    )


def _select_kernels(module: Module, device_counts: dict[str, int]) -> Program:
    types = [parameter.type for parameter in module.main.parameters]
    with builder.building() as state:
        state.device_counts = device_counts
        arguments = [filling(state.new_slot(each.nbytes), each) for each in types]
        # `jnp.copy` is a program that returns its argument, and must give other memory.
        kept = {x for i, x in enumerate(arguments) if i not in module.donated}
        values = [copy(x) if x in kept else whole(x) for x in evaluate(module.main, arguments)]
        results = [(builder.slot_of(x), x.type) for x in values]
    constants = {slot: data for data, slot in state.constant_slots.items()}
    counts = len(state.slot_bytes), state.register_count
    return Program(
        module.name, types, module.donated, constants, state.instructions, results, *counts
    )


def _check_dtypes(main: Function) -> None:
    supported = (*dtypes.SUPPORTED, TOKEN.dtype)
    operations = list(main.walk())
    # These are host operations, and so is all that follows until the numbers are real again.
    has_complex = any(name_of(op) in ("fft", "eig") for op in operations)
    inside = (*supported, "complex64") if has_complex else supported
    # With x64 on, JAX writes a Python float as a float64 constant that it converts at once.
    constants = {op.results[0] for op in operations if op.name == "constant"}

    def check(variables: list[Var], allowed: tuple[object, ...], source: str) -> None:
        for dtype in (var.type.dtype for var in variables if var.type.dtype not in allowed):
            x64 = " With x64 on, a Python float that is passed to a program is a float64 too."
            raise UnimplementedError(
                f"The npu platform has no {dtype}. It has bool, integers of 8 to 64 bits, float16, "
                f"bfloat16 and float32. Convert to one of them.{x64 * (dtype == 'float64')}"
                f"{called_from(source)}"
            )

    for op in operations:
        if op.name != "constant":
            is_folded = op.name == "convert" and op.operands[0] in constants
            check(op.results if is_folded else op.operands + op.results, inside, op.source)
    check(main.parameters + main.results, supported, "")
