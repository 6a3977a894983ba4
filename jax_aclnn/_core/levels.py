"""Add one level of `vmap` to a call."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax import Array
from jax.interpreters import batching


def mapped_names(names: Iterable[str], axes: Sequence[int | None]) -> frozenset[str]:
    return frozenset(name for name, axis in zip(names, axes, strict=True) if axis is not None)


def to_front(
    axis_data: Any, values: Sequence[Array], axes: Sequence[int | None], wanted: Iterable[bool]
) -> list[Array]:
    """Give each wanted value the mapped axis in front, broadcasting one that lacks it."""
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    return [
        batching.bdim_at_front(value, axis, size, mesh_axis) if is_wanted else value
        for value, axis, is_wanted in zip(values, axes, wanted, strict=True)
    ]
