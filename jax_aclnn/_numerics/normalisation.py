"""Softmax and its logarithm. Both take ``x`` in its own dtype, and give float32."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.context import is_large_on_cpu
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.fusion import computed_once, end_of_loop
from jax_aclnn._numerics.reductions import add_up

_LONGEST_UNROLLED = 32


def has_many_short_rows(x: Array, axis: int) -> bool:
    """Whether to spell out a reduction over ``axis``: XLA's own is slow on many short rows."""
    return is_large_on_cpu(x) and 1 < x.shape[axis] <= _LONGEST_UNROLLED


def max_and_exp_sum(x: Array, axis: int) -> tuple[Array, Array]:
    """``max(x)`` and ``sum(exp(x - max(x)))`` in float32. ``axis`` stays, with size 1."""
    if has_many_short_rows(x, axis):
        columns = [c.astype(jnp.float32) for c in jnp.split(x, x.shape[axis], axis)]
        peak = lax.stop_gradient(functools.reduce(lambda a, b: jnp.where(a > b, a, b), columns))
        return peak, end_of_loop(
            computed_once(add_up([exp_neg(peak - column) for column in columns]))
        )
    if x.dtype == jnp.float16:  # XLA's fused reductions read only float32 and bfloat16
        x = x.astype(jnp.float32)
    peak = lax.stop_gradient(jnp.max(x, axis, initial=-math.inf, keepdims=True)).astype(jnp.float32)
    return peak, jnp.exp(x - peak).sum(axis, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(x: Array, axis: int) -> Array:
    peak, mass = max_and_exp_sum(x, axis)
    if has_many_short_rows(x, axis):
        return end_of_loop(exp_neg(computed_once(peak) - x) * (1 / mass))
    return jnp.exp(x - peak) / mass


@softmax.defjvp
def _softmax_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, t = softmax(*primals, axis), tangents[0].astype(jnp.float32)
    return y, y * (t - (y * t).sum(axis, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_softmax(x: Array, axis: int) -> Array:
    peak, mass = max_and_exp_sum(x, axis)
    if has_many_short_rows(x, axis):
        return end_of_loop(x - computed_once(peak) - jnp.log(mass))
    return x - peak - jnp.log(mass)


@log_softmax.defjvp
def _log_softmax_jvp(
    axis: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y, t = log_softmax(*primals, axis), tangents[0].astype(jnp.float32)
    return y, t - (jnp.exp(y) * t).sum(axis, keepdims=True)
