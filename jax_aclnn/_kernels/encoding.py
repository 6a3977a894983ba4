"""Write a kernel's arguments as the attributes of a custom call (docs/stored-format.md)."""

import numbers
import operator
import urllib.parse
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_aclnn._errors import AclnnTypeError, AclnnValueError
from jax_aclnn._kernels.kernel import Kernel, Parameter
from jax_aclnn._kernels.targets import FORMAT_VERSION
from jax_aclnn._settings import Settings

ACL_DTYPES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "complex64": 16,
    "complex128": 17, "bfloat16": 27,
}  # fmt: skip


class Buffer(str):
    """A reference to an operand or a result, such as ``in0`` or ``out1(0;3)``."""


def _buffer(value: Any) -> str:
    if not isinstance(value, Buffer):
        raise TypeError("it needs an array")
    return value


def _integer(dtype: type[np.integer]) -> Callable[[Any], str]:
    def encode(value: Any) -> str:
        limits = np.iinfo(dtype)
        if not limits.min <= operator.index(value) <= limits.max:
            raise ValueError(f"it must lie between {limits.min} and {limits.max}")
        return str(int(value))

    return encode


def _real(value: Any) -> str:
    if not isinstance(value, numbers.Real):
        raise TypeError("it needs a real number")
    return repr(float(value)).replace("+", "")


def _boolean(value: Any) -> str:
    if value not in (0, 1):
        raise TypeError("it needs True or False")
    return str(int(value))


def _scalar(value: Any) -> str:
    if isinstance(value, Buffer):
        return value
    if isinstance(value, bool | np.bool_):
        return f"bool:{_boolean(value)}"
    if isinstance(value, numbers.Integral):
        return f"i64:{_integer(np.int64)(value)}"
    return f"{'f32' if isinstance(value, np.float32) else 'f64'}:{_real(value)}"


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("it needs a string")
    return "%6Eull" if value == "null" else urllib.parse.quote(value, safe="")


def _dtype(value: Any) -> str:
    name = jnp.dtype(value).name
    if name not in ACL_DTYPES:
        raise ValueError(f"it must be one of {', '.join(ACL_DTYPES)}")
    return str(ACL_DTYPES[name])


def _each(encode: Callable[[Any], str], may_be_empty: bool) -> Callable[[Iterable[Any]], str]:
    def encode_all(values: Iterable[Any]) -> str:
        members = [encode(value) for value in values]
        if not (members or may_be_empty):
            raise ValueError("it needs at least one member, or None")
        return "+".join(members)

    return encode_all


def _nullable(encode: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "null" if value is None else encode(value)


_ENCODERS: dict[str, Callable[[Any], str]] = {
    "tensor": _nullable(_buffer),
    "tensors": _nullable(_each(_buffer, may_be_empty=False)),
    "scalar": _nullable(_scalar),
    "scalars": _nullable(_each(_scalar, may_be_empty=False)),
    "ints": _nullable(_each(_integer(np.int64), may_be_empty=True)),
    "bools": _nullable(_each(_boolean, may_be_empty=True)),
    "str": _nullable(_text),
    "dtype": _dtype,
    "bool": _boolean,
    "i8": _integer(np.int8),
    "i32": _integer(np.int32),
    "i64": _integer(np.int64),
    "u64": _integer(np.uint64),
    "f32": _real,
    "f64": _real,
}


def encode(owner: str, parameter: Parameter, value: Any) -> str:
    """One entry of the ``arguments`` attribute."""
    try:
        return f"{parameter.name}:{parameter.kind}={_ENCODERS[parameter.kind](value)}"
    except (TypeError, ValueError) as cause:
        error = AclnnTypeError if isinstance(cause, TypeError) else AclnnValueError
        raise error(f"{owner}: {parameter.name} is {value!r}, but {cause}.") from None


def attributes(kernel: Kernel, values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    values = {**values, **kernel.constants}
    arguments = " ".join(encode(kernel.name, p, values[p.name]) for p in kernel.parameters)
    return {
        "version": FORMAT_VERSION,
        "library": "emulator" if settings.backend == "emulator" else "cann",
        "kernel": kernel.name,
        "arguments": arguments,
        "checksum": zlib.crc32(f"{kernel.name}\n{arguments}".encode()),
        "chips": " ".join(kernel.chips),
        "device": -1 if settings.device is None else settings.device,
        "deterministic": settings.deterministic,
    }
