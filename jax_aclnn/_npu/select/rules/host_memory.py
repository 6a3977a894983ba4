"""Transfers between the device and pinned host memory. Each moves neighbouring bytes."""

from collections.abc import Sequence

from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType, Register, Transfer
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.builder import compute, slot_of
from jax_aclnn._npu.select.copies import copy_into, fetch, reshape, whole, writable
from jax_aclnn._npu.select.loops import counted_loop
from jax_aclnn._npu.select.rules.rows import clamp_start
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, broadcast_to, filling, row_major_strides

# CANN's queued copies want both addresses to be multiples of this.
_ALIGNMENT = 64
# An array of one repeated element goes to the host in pieces of this many.
FILLED_AT_ONCE = 2**22


def _transfer(host: Value, offset: Register | int, device: Value, to_host: bool) -> None:
    state = builder.current()
    slots = slot_of(host), slot_of(device)
    builder.emit(Transfer(*slots, offset, device.type.nbytes, to_host, state.source))


def _position(op: Operation, starts: Sequence[Value], width: int) -> tuple[Register | int, bool]:
    """In bytes, and whether that is sure to be aligned. The host must know it."""
    fixed, moving, is_aligned = op["offset"] * width, None, True
    for start, (most, stride) in zip(starts, op["steps"], strict=True):
        index = builder.host_operand(fetch(clamp_start(start, most)))
        if isinstance(index, Register):
            moving = compute("add", moving or 0, compute("multiply", index, stride * width))
            is_aligned &= stride * width % _ALIGNMENT == 0
        else:
            fixed += index * stride * width
    position = compute("add", moving, fixed) if moving else fixed
    return position, is_aligned and fixed % _ALIGNMENT == 0


def _load_around(
    host: Value, position: Register | int, wanted: ArrayType
) -> tuple[Register, Value, Value]:
    """The aligned position before it, all from there on, and the wanted view of that."""
    shape, width = wanted.shape, wanted.dtype.itemsize
    around = builder.allocate(wanted._replace(shape=(wanted.size + _ALIGNMENT // width,)))
    _transfer(host, first := compute("and", position, -_ALIGNMENT), around, to_host=False)
    skipped = compute("divide", compute("subtract", position, first), width)
    return first, around, builder.advance(around.view(shape, row_major_strides(shape)), skipped)


@rule("load_from_host")
def _load(op: Operation, host: Value, *starts: Value) -> Value:
    position, is_aligned = _position(op, starts, host.dtype.itemsize)
    if not is_aligned:
        return _load_around(host, position, op.type)[2]
    _transfer(host, position, result := builder.allocate(op.type), to_host=False)
    return result


@rule("store_on_host")
def _store(op: Operation, host: Value, x: Value, *starts: Value) -> Value:
    if not x.size:
        return host
    position, is_aligned = _position(op, starts, host.dtype.itemsize)
    x, result = whole(x), writable(host)
    if not is_aligned:
        position, around, part = _load_around(result, position, x.type)
        copy_into(part, x)
        x = around
    _transfer(result, position, x, to_host=True)
    return result


@rule("to_host")
def _to_host(op: Operation, x: Value) -> Value:
    if any(x.strides) or x.size <= FILLED_AT_ONCE:
        x = whole(x)
        _transfer(result := builder.allocate(op.type), 0, x, to_host=True)
        return result
    piece = whole(broadcast_to(reshape(x.view((), ()), (1,)), (FILLED_AT_ONCE,)))
    result = builder.allocate(op.type)

    def fill(i: Register) -> None:
        _transfer(result, compute("multiply", i, piece.type.nbytes), piece, to_host=True)

    counted_loop(-(-x.size // FILLED_AT_ONCE), fill)
    return result


@rule("allocate_on_host")
def _allocate_on_host(op: Operation) -> Value:
    return builder.allocate(op.type)


@rule("reshape_on_host")
def _reshape_on_host(op: Operation, host: Value) -> Value:
    return filling(host.storage, op.type)
