"""What the plugin calls Python for: to compile or restore a program, and to run host operations.

See ``lowering/pjrt/exports.h`` for the other side.
"""

import atexit
import ctypes
import dataclasses
import functools
import itertools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn._native import library
from jax_aclnn._npu.codegen.settings import target_for
from jax_aclnn._npu.compiler import compile_stablehlo
from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import Placement, partition, place
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import ArrayType, ForeignCall, walk
from jax_aclnn._npu.plugin import job, private_jax
from jax_aclnn._npu.plugin.analyses import analyse
from jax_aclnn._npu.plugin.conditions import conditions, may_replay
from jax_aclnn._npu.plugin.serialize import serialize, serialize_for_process
from jax_aclnn._npu.plugin.stored import Notes, seal, unseal
from jax_aclnn._npu.select import host
from jax_aclnn._npu.select.targets import FFI_HANDLERS
from jax_aclnn._npu.target import planning_for

_CALLS_PYTHON = "This program calls back into Python, so no other process could load it."

# PJRT's codes.
_OK, _CANCELLED, _INVALID_ARGUMENT, _UNIMPLEMENTED, _INTERNAL = 0, 1, 3, 12, 13

_POINTER, _SIZE, _INT64 = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64

# The host operations of each program that JAX still holds, by the program's number.
_host_operations: dict[int, list[tuple[host.Trip, Callable[..., Sequence[np.ndarray]]]]] = {}
_program_numbers = itertools.count(1)


@functools.cache
def connect() -> None:
    plugin = library.load("handler")
    version = (_INT64 * 3)(*map(int, stablehlo.get_current_version().split(".")))
    # An older jaxlib knows only another way to copy between processes, which the plugin lacks.
    ships_arrays = jax.__version_info__ >= (0, 10)
    plugin.jax_aclnn_npu_connect(_on_load, _on_run_on_host, version, ctypes.c_bool(ships_arrays))
    plugin.jax_aclnn_npu_take_dropped_program.restype = _INT64
    atexit.register(plugin.jax_aclnn_npu_shut_down)


def _answer(reply: int, work: Callable[[], bytes]) -> None:
    """No exception can cross into C, so each becomes a code and a message."""
    try:
        code, data = _OK, work()
    except KeyboardInterrupt:
        code, data = _CANCELLED, b"The call was interrupted."
    except BaseException as error:
        if isinstance(error, UnimplementedError | ValueError | Warning):
            is_unimplemented = isinstance(error, UnimplementedError)
            code, message = _UNIMPLEMENTED if is_unimplemented else _INVALID_ARGUMENT, str(error)
        else:
            code, message = _INTERNAL, traceback.format_exc()
        data = message.encode(errors="replace")
    library.load("handler").jax_aclnn_npu_reply(_POINTER(reply), code, data, _SIZE(len(data)))


def _bytes_at(address: int | None, size: int) -> bytes:
    return bytes((ctypes.c_char * size).from_address(address)) if address else b""


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER)
def _on_load(
    runtime: bytes,
    is_stored: bool,
    code: int,
    code_size: int,
    options: int,
    options_size: int,
    reply: int,
) -> None:
    def load() -> bytes:
        while dropped := library.load("handler").jax_aclnn_npu_take_dropped_program():
            del _host_operations[dropped]
        host.policy()
        given = runtime.decode(), _bytes_at(code, code_size), _bytes_at(options, options_size)
        with planning_for(given[0]):
            return _restore(*given) if is_stored else _compile(*given)

    _answer(reply, load)


def _compile(runtime: str, artifact: bytes, options: bytes) -> bytes:
    private_jax.allow_persistent_cache("npu")  # again, since JAX's reset_cache forgets it
    is_replay_on, now = may_replay(), conditions(runtime)
    private_jax.check_compiler_options(options)
    placement = partition(artifact, options)
    target, counts = target_for(runtime), (placement.replicas, placement.partitions)
    program = compile_stablehlo(
        placement.artifact, target, *counts, job.own_device(placement.devices)
    )
    target.warn()
    if not is_replay_on:
        program = dataclasses.replace(program, may_replay=False)
    targets = [each.target for each, _ in walk(program.body) if isinstance(each, ForeignCall)]
    notes = Notes(now, options.hex(), host.trips_of(program), targets, program.double_precision)
    compiled = serialize(program, len(placement.devices), analyse(program, placement))
    return _link(notes, placement) + seal(notes, compiled)


def _restore(runtime: str, stored: bytes, options: bytes) -> bytes:
    notes = unseal(stored, runtime)
    before = place(bytes.fromhex(notes.options))
    placement = place(options) if options else before
    if (placement.replicas, placement.partitions) != (before.replicas, before.partitions):
        raise ValueError(
            f"This stored program is for {before.replicas} replicas of {before.partitions} "
            f"partitions, not {placement.replicas} of {placement.partitions}."
        )
    if missing := sorted(set(notes.ffi_targets) - FFI_HANDLERS.keys()):
        raise ValueError(f"This stored program needs an FFI handler for {missing[0]} on npu.")
    target_for(runtime).warn()
    return _link(notes, placement) + stored


def _link(notes: Notes, placement: Placement) -> bytes:
    """Give the program what it needs of this process."""
    prepared, number = [(trip, host.prepare(trip)) for trip in notes.trips], 0
    host.announce(notes.trips, notes.double_precision)
    if prepared:
        _host_operations[number := next(_program_numbers)] = prepared
    handlers = [FFI_HANDLERS[target] for target in notes.ffi_targets]
    calls_python = any(isinstance(trip.code, int) for trip in notes.trips)
    return serialize_for_process(number, handlers, placement, _CALLS_PYTHON * calls_python)


@ctypes.CFUNCTYPE(None, _INT64, _INT64, ctypes.POINTER(_POINTER), _POINTER)
def _on_run_on_host(program: int, position: int, addresses: Any, reply: int) -> None:
    def run() -> bytes:
        operation, function = _host_operations[program][position]
        tensors = operation.operands + operation.results
        arrays = [_array_at(addresses[i], tensor) for i, tensor in enumerate(tensors)]
        operands, outputs = arrays[: len(operation.operands)], arrays[len(operation.operands) :]
        # JAX may keep an operand for longer than the plugin keeps its memory.
        for output, result in zip(outputs, function(*map(np.copy, operands)), strict=True):
            stored = dtypes.as_stored(np.asarray(result, output.dtype))
            output.view(stored.dtype)[...] = stored
        return b""

    _answer(reply, run)


def _array_at(address: int | None, tensor: ArrayType) -> np.ndarray:
    if not address:
        return np.empty(tensor.shape, tensor.dtype)
    nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return np.ndarray(tensor.shape, tensor.dtype, memory)
