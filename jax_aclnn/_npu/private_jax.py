"""Every name of JAX's and jaxlib's that is not public, each with the reason why we need it."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jaxlib import _jax, xla_client


def backends_are_initialized() -> bool:
    """Every public way to ask would initialise them."""
    return xla_bridge.backends_are_initialized()


def has_backend_factory(platform: str) -> bool:
    """Registering ours would silently replace another plugin's."""
    return platform in xla_bridge._backend_factories


def allow_donation(platform: str) -> None:
    """JAX marks donated arguments only for the platforms in a fixed list."""
    if platform not in mlir._platforms_with_donation:
        mlir._platforms_with_donation.append(platform)


def make_plugin_client(name: str, library: Path, options: dict[str, Any]) -> Any:
    """The public ``register_plugin`` cannot be lazy, and always logs a warning."""
    if not xla_client.pjrt_plugin_loaded(name):
        xla_client.load_pjrt_plugin_dynamically(name, str(library))
        xla_client.initialize_pjrt_plugin(name)
    return xla_client.make_c_api_client(name, options)


def receive_ffi_targets(platform: str, receive: Callable[[str, int], None]) -> None:
    """Get the name and address of each typed handler, which JAX otherwise only queues."""
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )

    def register(name: str, handler: Any, _: str, api_version: int = 0, traits: Any = 0) -> None:
        if api_version == 1:
            capsule = handler["execute"] if isinstance(handler, dict) else handler
            receive(name, address_in(capsule, name_of(capsule)))

    xla_client.register_custom_call_handler(platform, register)


def device_assignment(compile_options: bytes) -> tuple[int, bytes]:
    """How many devices a program is for, and XLA's serialized list of them.

    The options are a protocol buffer, which only jaxlib can parse.
    """
    assignment = xla_client.CompileOptions.ParseFromString(compile_options).device_assignment
    if assignment is None:
        assignment = xla_client.DeviceAssignment.create(np.zeros((1, 1), np.int32))
    return assignment.replica_count() * assignment.computation_count(), assignment.serialize()


def compile_for_cpu(module: str) -> tuple[Any, Any]:
    """An executable and its device. JAX compiles only what it traced, and may have no CPU."""
    client = _cpu_client()
    device = client.devices()[0]
    devices = xla_client.DeviceList((device,))
    return client.compile_and_load(module, devices, xla_client.CompileOptions()), device


def to_portable_artifact(module: Any, version: str) -> bytes:
    """The bytes that a plugin would get. The public serializer leaves CHLO unexpanded."""
    return _jax.mlir.serialize_portable_artifact(mlir.module_to_bytecode(module), version, True)


@functools.cache
def _cpu_client() -> Any:
    return xla_client.make_cpu_client(num_devices=1)
