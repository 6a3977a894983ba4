"""Turns `lax.ragged_dot` into a grouped product.

JAX writes it as a dense product, with a copy of the rows for each group in which all other rows
are zeros. XLA's partitioner knows that form, so it stays until here. Our lowering only marks it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._npu.frontend.overrides import MARK
from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS, INT32
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.factors import (
    Axes,
    Factor,
    MismatchError,
    Placed,
    factors_of,
    look_back,
    new_axes,
    product_axes,
    rearrange,
    resolved,
    size_of,
)
from jax_aclnn._npu.passes.layers import is_rounded_to
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.matrices import LONGEST_ROW

MOST_GROUPS = 1024
_HIDDEN = "its groups or their rows are sharded in a way that hides them"


class _Spread(NamedTuple):
    """``where((starts <= row + offset) & (row + offset < ends), array, 0)``."""

    array: Placed
    starts: Placed
    ends: Placed
    row: Sequence[Factor]
    offset: Var | None


def group_ragged_dots(graph: Rewriter) -> None:
    for op in graph.operations("dot_general"):
        if op.attributes.get(MARK) == "ragged_dot" and all(x.type.size for x in op.operands):
            try:
                _group(graph, op)
            except MismatchError as reason:
                graph.miss("ragged_dot", f"it is dense, since {reason}")


def _operands(array: Placed, name: str) -> list[Placed]:
    if not (op := array.var.made_by(name)):
        raise MismatchError(_HIDDEN)
    return [look_back(Placed(var, array.axes if var.type.shape else [])) for var in op.operands]


def _read_spread(graph: Rewriter, side: Placed, group: Factor) -> _Spread:
    side = look_back(side)
    if gather := side.var.made_by("all_gather"):
        return _gather_spread(graph, gather, side.axes, group)
    mask, array, _ = _operands(side, "select")
    (starts, row), (_, ends) = (_operands(each, "compare") for each in _operands(mask, "and"))
    offset = None
    if not row.var.made_by("iota"):  # as on a device that has later rows
        row, first = sorted(_operands(row, "add"), key=lambda x: not x.var.made_by("iota"))
        offset = first.var
    if not (iota := row.var.made_by("iota")) or (offset and offset.type.size != 1):
        raise MismatchError(_HIDDEN)
    return _Spread(array, starts, ends, resolved(row.axes[iota["iota_dimension"]]), offset)


def _gather_spread(graph: Rewriter, gather: Operation, axes: Axes, group: Factor) -> _Spread:
    """The partitioner may gather all the copies, where one will do."""
    [shard], axis = gather.operands, gather["all_gather_dim"]
    if set(resolved([group])) & set(resolved(axes[axis])):
        raise MismatchError(_HIDDEN)
    local: Axes = [*axes[:axis], new_axes(shard.type.shape)[axis], *axes[axis + 1 :]]
    spread = _read_spread(graph, Placed(shard, local), group)
    if set(resolved(local[axis])) & set(factors_of(spread.ends.axes)):
        raise MismatchError(_HIDDEN)
    local, axes = (
        [[x for x in resolved(each) if x not in resolved([group])] for each in a]
        for a in (local, axes)
    )
    array = _gather_like(graph, gather, rearrange(graph, *spread.array, local), axis)
    spread = spread._replace(array=Placed(array, axes))
    if resolved(spread.row) != resolved(local[axis]):
        return spread
    offset = graph.reshape(spread.offset or graph.constant(np.zeros((), INT32)), (1,))
    [first] = graph.call(jnp.min, _gather_like(graph, gather, offset, 0))
    return spread._replace(row=axes[axis], offset=first)


def _gather_like(graph: Rewriter, gather: Operation, x: Var, axis: int) -> Var:
    shape = list(x.type.shape)
    shape[axis] *= gather.type.size // gather.operands[0].type.size
    attributes = {**gather.attributes, "all_gather_dim": axis}
    return graph.add(gather.name, [x], [x.type._replace(shape=tuple(shape))], **attributes)[0]


def _group(graph: Rewriter, op: Operation) -> None:
    sides = [Placed(var, new_axes(var.type.shape)) for var in op.operands]
    axes, contracted = product_axes(op, sides[0].axes, sides[1].axes)
    if not (group := sides[0].axes[0]):
        return  # One group is a plain product.
    left = _read_spread(graph, sides[0], *group)
    contracts_rows = set(resolved(group)).isdisjoint(resolved(contracted))
    right = _read_spread(graph, sides[1], *group).array if contracts_rows else look_back(sides[1])
    group, contracted = resolved(group), resolved(contracted)
    own, other, result = (factors_of(each) for each in (sides[0].axes, sides[1].axes, axes))
    batch = [x for x in own if x in factors_of(left.ends.axes) and x not in group]
    if not set(batch) <= set(result):
        raise MismatchError("it sums over an axis along which its groups differ")
    batch += [x for x in own if x in other and x in result and x not in batch + group]
    summed = [x for x in own if x in contracted and x not in group]
    free = [x for x in own if x not in batch + group + summed]
    rows, depth = (summed, free) if contracts_rows else (free, summed)
    columns = [x for x in other if x not in own]
    row = resolved(left.row)
    if not row or rows[: len(row)] != row or min(map(size_of, (depth, columns))) == 1:
        raise MismatchError("it is a product of vectors")
    if size_of(batch + group) > MOST_GROUPS or max(map(size_of, (depth, columns))) > LONGEST_ROW:
        raise MismatchError(f"the kernel takes {MOST_GROUPS:,} groups, {LONGEST_ROW:,} wide")
    dtypes = {left.array.var.type.dtype, right.var.type.dtype}
    if not {op.type.dtype, *(var.type.dtype for var in op.operands)} <= set(FLOATS):
        raise MismatchError("the kernel takes only floats")
    # The kernel's result has the dtype of its factors.
    dtype = dtypes.pop()
    dtype = dtype if not dtypes and is_rounded_to(graph, op.results[0], dtype) else FLOAT32

    def arranged(array: Placed, *wanted: list[Factor], dtype: np.dtype = dtype) -> Var:
        return rearrange(graph, graph.convert(array.var, dtype), array.axes, wanted)

    offset = graph.convert(left.offset or graph.constant(np.zeros((), INT32)), INT32)
    bounds = (arranged(each, batch, group, dtype=INT32) for each in (left.starts, left.ends))
    counts = {"length": size_of(row), "step": size_of(rows[len(row) :])}
    totals, is_inside = graph.call(_bounds, *bounds, graph.reshape(offset, ()), **counts)
    zero_outside = functools.partial(graph.call, _zero_outside, is_inside)
    x = arranged(left.array, batch + rows, depth)
    if contracts_rows:
        y, wanted = arranged(right, batch + rows, columns), [batch + group, depth, columns]
        # The kernel leaves out only the rows after the very last group.
        if batch or not _starts_at_zero(left.starts.var):
            [x], [y] = zero_outside(x), zero_outside(y)
    else:
        y, wanted = arranged(right, batch + group, depth, columns), [batch + rows, columns]
    types = [ArrayType(tuple(map(size_of, wanted)), dtype)]
    [product] = graph.add("grouped_dot", [x, y, totals], types, contracts_rows=contracts_rows)
    product = product if contracts_rows else zero_outside(product)[0]
    graph.replace(op.results[0], rearrange(graph, product, wanted, axes))


def _starts_at_zero(starts: Var) -> bool:
    op = starts.made_by("concatenate")
    first = op and op.operands[0]
    return bool(first and first.type.size and number_of(first) == 0)


def _bounds(starts: Array, ends: Array, offset: Array, length: int, step: int) -> tuple[Array, ...]:
    """Where each group ends among the rows of all batches, and which rows are in a group.

    The kernel checks nothing, so the totals rise and stay inside, whatever the sizes are.
    """
    dtype = "int32" if length * starts.size < 2**31 else "int64"
    starts, ends = (jnp.clip(x - offset, 0, length).astype(dtype) for x in (starts, ends))
    first = starts[:, :1]
    totals = jnp.minimum(first + jnp.maximum(ends - starts, 0).cumsum(1, dtype), length)
    rows = jnp.arange(length, dtype=dtype)
    is_inside = jnp.repeat(((first <= rows) & (rows < totals[:, -1:])).ravel(), step)
    earlier = length * np.arange(len(totals))[:, None]
    return ((totals.astype("int64") + earlier) * step).ravel(), is_inside


def _zero_outside(is_inside: Array, x: Array) -> Array:
    return jnp.where(is_inside[:, None], x, 0)
