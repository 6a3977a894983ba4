"""Conversions between float32 and half precision."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.arithmetic import from_bits
from jax_aclnn._numerics.context import is_large_on_cpu, on_npu
from jax_aclnn._numerics.derivatives import replace_value, with_derivatives


def to_float32(x: Array) -> Array:
    """An operand, widened so that every read of it sees the value that its dtype holds.

    After a plain conversion, XLA may skip the rounding in whatever computed ``x``, and may do so
    for only some of the reads.
    """
    return x.astype(jnp.float32) if x.dtype == jnp.float32 or on_npu() else _widen_opaquely(x)


@with_derivatives(lambda tangent, _: tangent.astype(jnp.float32))
def _widen_opaquely(x: Array) -> Array:
    """Both forms compile to the instructions of a plain conversion."""
    if x.dtype == jnp.bfloat16:
        return from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16)
    return lax.reduce_precision(x, 5, 10).astype(jnp.float32)


def rounded_to(value: Any, dtype: Any) -> Any:
    """An option, static or traced, as the float32 nearest to it that ``dtype`` holds."""
    if not isinstance(value, Array):
        with np.errstate(over="ignore"):
            return np.float32(np.float64(value).astype(dtype))
    if dtype == jnp.float32:
        return value

    @with_derivatives(lambda tangent, _: tangent)
    def rounded(value: Array) -> Array:
        # XLA may skip a round trip through a narrower dtype, but not `reduce_precision`.
        return (
            lax.reduce_precision(value, 8, jnp.finfo(dtype).nmant).astype(dtype).astype(jnp.float32)
        )

    return rounded(value)


def on_bits(plain: Callable[[Array], Array], bitwise: Callable[[Array], Array], x: Array) -> Array:
    """``plain(x)``, or for many bfloat16 the equal ``bitwise`` function of their 16 bits.

    XLA would widen each number and round it again, even to change only its sign.
    """
    if x.dtype != jnp.bfloat16 or not is_large_on_cpu(x):
        return plain(x)
    return replace_value(plain(x), bitwise(x.view(jnp.uint16)).view(x.dtype))
