"""Tells when two operations compute the same."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jax_aclnn._npu.ir import constants
from jax_aclnn._npu.ir.graph import Function, Operation, Var


def structure_of(op: Operation, names: Mapping[Var, Hashable] = {}) -> Hashable:
    """Equal for two operations that compute the same. ``names`` stand for some variables."""
    operands = tuple(names.get(var, var) for var in op.operands)
    return (
        op.name,
        frozenset(operands) if op.traits.is_associative else operands,
        tuple(var.type for var in op.results),
        _hashable(op.attributes),
        tuple(_structure_of_region(region, names) for region in op.regions),
    )


def _structure_of_region(region: Function, outer: Mapping[Var, Hashable]) -> Hashable:
    own = [*region.parameters, *(var for op in region.body for var in op.results)]
    names = {**outer, **{var: len(outer) + position for position, var in enumerate(own)}}
    results = tuple(names.get(var, var) for var in region.results)
    return *(structure_of(op, names) for op in region.body), results


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic):
        elements = constants.distinct(np.asarray(value))
        # Comparing large constants would cost more than it could save.
        is_small = elements.size <= constants.MOST_FOLDED
        return (elements.dtype, elements.shape, elements.tobytes()) if is_small else id(value)
    if isinstance(value, Mapping):
        return tuple((name, _hashable(member)) for name, member in sorted(value.items()))
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
