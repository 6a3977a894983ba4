"""Write a program as the bytes that ``pjrt/executable.cc`` and ``executor/program.cc`` read.

The format has two things: 64-bit words, and strings or lists that start with their length.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._kernels.encoding import ACL_DTYPES
from jax_aclnn._npu.frontend.partition import Placement
from jax_aclnn._npu.frontend.sources import scope_of
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import (
    COLLECTIVES,
    HOST_ARITHMETIC,
    REDUCTIONS,
    TOKEN,
    Argument,
    ArrayType,
    Assign,
    Block,
    Case,
    Collective,
    Compute,
    Done,
    Fetch,
    ForeignCall,
    HostOperation,
    Instruction,
    Launch,
    Program,
    Register,
    Share,
    Tensor,
    Transfer,
    While,
    map_blocks,
)
from jax_aclnn._npu.memory.replayable import reads_registers

_FFI_TYPES = {
    "bool": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint8": 6, "uint16": 7, "uint32": 8,
    "uint64": 9, "float16": 10, "float32": 11, "float64": 12,
    "complex64": 15, "bfloat16": 16, "complex128": 18, "float8_e5m2": 19, "float8_e4m3fn": 20,
    "float8_e4m3b11fnuz": 23, "float8_e5m2fnuz": 24, "float8_e4m3fnuz": 25, "float8_e4m3": 28,
    "float8_e3m4": 29, "float8_e8m0fnu": 33,
}  # fmt: skip
_FFI_TOKEN = 17
_FFI_ARRAY, _FFI_DICTIONARY, _FFI_SCALAR, _FFI_STRING = 1, 2, 3, 4

# A tag is a position in the native variant of instructions, or in that of arguments.
_KINDS = (
    Assign, Share, Launch, Collective, Compute, Fetch, "jump", HostOperation, ForeignCall, "cut",
    Done, Transfer,
)  # fmt: skip
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}
_KIND_TAGS = dict.fromkeys(("i8", "i32", "i64", "bool", "dtype"), 1) | {
    "u64": 2, "f32": 3, "f64": 4, "str": 5, "tensor": 6, "tensors": 7, "scalar": 8, "scalars": 9,
    "ints": 10, "bools": 11,
}  # fmt: skip


class Memory(NamedTuple):
    """Bytes for one device. As in XLA, ``aliased`` counts among both arguments and results."""

    code: int
    arguments: int
    results: int
    aliased: int
    temporaries: int
    peak: int
    host_arguments: int
    host_results: int
    host_aliased: int
    host_temporaries: int


class Analyses(NamedTuple):
    """``module`` is MLIR's bytecode. JAX reads the shardings from it, and prints it as HLO."""

    module: bytes
    memory: Memory
    costs: dict[str, float]


def serialize_for_process(
    number: int, handlers: list[int], placement: Placement, why_unstorable: str
) -> bytes:
    """What comes before a stored program, and means nothing to another process."""
    devices = list(placement.devices), placement.replicas > 1, placement.assignment
    return _pack(number, handlers, *devices, why_unstorable)


def serialize(program: Program, device_count: int, analyses: Analyses) -> bytes:
    """It names host operations and FFI handlers only by their places in the order of `walk`."""
    content = _content(program, device_count)
    # Processes compare these, and their files may lie in different places.
    essence = content if device_count == 1 else _content(_without_sources(program), device_count)
    costs = [(name, _Raw(np.float64(cost).tobytes())) for name, cost in analyses.costs.items()]
    return _pack(analyses.module, analyses.memory, costs, digest([essence])) + content


def digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in pieces)).hexdigest()[:16]


def _without_sources(program: Program) -> Program:
    def strip(block: Block) -> Block:
        steps: Iterable[Any] = (map_blocks(each, strip) for each in block)
        return [
            each._replace(source="") if isinstance(getattr(each, "source", 0), str) else each
            for each in steps
        ]

    allocations = [each._replace(purpose="") for each in program.allocations]
    # A generated kernel's name stands for its text, and its binary may have a path in it too.
    binaries = dict.fromkeys(program.binaries, b"")
    return dataclasses.replace(
        program, body=strip(program.body), allocations=allocations, binaries=binaries
    )


def _content(program: Program, device_count: int) -> bytes:
    parameters = list(map(_array_type, program.parameters))
    results = [_array_type(array_type) for _, array_type in program.results]
    return _pack(parameters, results) + _Writer(program, device_count).pack()


def serialize_for_executor(program: Program) -> bytes:
    """Without what only JAX needs, for one device."""
    return _Writer(program, 1).pack()


def _on_host(program: Program) -> tuple[list[int], list[int]]:
    """The positions of such results, and the numbers of such allocations."""
    sides = [each.is_on_host for each in program.parameters] + [False] * len(program.constants)
    sides += (each.is_on_host for each in program.allocations)
    results = [i for i, (_, array_type) in enumerate(program.results) if array_type.is_on_host]
    return results, [i for i, is_on_host in enumerate(sides) if is_on_host]


class _Raw(bytes):
    """Bytes whose length the reader knows."""


def _pack(*fields: Any) -> bytes:
    """A tuple is a record, which is just its fields."""
    pieces: list[bytes] = []

    def add(field: Any) -> None:
        if isinstance(field, str):
            field = field.encode(errors="replace")
        if isinstance(field, bytes | list) and not isinstance(field, _Raw):
            pieces.append(len(field).to_bytes(8, "little"))
        if isinstance(field, bytes):
            pieces.append(field)
        elif isinstance(field, tuple | list):
            for member in field:
                add(member)
        else:
            pieces.append((int(field) % 2**64).to_bytes(8, "little"))

    add(fields)
    return b"".join(pieces)


def _array_type(array_type: ArrayType) -> tuple[Any, ...]:
    return (
        ("token", []) if array_type == TOKEN else (array_type.element.name, list(array_type.shape))
    )


class _Writer:
    """Turns loops and branches into jumps, and integer operands into constant registers."""

    def __init__(self, program: Program, device_count: int) -> None:
        self._program, self.registers = program, [0] * program.register_count
        self._binaries = {name: number for number, name in enumerate(program.binaries)}
        self.body: list[Any] = []
        self.groups: dict[tuple[int, ...], int] = {}
        # Of the loops that are being written, whether each replays its steps.
        self._loops: list[bool] = []
        self._positions = range(device_count)
        self._constants: dict[int, int] = {}
        self._host_operations, self._handlers = itertools.count(), itertools.count()
        self.add_block(program.body)

    def pack(self) -> bytes:
        program = self._program
        return _pack(
            program.name,
            list(map(list, self.groups)),
            program.slot_count,
            self.registers,
            [parameter.nbytes for parameter in program.parameters],
            list(program.donated),
            list(program.constants.items()),
            [each[:2] for each in program.allocations],
            [slot for slot, _ in program.results],
            *_on_host(program),
            program.is_replayable and program.may_replay,
            list(program.binaries.values()),
            self.body,
        )

    def _register(self, operand: Register | int) -> int:
        if isinstance(operand, Register):
            return operand.index
        if operand not in self._constants:
            self._constants[operand] = len(self.registers)
            self.registers.append(operand)
        return self._constants[operand]

    def add_block(self, block: Block) -> None:
        for instruction in block:
            if isinstance(instruction, While):
                self._add_loop(instruction)
            elif isinstance(instruction, Case):
                self._add_branches(instruction)
            else:
                kind = type(getattr(instruction, "collective", None) or instruction)
                fields: list[Any] = [(_TAGS[kind], self._fields(instruction))]
                # It may differ at each step, and would then keep its neighbours from a replay.
                if any(self._loops[-1:]) and reads_registers(instruction):
                    fields = [(_TAGS["cut"], False), *fields, (_TAGS["cut"], True)]
                self.body += fields

    def _jump(self, first: Register | int = 0, second: int = 0) -> Callable[..., None]:
        """Add a jump that is taken if the two are equal. Call the result to say where it goes."""
        position = len(self.body)
        self.body.append(None)

        def land(target: int | None = None) -> None:
            operands = self._register(first), self._register(second)
            target = len(self.body) if target is None else target
            self.body[position] = _TAGS["jump"], operands, target

        return land

    def _add_loop(self, loop: While) -> None:
        """A stretch that is replayed runs from the start of a step through the next test."""
        start, replays = len(self.body), loop.replays_steps and self._program.may_replay
        self._loops.append(replays)
        self.add_block(loop.condition)
        leave = self._jump(loop.predicate, 0)
        self.body += [(_TAGS["cut"], True)] * replays
        self.add_block(loop.body)
        self._jump()(start)
        leave()
        self._loops.pop()
        self.body += [(_TAGS["cut"], any(self._loops))] * replays

    def _add_branches(self, case: Case) -> None:
        entries = [self._jump(case.selector, i) for i in range(len(case.branches) - 1)]
        exits = []
        for enter, branch in zip([*entries, self._jump()], case.branches, strict=True):
            enter()
            self.add_block(branch)
            exits.append(self._jump())
        for leave in exits:
            leave()

    def _collective(self, name: str, collective: Collective) -> tuple[Any, ...]:
        groups = {
            position: self.groups.setdefault(group, len(self.groups))
            for group in collective.groups
            for position in group
        }
        tables = groups, dict(collective.pairs), {to: source for source, to in collective.pairs}
        by_position = ([table.get(i, -1) for i in self._positions] for table in tables)
        return COLLECTIVES.index(name), REDUCTIONS.index(collective.reduction), *by_position

    def _fields(self, instruction: Instruction) -> tuple[Any, ...]:
        match instruction:
            case Assign(slot, nbytes, slices, live, keeps_contents):
                return slot, nbytes, list(slices), list(live), keeps_contents
            case Launch(kernel, arguments, source, chips, deterministic, collective, generated):
                values = [(argument.name, _argument(argument)) for argument in arguments]
                known = traits_of(kernel)
                traits = known.synchronizes, known.is_reentrant, known.takes_images
                binary = (generated.blocks, self._binaries[kernel]) if generated else 0
                launch = kernel, values, deterministic, chips, source, *traits, binary
                if collective:
                    parties = self._collective(kernel, collective)
                    return launch, parties, scope_of(source), instruction.overlaps
                return launch, list(_patches(arguments)), scope_of(source)
            case Compute(register, operation, operands, dtype):
                three = tuple(map(self._register, (*operands, 0, 0, 0)[:3]))
                bits = 1 if dtype == dtypes.BOOL else dtypes.bit_width(dtype)
                return (
                    register.index,
                    HOST_ARITHMETIC.index(operation),
                    three,
                    bits,
                    dtype.kind == "i",
                )
            case Transfer(host, device, offset, _, to_host, source, overlaps):
                return host, device, self._register(offset), to_host, overlaps, source
            case Done(_, target):
                return (target,)
            case Fetch(register, slot, dtype, source):
                return register.index, slot, dtype.kind == "i", source
            case HostOperation(_, _, inputs, outputs, source):
                slots = ([tensor.slot for tensor in side] for side in (inputs, outputs))
                return next(self._host_operations), *slots, source
            case ForeignCall(target, attributes, inputs, outputs, source):
                buffers = (list(map(_ffi_buffer, side)) for side in (inputs, outputs))
                return target, next(self._handlers), _ffi_attributes(attributes), *buffers, source
        return instruction


def _argument(argument: Argument) -> tuple[Any, ...]:
    _, kind, value, is_output = argument
    if value is None:
        return (0,)

    def member(x: Any) -> Any:
        if isinstance(x, Tensor):
            dtype = ACL_DTYPES[x.dtype.name]
            return x.slot, is_output, dtype, list(x.shape), list(x.strides), x.offset
        if kind in ("scalar", "scalars"):
            scalar = np.int64(0) if isinstance(x, Register) else x
            return ACL_DTYPES[scalar.dtype.name], _Raw(scalar.tobytes())
        if kind in ("f32", "f64"):
            return _Raw(np.array(x, f"float{kind[1:]}").tobytes())
        return ACL_DTYPES[x.name] if isinstance(x, np.dtype) else x

    return _KIND_TAGS[kind], list(map(member, value)) if isinstance(value, tuple) else member(value)


def _patches(arguments: Iterable[Argument]) -> Iterator[tuple[int, int, int]]:
    """The argument, the member and the register of each value that is known only at run time."""
    for position, argument in enumerate(arguments):
        if isinstance(argument.value, Register):
            yield position, 0, argument.value.index
        for member, tensor in enumerate(argument.tensors):
            if tensor.offset_register:
                yield position, member, tensor.offset_register.index


def _ffi_buffer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.dtype == TOKEN.dtype:
        return tensor.slot, _FFI_TOKEN, []
    return tensor.slot, _FFI_TYPES[tensor.dtype.name], list(tensor.shape)


def _ffi_attributes(attributes: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    def describe(value: Any) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            return _FFI_DICTIONARY, 0, 0, b"", _ffi_attributes(value)
        if isinstance(value, bytes | str):
            return _FFI_STRING, 0, 0, value, []
        kind = _FFI_ARRAY if value.ndim else _FFI_SCALAR
        return kind, _FFI_TYPES[value.dtype.name], value.size, value.tobytes(), []

    return [(name, describe(attributes[name])) for name in sorted(attributes)]
