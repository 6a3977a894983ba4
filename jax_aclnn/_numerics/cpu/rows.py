"""Reductions along many rows: by XLA's library if they are long, and else column by column."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.cpu.fusion import computed_once, end_of_loop, on_stored
from jax_aclnn._numerics.cpu.gather import can_gather, gather_scores
from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.cpu.sums import add_up
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.rounding import to_float32

# XLA's library is slow on many short rows, so rows up to this long are spelled out by columns. The
# limit is lower for softmax, whose whole result the library can compute in one pass.
_LONGEST_UNROLLED, LONGEST_UNROLLED_SOFTMAX = 32, 15
_EXACT_INTEGERS = 2**24  # in float32


def has_many_long_rows(x: Array, axis: int, longest_short: int = _LONGEST_UNROLLED) -> bool:
    return is_large_on_cpu(x) and not 1 < x.shape[axis] <= longest_short


def peak_and_excess(x: Array, axis: int, label: Array | None) -> tuple[Array, Array]:
    """As in `normalisation.py`."""
    if has_many_long_rows(x, axis):
        if label is not None and can_gather(x) and x.shape[axis] <= _EXACT_INTEGERS:
            return on_stored(functools.partial(_peak_and_excess_beside, axis=axis), x, label)
        return on_stored(functools.partial(_peak_and_excess_of_stored, axis=axis), x)
    peak, *columns = jnp.split(to_float32(x), x.shape[axis], axis)
    others = []
    for column in columns:
        others.append(jnp.where(peak > column, column, peak))
        peak = jnp.where(peak > column, peak, column)
    excess = add_up([peak - peak, *(exp_neg(peak - other) for other in others)])
    return peak, end_of_loop(computed_once(excess))


def _peak(x: Array, axis: int) -> Array:
    if x.dtype == jnp.float16:  # XLA's fused reductions read only float32 and bfloat16
        x = x.astype(jnp.float32)
    return jnp.max(x, axis, initial=-math.inf, keepdims=True).astype(jnp.float32)


def _peak_and_excess_of_stored(x: Array, axis: int) -> tuple[Array, Array]:
    """The terms that are 1 are counted apart, so that they take no digits from the others."""
    peak = _peak(x, axis)
    terms = jnp.exp(x - peak)
    others = library_sum(terms - jnp.floor(terms), axis)
    ones = jnp.round(library_sum(terms, axis) - others)
    return peak, others + (ones - 1)


def _peak_and_excess_beside(x: Array, label: Array, axis: int) -> tuple[Array, Array]:
    """Only the label's term is added apart, which takes one sum and not two."""
    peak = _peak(x, axis)
    # A select would leave the library, and its minimum drops a NaN, so the mask is a factor.
    shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    classes = end_of_loop(lax.broadcasted_iota(jnp.float32, shape, axis))
    distance = classes - end_of_loop(jnp.expand_dims(label, axis).astype(jnp.float32))
    others = library_sum(jnp.exp(x - peak) * jnp.minimum(distance * distance, 1), axis)
    own = jnp.exp(jnp.expand_dims(gather_scores(x, label, axis), axis) - peak)
    return peak, others + end_of_loop(own - 1)


def softmax_of_stored(x: Array, axis: int) -> Array:
    """XLA's library does this row by row in the cache, together with sums and products after it."""
    terms = jnp.exp(x - _peak(x, axis))
    return terms / library_sum(terms, axis)


def log_softmax_of_stored(x: Array, axis: int) -> Array:
    """This too is one call of the library."""
    peak, excess = _peak_and_excess_of_stored(x, axis)
    return (x - peak) - jnp.log1p(excess)


def library_sum(x: Array, axis: int) -> Array:
    return jnp.sum(x, axis, jnp.float32, keepdims=True)


def sum_along(x: Array, axis: int) -> Array:
    """In float32, and spelled out for many short rows. JAX could not transpose that form."""
    if not is_large_on_cpu(x) or has_many_long_rows(x, axis):
        return library_sum(x, axis)

    @with_derivatives(lambda tangent, _: library_sum(tangent, axis))
    def unrolled(x: Array) -> Array:
        columns = jnp.split(x, x.shape[axis], axis)
        return computed_once(add_up([column.astype(jnp.float32) for column in columns]))

    return unrolled(x)
