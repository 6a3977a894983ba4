"""A compiled program: what the compiler gives and the plugin's executor runs.

Device memory lives in numbered *slots*. A slot holds a counted reference to one allocation, so
several slots, constants and JAX arrays may share it. Only `Allocate` and `MakeUnique` give a slot
that may be written. Integers that the host knows, such as a loop's counter, live in numbered 64-bit
*registers*, so that using them never waits for the device.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

Slot = int


@dataclasses.dataclass(frozen=True)
class Register:
    index: int


@dataclasses.dataclass(frozen=True)
class ArrayType:
    """A dense row-major array. A token has no ``dtype`` and no bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype | None


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A view of a slot. Strides and offsets count elements of ``dtype``, which is only a label.

    The value of ``offset_register`` is added to ``offset``. Within one launch, equal tensors share
    one descriptor.
    """

    slot: Slot
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    offset_register: Register | None = None
    format: Literal["ND", "NCL", "NCHW", "NCDHW"] = "ND"


@dataclasses.dataclass(frozen=True)
class Allocate:
    """Give the slot new, uninitialised memory."""

    slot: Slot
    size_in_bytes: int


@dataclasses.dataclass(frozen=True)
class Free:
    """Drop the slot's reference. The allocator reuses the memory in stream order."""

    slot: Slot


@dataclasses.dataclass(frozen=True)
class Share:
    """Make ``slot`` refer to the allocation of ``source``, in place of any that it had."""

    slot: Slot
    source: Slot


@dataclasses.dataclass(frozen=True)
class MakeUnique:
    """Before an update in place: copy the slot's allocation if anything else refers to it."""

    slot: Slot


@dataclasses.dataclass(frozen=True)
class Argument:
    """One C argument of a kernel. ``kind`` is a value of `jax_aclnn._kernels.kernel.KINDS`.

    The value is None for a null pointer. Otherwise it is a `Tensor`; a NumPy scalar, or a
    `Register` read as int64, for an ``aclScalar``; a tuple of members for a list; a NumPy dtype; or
    a Python number, bool or string.
    """

    name: str
    kind: str
    value: Any
    is_output: bool = False


@dataclasses.dataclass(frozen=True)
class Launch:
    """Run both phases of a kernel. ``source`` is the user's line, such as ``train.py:12``."""

    kernel: str
    arguments: tuple[Argument, ...]
    source: str = ""
    deterministic: bool = False


@dataclasses.dataclass(frozen=True)
class Compute:
    """Set a register on the host. Arithmetic wraps to ``bits`` signed bits; a test gives 0 or 1.

    ``copy`` takes one operand, ``select`` a condition and the values for true and false, and the
    others two. ``divide`` and ``remainder`` truncate, and give -1 and the dividend for a zero
    divisor.
    """

    register: Register
    operation: Literal[
        "copy", "add", "subtract", "multiply", "divide", "remainder", "minimum", "maximum",
        "and", "or", "xor", "equal", "less", "select",
    ]  # fmt: skip
    operands: tuple[Register | int, ...]
    bits: int = 64


@dataclasses.dataclass(frozen=True)
class Fetch:
    """Wait for the device, and read one integer or bool into a register."""

    register: Register
    tensor: Tensor
    source: str = ""


@dataclasses.dataclass(frozen=True)
class While:
    """Run ``condition``; then, unless ``predicate`` is 0, run ``body`` and start again."""

    condition: "Block"
    predicate: Register
    body: "Block"


@dataclasses.dataclass(frozen=True)
class Case:
    """Run one branch; the last if ``index`` is out of range."""

    index: Register
    branches: "tuple[Block, ...]"


@dataclasses.dataclass(frozen=True)
class HostOperation:
    """Wait, copy the operands to the host, call Python, and copy its results back.

    All tensors are dense, and the results are already allocated. ``function`` takes and gives NumPy
    arrays.
    """

    name: str
    function: Callable[..., Sequence[np.ndarray]]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    source: str = ""


@dataclasses.dataclass(frozen=True)
class ForeignCall:
    """Call someone else's XLA FFI handler, registered for ``npu``, with our stream.

    All tensors are dense, and the results are already allocated. An attribute is a string, a NumPy
    scalar, a NumPy vector or a mapping of such.
    """

    target: str
    attributes: Mapping[str, Any]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    source: str = ""


Instruction = (
    Allocate | Free | Share | MakeUnique | Launch | Compute | Fetch | While | Case
    | HostOperation | ForeignCall
)  # fmt: skip
Block = tuple[Instruction, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """Parameter ``i`` starts in slot ``i``.

    Attributes:
        donated: The parameters that the caller gives up, so that `MakeUnique` need not copy them.
        constants: The bytes that some slots start with. They are uploaded once for each device.
        results: Each result's slot, which it fills from the start, and its type.
    """

    name: str
    parameters: tuple[ArrayType, ...]
    donated: frozenset[int]
    constants: Mapping[Slot, bytes]
    body: Block
    results: tuple[tuple[Slot, ArrayType], ...]
