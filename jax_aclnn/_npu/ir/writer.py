"""Writes a graph as StableHLO again, for the CPU to run or for MLIR to check."""

from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from jax_aclnn._npu.ir.attributes import write_attribute, write_type
from jax_aclnn._npu.ir.graph import Function, Operation, Var


def to_stablehlo(function: Function) -> ir.Module:
    """Each operation of our own becomes a custom call of that name, which nothing can run."""
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            signature = _types(function.parameters), _types(function.results)
            main: Any = func.FuncOp("main", signature)
        with ir.InsertionPoint(entry := main.add_entry_block()):
            func.ReturnOp(_write_body(function, entry, {}))
    return module


def _types(variables: Sequence[Var]) -> list[ir.Type]:
    return [write_type(var.type) for var in variables]


def _write_body(function: Function, block: Any, values: dict[Var, Any]) -> list[Any]:
    values.update(zip(function.parameters, block.arguments, strict=True))
    for op in function.body:
        values.update(zip(op.results, _write(op, values), strict=True))
    return [values[var] for var in function.results]


def _write(op: Operation, values: dict[Var, Any]) -> list[Any]:
    if op.name == "constant":
        return [mlir.ir_constant(op["value"])]
    name, attributes, regions = f"{op.traits.dialect}.{op.name}", op.attributes, op.regions
    if op.traits.dialect == "aclnn":
        name, attributes, regions = "stablehlo.custom_call", {"call_target_name": name}, ()
    elif op.traits.dialect == "chlo":
        attributes = {"k": op.type.shape[-1]} if op.name == "top_k" else {}
    written = ir.Operation.create(
        name,
        _types(op.results),
        [values[var] for var in op.operands],
        {key: write_attribute(key, value) for key, value in attributes.items()},
        regions=len(regions),
    )
    for function, region in zip(regions, written.regions, strict=True):
        with ir.InsertionPoint(block := region.blocks.append(*_types(function.parameters))):
            stablehlo.return_(_write_body(function, block, values))
    return list(written.results)
