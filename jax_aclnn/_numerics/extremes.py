"""Arithmetic that stays right at the ends of float32's range, and exact where it can be."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.context import can_branch, on_npu
from jax_aclnn._numerics.cpu.fusion import end_of_loop
from jax_aclnn._numerics.cpu.opaque import opaque_divisor
from jax_aclnn._numerics.derivatives import replace_value, with_derivatives

FLOAT32_TINY = float(np.finfo(np.float32).tiny)  # XLA flushes anything smaller to 0
SHRINK = 2.0**-64  # no sum of finite numbers overflows after this, and it rounds nothing


def is_out_of_range(x: Array) -> Array:
    """Whether an intermediate result may have overflowed or underflowed."""
    return (jnp.abs(x) < FLOAT32_TINY) | jnp.isinf(x)


def divide_twice(x: Array, y: Array) -> Array:
    """``x / y / y``, which XLA would turn into a division by a square that may be out of range."""
    return divide(end_of_loop(divide(x, y)), y)


@with_derivatives(lambda t, x, y: t / opaque_divisor(y, x), lambda t, x, y: t * -divide_twice(x, y))
def divide(x: Array, y: Any) -> Array:
    """The correctly rounded ``x / y``, where ``y`` broadcasts to ``x``."""
    return x / opaque_divisor(y, x)


@with_derivatives(lambda t, x, y: t / y, lambda t, x, y: t * -(mean_of(x, y) / y))
def mean_of(total: Array, count: Any) -> Array:
    """`divide`, but its derivative does not read the ``total``, which may then go uncomputed."""
    return total / opaque_divisor(count, total)


def headroom(sizes: Sequence[Any]) -> float:
    """A power of two for the terms of a mean, so that their sum cannot overflow.

    The tiniest terms then underflow, so this is 1 wherever `rescued` can do the job instead.
    """
    if can_branch():
        return 1.0
    count = math.prod(sizes) if all(isinstance(size, int) for size in sizes) else 2**32
    return 2.0 ** -count.bit_length()


def rescued(fast: Any, is_lost: Array, careful: Callable[..., Any], *operands: Any) -> Any:
    """``fast``, but ``careful(*operands)`` where it ``is_lost``. That runs only if it is needed.

    The derivatives are those of ``fast``. The ``operands`` are stored, so pass them unconverted.
    """

    def mend(fast: Any, operands: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(is_lost, a, b), careful(*operands), fast)

    constants = lax.stop_gradient((fast, operands))
    if on_npu():  # a branch would wait for the device
        mended = mend(*constants)
    else:
        mended = lax.cond(is_lost.any(), mend, lambda fast, _: fast, *constants)
    return jax.tree.map(replace_value, fast, mended)
