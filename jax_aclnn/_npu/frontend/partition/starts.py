"""Keep the start of each `dynamic_update_slice` in range while the partitioner runs.

StableHLO clamps such a start. On a split axis the partitioner does not, and the update is lost.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_aclnn._npu.frontend.partition.editing import (
    constant_before,
    find,
    insert_before,
    name_of_maker,
)
from jax_aclnn._npu.ir.attributes import read_attribute, read_type


def clamp_starts(module: ir.Module) -> None:
    _widen_starts(module)
    for op, position, most in _starts(module):
        start = op.operands[position]
        # A constant must stay one, since the partitioner then needs less communication.
        if (value := _value_of(start)) is None:
            operands = [_constant(op, start, 0), start, _constant(op, start, most)]
            [op.operands[position]] = insert_before(
                op, "stablehlo.clamp", operands, [start.type], {}
            )
        elif not 0 <= value <= most:
            op.operands[position] = _constant(op, start, min(max(value, 0), most))


def remove_needless_clamps(module: ir.Module) -> None:
    """Those on axes that were not split would hide a loop's counter from the passes."""
    for op, position, most in _starts(module):
        if name_of_maker(op.operands[position]) == "stablehlo.clamp":
            low, start, high = op.operands[position].owner.operands
            if (_value_of(low), _value_of(high)) == (0, most):
                op.operands[position] = start


def _widen_starts(module: ir.Module) -> None:
    """JAX 0.12's partitioner computes a shard's bounds in the start's dtype, which may overflow."""
    for op in find(module, ("stablehlo.dynamic_update_slice",)):
        for position, start in enumerate(list(op.operands)[2:], 2):
            if read_type(start.type)[1].itemsize < 4:
                wide = [ir.Type.parse("tensor<i32>")]
                [op.operands[position]] = insert_before(op, "stablehlo.convert", [start], wide, {})


def _starts(module: ir.Module) -> Iterator[tuple[Any, int, int]]:
    """Each start's operation, position and highest value, if the update is short of its axis."""
    for op in find(module, ("stablehlo.dynamic_update_slice",)):
        x, update, *starts = op.operands
        for axis, start in enumerate(starts):
            if most := x.type.shape[axis] - update.type.shape[axis]:
                yield op, 2 + axis, min(most, np.iinfo(read_type(start.type)[1]).max)


def _value_of(scalar: Any) -> int | None:
    if name_of_maker(scalar) != "stablehlo.constant":
        return None
    return int(read_attribute(scalar.owner.attributes["value"]))


def _constant(op: Any, like: Any, value: int) -> Any:
    return constant_before(op, np.asarray(value, read_type(like.type)[1]))
