"""Read StableHLO into a graph, inlining calls on the way."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import chlo, sdy, stablehlo

from jax_aclnn._npu.frontend.overrides import COMPOSITE_PREFIX, MARK
from jax_aclnn._npu.frontend.sources import source_of
from jax_aclnn._npu.ir.attributes import (
    by_name,
    donated_arguments,
    on_host,
    read_attribute,
    read_constant,
    read_type,
)
from jax_aclnn._npu.ir.graph import Function, Module, Operation, Var
from jax_aclnn._npu.ir.traits import TRAITS

_RETURNS = ("func.return", "stablehlo.return", "sdy.return")
# These only advise XLA, and return their operands.
_ANNOTATIONS = "sharding_constraint", "reshard", "Sharding", "LayoutConstraint"
_FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
# On the operations of a program for one device, these mean nothing.
_IGNORED_ATTRIBUTES = ("sdy.", "mhlo.sharding", _FRONTEND_ATTRIBUTES)


def parse(artifact: bytes) -> ir.Module:
    # A context that outlived JAX's compiling thread in a thread-local would crash the process.
    context = ir.Context()
    context.enable_multithreading(False)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    return stablehlo.deserialize_portable_artifact(context, artifact)


def read(artifact: bytes) -> Module:
    """A composite that the compiler knows, such as ``erf``, stays whole."""
    module = parse(artifact)
    reader = _Reader(module)
    main = reader.functions["main"]
    name = by_name(module.operation.attributes).get("sym_name")
    return Module(
        name.value if name else "main",
        reader.read_region(main.regions[0], {}, ""),
        donated_arguments(main),
        on_host=on_host(main),
    )


class _Reader:
    def __init__(self, module: Any) -> None:
        self.functions = {
            op.attributes["sym_name"].value: op.operation for op in module.body.operations
        }
        self._type, self._attribute = functools.cache(read_type), functools.cache(read_attribute)

    def read_region(self, region: ir.Region, variables: dict[Any, Var], caller: str) -> Function:
        parameters = [Var(self._type(argument.type)) for argument in region.blocks[0].arguments]
        body: list[Operation] = []
        return Function(parameters, body, self._inline(region, parameters, variables, caller, body))

    def _inline(
        self,
        region: Any,
        arguments: Sequence[Var],
        variables: dict[Any, Var],
        caller: str,
        body: list[Operation],
    ) -> list[Var]:
        """Append the region's operations to ``body``, and return its results."""
        variables.update(zip(region.blocks[0].arguments, arguments, strict=True))
        for view in region.blocks[0].operations:
            op = view.operation
            operands = [variables[operand] for operand in op.operands]
            if op.name in _RETURNS:
                break
            name, is_whole = _name_of(op)
            source: str = source_of(str(op.location), caller, is_call=name == "call")
            if name in ("call", "composite"):
                callee = op.attributes["callee" if name == "call" else "decomposition"].value
                results = self._inline(
                    self.functions[callee].regions[0], operands, {}, source, body
                )
            elif name == "manual_computation":  # `shard_map`, whose one shard is everything
                results = self._inline(op.regions[0], operands, variables, caller, body)
            elif _is_annotation(name):
                results = operands
            else:
                results = [Var(self._type(result.type)) for result in op.results]
                attributes = {} if is_whole else self._attributes(op, results)
                regions = [self.read_region(inner, variables, caller) for inner in op.regions]
                # What XLA's partitioner adds has no line of its own.
                source = source or next((x.producer.source for x in operands if x.producer), source)
                body.append(Operation(name, operands, results, attributes, regions, source))
            variables.update(zip(op.results, results, strict=True))
        return operands

    def _attributes(self, op: Any, results: Sequence[Var]) -> dict[str, Any]:
        if op.name == "stablehlo.constant":
            return {"value": read_constant(op, results[0].type)}
        attributes = by_name(op.attributes)
        if op.name == "stablehlo.dot_general" and (marks := attributes.get(_FRONTEND_ATTRIBUTES)):
            attributes |= {MARK: marks[MARK]} if MARK in marks else {}
        return {
            name: self._attribute(attribute)
            for name, attribute in attributes.items()
            if not name.startswith(_IGNORED_ATTRIBUTES)
        }


def _name_of(op: Any) -> tuple[str, bool]:
    """And whether it came wrapped: CHLO's do, as composites or from JAX 0.8 as custom calls."""
    name = op.name.partition(".")[2]
    if name == "composite":
        prefix, dot, whole = op.attributes["name"].value.partition(".")
        whole = whole if prefix + dot in ("chlo.", COMPOSITE_PREFIX) else ""
    elif name == "custom_call":
        if _is_annotation(target := op.attributes["call_target_name"].value):
            return target, False
        if target == "annotate_device_placement":
            place = op.attributes[_FRONTEND_ATTRIBUTES]["_xla_buffer_placement"].value
            return "to_device" if place == "device" else "to_host", True
        whole = target.partition("mhlo.")[2]
    else:
        return name, False
    whole = whole.replace("topk", "top_k")
    if name == "composite" and "complex" in str(op.operands[0].type if whole else ""):
        return name, False  # Its expansion is real arithmetic.
    return (whole, True) if whole in TRAITS else (name, False)


def _is_annotation(name: str) -> bool:
    return name in _ANNOTATIONS or name.startswith("xla.sdy.")
