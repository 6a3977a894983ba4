"""Show what a function would do on the NPU, without running it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn import _settings
from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._npu.codegen.settings import target_for
from jax_aclnn._npu.compiler import compile_module
from jax_aclnn._npu.explain.ai_cpu import runs_on_ai_cpu
from jax_aclnn._npu.explain.matrix_work import matrix_work
from jax_aclnn._npu.explain.records import (
    PlannedCollective,
    PlannedLaunch,
    PlannedTransfer,
    Step,
    Wait,
)
from jax_aclnn._npu.explain.report import Report
from jax_aclnn._npu.explain.traffic import device_bytes
from jax_aclnn._npu.frontend import overrides
from jax_aclnn._npu.frontend.partition import partition
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.frontend.sources import scope_of
from jax_aclnn._npu.ir.graph import Missed
from jax_aclnn._npu.ir.program import (
    RAGGED_COLLECTIVE,
    ArrayType,
    Block,
    Case,
    Collective,
    Fetch,
    ForeignCall,
    HostOperation,
    Instruction,
    Launch,
    Program,
    Register,
    Tensor,
    Transfer,
    While,
    walk,
)
from jax_aclnn._npu.memory.overlap import work_beside
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.select import host
from jax_aclnn._npu.select.targets import FFI_HANDLERS
from jax_aclnn._trace import TensorInfo

_OTHER_PLATFORM = (
    "JAX's default platform is {}, not npu. A library that asks for it takes its branch for that "
    "platform, so a real run may differ widely. Start Python with JAX_PLATFORMS=npu,cpu "
    "JAX_ACLNN_BACKEND=emulator, and JAX_ACLNN_EMULATOR_DEVICES=8 for a mesh of 8."
)
_UNCOUNTED_LOOP = "Only the device knows how often a loop runs, so its body counts once."
_OTHER_WAITS = "callback", "predicate", "sizes"
_BRANCHES = "All the branches of a cond count, though only one runs."


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `function` for the `npu` platform, run nothing, and report on the result.

    It needs no NPU, and plans for the live platform's CANN or else the newest. It refuses what a
    real compilation would, but lists host operations whatever `JAX_ACLNN_HOST_OPERATIONS` says.

    Args:
        function: Any function that `jax.jit` takes. If it is jitted already, its static and
            donated arguments count.
        *args: Its arguments. A `jax.ShapeDtypeStruct` can stand for an array. Its sharding may
            be over any devices, or over a `jax.sharding.AbstractMesh`.
        **kwargs: Its keyword arguments.

    Returns:
        A report with `launches`, `collectives`, `host_operations`, `synchronisations`, `missed`,
        `device_bytes`, `flops` and `peak_bytes`. It prints as tables of where the time would go.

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
    FFI_HANDLERS.update(private_jax.queued_ffi_targets("npu"))
    graph = read(placement.artifact)
    runtime = live_npu()
    chip = target_for(None if runtime == "foreign" else runtime).for_planning()
    program = compile_module(graph, chip, placement.replicas, placement.partitions)
    for trip in host.trips_of(program):
        host.prepare(trip)  # which refuses what the CPU cannot run either
    report = report_on(program, list(steps_of(program)), len(placement.devices), graph.missed)
    if (platform := jax.default_backend()) != "npu":
        report.notes.insert(0, _OTHER_PLATFORM.format(platform))
    return report


def steps_of(program: Program) -> Iterator[Step]:
    for instruction, in_loop, repeats, beside in _with_repeats(program.body, False, 1):
        source = getattr(instruction, "source", "")
        step: dict[str, Any] = {"source": str(source), "scope": scope_of(source)}
        step |= {"in_loop": in_loop, "repeats": repeats}
        match instruction:
            case Launch(name, arguments, collective=Collective(groups)):
                if name == RAGGED_COLLECTIVE:
                    yield Wait("sizes", **step)
                sizes = (ArrayType(x.value.shape, x.value.dtype).nbytes for x in arguments[:2])
                yield PlannedCollective(name, max(sizes), groups, beside, **step)
            case Launch(kernel, arguments):
                described = {each.name: _describe(each.name, each.value) for each in arguments}
                costs = runs_on_ai_cpu(instruction), device_bytes(instruction)
                work = matrix_work(instruction)
                ir = instruction.generated.text if instruction.generated else None
                yield PlannedLaunch(kernel, described, *costs, work, ir, **step)
            case ForeignCall(target=target, operands=operands, results=results):
                described = {"in": _describe("in", operands), "out": _describe("out", results)}
                nbytes = sum(ArrayType(x.shape, x.dtype).nbytes for x in (*operands, *results))
                yield PlannedLaunch(target, described, False, nbytes, **step)
            case Transfer(nbytes=nbytes, to_host=to_host):
                yield PlannedTransfer("to host" if to_host else "to device", nbytes, beside, **step)
            case HostOperation(name=name):
                yield Wait(name, **step)
            case Fetch():
                yield Wait("predicate", **step)


def report_on(
    program: Program, steps: Sequence[Step], devices: int, missed: Sequence[Missed]
) -> Report:
    waits = [each for each in steps if isinstance(each, Wait)]
    instructions = [each for each, _ in walk(program.body)]
    notes = []
    if any(isinstance(each, While) and each.trip_count is None for each in instructions):
        notes.append(_UNCOUNTED_LOOP)
    if any(isinstance(each, Case) for each in instructions):
        notes.append(_BRANCHES)
    if program.double_precision:
        notes.append(host.DOUBLE_PRECISION.format(program.double_precision[0]))
    return Report(
        name=program.name,
        launches=[each for each in steps if isinstance(each, PlannedLaunch)],
        host_operations=[each for each in waits if each.name not in _OTHER_WAITS],
        synchronisations=waits,
        peak_bytes=program.peak_bytes,
        collectives=[each for each in steps if isinstance(each, PlannedCollective)],
        devices=devices,
        missed=list(missed),
        notes=notes,
        transfers=[each for each in steps if isinstance(each, PlannedTransfer)],
        peak_host_bytes=program.peak_host_bytes,
    )


def _with_repeats(
    block: Block, in_loop: bool, repeats: int
) -> Iterator[tuple[Instruction, bool, int, int]]:
    """The last is the matrix work that runs beside the instruction."""
    beside = dict(work_beside(block, _sure_work))
    for position, instruction in enumerate(block):
        yield instruction, in_loop, repeats, beside.get(position, 0)
        if isinstance(instruction, While):
            steps = 1 if instruction.trip_count is None else instruction.trip_count
            inner = [*instruction.condition, *instruction.body]
            yield from _with_repeats(inner, True, repeats * steps)
        elif isinstance(instruction, Case):
            for branch in instruction.branches:
                yield from _with_repeats(branch, in_loop, repeats)


def _sure_work(instruction: Instruction) -> int:
    match instruction:
        case Launch():
            return sum(matrix_work(instruction).values())
        case While(condition, _, body, trip_count):
            steps = 1 if trip_count is None else trip_count
            return steps * sum(map(_sure_work, [*condition, *body]))
        case Case(_, branches):
            return min(sum(map(_sure_work, branch)) for branch in branches)
    return 0


def _describe(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_describe(f"{name}[{i}]", member) for i, member in enumerate(value))
    if isinstance(value, Tensor):
        return TensorInfo(name, value.dtype.name, value.shape)
    if isinstance(value, Register):
        return "known at run time"
    return value.item() if isinstance(value, np.generic) else value
