"""The rule for a `fusion`, which is one launch of a generated kernel."""

import collections
from collections.abc import Hashable, Sequence

from jax_aclnn._npu.codegen import kernels, plans
from jax_aclnn._npu.codegen.kernels import Kernel
from jax_aclnn._npu.codegen.layouts import lay_out
from jax_aclnn._npu.codegen.plans import Loops
from jax_aclnn._npu.codegen.unfused import emit_unfused
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.nests import Body, ancestors_of, inputs_of
from jax_aclnn._npu.ir.program import Generated, Launch, Slot
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy_into, writable
from jax_aclnn._npu.select.rules.gather import narrow, update_slice
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, unbroadcast


@rule("fusion")
def _fusion(op: Operation, *operands: Value) -> list[Value]:
    """``joins`` are the results that are stored in pieces.

    ``updates`` has, for each result that is a `dynamic_update_slice`, the type of the update and
    the positions of the array and of the starts among the operands.
    """
    types = [var.type for var in op.results]
    results = {i: builder.allocate(types[i]) for i in op["joins"]}
    targets = dict(results)
    for i, (update_type, (array, *starts)) in op["updates"].items():
        types[i] = update_type
        if all(operands[j].is_in_register or operands[j].is_constant for j in starts):
            results[i] = writable(operands[array])
            targets[i] = narrow(results[i], update_type.shape, [operands[j] for j in starts])[0]

    nests = [lay_out(nest, operands, targets, types) for nest in op["nests"]]
    if not _launch([each.loops for each in nests]):
        for each in nests:
            emit_unfused(each.loops)
    for each in nests:
        for target, source in each.copies:
            copy_into(target, source)
        results |= {i: value() for i, value in each.results.items()}
    for i, (_, (array, *starts)) in op["updates"].items():
        if i not in targets:
            results[i] = update_slice(operands[array], results[i], [operands[j] for j in starts])
    return [results[i] for i in range(len(types))]


def _launch(nests: Sequence[Loops]) -> bool:
    """False if there is no kernel for them."""
    alike: dict[Hashable, list[Loops]] = collections.defaultdict(list)
    for loops in nests:
        alike[loops.body, loops.pattern()[0]].append(loops)
    state, batches = builder.current(), list(alike.values())
    if not (kernel := state.target.choose(tuple(map(plans.plan_for, batches)))):
        return False
    instances = [
        [(loops, plans.worker_count(loops, plan, state.target.cores)) for loops in batch]
        for plan, batch in zip(kernel.plans, batches, strict=True)
    ]
    arguments, blocks = kernels.arguments_of(kernel.plans, instances)
    state.generated.setdefault(kernel.name, (kernel, [batch[0].scalars for batch in batches]))
    costs = _device_bytes(kernel, batches), _overwritable(kernel, batches)
    generated = Generated(kernel.text, blocks, *costs)
    builder.emit(Launch(kernel.name, tuple(arguments), state.source, generated=generated))
    return True


def _device_bytes(kernel: Kernel, batches: Sequence[Sequence[Loops]]) -> int:
    return sum(
        unbroadcast(view).type.nbytes * reads.get(i, loops.parts if i in loops.part_strides else 1)
        for reads, batch in zip(kernel.reads, batches, strict=True)
        for loops in batch
        for i, view in loops.views.items()
        if loops.body[i].name in ("load", "store")
    )


def _overwritable(
    kernel: Kernel, batches: Sequence[Sequence[Loops]]
) -> dict[Slot, tuple[Slot, ...]]:
    """For each result, the operands whose memory it could have.

    Copies in and out are not ordered, so the result must be computed from each read of what it
    overwrites. And nothing else may read that, in another place or on another core.
    """
    nests = [loops for batch in batches for loops in batch]
    uses = collections.Counter(view.storage for loops in nests for view in loops.views.values())

    def is_alone(view: Value) -> bool:
        is_used_once = isinstance(view.storage, int) and uses[view.storage] == 1
        starts_at_zero = not view.offset and not view.offset_register
        return is_used_once and starts_at_zero and unbroadcast(view).size == view.size

    found = {}
    for reads, batch in zip(kernel.reads, batches, strict=True):
        body = batch[0].body
        for i in (i for i, node in enumerate(body) if node.name == "store"):
            inputs = sorted(inputs_of(body, i).intersection(reads))
            loads = [j for j in inputs if reads[j] == 1 or _waits_for_all_sweeps(body, i, j)]
            for views in (loops.views for loops in batch if is_alone(loops.views[i])):
                layout = views[i].strides, views[i].dtype.itemsize
                sources = (x for x in map(views.__getitem__, loads) if is_alone(x))
                found[builder.slot_of(views[i])] = tuple(
                    builder.slot_of(x) for x in sources if (x.strides, x.dtype.itemsize) == layout
                )
    return found


def _waits_for_all_sweeps(body: Body, store: int, load: int) -> bool:
    """Reductions with equally many others before them share a sweep, and so its loads."""
    depths: list[int] = []
    for node in body:
        depths.append(max((depths[j] for j in node.operands), default=0) + (node.name == "reduce"))
    readers = {
        i
        for i, node in enumerate(body)
        if node.name == "reduce" and any(load in inputs_of(body, j) for j in node.operands)
    }
    return {depths[i] for i in readers} == {depths[i] for i in readers & ancestors_of(body, store)}
