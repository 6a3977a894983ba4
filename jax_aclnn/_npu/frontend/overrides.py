"""Lowerings of JAX's own primitives for ``npu``, where the default is poor or missing."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_aclnn._npu.frontend import python_callbacks
from jax_aclnn._npu.plugin import private_jax

# A composite with this prefix stays whole, and the compiler has a rule under the rest of its name.
COMPOSITE_PREFIX = "jax_aclnn."

# The frontend attribute with which we mark the operations of a primitive's usual expansion.
MARK = "jax_aclnn"

# These become LAPACK's custom calls, as on the CPU, and so host operations.
_FACTORISATIONS = (
    "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "schur", "svd",
    "tridiagonal",
)  # fmt: skip
_CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print", "check")


@functools.cache
def install() -> None:
    private_jax.allow_donation("npu")
    override = functools.partial(private_jax.set_lowering, "npu")
    for name in _FACTORISATIONS:
        override(name, _lower_to_lapack)
    for name in _CALLBACKS:
        override(name, python_callbacks.lower)
    for name in ("erfc", "erf_inv", "threefry2x32"):
        override(name, _lower_whole)
    override("iota_2x32_shape", _lower_counters)
    for name in ("lu", "lu_pivots_to_permutation"):
        override(name, _lower_without_mesh)
    override("logistic", _lower_logistic)
    override("approx_top_k", _lower_exact_top_k)
    override("ragged_dot_general", _lower_ragged_dot)


def _lower_to_lapack(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    return private_jax.lower_as_on_cpu(primitive, ctx, operands, params)


# JAX's usual expansion of a primitive, for the composite to fall back on.
_expansion_p = Primitive("expansion")
_expansion_p.multiple_results = True
_expansion_p.def_abstract_eval(lambda *operands, of, count, **params: operands[:count])
mlir.register_lowering(
    _expansion_p,
    lambda ctx, *operands, of, count, **params: private_jax.default_lowering(of)(
        ctx, *operands, **params
    ),
)


def _lower_whole(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """For an elementwise primitive whose rule is far cheaper than JAX's expansion."""

    def expansion(*arrays: Array) -> list[Array]:
        return _expansion_p.bind(*arrays, of=primitive, count=len(ctx.avals_out), **params)

    composite = lax.composite(expansion, COMPOSITE_PREFIX + primitive.name)
    return mlir.lower_fun(lambda *arrays: composite(*jnp.broadcast_arrays(*arrays)))(ctx, *operands)


def _lower_counters(
    primitive: Primitive, ctx: Any, *, shape: tuple[Any, ...], **params: Any
) -> Any:
    """The high and the low word of each element's position. JAX would count in 64 bits."""
    is_small = all(isinstance(size, int) for size in shape) and math.prod(shape) < 2**32
    if not is_small or params.get("out_sharding") is not None:
        return private_jax.default_lowering(primitive)(ctx, shape=shape, **params)

    def words() -> list[Array]:
        high = low = jnp.zeros(shape, np.uint32)
        for axis, size in enumerate(shape):
            low = low * np.uint32(size) + lax.broadcasted_iota(np.uint32, shape, axis)
        return [high, low]

    return mlir.lower_fun(words)(ctx)


def _lower_without_mesh(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """JAX's loops for these fail its own type check inside `shard_map`, so leave the mesh out."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return private_jax.default_lowering(primitive)(ctx, *operands, **params)
    plain = [
        [jax.core.ShapedArray(x.shape, x.dtype) for x in side]
        for side in (ctx.avals_in, ctx.avals_out)
    ]
    return private_jax.default_lowering(primitive)(
        ctx.replace(avals_in=plain[0], avals_out=plain[1]), *operands, **params
    )


def _lower_ragged_dot(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """The mark promises that the groups of the masked product follow each other."""
    with set_xla_metadata(**{MARK: "ragged_dot"}):
        return private_jax.default_lowering(primitive)(ctx, *operands, **params)


def _lower_logistic(primitive: Primitive, ctx: Any, x: Any, **params: Any) -> Any:
    return [stablehlo.logistic(x)]


def _lower_exact_top_k(
    primitive: Primitive, ctx: Any, x: Any, *, reduction_dimension: int, is_max_k: bool, **_: Any
) -> Any:
    """The exact answer is as good as any approximate one, and is what the CPU gives."""

    def top_k(x: Array) -> list[Array]:
        lanes = jnp.moveaxis(x if is_max_k else -x, reduction_dimension, -1)
        values, indices = lax.top_k(lanes, ctx.avals_out[0].shape[reduction_dimension])
        results = values if is_max_k else -values, indices
        return [jnp.moveaxis(result, -1, reduction_dimension) for result in results]

    return mlir.lower_fun(top_k)(ctx, x)
