"""Attention of one position to a cache, by the kernel that reads the cache once.

The queries that share a key and a mask all count as heads of that one position.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.passes.attention.formulas import Attention
from jax_aclnn._npu.passes.attention.inputs import Input
from jax_aclnn._npu.passes.attention.roles import Roles, arranged
from jax_aclnn._npu.passes.factors import (
    Factor,
    Placed,
    factors_of,
    look_back,
    rearrange,
    resolved,
    size_of,
)
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_BATCH, _MOST_HEADS, _MOST_GROUP, _LARGEST_HEAD = 65_536, 256, 64, 512
# For any other size of a head, CANN pads a copy of the cache.
_HEAD_BYTES = 32


def replace(
    graph: Rewriter,
    found: Attention,
    roles: Roles,
    visible: Sequence[tuple[Var, Input]],
    empty_rows: str,
    dtype: np.dtype,
) -> bool:
    """Whether the kernel takes it. ``visible`` has what stands for the root of each mask."""
    (query, key), value = found.sides, found.value
    assert value
    head, value_size = resolved(found.head), found.value_size(value)
    group, size = roles.group + roles.queries, size_of(head)
    masked = {factor for _, mask in visible for factor in resolved(mask.varying)}
    if not (
        dtype != FLOAT32
        and not (found.bias or found.multipliers)
        and masked <= {*roles.batch, *roles.keys}
        and size == size_of(value_size) <= _LARGEST_HEAD
        and size * dtype.itemsize % _HEAD_BYTES == 0
        and size_of(roles.batch) <= _MOST_BATCH
        and size_of(group) <= _MOST_GROUP
        and size_of(roles.key_heads + group) <= _MOST_HEADS
    ):
        return False

    rows = [roles.batch, [], roles.key_heads + group]
    queries = arranged(graph, query.root, [*rows, head], dtype)
    axes = roles.of_keys(head), roles.of_keys(value_size)
    by_token = [roles.batch, roles.key_heads, roles.keys]
    parts = [_dequantised(each.root, factors_of(by_token)) for each in (key, value)]
    scales: tuple[Placed, ...]
    if parts[0] and parts[1] and size % _HEAD_BYTES == 0:
        caches, scales = zip(parts[0], parts[1], strict=True)
    else:
        caches, scales = (key.root, value.root), ()
    operands = [
        arranged(graph, cache, wanted, cache.var.type.dtype if scales else dtype)
        for cache, wanted in zip(caches, axes, strict=True)
    ]
    operands += [arranged(graph, scale, by_token, FLOAT32) for scale in scales]
    if visible:
        wanted = [roles.batch, [], [], roles.keys]
        masks = (rearrange(graph, var, mask.root.axes, wanted) for var, mask in visible)
        queries, hidden, is_empty = graph.call(_without_empty_rows, queries, *masks)
        operands.append(hidden)
    [result] = graph.add(
        "cached_attention", [queries, *operands], [queries.type], scale=found.scale
    )
    if visible and empty_rows != "mean":
        [result] = graph.call(_fill_rows, is_empty, result, is_nan=empty_rows == "nan")
    for _, placed, _ in found.outputs:
        graph.replace(placed.var, rearrange(graph, result, [*rows, value_size], placed.axes))
    return True


def _dequantised(cache: Placed, by_token: Sequence[Factor]) -> tuple[Placed, Placed] | None:
    """The int8 array and its scale, if that is the same for all elements of a head."""
    op = cache.var.made_by("multiply")
    sides = [look_back(Placed(var, cache.axes)) for var in op.operands] if op else []
    for widened, scale in zip(sides, sides[::-1], strict=True):
        cast = widened.var.made_by("convert")
        if (
            cast
            and cast.operands[0].type.dtype == np.int8
            and set(factors_of(scale.axes)) <= set(by_token)
        ):
            return look_back(Placed(cast.operands[0], widened.axes)), scale
    return None


def _without_empty_rows(query: Array, *visible: Array) -> tuple[Array, Array, Array]:
    """A query of zeros that sees every key gets the mean of the values, with no pass over them."""
    shown = functools.reduce(jnp.logical_and, visible)
    sees_a_key = shown.any(-1, keepdims=True)
    return jnp.where(sees_a_key, query, 0), ~shown & sees_a_key, ~sees_a_key


def _fill_rows(is_empty: Array, result: Array, is_nan: bool) -> Array:
    return jnp.where(is_empty, jnp.nan if is_nan else 0, result)
