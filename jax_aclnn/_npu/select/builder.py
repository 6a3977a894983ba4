"""Collects a program's instructions while the rules run.

A slot may be written only while it is *open*: from its allocation until the rule that allocated it
returns. Nothing is remembered about an open slot, so nothing remembered outlives a write.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jax_aclnn._kernels import catalogue
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.ir.program import (
    Allocate,
    Argument,
    ArrayType,
    Compute,
    Instruction,
    Launch,
    MakeUnique,
    Register,
    Slot,
    Tensor,
)
from jax_aclnn._npu.select.values import Value, broadcast_to, filling

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Builder:
    """The state of one compilation. Rules reach it through `current`, as JAX's reach their trace.

    Attributes:
        values: The value of each variable of the graph.
        results: What each `memoized` function gave for its arguments.
        open_slots: Those that may still be written.
        loop_carried: The slots that a loop may update in place.
        device_counts: How many values ``replica_id`` and ``partition_id`` take.
        target: The `codegen.target.Target`, which chooses generated kernels.
        generated: Those that are launched, by name, each with the scalars of its first launch.
        has_waited: Whether the host has read anything from the device so far.
        source: The user's line for the operation at hand.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.values: collections.ChainMap[Var, Value] = collections.ChainMap()
        self.results: collections.ChainMap[Any, Any] = collections.ChainMap()
        self.slot_bytes: list[int] = []
        self.constant_slots: dict[bytes, Slot] = {}
        self.open_slots: set[Slot] = set()
        self.loop_carried: set[Slot] = set()
        self.device_counts: dict[str, int] = {}
        self.target: Any = None
        self.generated: dict[str, Any] = {}
        self.register_count = 0
        self.has_waited = False
        self.source = ""

    def new_slot(self, nbytes: int) -> Slot:
        self.slot_bytes.append(nbytes)
        return len(self.slot_bytes) - 1

    def new_register(self) -> Register:
        self.register_count += 1
        return Register(self.register_count - 1)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """The slots that are opened in this block close at its end."""
        outer, self.open_slots = self.open_slots, set(self.open_slots)
        yield
        self.open_slots = outer

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Instruction]]:
        """Collect a loop's body or a branch. What is computed there is forgotten at its end."""
        outer = self.instructions, self.values, self.results, self.source
        self.instructions = []
        self.values, self.results = self.values.new_child(), self.results.new_child()
        yield self.instructions
        self.instructions, self.values, self.results, self.source = outer


_current: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


def current() -> Builder:
    return _current.get()


@contextlib.contextmanager
def building() -> Iterator[Builder]:
    token = _current.set(Builder())
    try:
        yield current()
    finally:
        _current.reset(token)


def memoized(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Shares what a function makes of a value: a dense copy, say, or another dtype.

    Repeats of whole operations are merged earlier, in the graph.
    """

    @functools.wraps(function)
    def once(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        state, key = current(), (function, args, *kwargs.items())
        if any(isinstance(x, Value) and x.storage in state.open_slots for x in args):
            return function(*args, **kwargs)
        if (result := state.results.get(key)) is None:
            with state.writing():
                result = state.results[key] = function(*args, **kwargs)
        return result

    return once


def emit(instruction: Instruction) -> None:
    state = current()
    if isinstance(instruction, Allocate | MakeUnique):
        state.open_slots.add(instruction.slot)
    elif isinstance(instruction, Launch):
        outputs = (each for each in instruction.arguments if each.is_output)
        written = {tensor.slot for output in outputs for tensor in output.tensors}
        assert written <= state.open_slots, f"{instruction.kernel} writes a closed slot"
    state.instructions.append(instruction)


def purpose(array_type: ArrayType) -> str:
    return f"{array_type} at {current().source}".removesuffix(" at ")


def allocate(array_type: ArrayType) -> Value:
    slot = current().new_slot(array_type.nbytes)
    emit(Allocate(slot, array_type.nbytes, purpose(array_type), (), array_type.is_on_host))
    return filling(slot, array_type)


def slot_of(x: Value) -> Slot:
    """The slot that holds the storage of ``x``. A constant gets one when it is first needed."""
    assert not isinstance(x.storage, Register)
    if not isinstance(x.storage, bytes):
        return x.storage
    builder = current()
    if x.storage not in builder.constant_slots:
        builder.constant_slots[x.storage] = builder.new_slot(len(x.storage))
    return builder.constant_slots[x.storage]


def tensor_of(x: Value) -> Tensor:
    x = off_register(x)
    strides = []
    if not x.is_row_major:
        # CANN reads a stride of 0 as a broadcast, so an axis of size 1 gets an ordinary one.
        span = 1
        for size, stride in zip(x.shape[::-1], x.strides[::-1], strict=True):
            strides.append(span if size == 1 else stride)
            span = max(span, size * stride)
    return Tensor(slot_of(x), x.dtype, x.shape, tuple(strides[::-1]), x.offset, x.offset_register)


def _to_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_argument, value))
    return tensor_of(value) if isinstance(value, Value) else value


def launch_into(kernel: Kernel, *values: Any) -> None:
    """Launch with a value for every parameter, in order. The outputs must be writable."""
    arguments = tuple(
        Argument(parameter.name, parameter.kind, _to_argument(value), parameter.is_output)
        for parameter, value in zip(kernel.parameters, values, strict=True)
    )
    emit(Launch(kernel.name, arguments, current().source))


def launch(kernel: Kernel, *inputs: Any, out: ArrayType) -> Value:
    """Launch a kernel that has one output, into new memory."""
    values = list(map(_to_argument, inputs))
    with current().writing():
        values.insert(kernel.parameters.index(kernel.outputs[0]), result := allocate(out))
        if result.size:
            launch_into(kernel, *values)
    return result


def host_operand(x: Value) -> Register | int:
    """For a value that is in a register, or is one constant number."""
    return x.storage if isinstance(x.storage, Register) else int(x.number)


@memoized
def compute(operation: str, *operands: Register | int, dtype: np.dtype = dtypes.INT64) -> Register:
    register = current().new_register()
    emit(Compute(register, operation, operands, dtype))
    return register


def in_register(register: Register, array_type: ArrayType) -> Value:
    return broadcast_to(Value(register, array_type.dtype, (), ()), array_type.shape)


def off_register(x: Value) -> Value:
    """The same value where a kernel can read it."""
    if not isinstance(x.storage, Register):
        return x
    return Value(_fill(x.storage, x.dtype).storage, x.dtype, x.shape, x.strides)


@memoized
def _fill(register: Register, dtype: np.dtype) -> Value:
    # The kernel leaves these to the AI CPU. A wider integer starts with the same bytes.
    if dtype.kind == "u" or dtype.itemsize == 2:
        dtype = dtypes.INT64 if dtype.itemsize == 8 else dtypes.INT32
        register = compute("copy", register, dtype=dtype)
    return launch(catalogue.FILL, register, out=ArrayType((), dtype))


def advance(x: Value, elements: Register) -> Value:
    """The view that starts a number of elements further on, which the host knows at run time."""
    total = compute("add", x.offset_register, elements) if x.offset_register else elements
    return dataclasses.replace(x, offset_register=total)
