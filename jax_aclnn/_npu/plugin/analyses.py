"""`explain`'s figures, for JAX's ``memory_analysis``, ``cost_analysis`` and ``as_text``."""

import io
import json
from collections.abc import Iterable

from jax.extend.mlir import ir

from jax_aclnn._npu.explain.explain import report_on, steps_of
from jax_aclnn._npu.explain.records import PlannedCollective, PlannedTransfer, Step, Wait
from jax_aclnn._npu.frontend.partition import Partitioned
from jax_aclnn._npu.frontend.read import parse
from jax_aclnn._npu.ir.attributes import by_name
from jax_aclnn._npu.ir.program import Allocation, ArrayType, Program
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.plugin.serialize import Analyses, Memory

_ATTRIBUTES = "mhlo.frontend_attributes"


def analyse(program: Program, placement: Partitioned) -> Analyses:
    steps = list(steps_of(program))
    report = report_on(program, steps, len(placement.devices), ())
    costs: dict[str, float] = {
        "flops": sum(report.flops.values()),
        **{f"flops in {dtype}": count for dtype, count in report.flops.items()},
        "bytes accessed": report.device_bytes,
        "optimal_seconds": report.estimated_seconds,
        "launches": sum(each.repeats for each in report.launches),
        "collective bytes": sum(each.repeats * each.nbytes for each in report.collectives),
        "synchronisations": sum(each.repeats for each in report.synchronisations),
    }
    memory = _memory(program)
    listing = {**costs, "peak bytes": memory.peak, "steps": list(map(_line, steps))}
    return Analyses(_with_listing(placement, json.dumps(listing, indent=1)), memory, costs)


def _memory(program: Program) -> Memory:
    """The constants count as code, as they do on a GPU."""
    code = sum(map(len, program.constants.values()))
    return Memory(code, *_held(program, False), program.peak_bytes, *_held(program, True))


def _held(program: Program, is_on_host: bool) -> tuple[int, int, int, int]:
    def total(arrays: Iterable[ArrayType | Allocation]) -> int:
        return sum(each.nbytes for each in arrays if each.is_on_host == is_on_host)

    results = total(array_type for _, array_type in program.results)
    aliased = max(0, results - total(each for each in program.allocations if not each.is_arena))
    temporaries = total(program.allocations) - results + aliased
    return total(program.parameters), results, aliased, temporaries


def _line(step: Step) -> str:
    if isinstance(step, PlannedCollective | PlannedTransfer):
        what = f"{step.name}({step.nbytes} bytes)"
    else:
        what = f"wait for {step.name}" if isinstance(step, Wait) else str(step)
    repeats = f"{step.repeats} x " * step.in_loop
    return " | ".join(filter(None, (repeats + what, step.scope, step.source)))


def _with_listing(placement: Partitioned, listing: str) -> bytes:
    """XLA prints an attribute that is JSON as it is, line by line."""
    if placement.partitions > 1:
        module = ir.Module.parse(placement.optimized_program, private_jax.new_mlir_context())
    else:
        module = parse(placement.optimized_program)
    attributes, bytecode = module.operation.attributes, io.BytesIO()
    # The partitioner notes the CPU's packed layouts of small types, on which jaxlib 0.8 crashes.
    for name in by_name(attributes):
        if name.startswith("mhlo.xla_entry_computation"):
            del attributes[name]
    with module.context:
        known = by_name(attributes).get(_ATTRIBUTES)
        ours = {"npu": ir.StringAttr.get(listing)}
        attributes[_ATTRIBUTES] = ir.DictAttr.get((by_name(known) if known else {}) | ours)
    module.operation.write_bytecode(bytecode)
    return bytecode.getvalue()
