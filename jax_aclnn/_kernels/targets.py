"""The names of our custom-call targets, and their registration with XLA."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import jax

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._native import handler, library

# Exported programs store target names and attributes. Any change to either is a new version,
# and the handler must go on reading the old ones.
FORMAT_VERSION = 1

_NEWEST_TESTED_FFI = (0, 6)
_ENTRY_POINTS = {"cpu": "JaxAclnnHostCall", "npu": "JaxAclnnStreamCall"}


def target_name(kernel: str) -> str:
    return f"jax_aclnn.v{FORMAT_VERSION}.{kernel}"


@functools.cache
def jaxlib_ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]), int(version["MINOR"])


def _is_known_to_be_accepted() -> bool:
    return handler.ffi_version() <= jaxlib_ffi_version() <= _NEWEST_TESTED_FFI


def register_early(kernels: Iterable[str]) -> None:
    """Register these now where that is safe, for loaded programs to find."""
    if library.is_built("handler") and _is_known_to_be_accepted():
        for kernel in kernels:
            register(kernel, "cpu")


@functools.cache
def register(kernel: str, platform: str) -> None:
    target = target_name(kernel)
    entry_point = jax.ffi.pycapsule(getattr(library.load("handler"), _ENTRY_POINTS[platform]))
    if traits_of(kernel).takes_images:
        handler.note_image_kernel(kernel)
    if not _is_known_to_be_accepted():
        # A queued handler that jaxlib refuses would stop the backend from starting. Once the
        # backends run, the refusal is an exception here.
        jax.devices()
    try:
        jax.ffi.register_ffi_target(target, entry_point, platform=platform)
    except jax.errors.JaxRuntimeError as error:
        built, offered = (
            ".".join(map(str, version)) for version in (handler.ffi_version(), jaxlib_ffi_version())
        )
        raise RuntimeError(
            f"jaxlib (XLA FFI {offered}) refuses jax_aclnn's handler (built for FFI {built}). "
            "Rebuild it against this jaxlib with `pip install --no-build-isolation`, or use "
            f'jax_aclnn.backend("xla"). jaxlib said: {error}'
        ) from error
    _make_partitionable(target)


_make_partitionable = functools.cache(jax.ffi.register_ffi_target_as_batch_partitionable)
