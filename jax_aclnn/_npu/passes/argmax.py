"""JAX writes argmax and argmin as a reduction of values and indices together."""

from typing import Any

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import SUPPORTED, value_range
from jax_aclnn._npu.ir.graph import Function
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_STEPS = 16


def recognise_argmax(graph: Rewriter) -> None:
    for op in graph.operations("reduce"):
        if len(op.results) != 2 or len(op.regions[0].body) >= _MOST_STEPS:
            continue
        x, indices, first_value, first_index = op.operands
        iota = indices.made_by("iota")
        if not iota or op["dimensions"] != (iota["iota_dimension"],) or number_of(first_index) != 0:
            continue
        if x.type.dtype not in SUPPORTED or not x.type.size:
            continue
        lowest, highest = value_range(x.type.dtype)
        for name, direction, worst in (("argmax", "GT", lowest), ("argmin", "LT", highest)):
            is_body = _as_expressions(op.regions[0]) == _argmax_body(direction)
            if is_body and number_of(first_value) == worst:
                types, axis = [var.type for var in op.results], iota["iota_dimension"]
                graph.replace_operation(op, graph.add(name, [x, indices], types, axis=axis))


def _as_expressions(function: Function) -> list[Any]:
    """Each result as nested tuples of a name and operands. A parameter is its position."""
    known: dict[Any, Any] = {parameter: i for i, parameter in enumerate(function.parameters)}
    for op in function.body:
        name = op.attributes.get("comparison_direction", op.name)
        is_total = op.attributes.get("compare_type") == "TOTALORDER"
        known |= dict.fromkeys(
            op.results, (None if is_total else name, *map(known.get, op.operands))
        )
    return [known.get(result) for result in function.results]


def _argmax_body(direction: str) -> list[Any]:
    """The better value wins, as does a NaN, and of two equals the first."""
    value, index, other_value, other_index = range(4)
    value_wins = ("or", (direction, value, other_value), ("NE", value, value))
    index_wins = ("or", value_wins, ("and", ("EQ", value, other_value), ("LT", index, other_index)))
    return [("select", value_wins, value, other_value), ("select", index_wins, index, other_index)]
