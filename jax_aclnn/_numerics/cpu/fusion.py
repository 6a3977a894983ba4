"""Identities that steer how XLA groups operations into loops on a CPU.

XLA hands each reduction, with the simple arithmetic around it, to a library of CPU kernels
(YNNPACK, in JAX 0.10). Comments in `_numerics/` call that "XLA's library".
"""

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


def on_stored(function: Callable[..., Any], *arrays: Array) -> Any:
    """``function(*arrays)``, which reads the arrays from memory and writes its results there.

    Otherwise XLA copies what computes an array into each reader, and the copies can round
    differently. It stores the operands of a branch, and copies none that is in memory already.
    """
    if any(0 in x.shape for x in arrays):
        return function(*arrays)

    def first(x: Array) -> Array:
        return x[(0,) * x.ndim].astype(jnp.float32)

    def never_run(*arrays: Array) -> Any:
        # It reads them too, or XLA would not merge equal branches of a value and its gradient.
        fill, results = sum(map(first, arrays)), jax.eval_shape(function, *arrays)
        return jax.tree.map(lambda y: jnp.full(y.shape, fill, y.dtype), results)

    is_absurd = (first(arrays[0]) > 1) & (first(arrays[0]) < 0)
    return lax.cond(is_absurd, never_run, function, *arrays)
