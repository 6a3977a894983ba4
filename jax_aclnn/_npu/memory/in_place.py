"""Offer each elementwise result the memory of the inputs that die at its launch."""

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import Allocate, Block, Free, Instruction, Launch, Slot, map_blocks


def offer_dying_inputs(block: Block) -> list[Instruction]:
    """The block must already free each slot after its last use."""
    offered = [map_blocks(instruction, offer_dying_inputs) for instruction in block]
    for i, launch in enumerate(block):
        if not isinstance(launch, Launch):
            continue
        dying, before = _freed_from(block, i + 1), i - 1
        while before >= 0 and isinstance(result := block[before], Allocate):
            offered[before] = result._replace(reusable=_reusable(launch, result.slot, dying))
            before -= 1
    return offered


def _reusable(launch: Launch, result: Slot, dying: set[Slot]) -> tuple[Slot, ...]:
    if launch.generated:
        return tuple(filter(dying.__contains__, launch.generated.overwritable.get(result, ())))
    return _same_views(launch, result, dying) if traits_of(launch.kernel).works_in_place else ()


def _freed_from(block: Block, position: int) -> set[Slot]:
    slots = set()
    while position < len(block) and isinstance(free := block[position], Free):
        slots.add(free.slot)
        position += 1
    return slots


def _same_views(launch: Launch, result: Slot, dying: set[Slot]) -> tuple[Slot, ...]:
    """The dying slots that the launch reads only through the dense view that it writes.

    The dtypes must agree too: CANN notices the overlap only if both are one descriptor.
    """
    outputs = [t for each in launch.arguments if each.is_output for t in each.tensors]
    inputs = [t for each in launch.arguments if not each.is_output for t in each.tensors]
    if [tensor.slot for tensor in outputs] != [result]:
        return ()
    dense = (outputs[0].dtype, outputs[0].shape, (), 0, None)
    others = {
        t.slot
        for t in (*inputs, *outputs)
        if (t.dtype, t.shape, t.strides, t.offset, t.offset_register) != dense
    }
    if result in others:
        return ()
    return tuple(dict.fromkeys(t.slot for t in inputs if t.slot in dying and t.slot not in others))
