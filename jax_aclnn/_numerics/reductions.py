"""Sums that read their input once and keep no copy of it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from jax_aclnn._numerics.context import single_cpu
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.fusion import sealed

_WORTH_FOLDING = 2**15  # elements


def is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)


def add_up(terms: Sequence[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _folded_total(values: Array, axes: tuple[int, ...], axis: int, parts: int) -> Array:
    length, left_over = divmod(values.shape[axis], parts)
    *slices, rest = lax.split(values, [length] * parts + [left_over], axis)
    folded = sealed(add_up(slices))
    if len(axes) == values.ndim:  # JAX 0.8 sums a vector more accurately than a matrix
        summed = lax.reduce_sum(folded.ravel(), (0,))
    else:
        summed = lax.reduce_sum(folded, axes)
    return summed + lax.reduce_sum(sealed(rest), axes) if rest.size else summed


def total(values: Array, axes: tuple[int, ...], parts: int = 8) -> Array:
    """The sum of float32 ``values`` over ``axes``.

    On a CPU, XLA writes all but the simplest ``values`` to memory before it sums them. It does
    fuse them into a sum of slices, which leaves one slice to write. It copies no operation into a
    loop more than 15 times, which limits the number of ``parts``.
    """
    if single_cpu() and is_static(values.shape) and values.size >= _WORTH_FOLDING:
        for axis in axes:
            if values.shape[axis] >= parts * max(values.shape[axis] % parts, 1):
                fold = functools.partial(_folded_total, axes=axes, axis=axis, parts=parts)
                rule = with_derivatives(lambda tangent, _: lax.reduce_sum(tangent, axes))
                return rule(fold)(values)
    return lax.reduce_sum(values, axes)
