"""Checks what every pass may assume of a graph, and must leave true."""

import collections

from jax.extend.mlir import ir

from jax_aclnn._npu.ir.graph import Function, Var
from jax_aclnn._npu.ir.printer import format_operation
from jax_aclnn._npu.ir.writer import to_stablehlo


class InvalidGraphError(AssertionError):
    pass


def verify(main: Function) -> None:
    """Each variable is defined once, before its uses, and StableHLO's own checks hold."""
    _verify_definitions(main, collections.ChainMap())
    try:
        to_stablehlo(main).operation.verify()
    except ir.MLIRError as error:
        raise InvalidGraphError(str(error)) from None


def _verify_definitions(function: Function, outer: collections.ChainMap[Var, None]) -> None:
    defined = outer.new_child(dict.fromkeys(function.parameters))
    for op in function.body:
        problems = {
            "reads a variable before it is defined": any(x not in defined for x in op.operands),
            "defines a variable again": any(var in defined for var in op.results),
            "is not the producer of its results": any(var.producer is not op for var in op.results),
            "has operands of another shape than its result": op.traits.dialect == "aclnn"
            and op.is_elementwise
            and any(var.type.shape != op.type.shape for var in op.operands),
        }
        for problem in filter(problems.__getitem__, problems):
            raise InvalidGraphError(f"This operation {problem}: {format_operation(op)}")
        for region in op.regions:
            _verify_definitions(region, defined)
        defined.update(dict.fromkeys(op.results))
    if any(var not in defined for var in function.results):
        raise InvalidGraphError("A function returns a variable that is not defined.")
