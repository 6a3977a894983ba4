"""Reductions along many rows: by XLA's library if they are long, and else column by column."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from jax_aclnn._numerics.cpu.fusion import computed_once, end_of_loop, on_stored
from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.cpu.sums import add_up
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.extremes import rescued
from jax_aclnn._numerics.rounding import to_float32

# XLA's library is slow on many short rows, so rows up to this long are spelled out by columns. The
# limit is lower for softmax, whose whole result the library can compute in one pass.
_LONGEST_UNROLLED, LONGEST_UNROLLED_SOFTMAX = 32, 15


def has_many_long_rows(x: Array, axis: int, longest_short: int = _LONGEST_UNROLLED) -> bool:
    return is_large_on_cpu(x) and not 1 < x.shape[axis] <= longest_short


def peak_and_excess(x: Array, axis: int, least_exact: float) -> tuple[Array, Array]:
    """As in `normalisation.py`. An excess below ``least_exact`` is summed again, without the 1."""
    if has_many_long_rows(x, axis):
        peak, mass = on_stored(functools.partial(_peak_and_mass, axis=axis), x)
        careful = functools.partial(_mass_of_others, axis=axis)
        return peak, rescued(mass - 1, mass < 1 + least_exact, careful, x, peak)
    peak, *columns = jnp.split(to_float32(x), x.shape[axis], axis)
    others = []
    for column in columns:
        others.append(jnp.where(peak > column, column, peak))
        peak = jnp.where(peak > column, peak, column)
    excess = add_up([peak - peak, *(exp_neg(peak - other) for other in others)])
    return peak, end_of_loop(computed_once(excess))


def _peak_and_mass(x: Array, axis: int) -> tuple[Array, Array]:
    if x.dtype == jnp.float16:  # XLA's fused reductions read only float32 and bfloat16
        x = x.astype(jnp.float32)
    peak = jnp.max(x, axis, initial=-math.inf, keepdims=True).astype(jnp.float32)
    return peak, jnp.exp(x - peak).sum(axis, keepdims=True)


def _mass_of_others(x: Array, peak: Array, axis: int) -> Array:
    """For a confident row, in which only the peak's term is above one half."""
    terms = jnp.exp(x - peak)
    return jnp.minimum(terms, 1 - terms).sum(axis, keepdims=True)


def softmax_of_stored(x: Array, axis: int) -> Array:
    """XLA's library does this row by row in the cache, together with sums and products after it."""
    peak, mass = _peak_and_mass(x, axis)
    return jnp.exp(x - peak) / mass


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
