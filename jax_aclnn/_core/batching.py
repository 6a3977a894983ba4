"""What the batching rules share."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import batching


def mapped_names(names: Iterable[Any], axes: Sequence[int | None]) -> frozenset[Any]:
    return frozenset(name for name, axis in zip(names, axes, strict=True) if axis is not None)


def move_batch_axes_to_front(
    axis_data: Any, values: Sequence[Array], axes: Sequence[int | None], wanted: Iterable[bool]
) -> list[Array]:
    """Give each wanted value the batch axis in front, broadcasting one that lacks it."""
    size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
    if mesh_axis is not None:
        values = _on_one_mesh(values)
    return [
        batching.bdim_at_front(value, axis, size, mesh_axis) if is_wanted else value
        for value, axis, is_wanted in zip(values, axes, wanted, strict=True)
    ]


def _on_one_mesh(values: Sequence[Array]) -> Sequence[Array]:
    """A value that is on no mesh would be broadcast on every device, and its gradient gathered."""
    meshes = [jax.typeof(value).sharding.mesh for value in values]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return values
    with jax.sharding.use_abstract_mesh(mesh):
        return [
            jax.sharding.reshard(value, jax.P()) if own.empty else value
            for value, own in zip(values, meshes, strict=True)
        ]
