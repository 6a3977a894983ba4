"""Make the CPU's compiler give up soon after the partitioner, since we need nothing later.

The program gets one more result, from an ``Eigh`` that lacks its options. One of the first passes
after the partitioner refuses that. If it ever does not, compiling only takes longer.
"""

import re
from typing import Any

from jax.extend.mlir import ir

from jax_aclnn._npu.frontend.partition.editing import insert_before, main_of
from jax_aclnn._npu.ir.attributes import by_name

_TARGET = "Eigh"
_OUTPUT_SHARDING = "mhlo.spmd_output_sharding"


def add(module: ir.Module, build_options: Any) -> None:
    main = main_of(module)
    end = _terminator(main)
    results = list(end.operands)
    # Shardy has a rule for this target, and crashes on other ranks than these.
    types = [ir.RankedTensorType.get(shape, ir.F32Type.get()) for shape in ([1, 1], [1])]
    value = ir.Attribute.parse(f"dense<1.0> : {types[0]}")
    matrix = insert_before(end, "stablehlo.constant", [], types[:1], {"value": value})
    target = {"call_target_name": ir.StringAttr.get(_TARGET)}
    _, values = insert_before(end, "stablehlo.custom_call", matrix, types, target)
    _set_results(main, [*results, values])
    # One flag stands for all the results.
    if len(flags := build_options.allow_spmd_sharding_propagation_to_output) > 1:
        build_options.allow_spmd_sharding_propagation_to_output = [*flags, False]


def caused(error: str) -> bool:
    return _TARGET in error


def remove(module: ir.Module) -> None:
    attributes: Any = module.operation.attributes
    if _OUTPUT_SHARDING not in attributes:
        raise ValueError("it does not say how the results are sharded")
    shardings = _members(attributes[_OUTPUT_SHARDING].value)
    main = main_of(module)
    *results, last = _terminator(main).operands
    if len(shardings) != len(results) + 1:
        raise ValueError(f"it has {len(shardings)} shardings for {len(results) + 1} results")
    _set_results(main, results)
    # Copies may stand between the call and the result.
    while not list(last.uses):
        op = last.owner.operation
        operands = list(op.operands)
        op.erase()
        if not operands:
            break
        last = operands[0]
    kept = shardings[:-1] or ["{replicated}"]
    text = kept[0] if len(kept) == 1 else "{" + ", ".join(kept) + "}"
    attributes[_OUTPUT_SHARDING] = ir.StringAttr.get(text)


def _members(sharding: str) -> list[str]:
    """The shardings in a tuple's, or the one that is not a tuple's."""
    if not sharding.startswith("{{"):
        return [sharding]
    members, depth, start = [], 0, 0
    without_names = re.sub(r"'[^']*'", lambda name: "_" * len(name[0]), sharding)
    for position, character in enumerate(without_names[1:-1], 1):
        if character == "{":
            start = start if depth else position
            depth += 1
        elif character == "}":
            depth -= 1
            if not depth:
                members.append(sharding[start : position + 1])
    return members


def _terminator(function: Any) -> Any:
    operations = function.regions[0].blocks[0].operations
    return operations[len(operations) - 1].operation


def _set_results(function: Any, results: list[Any]) -> None:
    end = _terminator(function)
    insert_before(end, end.name, results, [], {})
    end.erase()
    signature = ir.FunctionType.get(function.type.inputs, [x.type for x in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if (marks := by_name(function.attributes).get("res_attrs")) is not None:
        marks = [*marks, ir.DictAttr.get({})][: len(results)]
        function.attributes["res_attrs"] = ir.ArrayAttr.get(marks)
