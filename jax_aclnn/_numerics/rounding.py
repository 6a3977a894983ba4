"""Conversions between float32 and half precision."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._numerics.derivatives import with_derivatives


def to_float32(x: Array) -> Array:
    """An operand, widened for a formula."""
    return x.astype(jnp.float32)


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
