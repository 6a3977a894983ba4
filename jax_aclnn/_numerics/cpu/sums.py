"""Sums that read their input once and keep no copy of it."""

import functools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._compat import SUMS_MATRICES_ROUGHLY
from jax_aclnn._numerics.cpu.fusion import end_of_loop
from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu, size_on_single_cpu
from jax_aclnn._numerics.derivatives import with_derivatives


def add_up(terms: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def plain_sum(values: Array, axes: tuple[int, ...]) -> Array:
    if SUMS_MATRICES_ROUGHLY and size_on_single_cpu(values):
        return _sum_as_vector(values, axes)
    return lax.reduce_sum(values, axes)


def _sum_as_vector(values: Array, axes: tuple[int, ...]) -> Array:
    """XLA sums a vector more accurately than a matrix, most of all in JAX 0.8."""
    if len(axes) == values.ndim:
        values, axes = values.ravel(), (0,)
    return lax.reduce_sum(end_of_loop(values), axes)


def _sum_of_slices(values: Array, axes: tuple[int, ...], axis: int, parts: int) -> Array:
    size = values.shape[axis]
    length = math.ceil(size / parts)
    starts = [min(part * length, size - length) for part in range(parts)]
    *slices, last = (lax.slice_in_dim(values, i, i + length, axis=axis) for i in starts)
    if overlap := parts * length - size:  # a shorter slice would need a loop of its own
        last = jnp.where(lax.broadcasted_iota(jnp.int32, last.shape, axis) < overlap, 0, last)
    return _sum_as_vector(add_up([*slices, last]), axes)


def sum_over(values: Array, axes: tuple[int, ...], parts: int = 8) -> Array:
    """The sum of float32 ``values`` over ``axes``.

    On a CPU, XLA writes all but the simplest ``values`` to memory before it sums them. It does
    fuse them into a sum of slices, which leaves one slice to write. It copies no operation into a
    loop more than 15 times, which limits the number of ``parts``.
    """
    if is_large_on_cpu(values):
        for axis in axes:
            if (parts - 1) * math.ceil(values.shape[axis] / parts) < values.shape[axis]:
                fold = functools.partial(_sum_of_slices, axes=axes, axis=axis, parts=parts)
                rule = with_derivatives(lambda tangent, _: lax.reduce_sum(tangent, axes))
                return rule(fold)(values)
    return plain_sum(values, axes)
