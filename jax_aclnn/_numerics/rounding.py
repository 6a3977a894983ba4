"""Conversions between float32 and half precision."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.context import on_npu
from jax_aclnn._numerics.cpu.opaque import widen_opaquely
from jax_aclnn._numerics.derivatives import with_derivatives


def to_float32(x: Array) -> Array:
    """An operand, widened so that every read of it sees the value that its dtype holds.

    After a plain conversion, XLA may skip the rounding in whatever computed ``x``, and may do so
    for only some of the reads.
    """
    return x.astype(jnp.float32) if x.dtype == jnp.float32 or on_npu() else widen_opaquely(x)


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
