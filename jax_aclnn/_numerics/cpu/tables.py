"""Functions of a half-precision number, which has so few values that a table can hold them all.

The program computes the table from the float32 formula, so the results are the formula's own. A
lookup does not vectorize and would slow down what XLA fuses with it, so it gets a loop of its own.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.cpu.fusion import on_stored
from jax_aclnn._numerics.cpu.sizes import is_huge_on_cpu
from jax_aclnn._numerics.derivatives import replace_value
from jax_aclnn._numerics.rounding import to_float32

Function = Callable[[Array], Array]


def is_worth_a_table(x: Array) -> bool:
    return x.dtype.itemsize == 2 and is_huge_on_cpu(x)


def _table_of(function: Function, x: Array) -> Array:
    """The float32 result for each bit pattern of the dtype of ``x``."""
    return function(to_float32(lax.iota(jnp.uint16, 2**16).view(x.dtype)))


def _look_up(table: Array, x: Array) -> Array:
    index = x.view(jnp.uint16).astype(jnp.int32)
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tabulated(function: Function, x: Array) -> Array:
    """``function(x)``, rounded to the dtype of ``x``."""
    # As integers, or XLA would widen each result and round it again.
    bits = _table_of(function, x).astype(x.dtype).view(jnp.uint16)
    value = on_stored(lambda x, bits: _look_up(bits, x).view(x.dtype), lax.stop_gradient(x), bits)
    return replace_value(function(to_float32(x)).astype(x.dtype), value)


def tabulated_vjp(function: Function, x: Array, cotangent: Array) -> Array:
    """The cotangent of ``x``. The slopes stay in float32, so that it is rounded only once."""

    def scale(x: Array, cotangent: Array, slopes: Array) -> Array:
        return (to_float32(cotangent) * _look_up(slopes, x)).astype(x.dtype)

    slopes = _table_of(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1], x)
    return on_stored(scale, x, cotangent, slopes)
