"""Gathers, and slices whose start is computed. A start outside the array is clamped.

The attribute ``inside`` lists the axes whose starts a pass has clamped already.
"""

from collections.abc import Mapping, Sequence

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy_into, detach, reshape, writable
from jax_aclnn._npu.select.rules.arithmetic import less, select
from jax_aclnn._npu.select.rules.rows import arange, as_rows, clamp_start, read_windows, write_rows
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_in_dim,
    full,
    move_axes_last,
    slice_axis,
    untranspose,
)

# The longest table of constants that the host reads, at two steps for each entry.
MOST_LOOKED_UP = 64


def split_indices(
    indices: Value, vector_axis: int, indexed_axes: Sequence[int], batching_axes: Mapping[int, int]
) -> tuple[Shape, dict[int, Value], dict[int, Value]]:
    """The shape of the batch of windows, and their starts along the indexed and the batching axes.

    ``batching_axes`` maps an axis of the operand to the axis of ``indices`` that runs with it.
    """
    if vector_axis == indices.ndim:
        indices = reshape(indices, (*indices.shape, 1))
    vectors = move_axes_last(indices, [vector_axis])
    batch = vectors.shape[:-1]
    indexed = {
        axis: reshape(slice_axis(vectors, len(batch), i, i + 1), batch)
        for i, axis in enumerate(indexed_axes)
    }
    batching = {
        axis: broadcast_in_dim(arange(indices.shape[own]), batch, [own - (own > vector_axis)])
        for axis, own in batching_axes.items()
    }
    return batch, indexed, batching


@rule("gather")
def _gather(op: Operation, x: Value, indices: Value) -> Value:
    numbers, window = op["dimension_numbers"], op["slice_sizes"]
    if x.size == 0:  # there is nothing to read, so any result will do
        return full(op.type.shape, 0, x.dtype)
    pairs = zip(
        numbers["operand_batching_dims"], numbers["start_indices_batching_dims"], strict=True
    )
    batch, indexed, batching = split_indices(
        indices, numbers["index_vector_dim"], numbers["start_index_map"], dict(pairs)
    )
    starts = {
        axis: start if axis in inside_of(op) else clamp_start(start, x.shape[axis] - window[axis])
        for axis, start in indexed.items()
        if window[axis] < x.shape[axis]
    }
    windows = read_windows(x, window, starts | batching, batch)
    # The result has the same axes, less the collapsed ones, in another order.
    order = [axis for axis in range(len(op.type.shape)) if axis not in numbers["offset_dims"]]
    order += numbers["offset_dims"]
    windows = reshape(windows, tuple(op.type.shape[axis] for axis in order))
    return untranspose(windows, order)


def inside_of(op: Operation) -> Shape:
    return op.attributes.get("inside", ())


def narrow(
    x: Value, window: Shape, starts: Sequence[Value], inside: Shape = ()
) -> tuple[Value, dict[int, Value]]:
    """Slice the axes whose start the host knows. Returns the view, and the other starts."""
    on_device = {}
    for axis, (size, start) in enumerate(zip(window, starts, strict=True)):
        start = start if axis in inside else clamp_start(start, x.shape[axis] - size)
        if start.is_constant:
            x = slice_axis(x, axis, start.number, start.number + size)
        elif start.is_in_register and not x.is_in_register:
            elements = builder.compute("multiply", builder.host_operand(start), x.strides[axis])
            x = builder.advance(slice_axis(x, axis, 0, size), elements)
        elif x.strides[axis] == 0:  # all slices of a broadcast axis are the same
            x = slice_axis(x, axis, 0, size)
        else:
            on_device[axis] = reshape(start, (1,))
    return x, on_device


def _look_up(table: Value, index: Value) -> Value:
    """On the host. That is how each device learns where its shard starts."""
    result = slice_axis(table, 0, 0, 1)
    for i in range(1, table.size):
        result = select(less(index, i), result, slice_axis(table, 0, i, i + 1))
    return result


@rule("dynamic_slice")
def _dynamic_slice(op: Operation, x: Value, *starts: Value) -> Value:
    is_table = x.is_constant and x.ndim == op.type.size == 1 and x.size <= MOST_LOOKED_UP
    if is_table and starts[0].is_in_register and dtypes.fits_register(x.dtype):
        return _look_up(x, starts[0])
    part, on_device = narrow(x, op.type.shape, starts, inside_of(op))
    return read_windows(part, op.type.shape, on_device, ()) if on_device else detach(part, x)


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Operation, x: Value, update: Value, *starts: Value) -> Value:
    return update_slice(x, update, starts, inside_of(op))


def update_slice(x: Value, update: Value, starts: Sequence[Value], inside: Shape = ()) -> Value:
    if update.size in (0, x.size):
        return update if update.size else x
    result = writable(x)
    part, on_device = narrow(result, update.shape, starts, inside)
    if on_device:
        table, index = as_rows(part, update.shape, on_device, 1)
        write_rows(table, reshape(index, (-1,)), reshape(update, (index.size, -1)))
    else:
        copy_into(part, update)
    return result
