"""What the handler library can be asked outside a custom call."""

import ctypes
import json
from collections.abc import Iterable
from typing import Any

from jax_aclnn._native import library


def ffi_version() -> tuple[int, int]:
    """The version of XLA's FFI that the handler was built against."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.load("handler").jax_aclnn_ffi_version(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def note_image_kernel(kernel: str) -> None:
    """Tell the handler of a kernel that refuses the format ND."""
    library.load("handler").jax_aclnn_note_image_kernel(kernel.encode())


def _json_from(function: str, *arguments: object, name: str = "handler") -> Any:
    call = getattr(library.load(name), function)
    call.restype = ctypes.c_char_p
    return json.loads(call(*arguments))


def describe(runtime: str, kernels: Iterable[str]) -> dict[str, Any]:
    """Load ``"cann"`` or the ``"emulator"`` and report its libraries, chip and kernels."""
    return _json_from("jax_aclnn_describe", runtime.encode(), " ".join(kernels).encode())


def package_version(runtime: str, package: str) -> int:
    """That of one of CANN's packages, such as 90100000 for 9.1.0, or 0 if it is not known."""
    return library.load("handler").jax_aclnn_package_version(runtime.encode(), package.encode())


def emulated_kernels() -> dict[str, list[list[str]]]:
    """The C type and name of each parameter of the kernels that the emulator has loaded."""
    return _json_from("jax_aclnn_emulator_kernels", name="emulator")


def emulated_outputs() -> dict[str, list[str]]:
    """The names of the parameters that each of those kernels writes."""
    return _json_from("jax_aclnn_emulator_kernel_outputs", name="emulator")


def release(runtime: str) -> None:
    """Give back the streams and the idle memory of ``"cann"`` or the ``"emulator"``."""
    library.load("handler").jax_aclnn_release(runtime.encode())


def forget_emulated_launches() -> None:
    """Tell the handler that the emulator has started afresh, with no kernel used yet."""
    library.load("handler").jax_aclnn_forget_emulated_launches()


def begin_trace() -> int:
    begin = library.load("handler").jax_aclnn_trace_begin
    begin.restype = ctypes.c_uint64
    return begin()


def end_trace(token: int) -> dict[str, Any]:
    return _json_from("jax_aclnn_trace_end", ctypes.c_uint64(token))


def set_deterministic(enabled: bool) -> bool:
    """Set the mode of the programs that this thread runs on ``npu``, and return what it was."""
    set_mode = library.load("handler").jax_aclnn_npu_set_deterministic
    set_mode.restype = ctypes.c_bool
    return set_mode(ctypes.c_bool(enabled))
