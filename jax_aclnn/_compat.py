"""Everything that differs between the supported JAX versions."""

from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
from jax import Array, lax

VECTORIZES_TRIGONOMETRY = jax.__version_info__ >= (0, 12)
SUMS_MATRICES_ROUGHLY = jax.__version_info__ < (0, 10)
# A function that is lowered once and called twice has the traceback of its first call.
CALLEES_KEEP_THEIR_FIRST_CALLER = jax.__version_info__ < (0, 9)
SHARDY_MIXES_UP_FRAMES = jax.__version_info__ < (0, 9)
PARTITIONER_MISPLACES_POOLING_GRADIENTS = jax.__version_info__ < (0, 12)
# The oldest and the newest on which our way of borrowing XLA's partitioner has run.
TRIED_JAXLIBS = (0, 8, 1), (0, 12, 2)
_HAS_PCAST = hasattr(lax, "pcast")


def is_jaxlib_tried() -> bool:
    return TRIED_JAXLIBS[0] <= jaxlib.version.__version_info__ <= TRIED_JAXLIBS[1]


def varying_axes(x: Array) -> frozenset[Any]:
    aval: Any = jax.typeof(x)
    return aval.vma if hasattr(aval, "vma") else aval.manual_axis_type.varying


def _vary(x: Array, axes: tuple[Any, ...]) -> Array:
    functions: Any = lax
    return functions.pcast(x, axes, to="varying") if _HAS_PCAST else functions.pvary(x, axes)


def vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Inside ``shard_map``, make every operand vary over the mesh axes that any of them does."""
    varying = [varying_axes(x) for x in operands]
    union: frozenset[Any] = frozenset().union(*varying)
    return [
        x if axes == union else _vary(x, tuple(sorted(union - axes, key=str)))
        for x, axes in zip(operands, varying, strict=True)
    ]


def set_for_all_threads(user_context: Any, value: Any) -> None:
    """In JAX 0.8 only the object inside has the method."""
    owner = user_context if hasattr(user_context, "set_global") else user_context._obj
    owner.set_global(value)
