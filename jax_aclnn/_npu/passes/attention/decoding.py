"""Attention of one position to a cache, by the kernel that reads the cache once.

The queries that share a key and a mask all count as heads of that one position.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._npu.ir.dtypes import FLOAT32, INT8
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.passes.attention.formulas import Attention
from jax_aclnn._npu.passes.attention.inputs import Input
from jax_aclnn._npu.passes.attention.replacement import scale_empty_rows
from jax_aclnn._npu.passes.attention.roles import Roles, arranged
from jax_aclnn._npu.passes.factors import Factor, Placed, factors_of, rearrange, resolved, size_of
from jax_aclnn._npu.passes.narrowing import quantised
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_BATCH, _MOST_HEADS, _MOST_GROUP, _LARGEST_HEAD = 65_536, 256, 64, 512
# For any other size of a head, CANN pads a copy of the cache.
_HEAD_BYTES = 32
# A tiling may count the padding of a shorter last block among the keys of a wholly hidden row.
KEY_BLOCK = 64

# For each mask, what stands for its root, and is true where a key is shown.
Visible = Sequence[tuple[Var, Input]]


def kernel_takes(found: Attention, roles: Roles, visible: Visible, dtype: np.dtype) -> bool:
    assert found.value
    group, size = roles.group + roles.queries, size_of(found.head)
    masked = {factor for _, mask in visible for factor in resolved(mask.varying)}
    return (
        dtype != FLOAT32
        and not (found.bias or found.multipliers)
        and masked <= {*roles.batch, *roles.keys}
        and size == size_of(found.value_size(found.value)) <= _LARGEST_HEAD
        and size * dtype.itemsize % _HEAD_BYTES == 0
        and size_of(roles.batch) <= _MOST_BATCH
        and size_of(group) <= _MOST_GROUP
        and size_of(roles.key_heads + group) <= _MOST_HEADS
    )


def replace(
    graph: Rewriter,
    found: Attention,
    roles: Roles,
    visible: Visible,
    empty_rows: str,
    dtype: np.dtype,
) -> None:
    (query, key), value = found.sides, found.value
    assert value
    head, value_size = resolved(found.head), found.value_size(value)
    rows = [roles.batch, [], roles.key_heads + roles.group + roles.queries]
    axes = roles.of_keys(head), roles.of_keys(value_size)
    by_token = [roles.batch, roles.key_heads, roles.keys]

    parts = [_as_int8(each.root, factors_of(by_token)) for each in (key, value)]
    scales: tuple[Placed, ...]
    if parts[0] and parts[1] and size_of(head) % _HEAD_BYTES == 0:
        caches, scales = zip(parts[0], parts[1], strict=True)
    else:
        caches, scales = (key.root, value.root), ()
    operands = [arranged(graph, query.root, [*rows, head], dtype)]
    operands += [
        arranged(graph, cache, wanted, INT8 if scales else dtype)
        for cache, wanted in zip(caches, axes, strict=True)
    ]
    operands += [arranged(graph, scale, by_token, FLOAT32) for scale in scales]
    if visible:
        wanted = [roles.batch, [], [], roles.keys]
        masks = (rearrange(graph, var, mask.root.axes, wanted) for var, mask in visible)
        hidden, is_empty = graph.call(_hidden_keys, *masks)
        operands.append(hidden)
    [result] = graph.add("cached_attention", operands, [operands[0].type], scale=found.scale)

    # The kernel gives a query that sees no key the mean of the values, or a fraction of that.
    if visible and empty_rows != "mean":
        [result] = graph.call(scale_empty_rows, is_empty, result, empty_rows=empty_rows)
    elif visible and size_of(roles.keys) % KEY_BLOCK:
        values = arranged(graph, value.root, axes[1], dtype)
        [result] = graph.call(_average_in_empty_rows, is_empty, result, values)
    for _, placed, _ in found.outputs:
        graph.replace(placed.var, rearrange(graph, result, [*rows, value_size], placed.axes))


def _as_int8(cache: Placed, by_token: Sequence[Factor]) -> tuple[Placed, Placed] | None:
    """The integers and their scale, if that is the same for all elements of a head."""
    integers, scale = quantised(cache) or (None, None)
    if integers and scale and set(factors_of(scale.axes)) <= set(by_token):
        return integers, scale
    return None


def _hidden_keys(*visible: Array) -> tuple[Array, Array]:
    """And the rows in which all are."""
    shown = functools.reduce(jnp.logical_and, visible)
    return ~shown, ~shown.any(-1, keepdims=True)


def _average_in_empty_rows(is_empty: Array, result: Array, values: Array) -> Array:
    (batch, _, key_heads, size), shape = values.shape, result.shape
    means = values.mean(1, jnp.float32).astype(result.dtype)[:, :, None]
    return jnp.where(is_empty, means, result.reshape(batch, key_heads, -1, size)).reshape(shape)
