"""What the plugin calls Python for: to compile, and to run host operations.

See ``lowering/pjrt/exports.h`` for the other side.
"""

import atexit
import ctypes
import dataclasses
import functools
import itertools
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn._native import library
from jax_aclnn._npu.compiler import compile_stablehlo
from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import partition
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import HostOperation, Tensor
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.plugin.serialize import serialize
from jax_aclnn._npu.select import host

REPLAY_VARIABLE = "JAX_ACLNN_REPLAY"

# PJRT's codes.
_OK, _CANCELLED, _INVALID_ARGUMENT, _UNIMPLEMENTED, _INTERNAL = 0, 1, 3, 12, 13

_POINTER, _SIZE, _INT64 = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64

# The host operations of each program that JAX still holds, by the program's number.
_host_operations: dict[int, list[tuple[HostOperation, Callable[..., Sequence[np.ndarray]]]]] = {}
_program_numbers = itertools.count(1)


@functools.cache
def connect() -> None:
    plugin = library.load("handler")
    version = (_INT64 * 3)(*map(int, stablehlo.get_current_version().split(".")))
    plugin.jax_aclnn_npu_connect(_on_compile, _on_run_on_host, version)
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


@ctypes.CFUNCTYPE(None, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER)
def _on_compile(code: int, code_size: int, options: int, options_size: int, reply: int) -> None:
    _answer(reply, lambda: _compile(_bytes_at(code, code_size), _bytes_at(options, options_size)))


def _compile(artifact: bytes, options: bytes) -> bytes:
    while dropped := library.load("handler").jax_aclnn_npu_take_dropped_program():
        del _host_operations[dropped]
    host.policy()
    may_replay = _may_replay()
    private_jax.check_compiler_options(options)
    placement = partition(artifact, options)
    program, number = (
        compile_stablehlo(placement.artifact, placement.replicas, placement.partitions),
        0,
    )
    if not may_replay:
        program = dataclasses.replace(program, is_replayable=False)
    prepared = host.prepare_all(program)
    host.announce(program)
    if prepared:
        _host_operations[number := next(_program_numbers)] = prepared
    return serialize(program, number, placement)


def _may_replay() -> bool:
    chosen = os.environ.get(REPLAY_VARIABLE) or "1"
    if chosen not in ("0", "1"):
        raise ValueError(f"{REPLAY_VARIABLE} is {chosen!r}, but must be '0' or '1'")
    return chosen == "1"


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


def _array_at(address: int | None, tensor: Tensor) -> np.ndarray:
    if not address:
        return np.empty(tensor.shape, tensor.dtype)
    nbytes = int(np.prod(tensor.shape)) * tensor.dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return np.ndarray(tensor.shape, tensor.dtype, memory)
