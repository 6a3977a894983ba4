"""Disguises that keep XLA from a shortcut that would change a result. LLVM sees through them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._numerics.arithmetic import from_bits
from jax_aclnn._numerics.context import on_npu
from jax_aclnn._numerics.cpu.fusion import end_of_loop
from jax_aclnn._numerics.derivatives import with_derivatives


@with_derivatives(lambda tangent, _: tangent.astype(jnp.float32))
def widen_opaquely(x: Array) -> Array:
    """Both forms compile to the instructions of a plain conversion."""
    if x.dtype == jnp.bfloat16:
        return from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16)
    return lax.reduce_precision(x, 5, 10).astype(jnp.float32)


def opaque_divisor(divisor: Any, x: Array) -> Array:
    """``divisor`` in the shape of ``x``, hidden so that XLA really divides by it.

    XLA would multiply by the reciprocal of a constant or of a broadcast. That is inexact, and is 0
    for a large divisor.
    """
    divisor = jnp.asarray(divisor, jnp.float32)
    if on_npu():
        return divisor
    opaque = with_derivatives(lambda tangent, _, x: jnp.broadcast_to(tangent, x.shape), None)
    return opaque(lambda y, x: jnp.where(_varies(x), end_of_loop(y), y))(divisor, x)


def _varies(x: Array) -> Array:
    """Booleans in the shape of ``x`` that XLA cannot tell are all alike, even for a constant."""
    is_first = x.ndim > 0 and lax.broadcasted_iota(jnp.int32, x.shape, 0) == 0
    return jnp.isnan(x) | is_first
