"""Copying, for when a view will not do."""

import math

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import MAX_RANK
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.ir.program import ArrayType, Fetch, MakeUnique, Register, Shape, Share
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.builder import (
    allocate,
    compute,
    emit,
    launch,
    launch_into,
    memoized,
    slot_of,
)
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_to,
    constant,
    filling,
    merge_axes,
    reshaped_view,
    unbroadcast,
)


def retag(x: Value, dtype: np.dtype, part: int = 0) -> Value:
    """The same bits under another dtype. A narrower one takes a ``part``, of which 0 is lowest."""
    if dtype == x.dtype:
        return x
    x, parts = builder.off_register(x), x.dtype.itemsize // dtype.itemsize
    register = x.offset_register
    if register and parts > 1:
        register = compute("multiply", register, parts)
    strides = tuple(stride * parts for stride in x.strides)
    return Value(x.storage, dtype, x.shape, strides, x.offset * parts + part, register)


def as_movable(x: Value) -> Value:
    return retag(x, dtypes.movable(x.dtype))


def copy_into(target: Value, x: Value) -> None:
    """``target`` is a view of a new or a `writable` array."""
    if target.size == 0:
        return
    x = broadcast_to(x, target.shape)
    if x.dtype == dtypes.COMPLEX128:  # No integer is that wide.
        halves = (retag(each, dtypes.INT64) for each in (target, x))
        target, x = (each.view((*each.shape, 2), (*each.strides, 1)) for each in halves)
    target, x = as_movable(target), as_movable(x)
    if target.ndim > MAX_RANK:
        target, x = merge_axes([target, x])
    if target.ndim <= MAX_RANK:
        return launch_into(kernels.COPY, target, unbroadcast(x))
    # No kernel takes so many axes, so each element is moved by its position.
    elements = launch(
        kernels.INDEX_SELECT, _span(x), 0, _positions(x), out=ArrayType((x.size,), x.dtype)
    )
    launch_into(kernels.INDEX_COPY, _span(target), 0, _positions(target), elements)


def _span(x: Value) -> Value:
    """All of the storage from the first element of ``x`` to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    return x.view([length], [1])


def _positions(x: Value) -> Value:
    """Where each element lies in `_span`."""
    positions = constant(np.zeros(1, np.int64))
    for size, stride in zip(x.shape, x.strides, strict=True):
        column = positions.view([positions.size, 1], [1, 0])
        row = constant(np.arange(size) * stride)
        table = ArrayType((positions.size, size), dtypes.INT64)
        positions = launch(kernels.ADD, column, row, np.int64(1), out=table).view([table.size], [1])
    return positions


def copy(x: Value) -> Value:
    if x.type.is_on_host:  # It is whole, and only the executor can copy it.
        return writable(x)
    result = allocate(x.type)
    copy_into(result, x)
    return result


def is_whole(x: Value) -> bool:
    if isinstance(x.storage, Register) or x.offset or x.offset_register or not x.is_row_major:
        return False
    if isinstance(x.storage, bytes):
        return len(x.storage) == x.type.nbytes
    return builder.current().slot_bytes[x.storage] == x.type.nbytes


@memoized
def whole(x: Value) -> Value:
    """``x`` as a row-major array that fills its storage, as a result or a loop's carry must."""
    x = builder.off_register(x)
    if is_whole(x):
        return x
    if x.is_constant and (x.size <= MOST_FOLDED or unbroadcast(x).size == x.size):
        return filling(dtypes.as_stored(x.to_numpy()).tobytes(), x.type)
    return copy(x)


def dense(x: Value) -> Value:
    """Row-major, but it may be a part of its storage."""
    return x if x.is_row_major and not x.is_in_register else whole(x)


def reshape(x: Value, shape: Shape) -> Value:
    """One size may be -1."""
    if -1 in shape:
        shape = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
    return reshaped_view(x, shape) or filling(whole(x).storage, ArrayType(shape, x.dtype))


def alias(x: Value) -> Value:
    """The same memory in a slot of its own."""
    source, slot = slot_of(whole(x)), builder.current().new_slot(x.type.nbytes)
    emit(Share(slot, source))
    return filling(slot, x.type)


def writable(x: Value) -> Value:
    """An array with the elements of ``x`` that may be changed.

    It is the memory of ``x`` itself if, at run time, nothing else needs that.
    """
    if not is_whole(x):
        return copy(x)
    result, carried = alias(x), builder.current().loop_carried
    emit(MakeUnique(slot_of(result), builder.purpose(x.type)))
    if x.storage in carried:
        carried.add(slot_of(result))
    return result


def detach(part: Value, of: Value) -> Value:
    """Copy a slice of a loop's carry. As a view it could make each step copy the whole carry."""
    is_carried = of.storage in builder.current().loop_carried
    return whole(part) if is_carried and part.size < of.size else part


@memoized
def fetch(x: Value) -> Value:
    """One integer on the host. If the device has it, this waits."""
    if x.is_in_register or x.is_constant:
        return x
    state = builder.current()
    register, state.has_waited = state.new_register(), True
    emit(Fetch(register, slot_of(whole(x)), x.dtype, state.source))
    return builder.in_register(register, x.type)
