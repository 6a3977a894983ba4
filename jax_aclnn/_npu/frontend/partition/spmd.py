"""Borrows XLA's SPMD partitioner. The rest of the package sees only `run_partitioner`.

jaxlib has no way to call it alone. So we start a compilation for as many CPUs, make that fail just
after the partitioner, and read the pass's dump.
"""

import io
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.extend.mlir import hlo_to_stablehlo, ir

from jax_aclnn import _compat
from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import early_stop, locations, protobuf, stand_ins, starts
from jax_aclnn._npu.frontend.partition.editing import untuple_custom_calls
from jax_aclnn._npu.frontend.partition.mistakes import refuse_known_mistakes
from jax_aclnn._npu.frontend.partition.padding import simplify_padding
from jax_aclnn._npu.frontend.partition.tidy import list_named_groups, tidy
from jax_aclnn._npu.ir.attributes import by_name
from jax_aclnn._npu.plugin import private_jax

_PASS = "spmd-partitioning"
# Converting such groups from HLO to StableHLO loses the order of their mesh's devices.
_NAME_GROUPS_BY_AXES = "xla_enable_rgv3_materialization"
_REORDERED_GROUPS = re.compile(r"replica_groups=mesh\[[^\]]*\], device_ids")


def run_partitioner(module: ir.Module, options: Any) -> tuple[ir.Module, bytes]:
    """The module for each device, and the bytes that describe it to JAX."""
    try:
        return _partition(module, options)
    except Exception as error:
        # On a jaxlib that we have not tried, even what looks like a refusal may be our own fault.
        is_refusal = isinstance(error, ValueError) and _compat.is_jaxlib_tried()
        if is_refusal or isinstance(error, UnimplementedError):
            raise
        raise _no_program(f"{type(error).__name__}: {error}") from error


def _partition(module: ir.Module, options: Any) -> tuple[ir.Module, bytes]:
    list_named_groups(module)
    simplify_padding(module)
    starts.clamp_starts(module)
    hidden = stand_ins.hide(module)
    lines = locations.number(module) if _compat.SHARDY_MIXES_UP_FRAMES else []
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
    starts.remove_needless_clamps(partitioned)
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
    oldest, newest = (".".join(map(str, version)) for version in _compat.TRIED_JAXLIBS)
    if not _compat.is_jaxlib_tried():
        advice = f"It was tried with {oldest} to {newest}, so install one of those"
    else:
        advice = "Please report this"
    return UnimplementedError(
        f"The npu platform borrows XLA's partitioner from jaxlib, but that of JAX "
        f"{jax.__version__} does not yield the partitioned program. {reason}\n{advice}. Programs "
        "for one device still run."
    )
