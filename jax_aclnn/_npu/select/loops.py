"""Loops that the host counts, for the rules whose work comes in steps."""

from collections.abc import Callable, Iterable, Sequence

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import Compute, Register, Share, While
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.builder import compute, emit, host_operand, slot_of
from jax_aclnn._npu.select.copies import alias, fetch
from jax_aclnn._npu.select.values import Value, filling, slice_axis


def assign(pairs: Iterable[tuple[Value, Value]]) -> None:
    """Set each target to its value, all at once: one's value may be another target."""
    state = builder.current()
    assignments: list[Compute | Share] = []
    for target, value in pairs:
        if isinstance(target.storage, Register):
            spare = state.new_register()
            emit(Compute(spare, "copy", (host_operand(fetch(value)),), target.dtype))
            assignments.append(Compute(target.storage, "copy", (spare,), target.dtype))
        else:
            assignments.append(Share(slot_of(target), slot_of(alias(value))))
    state.instructions += assignments


def counted_loop(
    count: Register | int, step: Callable[..., Sequence[Value] | None], *initial: Value
) -> list[Value]:
    """Run ``carries = step(i, *carries)`` for each ``i`` below ``count``. ``i`` is a register."""
    state = builder.current()
    counter = state.new_register()
    carries = [filling(state.new_slot(x.type.nbytes), x.type) for x in initial]
    assign(zip(carries, initial, strict=True))
    emit(Compute(counter, "copy", (0,), dtypes.INT64))
    with state.block() as test:
        predicate = compute("less", counter, count, dtype=dtypes.BOOL)
    with state.block() as body:
        assign(zip(carries, step(counter, *carries) or (), strict=True))
        emit(Compute(counter, "add", (counter, 1), dtypes.INT64))
    emit(While(test, predicate, body))
    return carries


def slice_at(x: Value, axis: int, position: Register) -> Value:
    """The view of length 1 at a position that the host knows at run time."""
    x = builder.off_register(x)
    return builder.advance(
        slice_axis(x, axis, 0, 1), compute("multiply", position, x.strides[axis])
    )
