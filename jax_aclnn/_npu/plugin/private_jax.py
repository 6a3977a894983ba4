"""Every name of JAX's and jaxlib's that is not public, each with the reason why we need it."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jax._src import (
    checkify,  # noqa: F401 (it registers its primitive)
    compilation_cache,
    compiler,
    distributed,
    xla_bridge,
)
from jax._src.interpreters import mlir
from jaxlib import _jax, _profiler, xla_client  # type: ignore[attr-defined]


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


def allow_persistent_cache(platform: str) -> None:
    """JAX has a fixed list for that too. An older one hides it, and remembers its first verdict."""
    state = vars(compilation_cache)
    if "_SUPPORTED_PLATFORMS" in state:
        state["_SUPPORTED_PLATFORMS"] = tuple({*state["_SUPPORTED_PLATFORMS"], platform})
    else:
        state.update(_cache_checked=True, _cache_used=True)


def set_lowering(platform: str, primitive_name: str, rule: Callable[..., Any]) -> None:
    """The rule gets the primitive first. Another plugin's rule stays.

    Several primitives have no public name, and JAX refuses a platform that was not asked for.
    """
    known = [*mlir._lowerings, *mlir._platform_specific_lowerings["cpu"]]
    primitive = next(each for each in known if each.name == primitive_name)
    mlir._platform_specific_lowerings[platform].setdefault(primitive, _entry(primitive, rule))


def set_missing_lowerings(platform: str, rule_for: Callable[[Any, bool], Any]) -> None:
    """For primitives that may not exist yet. JAX looks each up in a table of the platform's.

    ``rule_for(primitive, only_cpu_has_one)`` gives a rule like `set_lowering`'s, or None.
    """

    class Lowerings(dict[Any, Any]):
        def get(self, primitive: Any, default: Any = None) -> Any:
            if own := super().get(primitive):
                return own
            is_for_cpu = primitive in mlir._platform_specific_lowerings["cpu"]
            rule = rule_for(primitive, is_for_cpu and primitive not in mlir._lowerings)
            return _entry(primitive, rule) if rule else default

        def __contains__(self, primitive: Any) -> bool:
            return self.get(primitive) is not None

        __missing__ = get

    tables = mlir._platform_specific_lowerings
    tables[platform] = Lowerings(tables[platform])


def lower_with_constants(traced: Any, platform: str) -> Any:
    """A newer JAX would turn the large constants into arguments."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def _entry(primitive: Any, rule: Callable[..., Any]) -> Any:
    return dataclasses.replace(_cpu_entry(primitive), rule=functools.partial(rule, primitive))


def _cpu_entry(primitive: Any) -> Any:
    return mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]


def default_lowering(primitive: Any) -> Callable[..., Any]:
    """JAX has no public way to read a rule."""
    return mlir._lowerings[primitive].rule


def lower_as_on_tpu(primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Any:
    """JAX has no public way to read a platform's rule either."""
    return mlir._platform_specific_lowerings["tpu"][primitive].rule(ctx, *operands, **params)


def lower_as_on_cpu(
    primitive: Any, ctx: Any, operands: Any, params: Any, **module_fields: Any
) -> Any:
    """JAX's rules for LAPACK and for callbacks refuse a platform that they do not know."""
    module_context = ctx.module_context.replace(platforms=("cpu",), backend=None, **module_fields)
    on_cpu = ctx.replace(module_context=module_context, platforms=None)
    results = _cpu_entry(primitive).rule(on_cpu, *operands, **params)
    ctx.tokens_out = on_cpu.tokens_out
    return results


def make_plugin_client(name: str, library: Path, options: dict[str, Any]) -> Any:
    """The public ``register_plugin`` cannot be lazy, and always logs a warning."""
    if not xla_client.pjrt_plugin_loaded(name):
        api = xla_client.load_pjrt_plugin_dynamically(name, str(library))
        _profiler.register_plugin_profiler(api)
        xla_client.initialize_pjrt_plugin(name)
    store = distributed.global_state.client if "job" in options else None
    return xla_client.make_c_api_client(name, options, store)


def receive_ffi_targets(platform: str, receive: Callable[[str, int], None]) -> None:
    """Get the name and address of each typed handler, which JAX otherwise only queues."""

    def register(name: str, handler: Any, _: str, api_version: int = 0, traits: Any = 0) -> None:
        if api_version == 1:
            receive(name, _address_of(handler))

    xla_client.register_custom_call_handler(platform, register)


def queued_ffi_targets(platform: str) -> dict[str, int]:
    """Those that wait for the platform to start."""
    queued = xla_client._custom_callback.get(platform, ())
    return {name: _address_of(handler) for name, handler, version, _ in queued if version == 1}


def _address_of(handler: Any) -> int:
    capsule = handler["execute"] if isinstance(handler, dict) else handler
    address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    return address_in(capsule, name_of(capsule))


def device_assignment(compile_options: bytes) -> bytes:
    """XLA's serialized list of a program's devices."""
    assignment = parse_compile_options(compile_options).device_assignment
    if assignment is None:
        assignment = xla_client.DeviceAssignment.create(np.zeros((1, 1), np.int32))
    return assignment.serialize()


def compile_for_cpu(module: str, options: Any = None) -> tuple[Any, Any]:
    """An executable and its device. JAX compiles only what it traced, and may have no CPU."""
    client = _client_of_cpus(1)
    device = client.devices()[0]
    devices = xla_client.DeviceList((device,))
    return client.compile_and_load(module, devices, options or xla_client.CompileOptions()), device


def to_portable_artifact(module: Any, version: str) -> bytes:
    """The bytes that a plugin would get. The public serializer leaves CHLO unexpanded."""
    return _jax.mlir.serialize_portable_artifact(mlir.module_to_bytecode(module), version, True)


def distributed_state() -> Any:
    """It has the key-value store. `jax.process_count` would initialise the backends."""
    return distributed.global_state


def local_device_ids() -> list[int]:
    """`jax.distributed.initialize` keeps them only in its setting for GPUs. Empty means all."""
    chosen = xla_bridge.CUDA_VISIBLE_DEVICES.value
    return [] if chosen == "all" else list(map(int, chosen.split(",")))


def compile_options_for(module: Any) -> bytes:
    """What JAX would give a plugin for this module. It has no public way to get them alone."""
    replicas, partitions = (
        module.operation.attributes[f"mhlo.num_{name}"].value for name in ("replicas", "partitions")
    )
    positions = np.arange(replicas * partitions).reshape(replicas, partitions)
    options = compiler.get_compile_options(replicas, partitions, positions)
    building = options.executable_build_options
    building.use_spmd_partitioning = partitions > 1
    building.allow_spmd_sharding_propagation_to_output = [True]
    building.allow_spmd_sharding_propagation_to_parameters = [True]
    return options.SerializeAsString()


def check_compiler_options(compile_options: bytes) -> None:
    """They are XLA's and change nothing here, but a misspelt one should still fail."""
    options = xla_client.CompileOptions()
    options.env_option_overrides = parse_compile_options(compile_options).env_option_overrides
    if options.env_option_overrides:
        try:
            compile_for_cpu("func.func @main() { return }", options)
        except _jax.JaxRuntimeError as error:
            raise ValueError(str(error)) from error


def parse_compile_options(compile_options: bytes) -> Any:
    """A copy that may be changed. Only jaxlib can parse the protocol buffer."""
    return xla_client.CompileOptions.ParseFromString(compile_options)


def new_mlir_context() -> Any:
    """It knows MHLO too, which has no public module, and in which XLA writes a few operations."""
    return mlir.make_ir_context()


def compile_for_cpus(module: Any, options: Any) -> Any:
    """On a private client with as many devices as ``options`` asks for. It changes ``options``."""
    shape = options.num_replicas, options.num_partitions
    positions = np.arange(shape[0] * shape[1], dtype=np.int32)
    options.device_assignment = xla_client.DeviceAssignment.create(positions.reshape(shape))
    client = _client_of_cpus(positions.size)
    devices = xla_client.DeviceList(tuple(client.devices()))
    return client.compile_and_load(mlir.module_to_bytecode(module), devices, options)


@functools.cache
def _client_of_cpus(count: int) -> Any:
    return xla_client.make_cpu_client(num_devices=count)


def hlo_text(serialized_module: bytes) -> str:
    """It shows what the conversion to StableHLO drops."""
    return xla_client.XlaComputation(serialized_module).as_hlo_text()
