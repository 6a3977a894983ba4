"""Show what a function would do on the NPU, without running it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn import _settings
from jax_aclnn._npu.compiler import compile_stablehlo
from jax_aclnn._npu.explain.ai_cpu import runs_on_ai_cpu
from jax_aclnn._npu.explain.report import PlannedCollective, PlannedLaunch, Report, Wait
from jax_aclnn._npu.explain.traffic import device_bytes
from jax_aclnn._npu.frontend import overrides
from jax_aclnn._npu.frontend.partition import partition
from jax_aclnn._npu.ir.program import (
    ArrayType,
    Collective,
    Fetch,
    ForeignCall,
    HostOperation,
    Launch,
    Register,
    Tensor,
    walk,
)
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._trace import TensorInfo


def _describe(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_describe(f"{name}[{i}]", member) for i, member in enumerate(value))
    if isinstance(value, Tensor):
        return TensorInfo(name, value.dtype.name, value.shape)
    if isinstance(value, Register):
        return "known at run time"
    return value.item() if isinstance(value, np.generic) else value


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `function` for the `npu` platform, run nothing, and report on the result.

    It needs no NPU and no `JAX_PLATFORMS`. Host operations are listed, and never refused.

    Args:
        function: Any function that `jax.jit` takes. If it is jitted already, its static and
            donated arguments count.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array. Its sharding may
            be over any devices, or over a `jax.sharding.AbstractMesh`.
        **kwargs: Its keyword arguments.

    Returns:
        A report with `launches`, `host_operations`, `synchronisations` and `peak_bytes`, which
        prints as a short table.

    Examples:
        >>> x = jax.ShapeDtypeStruct((8, 8), jnp.float32)
        >>> report = jax_aclnn.explain(lambda x: jax_aclnn.silu(x @ x.T), x)
        >>> print(report.launches[0])
        aclnnMm(self: float32[8, 8], mat2: float32[8, 8], out: float32[8, 8], cubeMathType=0)
        >>> report.host_operations
        []
    """
    overrides.install()
    jitted: Any = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    # Which library would run the kernels makes no difference here.
    with _settings.backend("xla" if _settings.current().backend == "xla" else "auto"):
        lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("npu",))
    version = stablehlo.get_current_version()
    module = lowered.compiler_ir()
    placement = partition(
        private_jax.to_portable_artifact(module, version), private_jax.compile_options_for(module)
    )
    program = compile_stablehlo(placement.artifact, placement.replicas, placement.partitions)

    launches, host_operations, waits, collectives = [], [], [], []
    for instruction, in_loop in walk(program.body):
        match instruction:
            case Launch(name, arguments, source, collective=Collective(groups)):
                nbytes = max(
                    ArrayType(each.value.shape, each.value.dtype).nbytes for each in arguments
                )
                collectives.append(PlannedCollective(name, nbytes, groups, source, in_loop))
            case Launch(kernel, arguments, source):
                described = {each.name: _describe(each.name, each.value) for each in arguments}
                costs = runs_on_ai_cpu(instruction), device_bytes(instruction)
                launches.append(PlannedLaunch(kernel, described, source, in_loop, *costs))
            case ForeignCall(target, _, _, operands, results, source):
                described = {"in": _describe("in", operands), "out": _describe("out", results)}
                launches.append(PlannedLaunch(target, described, source, in_loop))
            case HostOperation(name, _, _, _, source, is_callback):
                waits.append(Wait(name, source, in_loop))
                host_operations += [] if is_callback else waits[-1:]
            case Fetch(_, _, _, source):
                waits.append(Wait("predicate", source, in_loop))
    sharding = collectives, len(placement.devices)
    return Report(program.name, launches, host_operations, waits, program.peak_bytes, *sharding)
