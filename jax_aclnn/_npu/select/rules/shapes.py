"""Constants, and the operations that only rearrange elements. Most are views."""

import math
from collections.abc import Sequence

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import MAX_RANK
from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.ir.dtypes import BFLOAT16, FLOAT16, FLOATS
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import as_movable, copy_into, detach, reshape, retag, whole
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.rows import arange
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_in_dim,
    broadcast_shapes,
    broadcast_to,
    constant,
    filling,
    memory_order,
    slice_axis,
    transpose,
    unbroadcast,
    untranspose,
)
from jax_aclnn._npu.select.windows import Window
from jax_aclnn._npu.target import cann_release

# Beyond this many, CANN splits in two steps, and before 9.0 joins in two.
MOST_PIECES = 32
# For up to this many bytes, that costs less than more launches.
MOST_COPIED_TWICE = 2**22


@rule("constant")
def _constant(op: Operation) -> Value:
    return constant(op["value"])


def iota(array_type: ArrayType, axis: int) -> Value:
    shape, dtype = array_type
    return broadcast_in_dim(convert(arange(shape[axis]), dtype), shape, [axis])


@rule("iota")
def _iota(op: Operation) -> Value:
    return iota(op.type, op["iota_dimension"])


@rule("broadcast_in_dim")
def _broadcast_in_dim(op: Operation, x: Value) -> Value:
    # To the shape (), it may stand in a body that is being run on whole arrays.
    return broadcast_in_dim(x, op.type.shape, op["broadcast_dimensions"]) if op.type.shape else x


@rule("reshape")
def _reshape(op: Operation, x: Value) -> Value:
    return reshape(x, op.type.shape)


@rule("transpose")
def _transpose(op: Operation, x: Value) -> Value:
    return transpose(x, op["permutation"])


@rule("slice")
def _slice(op: Operation, x: Value) -> Value:
    part, bounds = x, zip(op["start_indices"], op["limit_indices"], op["strides"], strict=True)
    for axis, (start, stop, step) in enumerate(bounds):
        part = slice_axis(part, axis, start, stop, step)
    return detach(part, x)


@rule("concatenate")
def _concatenate(op: Operation, *pieces: Value) -> Value:
    return concatenate(pieces, op["dimension"])


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    pieces = [piece for piece in pieces if piece.size]
    first, length = pieces[0], sum(piece.shape[axis] for piece in pieces)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    if len(pieces) == 1:
        return first
    if math.prod(shape) <= MOST_FOLDED and all(piece.is_constant for piece in pieces):
        return constant(np.concatenate([piece.to_numpy() for piece in pieces], axis))
    if first.ndim > MAX_RANK:
        matrices = [reshape(piece, (math.prod(shape[:axis]), -1)) for piece in pieces]
        return reshape(concatenate(matrices, 1), shape)
    order = memory_order(first)
    if order != sorted(order) and all(memory_order(piece) == order for piece in pieces):
        joined = concatenate([transpose(piece, order) for piece in pieces], order.index(axis))
        return untranspose(joined, order)
    moved = tuple(map(as_movable, pieces))
    is_large = (
        len(moved) > MOST_PIECES and math.prod(shape) * first.dtype.itemsize > MOST_COPIED_TWICE
    )
    if is_large and math.prod(shape[:axis]) == 1 and cann_release() < (9, 0):
        return retag(_join_in_place(moved, axis, shape), first.dtype)
    joined = builder.launch(kernels.CONCATENATE, moved, axis, out=ArrayType(shape, moved[0].dtype))
    return retag(joined, first.dtype)


@rule("complex")
def _complex(op: Operation, *parts: Value) -> Value:
    shape = broadcast_shapes(*(part.shape for part in parts))
    columns = (broadcast_to(part, shape) for part in parts)
    pairs = whole(concatenate([reshape(x, (x.size, 1)) for x in columns], 1))
    return filling(pairs.storage, ArrayType(shape, op.type.dtype))


def _join_in_place(pieces: Sequence[Value], axis: int, shape: Shape) -> Value:
    joined, start = builder.allocate(ArrayType(shape, pieces[0].dtype)), 0
    for first in range(0, len(pieces), MOST_PIECES):
        some = tuple(pieces[first : first + MOST_PIECES])
        stop = start + sum(piece.shape[axis] for piece in some)
        builder.launch_into(kernels.CONCATENATE, some, axis, slice_axis(joined, axis, start, stop))
        start = stop
    return joined


@rule("split")
def _split(op: Operation, x: Value) -> list[Value]:
    """Each piece of a vector gets memory of its own, as a result needs."""
    moved, start = as_movable(x), 0
    pieces = tuple(builder.allocate(var.type._replace(dtype=moved.dtype)) for var in op.results)
    step = MOST_PIECES if x.type.nbytes > MOST_COPIED_TWICE else len(pieces)
    for first in range(0, len(pieces), step):
        some = pieces[first : first + step]
        sizes = tuple(piece.size for piece in some)
        builder.launch_into(
            kernels.SPLIT, slice_axis(moved, 0, start, start + sum(sizes)), sizes, 0, some
        )
        start += sum(sizes)
    return [retag(piece, x.dtype) for piece in pieces]


@rule("first_element")
def _first_element(op: Operation, x: Value) -> Value:
    return x.view((), ())


@rule("pad")
def _pad(op: Operation, x: Value, padding: Value) -> Value:
    return pad(x, padding, op.type.shape, op["edge_padding_low"], op["interior_padding"])


def pad(
    x: Value, padding: Value, shape: Sequence[int], lows: Sequence[int], gaps: Sequence[int]
) -> Value:
    """Element ``i`` of each axis goes to ``low + i * (gap + 1)``, if that is inside ``shape``."""
    places = []
    for axis, (size, low, gap) in enumerate(zip(shape, lows, gaps, strict=True)):
        step = gap + 1
        first, stop = max(0, -(low // step)), max(0, -((low - size) // step))
        x = slice_axis(x, axis, first, stop)
        places.append((low + first * step, step))
    if x.shape == tuple(shape):
        return x
    if x.size == 0:
        return broadcast_to(padding, tuple(shape))
    is_number = padding.number is not None and x.dtype in FLOATS and x.ndim <= MAX_RANK
    if is_number and all(step == 1 for _, step in places):
        return _pad_edges(x, padding.number, shape, [start for start, _ in places])
    result = inside = builder.allocate(ArrayType(tuple(shape), x.dtype))
    for axis, (start, step) in enumerate(places):
        inside = slice_axis(inside, axis, start, start + x.shape[axis] * step, step)
    copy_into(result, padding)
    copy_into(inside, x)
    return result


def _pad_edges(x: Value, number: float, shape: Sequence[int], lows: Sequence[int]) -> Value:
    order = memory_order(x)
    ends = [(lows[axis], shape[axis] - lows[axis] - x.shape[axis]) for axis in reversed(order)]
    out = ArrayType(tuple(shape[axis] for axis in order), x.dtype)
    inputs = transpose(x, order), sum(ends, ()), np.float32(number)
    return untranspose(builder.launch(kernels.PAD, *inputs, out=out), order)


def pad_for_windows(x: Value, padding: Value, windows: Sequence[Window]) -> Value:
    """The windows are those of the last axes."""
    windows = [*[Window()] * (x.ndim - len(windows)), *windows]
    shape = list(map(Window.padded_length, windows, x.shape))
    return pad(x, padding, shape, [w.low for w in windows], [w.base_dilation - 1 for w in windows])


@rule("reverse")
def _reverse(op: Operation, x: Value) -> Value:
    return reverse(x, op["dimensions"])


def reverse(x: Value, axes: Sequence[int]) -> Value:
    """CANN has no negative strides."""
    shape, dtype, x = x.shape, x.dtype, unbroadcast(x)
    axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    if x.is_constant:
        x = constant(np.flip(x.to_numpy(), axes))
    elif x.ndim > MAX_RANK:
        for axis in axes:
            lanes = reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
            x = reshape(reverse(lanes, [1]), x.shape)
    elif axes:
        # The kernel leaves bfloat16 to the AI CPU.
        x = retag(x, FLOAT16) if dtype == BFLOAT16 else as_movable(x)
        x = retag(builder.launch(kernels.FLIP, x, axes, out=x.type), dtype)
    return broadcast_to(x, shape)
