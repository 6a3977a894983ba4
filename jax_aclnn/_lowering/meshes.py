"""Let formulas ignore explicit sharding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array


def with_automatic_axes(
    function: Callable[..., Sequence[Array]], results: Sequence[Any]
) -> Callable[..., Sequence[Array]]:
    """Leave the inside of ``function`` to XLA, and shard its results as the avals ``results``."""

    def typed(*operands: Array) -> Sequence[Array]:
        meshes = [jax.typeof(x).sharding.mesh for x in operands]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*operands)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                lambda *arrays: list(function(*arrays)),
                axes=mesh.explicit_axes,
                out_sharding=[aval.sharding.spec for aval in results],
            )(*operands)

    return typed
