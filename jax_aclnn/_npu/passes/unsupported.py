"""Refuses the dtypes that the platform lacks."""

from collections.abc import Container, Sequence

from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.ir.program import TOKEN
from jax_aclnn._npu.passes.rewriter import Rewriter


def refuse_dtypes(graph: Rewriter) -> None:
    if graph.function is not graph.module.main:
        return
    supported, operations = (*dtypes.SUPPORTED, TOKEN.dtype), list(graph.function.walk())
    # These are host operations, and so is all that follows until the numbers are real again.
    targets = (op.attributes.get("call_target_name", op.name) for op in operations)
    has_complex = any(target == "fft" or "geev" in target for target in targets)
    inside = (*supported, "complex64") if has_complex else supported
    for op in operations:
        # With x64 on, JAX writes a Python float as a float64 constant that it converts at once.
        if op.name == "convert" and op.operands[0].made_by("constant"):
            _check(op.results, inside, op.source)
        elif op.name != "constant":
            _check([*op.operands, *op.results], inside, op.source)
    _check([*graph.function.parameters, *graph.function.results], supported, "")


def _check(variables: Sequence[Var], allowed: Container[object], source: str) -> None:
    for dtype in (var.type.dtype for var in variables if var.type.dtype not in allowed):
        x64 = " With x64 on, a Python float that is passed to a program is a float64 too."
        raise UnimplementedError(
            f"The npu platform has no {dtype}. It has bool, integers of 8 to 64 bits, float16, "
            f"bfloat16 and float32. Convert to one of them.{x64 * (dtype == 'float64')}"
            f"{called_from(source)}"
        )
