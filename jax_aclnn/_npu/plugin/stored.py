"""A compiled program as JAX's persistent cache and `serialize_executable` keep it.

It is a checksum, our `Notes`, and the bytes of `serialize`. Nothing in it belongs to a process.
"""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.ir.program import TOKEN, ArrayType
from jax_aclnn._npu.plugin.conditions import conditions, difference
from jax_aclnn._npu.select.host import Trip

_CHECKSUM_BYTES, _LENGTH_BYTES = 32, 8


class Notes(NamedTuple):
    """What Python needs to load a program.

    Attributes:
        options: XLA's, in hexadecimal. They name its devices, but it suits as many others.
        trips: Its host operations and callbacks, in the order of `walk`.
        ffi_targets: Those of its foreign calls, in the same order.
    """

    conditions: dict[str, str]
    options: str
    trips: list[Trip]
    ffi_targets: list[str]
    double_precision: tuple[str, str] | None


def seal(notes: Notes, compiled: bytes) -> bytes:
    text = json.dumps(notes, default=lambda dtype: dtype.name).encode()
    body = len(text).to_bytes(_LENGTH_BYTES, "little") + text + compiled
    return hashlib.sha256(body).digest() + body


def unseal(stored: bytes, runtime: str) -> Notes:
    """Raise unless the program is whole, and compiling it here would give the same."""
    body = memoryview(stored)[_CHECKSUM_BYTES:]
    if hashlib.sha256(body).digest() != stored[:_CHECKSUM_BYTES]:
        raise ValueError(
            "This stored program is damaged, or is not from this release of jax_aclnn's npu "
            "platform. Delete it, and compile it again."
        )
    size = int.from_bytes(body[:_LENGTH_BYTES], "little")
    fields = json.loads(bytes(body[_LENGTH_BYTES:][:size]))
    if problem := difference(conditions(runtime), fields[0]):
        raise ValueError(f"This stored program must be compiled again: {problem}.")
    notes = Notes(*fields)
    return notes._replace(trips=list(map(_read_trip, notes.trips)))


def _read_trip(fields: Any) -> Trip:
    def types(listed: Any) -> tuple[ArrayType, ...]:
        return tuple(ArrayType(tuple(shape), _dtype(name)) for shape, name in listed)

    trip = Trip(*fields)
    return trip._replace(operands=types(trip.operands), results=types(trip.results))


def _dtype(name: str) -> np.dtype:
    return TOKEN.dtype if name == TOKEN.dtype.name else np.dtype(name)
