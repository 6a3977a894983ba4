"""Turn a program for several devices into the one that each of them runs.

XLA's SPMD partitioner does the work. jaxlib has no way to call it alone, so we start a compilation
for as many CPUs, make that fail just after the partitioner, and read the pass's dump.
"""

import dataclasses
import io
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import early_stop, locations, protobuf, stand_ins
from jax_aclnn._npu.frontend.partition.editing import main_of, untuple_custom_calls
from jax_aclnn._npu.frontend.partition.mistakes import refuse_known_mistakes
from jax_aclnn._npu.frontend.partition.tidy import list_named_groups, tidy
from jax_aclnn._npu.ir.attributes import by_name, donated_arguments
from jax_aclnn._npu.plugin import private_jax

_PASS = "spmd-partitioning"
# Converting such groups from HLO to StableHLO loses the order of their mesh's devices.
_NAME_GROUPS_BY_AXES = "xla_enable_rgv3_materialization"
_REORDERED_GROUPS = re.compile(r"replica_groups=mesh\[[^\]]*\], device_ids")


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """One program for all the devices.

    ``artifact`` is what `read` takes. Its collectives, ``partition_id`` and ``replica_id`` count by
    position in ``devices``, of which ``assignment`` is XLA's form. JAX learns how parameters and
    results are sharded from ``optimized_program``, which has PJRT's format ``mlir``.
    """

    artifact: bytes
    optimized_program: bytes
    devices: tuple[int, ...]
    assignment: bytes
    replicas: int
    partitions: int


def partition(artifact: bytes, compile_options: bytes) -> Partitioned:
    """From what the plugin is given. A program for one device passes through unchanged."""
    options = private_jax.parse_compile_options(compile_options)
    replicas, partitions = options.num_replicas, options.num_partitions
    if replicas > 1 and partitions > 1:
        raise UnimplementedError(
            f"The npu platform cannot run {replicas} replicas of a program that is also sharded "
            f"over {partitions} devices. Use shard_map in place of pmap."
        )
    assignment = private_jax.device_assignment(compile_options)
    devices = _devices_in(assignment)
    if len(devices) != replicas * partitions:
        raise ValueError(
            f"The program is for {replicas * partitions} devices, but was given {len(devices)}."
        )
    if len(devices) == 1:
        return Partitioned(artifact, artifact, devices, assignment, replicas, partitions)
    with private_jax.new_mlir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        optimized = artifact
        if partitions > 1:
            donated = tuple(donated_arguments(main_of(module)))
            module, optimized = _for_each_device(module, options)
            _mark_donated(module, donated)
        else:
            list_named_groups(module)
            tidy(module, replicas, partitions)
        artifact = private_jax.to_portable_artifact(module, stablehlo.get_current_version())
    return Partitioned(artifact, optimized, devices, assignment, replicas, partitions)


def _devices_in(assignment: bytes) -> tuple[int, ...]:
    """Field 3 has a message for each partition, whose field 1 lists a device for each replica."""
    lists = (ids for each in protobuf.fields(assignment, 3) for ids in protobuf.fields(each, 1))
    return tuple(device for ids in lists for device in protobuf.integers(ids))


def _mark_donated(module: ir.Module, donated: tuple[int, ...]) -> None:
    """XLA keeps donations in a table of its own, which does not come back."""
    main = main_of(module)
    known = by_name(main.attributes).get("arg_attrs")
    marks = [by_name(known[i]) if known else {} for i in range(len(main.arguments))]
    for i in donated:
        marks[i]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))


def _for_each_device(module: ir.Module, options: Any) -> tuple[ir.Module, bytes]:
    """The module to compile, and the bytes that describe it to JAX."""
    list_named_groups(module)
    hidden = stand_ins.hide(module)
    lines = locations.number(module) if locations.FRAMES_ARE_MIXED_UP else []
    early_stop.add(module, options.executable_build_options)
    dump = _dump_after_partitioning(module, options)
    try:
        # The dump is an HloProto, and its first field is the module.
        [hlo] = protobuf.fields(dump, 1)
        partitioned = ir.Module.parse(hlo_to_stablehlo(hlo))
        if list_named_groups(partitioned) and _REORDERED_GROUPS.search(private_jax.hlo_text(hlo)):
            raise ValueError("it names groups of devices by a mesh whose order is lost")
        untuple_custom_calls(partitioned)
        early_stop.remove(partitioned)
    except (ValueError, jax.errors.JaxRuntimeError, ir.MLIRError) as error:
        raise _no_program(f"Its dump could not be read: {error}") from error
    if lines:
        locations.restore(partitioned, lines)
    tidy(partitioned, 1, options.num_partitions)
    refuse_known_mistakes(partitioned)
    optimized = io.BytesIO()
    partitioned.operation.write_bytecode(optimized)
    stand_ins.restore(partitioned, hidden)
    # MHLO would check these against a `main` that it cannot find in a portable artifact.
    for name in by_name(partitioned.operation.attributes).keys() - {"sym_name"}:
        del partitioned.operation.attributes[name]
    return partitioned, optimized.getvalue()


def _dump_after_partitioning(module: ir.Module, options: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="jax_aclnn_partition_") as folder:
        # These replace the user's options, which are not for the CPU, and outrank XLA_FLAGS.
        flags = [
            ("xla_dump_to", folder),
            ("xla_dump_hlo_pass_re", _PASS),
            ("xla_dump_hlo_module_re", ".*"),
            ("xla_dump_hlo_pipeline_re", ".*"),
            ("xla_dump_hlo_as_proto", True),
            ("xla_dump_compress_protos", False),
            ("xla_dump_disable_metadata", False),
            ("xla_dump_max_hlo_modules", -1),
            ("xla_backend_optimization_level", 0),
        ]
        failure = _compile(module, options, [*flags, (_NAME_GROUPS_BY_AXES, False)])
        if _NAME_GROUPS_BY_AXES in failure:  # An older jaxlib has no such flag, and needs none.
            failure = _compile(module, options, flags)
        if dumps := sorted(Path(folder).glob(f"*after_{_PASS}*.pb")):
            return dumps[-1].read_bytes()
    if not failure or early_stop.caused(failure) or any(flag in failure for flag, _ in flags):
        raise _no_program(f"It left no dump of the pass {_PASS}. {failure}".strip())
    raise ValueError(f"XLA could not partition this program: {failure}")


def _compile(module: ir.Module, options: Any, flags: list[Any]) -> str:
    """The compiler's error, if any."""
    options.env_option_overrides = flags
    try:
        private_jax.compile_for_cpus(module, options)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return ""


def _no_program(reason: str) -> UnimplementedError:
    return UnimplementedError(
        f"The npu platform borrows XLA's partitioner from jaxlib, but that of JAX "
        f"{jax.__version__} does not yield the partitioned program. {reason}\nInstall a JAX that "
        "jax_aclnn was tested with. Programs for one device still run."
    )
