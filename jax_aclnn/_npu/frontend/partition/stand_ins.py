"""Carry operations such as ``erfc`` and ``top_k`` through XLA whole.

XLA would expand them into dozens of operations, where a kernel needs one launch, and would gather
all the rows for ``top_k``. For a CPU it drops the marks of host memory. So each travels as a
custom call that is split along its rows.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jax_aclnn._npu.frontend.overrides import COMPOSITE_PREFIX
from jax_aclnn._npu.frontend.partition.editing import find, insert_before, replace
from jax_aclnn._npu.ir.attributes import by_name

_TARGET = "jax_aclnn_stand_in"
# How many last axes cannot be split, for those that are not elementwise.
_WHOLE_AXES = {"top_k": 1, "lu": 2}
_PLACEMENT = "annotate_device_placement"
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")


class Hidden(NamedTuple):
    """``name`` is CHLO's, or a custom call's. ``is_ours`` if it came in one of our composites."""

    name: str
    attributes: dict[str, Any]
    is_ours: bool


def hide(module: ir.Module) -> list[Hidden]:
    """Each stand-in holds its position in the list that this returns."""
    _register()
    hidden: list[Hidden] = []
    for op in find(module, ("stablehlo.composite", "stablehlo.custom_call")):
        whole = _recognise(op)
        if whole is None or not _can_split(whole, op):
            continue
        if whole not in hidden:
            hidden.append(whole)
        types = [result.type for result in op.results]
        if whole.name in _WHOLE_AXES:
            whole_axes = _WHOLE_AXES[whole.name]
            results = _stand_in(op, hidden.index(whole), list(op.operands), types, whole_axes)
        else:
            # XLA splits a call only if it has an axis beyond its rows.
            padded = ir.RankedTensorType.get([*types[0].shape, 1], types[0].element_type)
            x = _reshape(op, op.operands, padded)
            results = _reshape(op, _stand_in(op, hidden.index(whole), x, [padded], 1), types[0])
        for key in _SHARDINGS:
            if key in op.attributes:
                results[0].owner.attributes[key] = op.attributes[key]
        replace(op, results)
    return hidden


def restore(module: ir.Module, hidden: list[Hidden]) -> None:
    """Serialising the module then gives each the form that it has on one device."""
    decomposition = functools.cache(functools.partial(_add_decomposition, module))
    for op in find(module, ("stablehlo.custom_call",)):
        if op.attributes["call_target_name"].value != _TARGET:
            continue
        name, attributes, is_ours = hidden[int(op.attributes["backend_config"].value)]
        types = [result.type for result in op.results]
        operands, unpadded = list(op.operands), types
        if name not in _WHOLE_AXES:
            unpadded = [ir.RankedTensorType.get(types[0].shape[:-1], types[0].element_type)]
            operands = _reshape(op, operands, unpadded[0])
        if is_ours:
            attributes = {
                "name": ir.StringAttr.get(COMPOSITE_PREFIX + name),
                "decomposition": decomposition(name, operands[0].type, *unpadded),
            }
        kind = "stablehlo.composite" if is_ours else f"chlo.{name}"
        kind = "stablehlo.custom_call" if name == _PLACEMENT else kind
        results = insert_before(op, kind, operands, unpadded, attributes)
        replace(op, results if name in _WHOLE_AXES else _reshape(op, results, types[0]))


def _reshape(op: Any, operands: Any, array_type: Any) -> list[Any]:
    return insert_before(op, "stablehlo.reshape", operands, [array_type], {})


def _stand_in(
    op: Any, number: int, operands: list[Any], types: list[Any], whole_axes: int
) -> list[Any]:
    """A call of one operand, which may be split along every axis but its last ``whole_axes``."""
    rows = operands[0].type.rank - whole_axes
    attributes = {
        "call_target_name": ir.StringAttr.get(_TARGET),
        "backend_config": ir.StringAttr.get(str(number)),
        "mhlo.frontend_attributes": ir.Attribute.parse(f'{{num_batch_dims = "{rows}"}}'),
        "sdy.sharding_rule": ir.Attribute.parse(_sharding_rule([operands[0].type, *types], rows)),
        # The partitioner aborts the process on a call that has no layouts.
        "operand_layouts": _row_major([operands[0].type]),
        "result_layouts": _row_major(types),
    }
    return insert_before(op, "stablehlo.custom_call", operands, types, attributes)


@functools.cache
def _register() -> None:
    jax.ffi.register_ffi_target_as_batch_partitionable(_TARGET)


def _recognise(op: Any) -> Hidden | None:
    """CHLO's operations arrive as composites, or from JAX 0.8 as custom calls."""
    if op.name == "stablehlo.composite":
        label, options, prefixes = "name", "composite_attributes", ("chlo.", COMPOSITE_PREFIX)
    else:
        label, options, prefixes = "call_target_name", "mhlo.attributes", ("mhlo.", "chlo.")
    if op.attributes[label].value == _PLACEMENT:
        kept = label, "mhlo.frontend_attributes"
        return Hidden(_PLACEMENT, {name: op.attributes[name] for name in kept}, False)
    prefix, dot, name = op.attributes[label].value.partition(".")
    name = name.replace("topk", "top_k")
    is_known = name in _WHOLE_AXES or op.context.is_registered_operation(f"chlo.{name}")
    if prefix + dot not in prefixes or not is_known:
        return None
    attributes = by_name(op.attributes[options]) if options in op.attributes else {}
    return Hidden(name, attributes, prefix + dot == COMPOSITE_PREFIX)


def _can_split(whole: Hidden, op: Any) -> bool:
    """Any other is left to XLA, which expands it."""
    types = [x.type for x in (*op.operands, *op.results)]
    is_expanded = whole.name != _PLACEMENT and any("complex" in str(each) for each in types)
    if op.regions or is_expanded or any(0 in each.shape for each in types):
        return False
    return whole.name in _WHOLE_AXES or (len(types) == 2 and types[0] == types[1])


def _row_major(types: list[Any]) -> Any:
    orders = (list(reversed(range(each.rank))) for each in types)
    layouts = (f"dense<{order}> : tensor<{len(order)}xindex>" for order in orders)
    return ir.Attribute.parse(f"[{', '.join(layouts)}]")


def _sharding_rule(types: list[Any], rows: int) -> str:
    """For Shardy: the rows are shared, and each array has its other axes to itself."""
    sizes = types[0].shape[:rows] + [size for each in types for size in each.shape[rows:]]
    names = [chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(sizes))]
    own = iter(names[rows:])
    operand, *results = (
        f"[{', '.join([*names[:rows], *itertools.islice(own, each.rank - rows)])}]"
        for each in types
    )
    listed = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    return f"#sdy.op_sharding_rule<({operand})->({', '.join(results)}) {{{listed}}}, custom>"


def _add_decomposition(module: ir.Module, name: str, operand: Any, *results: Any) -> Any:
    """A composite must have one, though our compiler reads only the name."""
    symbol = f"{COMPOSITE_PREFIX}{name}.{len(module.body.operations)}"
    with ir.InsertionPoint(module.body):
        function: Any = func.FuncOp(symbol, ([operand], list(results)))
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    with ir.InsertionPoint(entry := function.add_entry_block()):
        target: Any = {"call_target_name": ir.StringAttr.get(name)}
        op = ir.Operation.create(
            "stablehlo.custom_call", list(results), list(entry.arguments), target
        )
        func.ReturnOp(list(op.results))
    return ir.FlatSymbolRefAttr.get(symbol)
