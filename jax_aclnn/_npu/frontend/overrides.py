"""Lowerings of JAX's own primitives for ``npu``, where the default is poor or missing."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_aclnn._core.lowering import standard_promotion
from jax_aclnn._npu.frontend import python_callbacks
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.attributes import read_attribute
from jax_aclnn._npu.plugin import private_jax

# A composite with this prefix stays whole, and the compiler has a rule under the rest of its name.
COMPOSITE_PREFIX = "jax_aclnn."

# The frontend attribute with which we mark the operations of a primitive's usual expansion.
MARK = "jax_aclnn"

# What `ragged_all_to_all` is called here. Its configuration is the groups of devices, as JSON.
RAGGED_EXCHANGE = "jax_aclnn_ragged_all_to_all"

# These become LAPACK's custom calls, as on the CPU, and so host operations.
_FACTORISATIONS = (
    "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "schur", "svd",
    "tridiagonal",
)  # fmt: skip


@functools.cache
def install() -> None:
    private_jax.allow_donation("npu")
    override = functools.partial(private_jax.set_lowering, "npu")
    for name in _FACTORISATIONS:
        override(name, _lower_to_lapack)
    for name in python_callbacks.USERS_CALLBACKS:
        override(name, python_callbacks.lower)
    for name in ("erfc", "erf_inv", "threefry2x32"):
        override(name, _lower_whole)
    override("iota_2x32_shape", _lower_counters)
    override("lu", _lower_lu)
    override("lu_pivots_to_permutation", _lower_pivots)
    override("logistic", _lower_logistic)
    override("approx_top_k", _lower_exact_top_k)
    override("ragged_dot_general", _lower_ragged_dot)
    override("ragged_all_to_all", _lower_ragged_exchange)
    override("device_put", private_jax.lower_as_on_tpu)  # which marks each change of memory
    private_jax.set_missing_lowerings("npu", _missing_lowering)


def _missing_lowering(primitive: Primitive, only_cpu_has_one: bool) -> Any:
    if primitive.name == "pallas_call":
        return _lower_pallas_call
    return python_callbacks.lower if only_cpu_has_one else None


def _lower_pallas_call(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    if not params["interpret"]:
        raise NotImplementedError(
            "The npu platform cannot compile a Pallas kernel. Pass interpret=True to pallas_call, "
            "which runs it as plain JAX, or choose the library's implementation without Pallas."
        )
    return private_jax.default_lowering(primitive)(ctx, *operands, **params)


def _lower_to_lapack(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    return private_jax.lower_as_on_cpu(primitive, ctx, operands, params)


# JAX's usual expansion of a primitive, for the composite to fall back on.
_expansion_p = Primitive("expansion")
_expansion_p.multiple_results = True
_expansion_p.def_abstract_eval(lambda *operands, of, results, **params: results)
mlir.register_lowering(
    _expansion_p,
    lambda ctx, *operands, of, results, **params: _lower_without_mesh(of, ctx, *operands, **params),
)


def _lower_function(function: Callable[..., list[Array]], ctx: Any, *operands: Any) -> Any:
    with standard_promotion():
        return mlir.lower_fun(function)(ctx, *operands)


def _lower_whole(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """For a primitive whose rule is far cheaper than JAX's expansion."""

    def expansion(*arrays: Array) -> list[Array]:
        return _expansion_p.bind(*arrays, of=primitive, results=tuple(ctx.avals_out), **params)

    composite = lax.composite(expansion, COMPOSITE_PREFIX + primitive.name)
    return _lower_function(
        lambda *arrays: composite(*jnp.broadcast_arrays(*arrays)), ctx, *operands
    )


def _lower_lu(primitive: Primitive, ctx: Any, a: Any) -> Any:
    [(shape, dtype)] = ((x.shape, x.dtype) for x in ctx.avals_in)
    if dtype in (dtypes.FLOAT64, dtypes.COMPLEX128):
        return _lower_to_lapack(primitive, ctx, a)
    has_rule = dtype in dtypes.FLOATS and all(isinstance(size, int) and size for size in shape)
    # The rule numbers the rows in float32.
    lower = _lower_whole if has_rule and shape[-2] <= 2**24 else _lower_without_mesh
    return lower(primitive, ctx, a)


def _lower_pivots(primitive: Primitive, ctx: Any, pivots: Any, *, permutation_size: Any) -> Any:
    """Each swap is a permutation. Composing neighbours takes few rounds, and no loop."""
    shape = ctx.avals_in[0].shape
    if not all(isinstance(size, int) and size for size in (*shape, permutation_size)):
        return _lower_without_mesh(primitive, ctx, pivots, permutation_size=permutation_size)

    def compose(pivots: Array) -> list[Array]:
        rows = jnp.arange(permutation_size, dtype=pivots.dtype)
        steps, others = rows[: shape[-1], None], pivots[..., None]
        orders = jnp.where(rows == steps, others, jnp.where(rows == others, steps, rows))
        while (count := orders.shape[-2]) > 1:
            first, second = orders[..., : count - 1 : 2, :], orders[..., 1::2, :]
            paired = jnp.take_along_axis(first, second, -1, mode="clip")
            orders = jnp.concatenate([paired, orders[..., count - count % 2 :, :]], -2)
        return [orders[..., 0, :]]

    return _lower_function(compose, ctx, pivots)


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

    return _lower_function(words, ctx)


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


def _lower_ragged_exchange(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    """Under its own name, XLA's partitioner would make an operation of it that StableHLO lacks."""
    [result] = private_jax.default_lowering(primitive)(ctx, *operands, **params)
    attributes = result.owner.attributes
    groups = read_attribute(attributes["backend_config"])["replica_groups"]
    attributes["call_target_name"] = ir.StringAttr.get(RAGGED_EXCHANGE)
    attributes["backend_config"] = ir.StringAttr.get(json.dumps(groups.tolist()))
    del attributes["api_version"]
    return [result]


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

    return _lower_function(top_k, ctx, x)
