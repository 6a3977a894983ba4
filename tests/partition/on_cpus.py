"""Partition a program with no plugin, and run the result on CPUs with no partitioner."""

import collections
import re
from unittest import mock

import jax
import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir
from jax.extend.mlir.dialects import stablehlo
from jaxlib import _jax, xla_client

from jax_aclnn._npu.frontend import overrides
from jax_aclnn._npu.frontend.partition import partition
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.plugin import private_jax

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")


class CompilingError(Exception):
    """Carries JAX's compile options out of its compiler."""


def plugin_inputs(function, *arguments, platform="npu"):
    """The artifact and the options that JAX would hand a plugin."""
    overrides.install()
    lowered = function.trace(*arguments).lower(lowering_platforms=(platform,))

    def stop(*arguments, **_):
        [options] = [each for each in arguments if isinstance(each, xla_client.CompileOptions)]
        raise CompilingError(options.SerializeAsString())

    try:
        with mock.patch.object(compiler, "compile_or_get_cached", stop):
            lowered.compile()
    except CompilingError as caught:
        version = stablehlo.get_current_version()
        return private_jax.to_portable_artifact(lowered.compiler_ir(), version), caught.args[0]
    raise AssertionError("JAX compiled nothing")


def partitioned(function, *arguments, platform="npu"):
    return partition(*plugin_inputs(function, *arguments, platform=platform))


def operations(program, *names):
    module = read(program.artifact)
    return [op for op in module.main.walk() if not names or op.name in names]


def collectives(program):
    return dict(collections.Counter(op.name for op in operations(program, *COLLECTIVES)))


def shardings(program):
    """Of the parameters and of the results, found as JAX finds them in an OptimizedProgram."""
    hlo = _jax.mlir.mlir_module_to_xla_computation(program.optimized_program).as_hlo_module()
    results = hlo.spmd_output_sharding
    is_tuple = results.type == xla_client.OpSharding.Type.TUPLE
    sides = hlo.spmd_parameters_shardings or [], results.tuple_shardings if is_tuple else [results]
    devices = [jax.devices("cpu")[i] for i in range(len(program.devices))]
    return [[jax._src.sharding_impls.GSPMDSharding(devices, x) for x in side] for side in sides]


def _as_replicas(program):
    """The same text, but with each device a replica, so that XLA has nothing to partition."""
    with mlir.make_ir_context() as context:
        text = str(stablehlo.deserialize_portable_artifact(context, program.artifact))
    text = re.sub(r"^module .*", "module {", text).replace("partition_id", "replica_id")
    # Our composites come back with a mere name for a body.
    text = re.sub(r"stablehlo.custom_call @(erf\w*)(\(%\w+\))", r'"chlo.\1"\2', text)
    text = re.sub(r"channel_handle = #stablehlo.channel_handle<.*?>, ", "", text)
    text = re.sub(r", use_global_device_ids|^ *sdy.mesh .*", "", text, flags=re.MULTILINE)
    return re.sub(
        r'mhlo.sharding = ".*?"|jax.buffer_donor = true', lambda m: f"x.y{m.start()}", text
    )


def run(program, *arguments):
    """The whole results. Devices that should hold the same part must agree."""
    count = len(program.devices)
    devices = jax.devices("cpu")[:count]
    options = xla_client.CompileOptions()
    options.num_replicas = count
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(count)[:, None])
    options.env_option_overrides = [("xla_backend_optimization_level", 0)]
    executable = devices[0].client.compile_and_load(
        _as_replicas(program), xla_client.DeviceList(tuple(devices)), options
    )
    parameters, results = shardings(program)
    leaves = zip(jax.tree.leaves(arguments), parameters, strict=True)
    placed = [jax.device_put(np.asarray(x), sharding) for x, sharding in leaves]
    outputs = executable.execute_sharded(placed).disassemble_into_single_device_arrays()
    return [_assemble(*pair, devices) for pair in zip(outputs, results, strict=True)]


def _assemble(shards, sharding, devices):
    shards = list(map(np.asarray, shards))
    tiling = sharding._to_xla_hlo_sharding(shards[0].ndim)
    tiles = [1] * shards[0].ndim if tiling.is_replicated() else tiling.tile_assignment_dimensions()
    shape = tuple(size * tile for size, tile in zip(shards[0].shape, tiles, strict=False))
    places, whole = sharding.devices_indices_map(shape), np.empty(shape, shards[0].dtype)
    for device, shard in zip(devices, shards, strict=True):
        whole[places[device]] = shard
    for device, shard in zip(devices, shards, strict=True):
        np.testing.assert_array_equal(whole[places[device]], shard)
    return whole
