"""Identities that steer how XLA groups operations into loops on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.derivatives import with_derivatives


def end_of_loop(x: Array) -> Array:
    """Keep the formula behind ``x`` in one loop, even if a sum follows.

    XLA hands a sum to a library together with the arithmetic before it. Each operand that the
    library cannot compute then goes through memory. It does not know this operation, so it stops.
    """
    return lax.reduce_precision(x, 8, 23)


def in_one_loop(formula: Callable[..., Array]) -> Callable[..., Array]:
    """Seal the result of a long formula."""
    return functools.wraps(formula)(lambda *arguments: end_of_loop(formula(*arguments)))


@with_derivatives(lambda t, x: t)
def computed_once(x: Array) -> Array:
    """Compute ``x`` once, and not again for each element that it is broadcast to.

    XLA repeats cheap operations, but not a division. JAX 0.10 drops `optimization_barrier` early.
    """
    return x / jnp.where(jnp.isnan(x), x, 1)


def on_stored(function: Callable[[Array], Any], x: Array) -> Any:
    """``function(x)``, where every read of a non-empty ``x`` is from one array in memory.

    Otherwise XLA copies what computes ``x`` into each reader, and the copies can round differently.
    It stores the operand of a branch, and copies nothing if that is in memory already.
    """

    def first(x: Array) -> Array:
        return x[(0,) * x.ndim]

    def never_run(x: Array) -> Any:
        # It reads ``x`` too, or XLA would not merge equal branches of a value and its gradient.
        results = jax.eval_shape(function, x)
        return jax.tree.map(lambda y: jnp.full(y.shape, first(x), y.dtype), results)

    return lax.cond((first(x) > 1) & (first(x) < 0), never_run, function, x)
