"""Softmax and its logarithm. They take ``x`` in its own dtype, and compute in float32.

They read ``x`` several times, and each form below sees to it that all reads agree.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.arithmetic import at_most, polynomial
from jax_aclnn._numerics.cpu import rows
from jax_aclnn._numerics.cpu.fusion import computed_once, end_of_loop, on_stored
from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.rounding import to_float32

# If the other classes together have less than this, subtracting from 1 would lose too many bits.
_CONFIDENT = 1 / 16
_EXPM1_SERIES = (1, 1 / 2, 1 / 6, 1 / 24, 1 / 120)


def peak_and_excess(x: Array, axis: int, label: Array | None = None) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x))) - 1``, which keeps its digits when it is tiny.

    Both are float32 and have no derivative. ``axis`` stays, with size 1. Given a ``label`` for each
    row, the digits need only be kept where that class has the maximum.
    """
    x = lax.stop_gradient(x)
    if is_large_on_cpu(x):
        return rows.peak_and_excess(x, axis, label)
    peak = jnp.max(end_of_loop(to_float32(x)), axis, initial=-math.inf, keepdims=True)
    shifted = _shifted(x, peak)
    ties = jnp.sum(shifted == 0, axis, jnp.float32, keepdims=True) - 1
    return peak, jnp.where(shifted == 0, 0, jnp.exp(shifted)).sum(axis, keepdims=True) + ties


def _shifted(x: Array, peak: Array) -> Array:
    """The minimum stops a product behind ``x`` from becoming a fused multiply-add, unrounded."""
    peak = computed_once(peak)
    return at_most(to_float32(x), peak) - peak


def softmax_minus_one_hot(x: Array, is_hot: Array, axis: int, label: Array | None = None) -> Array:
    """The value only. The subtraction loses nothing for a confident class.

    ``label`` is the index of each row's hot class, if it is at hand.
    """
    peak, excess = peak_and_excess(x, axis, label)
    terms = exp_neg(-_shifted(x, peak))
    return end_of_loop(jnp.where(is_hot, (terms - 1) - excess, terms) * (1 / (1 + excess)))


def _softmax_in(dtype: Any, x: Array, axis: int) -> Array:
    if rows.has_many_long_rows(x, axis, rows.LONGEST_UNROLLED_SOFTMAX):
        return on_stored(lambda x: rows.softmax_of_stored(x, axis).astype(dtype), x)
    # XLA's own exponential vectorizes even on rows of an awkward length, where ours does not.
    peak, excess = peak_and_excess(x, axis)
    return end_of_loop(jnp.exp(_shifted(x, peak)) * (1 / (1 + excess))).astype(dtype)


def softmax(x: Array, axis: int) -> Array:
    rule = with_derivatives(lambda tangent, x: softmax_derivative(x, tangent, axis))
    return rule(lambda x: _softmax_in(jnp.float32, x, axis))(x)


def rounded_softmax(x: Array, axis: int) -> Array:
    """`softmax`, in the dtype of ``x``."""
    rule = with_derivatives(lambda tangent, x: softmax_derivative(x, tangent, axis).astype(x.dtype))
    return rule(lambda x: _softmax_in(x.dtype, x, axis))(x)


def softmax_derivative(x: Array, direction: Array, axis: int) -> Array:
    """The Jacobian is symmetric, so this maps a tangent or a cotangent."""
    return _summing_to_zero(lambda y, d, total: y * (d - total(y * d)), x, direction, axis)


def _summing_to_zero(formula: Callable[..., Array], x: Array, direction: Array, axis: int) -> Array:
    """``formula(softmax(x), direction, sum_of_rows)``, whose rows are known to sum to 0."""
    is_long = rows.has_many_long_rows(x, axis, rows.LONGEST_UNROLLED_SOFTMAX)
    total = functools.partial(rows.library_sum if is_long else rows.sum_along, axis=axis)

    def mended(y: Array, direction: Array) -> Array:
        rough = formula(y, direction.astype(jnp.float32), total)
        # What is left of a row's sum is mostly the cancellation at a confident class.
        return rough - y * total(rough)

    if is_long and x.dtype != jnp.float32:  # computing it again is quicker than storing float32
        return on_stored(
            lambda x, d: mended(rows.softmax_of_stored(x, axis), d).astype(d.dtype), x, direction
        )
    return mended(softmax(x, axis), direction)


def log_softmax(x: Array, axis: int, dtype: Any = jnp.float32) -> Array:
    def rule(tangent: Array, x: Array) -> Array:
        (is_confident, rest), t = _split_probabilities(x, axis), tangent.astype(jnp.float32)
        mean_of_rest = (rest * t).sum(axis, keepdims=True)
        slopes = (t - jnp.where(is_confident, t, 0).sum(axis, keepdims=True)) - mean_of_rest
        return slopes.astype(dtype)

    @with_derivatives(rule)
    def value(x: Array) -> Array:
        # A wider result is better computed again by its reader than stored.
        if dtype == x.dtype and rows.has_many_long_rows(x, axis):
            return on_stored(lambda x: rows.log_softmax_of_stored(x, axis).astype(dtype), x)
        peak, excess = peak_and_excess(x, axis)
        return end_of_loop(_shifted(x, peak) - jnp.log1p(excess)).astype(dtype)

    return value(x)


def log_softmax_vjp(x: Array, cotangent: Array, axis: int) -> Array:
    """A confident class takes its probability as 1 plus ``expm1(y)``, so that the 1 cancels."""
    if is_large_on_cpu(x) and x.dtype != jnp.float32:  # the form below would not vectorize
        return _summing_to_zero(lambda y, d, total: d - y * total(d), x, cotangent, axis)
    y, total = log_softmax(x, axis), computed_once(rows.sum_along(cotangent, axis))
    below_one = _expm1_near_zero(y)
    return jnp.where(
        y > -_CONFIDENT, (cotangent - total) - below_one * total, cotangent - exp_neg(-y) * total
    )


@with_derivatives(lambda tangent, y: tangent * exp_neg(-y))
def _expm1_near_zero(y: Array) -> Array:
    return y * polynomial(_EXPM1_SERIES, y)


def _split_probabilities(x: Array, axis: int) -> tuple[Array, Array]:
    """Each probability as 0 or 1 plus a rest, so that a confident class cancels exactly."""
    peak, excess = peak_and_excess(x, axis)
    is_confident = to_float32(x) >= computed_once(jnp.where(excess < _CONFIDENT, peak, math.inf))
    rule = with_derivatives(lambda tangent, x, _: softmax_derivative(x, tangent, axis), None)
    return is_confident, rule(lambda x, is_hot: softmax_minus_one_hot(x, is_hot, axis))(
        x, is_confident
    )
