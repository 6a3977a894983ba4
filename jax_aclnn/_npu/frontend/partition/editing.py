"""Small edits of MLIR modules."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_aclnn._npu.ir.attributes import by_name


def main_of(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def find(module: ir.Module, names: Container[str]) -> list[Any]:
    """The operations of these names, at any depth, each after those that it reads."""
    found = []

    def visit(op: Any) -> Any:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def insert_before(
    op: Any, name: str, operands: Sequence[Any], types: Sequence[Any], attributes: dict[str, Any]
) -> list[Any]:
    """The results of a new operation, which has the source line of ``op``."""
    created = ir.Operation.create(
        name, list(types), list(operands), attributes, loc=op.location, ip=ir.InsertionPoint(op)
    )
    return list(created.results)


def constant_before(op: Any, value: np.ndarray) -> Any:
    with ir.InsertionPoint(op), op.location:
        return mlir.ir_constant(value)


def name_of_maker(value: Any) -> str:
    """It is empty for an argument."""
    return getattr(value.owner, "name", "")


def replace(op: Any, values: Sequence[Any]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def untuple_custom_calls(module: ir.Module) -> None:
    """XLA gives a custom call one tuple in place of several results, or of none."""
    for op in find(module, ("stablehlo.custom_call",)):
        if len(op.results) != 1 or not isinstance(op.results[0].type, ir.TupleType):
            continue
        whole: Any = op.results[0].type
        types = [whole.get_type(i) for i in range(whole.num_types)]
        results = insert_before(op, op.name, op.operands, types, by_name(op.attributes))
        replace(op, insert_before(op, "stablehlo.tuple", results, [whole], {}))
    for op in find(module, ("stablehlo.get_tuple_element",)):
        source = getattr(op.operands[0].owner, "operation", None)
        if source is not None and source.name == "stablehlo.tuple":
            replace(op, [source.operands[op.attributes["index"].value]])
    for op in reversed(find(module, ("stablehlo.tuple",))):
        if not list(op.results[0].uses):
            op.erase()
