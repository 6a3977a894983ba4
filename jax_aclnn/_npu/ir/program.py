"""A compiled program: what the compiler gives and the plugin's executor runs.

Device memory is reached through numbered *slots*. A slot refers to one buffer, which other slots,
constants and JAX arrays may share. Only `Allocate` and `MakeUnique` give a slot that may be
written. Buffer assignment turns both into `Assign`, so that a run allocates nothing. Integers that
the host knows, such as a loop's counter, live in numbered 64-bit *registers*, so that using them
never waits for the device.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Slot = int
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Register:
    index: int


class ArrayType(NamedTuple):
    """A dense row-major array. One in pinned host memory has a dtype that no kernel takes."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_on_host(self) -> bool:
        return self.dtype.names is not None

    @property
    def element(self) -> np.dtype:
        return self.dtype[0] if self.is_on_host else self.dtype

    def on_host(self) -> "ArrayType":
        return self._replace(dtype=np.dtype([("pinned_host", self.dtype)]))

    def __str__(self) -> str:
        return f"{'pinned ' * self.is_on_host}{self.element}{list(self.shape)}"


# A token only orders effects, which one stream does anyway.
TOKEN = ArrayType((0,), np.dtype("V1"))


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A view of a slot. Strides and offsets count elements of ``dtype``, which is only a label.

    No ``strides`` mean row-major. The value of ``offset_register`` is added to ``offset``.
    """

    slot: Slot
    dtype: np.dtype
    shape: Shape
    strides: Shape = ()
    offset: int = 0
    offset_register: Register | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Allocate(NamedTuple):
    """Give the slot new, uninitialised memory. ``purpose`` is for the error if there is none.

    It may instead get the buffer of one of the ``reusable`` slots, if that has the same size and
    nothing else refers to it. The next launch then works in place.
    """

    slot: Slot
    nbytes: int
    purpose: str
    reusable: tuple[Slot, ...] = ()
    is_on_host: bool = False


class Free(NamedTuple):
    """Nothing reads the slot any more. Only buffer assignment writes and reads these."""

    slot: Slot


class Share(NamedTuple):
    """Make ``slot`` refer to the buffer of ``source``, in place of any that it had."""

    slot: Slot
    source: Slot


class MakeUnique(NamedTuple):
    """Before an update in place: copy the slot's buffer if anything else refers to it."""

    slot: Slot
    purpose: str


class Slice(NamedTuple):
    """Allocations are numbered in this order: parameters, constants, the arena, new results."""

    allocation: int
    offset: int


class Assign(NamedTuple):
    """Point the slot at the first of ``slices`` that none of the ``live`` slots points at.

    There are several where a step of a loop needs what this instruction gave in an earlier step.
    If it ``keeps_contents``, a slot that is in such a slice stays there, and any other is copied.
    """

    slot: Slot
    nbytes: int
    slices: tuple[Slice, ...]
    live: tuple[Slot, ...] = ()
    keeps_contents: bool = False


class Argument(NamedTuple):
    """One C argument of a kernel. ``kind`` is a value of `jax_aclnn._kernels.kernel.KINDS`.

    The value is None for a null pointer. Otherwise it is a `Tensor`; a NumPy scalar, or a
    `Register` read as int64, for an ``aclScalar``; a tuple of members for a list; a NumPy dtype; or
    a Python number, bool or string.
    """

    name: str
    kind: str
    value: Any
    is_output: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        if self.kind == "tensors":
            return self.value or ()
        return (self.value,) if isinstance(self.value, Tensor) else ()

    @property
    def registers(self) -> list[Register]:
        offsets = [tensor.offset_register for tensor in self.tensors if tensor.offset_register]
        return [self.value] if isinstance(self.value, Register) else offsets


# In the order of the executor's numbers for them.
COLLECTIVES = (
    "HcclAllReduce", "HcclReduceScatter", "HcclAllGather", "HcclAlltoAll", "HcclBatchSendRecv",
    RAGGED_COLLECTIVE := "HcclAlltoAllV",
)  # fmt: skip
REDUCTIONS = ("add", "multiply", "maximum", "minimum")


class Collective(NamedTuple):
    """Who takes part, by position among the program's devices.

    Attributes:
        groups: Each has its devices by rank. A device that is in none only copies its operand.
        reduction: One of `REDUCTIONS`, if the collective reduces.
        pairs: The sources and targets of a permutation. What is no target receives nothing.
    """

    groups: tuple[tuple[int, ...], ...]
    reduction: str = "add"
    pairs: tuple[tuple[int, int], ...] = ()


class Generated(NamedTuple):
    """What the launch of a generated kernel has besides its arguments.

    Attributes:
        text: The kernel, in MLIR.
        blocks: How many times it runs, on as many cores at once as there are.
        device_bytes: What it reads and writes.
        overwritable: For each result that could be written over operands, their slots.
    """

    text: str
    blocks: int
    device_bytes: int
    overwritable: Mapping[Slot, tuple[Slot, ...]]


class Launch(NamedTuple):
    """Run both phases of a kernel. ``source`` is the user's line, such as ``train.py:12``.

    With a ``collective`` it is one of `COLLECTIVES`, which sends a whole slot and receives another.
    The ragged one exchanges slices of them, which it reads from a third on the host.
    One that ``overlaps`` only starts here, on another stream, and lasts until its `Done`.
    """

    kernel: str
    arguments: tuple[Argument, ...]
    source: str
    chips: str = ""
    deterministic: bool = False
    collective: Collective | None = None
    generated: Generated | None = None
    overlaps: bool = False


class Transfer(NamedTuple):
    """Copy between a whole slot of the device, of ``nbytes``, and a slot in pinned host memory.

    It starts ``offset`` bytes into the host's, and stops at the end of that. It may overlap, as a
    `Launch` may.
    """

    host: Slot
    device: Slot
    offset: Register | int
    nbytes: int
    to_host: bool
    source: str
    overlaps: bool = False

    @property
    def done(self) -> "Done":
        return Done(self.device, self.host) if self.to_host else Done(self.host, self.device)


class Done(NamedTuple):
    """Later launches wait for the transfer between these slots. Until here it needs them both."""

    source: Slot
    target: Slot


# In the order of the executor's numbers for them.
HOST_ARITHMETIC = (
    "copy", "add", "subtract", "multiply", "minimum", "maximum", "and", "or", "xor",
    "equal", "not_equal", "less", "less_equal", "select", "divide", "remainder", "position",
)  # fmt: skip


class Compute(NamedTuple):
    """Set a register to one of `HOST_ARITHMETIC`, as StableHLO means it, wrapped to ``dtype``.

    ``position`` is that of the device among the program's.
    """

    register: Register
    operation: str
    operands: tuple[Register | int, ...]
    dtype: np.dtype


class Fetch(NamedTuple):
    """Wait for the device, and read a slot that holds one integer or bool into a register."""

    register: Register
    slot: Slot
    dtype: np.dtype
    source: str


class While(NamedTuple):
    """Run ``condition``; then, unless ``predicate`` is 0, run ``body`` and start again.

    One that ``replays_steps`` fits no graph as a whole, so the launches of a step become one.
    """

    condition: "Block"
    predicate: Register | int
    body: "Block"
    trip_count: int | None = None
    replays_steps: bool = False


class Case(NamedTuple):
    """Run one branch; the last if ``selector`` is out of range."""

    selector: Register
    branches: "tuple[Block, ...]"


class HostOperation(NamedTuple):
    """Wait, copy the operands to the host, call Python, and copy its results back.

    Each tensor is a whole slot, and the results are already allocated. ``code`` is StableHLO for
    the CPU, or the key of a Python function. A callback is one that the user asked for.
    """

    name: str
    code: str | int
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    source: str
    is_callback: bool = False


class ForeignCall(NamedTuple):
    """Call someone else's XLA FFI handler, with our stream.

    Each tensor is a whole slot, and the results are already allocated. An attribute is bytes, a
    NumPy scalar, a NumPy vector or a mapping of such.
    """

    target: str
    attributes: Mapping[str, Any]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    source: str


Instruction = (
    Allocate | Free | Share | MakeUnique | Assign | Launch | Compute | Fetch | While | Case
    | HostOperation | ForeignCall | Transfer | Done
)  # fmt: skip
Block = Sequence[Instruction]


class Allocation(NamedTuple):
    """Memory that a run holds from its start to its end."""

    nbytes: int
    purpose: str
    is_on_host: bool = False
    is_arena: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """Parameter ``i`` starts in slot ``i``.

    Attributes:
        donated: The parameters that the caller gives up, so that their memory can be reused.
        constants: The bytes that some slots start with. They are uploaded when it is loaded.
        results: Each result's slot, which it fills from the start, and its type.
        allocations: What buffer assignment found a run to need: the arena, which holds the
            temporaries; those in which results may end up; and any for the host's temporaries.
        is_replayable: Whether a warm run is worth capturing as a graph, and can be.
        may_replay: False if the user has turned replay off, for the steps of loops too.
        double_precision: The dtype and the source of its first arithmetic in double precision.
        binaries: Those of its generated kernels, by name.
    """

    name: str
    parameters: Sequence[ArrayType]
    donated: Sequence[int]
    constants: Mapping[Slot, bytes]
    body: Block
    results: Sequence[tuple[Slot, ArrayType]]
    slot_count: int
    register_count: int
    allocations: Sequence[Allocation] = ()
    is_replayable: bool = False
    may_replay: bool = True
    double_precision: tuple[str, str] | None = None
    binaries: Mapping[str, bytes] = dataclasses.field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """What the arguments, the constants, the temporaries and the results take on the device."""
        return self._bytes_on(is_on_host=False) + sum(map(len, self.constants.values()))

    @property
    def peak_host_bytes(self) -> int:
        return self._bytes_on(is_on_host=True)

    def _bytes_on(self, is_on_host: bool) -> int:
        arrays: tuple[ArrayType | Allocation, ...] = (*self.parameters, *self.allocations)
        return sum(each.nbytes for each in arrays if each.is_on_host == is_on_host)


def walk(block: Block, in_loop: bool = False) -> Iterator[tuple[Instruction, bool]]:
    """Each instruction once, with whether it stands inside a loop."""
    for instruction in block:
        yield instruction, in_loop
        if isinstance(instruction, While):
            yield from walk([*instruction.condition, *instruction.body], True)
        elif isinstance(instruction, Case):
            for branch in instruction.branches:
                yield from walk(branch, in_loop)


def map_blocks(instruction: Instruction, function: Callable[[Block], Block]) -> Instruction:
    """The instruction with ``function`` applied to each of its blocks, in the order of `walk`."""
    if isinstance(instruction, While):
        condition, body = function(instruction.condition), function(instruction.body)
        return instruction._replace(condition=condition, body=body)
    if isinstance(instruction, Case):
        return instruction._replace(branches=tuple(map(function, instruction.branches)))
    return instruction
