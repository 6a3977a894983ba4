"""Read the attributes of one of our custom calls (docs/stored-format.md), for the npu compiler."""

import dataclasses
import math
import re
import urllib.parse
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jax_aclnn._kernels.targets import FORMAT_VERSION

Buffer = TypeVar("Buffer")

_ATTRIBUTES = {
    "version", "library", "kernel", "arguments", "checksum", "chips", "device", "deterministic",
}  # fmt: skip
_SCALAR_TYPES = {"f32": np.float32, "f64": np.float64, "i64": np.int64, "bool": np.bool_}


@dataclasses.dataclass(frozen=True)
class BufferView:
    """An operand or a result. Without ``counts`` the kernel sees it as it is."""

    is_result: bool
    index: int
    skipped: int
    counts: tuple[int, ...] | None


class Entry(NamedTuple):
    name: str
    kind: str
    value: Any

    @property
    def results(self) -> list[int]:
        members = self.value if isinstance(self.value, tuple) else [self.value]
        return [x.index for x in members if isinstance(x, BufferView) and x.is_result]

    @property
    def is_output(self) -> bool:
        return bool(self.results)


@dataclasses.dataclass(frozen=True)
class StoredCall:
    kernel: str
    chips: str
    deterministic: bool
    entries: tuple[Entry, ...]

    def check_results(self, count: int) -> None:
        if sorted(index for entry in self.entries for index in entry.results) != list(range(count)):
            raise _malformed(self.kernel, "it does not name each result once")

    def buffer(self, view: BufferView, buffers: Sequence[Buffer]) -> Buffer:
        if view.index >= len(buffers):
            raise _malformed(self.kernel, f"it has no buffer {view.index}")
        return buffers[view.index]

    def viewed_shape(self, view: BufferView, shape: tuple[int, ...]) -> tuple[int, ...]:
        if view.counts is None:
            return shape
        start, sizes = view.skipped, []
        for count in view.counts:
            sizes.append(math.prod(shape[start : start + count]))
            start += count
        if start > len(shape) or set(shape[start:]) - {1} or 0 in shape[: view.skipped]:
            raise _malformed(self.kernel, f"a view does not fit the shape {list(shape)}")
        return tuple(sizes)


def _malformed(name: str, problem: object) -> ValueError:
    return ValueError(f"{name}: the custom call is malformed: {problem}.")


def decode(target: str, attributes: Mapping[str, Any]) -> StoredCall:
    if attributes.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"{target} has the stored format {attributes['version']}, but this jax_aclnn reads "
            f"only {FORMAT_VERSION}. Upgrade jax-aclnn."
        )
    if odd := sorted(_ATTRIBUTES ^ set(attributes)):
        raise _malformed(target, f"the attribute {odd[0]} is missing or unknown")
    try:
        kernel, text, chips = (attributes[n].decode() for n in ("kernel", "arguments", "chips"))
        if attributes["checksum"] != zlib.crc32(f"{kernel}\n{text}".encode()):
            raise ValueError("the checksum does not match the kernel and its arguments")
        entries = tuple(map(_entry, text.split(" ")))
    except (AttributeError, KeyError, OverflowError, ValueError) as problem:
        raise _malformed(target, problem) from None
    return StoredCall(kernel, chips, bool(attributes["deterministic"]), entries)


def _entry(text: str) -> Entry:
    name, kind, value = re.split("[:=]", text, maxsplit=2)
    return Entry(name, kind, None if value == "null" else _DECODERS[kind](value))


def _buffer(text: str) -> BufferView:
    found = re.fullmatch(r"(in|out)(\d+)(?:\((\d+);([\d,]*)\))?", text)
    if not found:
        raise ValueError(f"{text!r} is not a buffer")
    side, index, skipped, counts = found.groups()
    merged = None if counts is None else tuple(map(int, re.findall(r"\d+", counts)))
    return BufferView(side == "out", int(index), int(skipped or 0), merged)


def _scalar(text: str) -> np.generic:
    kind, _, literal = text.partition(":")
    if kind not in _SCALAR_TYPES:
        raise ValueError(f"the scalar {text} is in device memory, and CANN needs it on the host")
    return _SCALAR_TYPES[kind](float(literal) if kind.startswith("f") else int(literal))


def _each(decode_member: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(map(decode_member, text.split("+") if text else ()))


_DECODERS: dict[str, Callable[[str], Any]] = {
    "tensor": _buffer,
    "tensors": _each(_buffer),
    "scalar": _scalar,
    "scalars": _each(_scalar),
    "ints": _each(int),
    "bools": _each(int),
    "str": urllib.parse.unquote_to_bytes,
    **dict.fromkeys(("dtype", "bool", "i8", "i32", "i64", "u64"), int),
    **dict.fromkeys(("f32", "f64"), float),
}
