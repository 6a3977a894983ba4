"""Name patterns that have their own rule, and drop dead code.

Constants are folded and repeats are merged later, in the builder, which also sees the steps that
each rule is made of.
"""

from collections.abc import Mapping
from typing import Any

from jax_aclnn._npu.ir.dtypes import value_range
from jax_aclnn._npu.ir.graph import Function, Operation, Var


def simplify(main: Function) -> None:
    producers = {result: op for op in main.walk() for result in op.results}
    for op in main.walk():
        if op.name == "reduce" and len(op.results) == 2:
            _recognise_argmax(op, producers)
        if op.name == "convolution":
            _absorb_reversal(op, producers)
    _drop_dead_code(main, set())


def _drop_dead_code(function: Function, used: set[Var]) -> None:
    used.update(function.results)
    kept = []
    for op in reversed(function.body):
        if not used.isdisjoint(op.results) or op.has_effects:
            kept.append(op)
            used.update(op.operands)
            for region in op.regions:
                _drop_dead_code(region, used)
    function.body = kept[::-1]


def _absorb_reversal(op: Operation, producers: Mapping[Var, Operation]) -> None:
    """An input's gradient flips the weight, and the transposed kernel would flip it back."""
    flip, space = (
        producers.get(op.operands[1]),
        op["dimension_numbers"]["kernel_spatial_dimensions"],
    )
    is_plain = not any(op.attributes.get("window_reversal", ()))
    if is_plain and flip and flip.name == "reverse" and set(flip["dimensions"]) <= set(space):
        op.operands[1] = flip.operands[0]
        op.attributes["window_reversal"] = [axis in flip["dimensions"] for axis in space]


def _as_expressions(function: Function) -> list[Any]:
    """Each result as nested tuples of a name and operands. A parameter is its position."""
    known: dict[Var, Any] = {parameter: i for i, parameter in enumerate(function.parameters)}
    for op in function.body:
        name = op.attributes.get("comparison_direction", op.name)
        known |= dict.fromkeys(op.results, (name, *map(known.get, op.operands)))
    return [known.get(result) for result in function.results]


def _argmax_body(direction: str) -> list[Any]:
    """What JAX writes: the better value wins, as does a NaN, and of two equals the first."""
    value, index, other_value, other_index = range(4)
    value_wins = ("or", (direction, value, other_value), ("NE", value, value))
    index_wins = ("or", value_wins, ("and", ("EQ", value, other_value), ("LT", index, other_index)))
    return [("select", value_wins, value, other_value), ("select", index_wins, index, other_index)]


def _recognise_argmax(op: Operation, producers: Mapping[Var, Operation]) -> None:
    indices, first_value, first_index = map(producers.get, op.operands[1:])
    if not (indices and first_value and first_index and len(op.regions[0].body) < 16):
        return
    if indices.name != "iota" or op["dimensions"] != (indices["iota_dimension"],):
        return
    if not first_value.name == first_index.name == "constant" or first_index["value"] != 0:
        return
    lowest, highest = value_range(op.type.dtype)
    for name, direction, worst in (("argmax", "GT", lowest), ("argmin", "LT", highest)):
        if first_value["value"] == worst and _as_expressions(op.regions[0]) == _argmax_body(
            direction
        ):
            op.name = name
