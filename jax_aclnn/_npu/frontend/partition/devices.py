"""Which devices a program is for, and the one program that each of them runs."""

import dataclasses
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import protobuf
from jax_aclnn._npu.frontend.partition.editing import main_of
from jax_aclnn._npu.frontend.partition.spmd import run_partitioner
from jax_aclnn._npu.frontend.partition.tidy import list_named_groups, tidy
from jax_aclnn._npu.ir.attributes import MEMORY_KIND, by_name, donated_arguments, on_host
from jax_aclnn._npu.plugin import private_jax


@dataclasses.dataclass(frozen=True)
class Placement:
    """A program's devices. ``assignment`` is XLA's form of the list.

    Its collectives, ``partition_id`` and ``replica_id`` count by position in ``devices``.
    """

    devices: tuple[int, ...]
    assignment: bytes
    replicas: int
    partitions: int


@dataclasses.dataclass(frozen=True)
class Partitioned(Placement):
    """One program for all the devices.

    ``artifact`` is what `read` takes. JAX learns how parameters and results are sharded from
    ``optimized_program``, which is MLIR's bytecode if there are partitions, and else an artifact.
    """

    artifact: bytes
    optimized_program: bytes


def place(compile_options: bytes) -> Placement:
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
    return Placement(devices, assignment, replicas, partitions)


def partition(artifact: bytes, compile_options: bytes) -> Partitioned:
    """From what the plugin is given. A program for one device passes through unchanged."""
    placement = place(compile_options)
    replicas, partitions = placement.replicas, placement.partitions
    if len(placement.devices) == 1:
        return Partitioned(**vars(placement), artifact=artifact, optimized_program=artifact)
    with private_jax.new_mlir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, artifact)
        optimized = artifact
        if partitions > 1:
            donated = donated_arguments(main_of(module))
            arguments, results = on_host(main_of(module))
            options = private_jax.parse_compile_options(compile_options)
            module, optimized = run_partitioner(module, options)
            pinned = {MEMORY_KIND: ir.StringAttr.get("pinned_host")}
            _mark(module, "arg_attrs", donated, {"jax.buffer_donor": ir.BoolAttr.get(True)})
            _mark(module, "arg_attrs", arguments, pinned)
            _mark(module, "res_attrs", results, pinned)
        else:
            list_named_groups(module)
            tidy(module, replicas, partitions)
        artifact = private_jax.to_portable_artifact(module, stablehlo.get_current_version())
    return Partitioned(**vars(placement), artifact=artifact, optimized_program=optimized)


def _devices_in(assignment: bytes) -> tuple[int, ...]:
    """Field 3 has a message for each partition, whose field 1 lists a device for each replica."""
    lists = (ids for each in protobuf.fields(assignment, 3) for ids in protobuf.fields(each, 1))
    return tuple(device for ids in lists for device in protobuf.integers(ids))


def _mark(module: ir.Module, side: str, positions: list[int], marks: dict[str, Any]) -> None:
    """XLA keeps donations and kinds of memory in tables of its own, which do not come back."""
    main = main_of(module)
    signature, known = main.attributes["function_type"].value, by_name(main.attributes).get(side)
    count = len(signature.inputs if side == "arg_attrs" else signature.results)
    merged = [by_name(known[i]) if known else {} for i in range(count)]
    for i in positions:
        merged[i] |= marks
    main.attributes[side] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, merged)))
