"""Class labels on their way in: NumPy's wide integers, and `checkify`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._numerics.labels import SKIPPED, is_ignored


def is_too_wide(_: Any = None, target: Any = None, *__: Any, **___: Any) -> bool:
    """Whether JAX would wrap one of these NumPy labels while it narrows them to 32 bits."""
    if not isinstance(target, np.ndarray | np.integer) or target.dtype not in (np.int64, np.uint64):
        return False
    return bool((target.astype(jax.dtypes.canonicalize_dtype(target.dtype)) != target).any())


def narrowed(target: np.ndarray, ignore_index: int) -> np.ndarray:
    """In int32, where ``SKIPPED`` is to be ignored and what was out of range still is."""
    clipped = np.clip(target.astype(np.int64), -1, np.iinfo(np.int32).max)
    return np.where(target == ignore_index, SKIPPED, clipped).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def shown_to_checkify(target: Array, classes: Any, ignore_index: int) -> Array:
    """``target``, after indexing with it for `checkify.index_checks` to see.

    `checkify.debug_check` has an effect, which slows every dispatch and stops serialisation.
    """
    if classes == 0 or 0 in target.shape:
        return target
    labels = jnp.where(is_ignored(target, ignore_index), 0, target)
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    sharding = jax.typeof(target).sharding
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        looked_up = (
            jnp.zeros(classes, bool)
            .at[labels]
            .get(
                mode="clip",
                wrap_negative_indices=False,
                out_sharding=sharding if sharding.mesh.explicit_axes else None,
            )
        )
    # JAX would drop an unused gather before `checkify` sees it. XLA folds this one away.
    return jnp.where(looked_up & False, 0, target)
