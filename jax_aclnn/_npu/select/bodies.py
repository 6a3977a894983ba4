"""The function of scalars that a reduction, a scatter or a sort carries, applied to arrays."""

from collections.abc import Callable, Sequence

from jax_aclnn._npu.ir.graph import Function, Operation
from jax_aclnn._npu.ir.program import ArrayType, Register
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy_into, reshape
from jax_aclnn._npu.select.loops import counted_loop, slice_at
from jax_aclnn._npu.select.selection import emit_function
from jax_aclnn._npu.select.values import Value, broadcast_shapes, broadcast_to

# From the earlier elements of each operand and the later ones, to their combination.
Combine = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


def is_elementwise(body: Function) -> bool:
    """Whether its rules can take whole arrays in place of scalars."""

    def takes_arrays(op: Operation) -> bool:
        is_scalar = not any(var.type.shape for var in (*op.operands, *op.results))
        return is_scalar and (op.is_elementwise or op.name in ("constant", "broadcast_in_dim"))

    return all(map(takes_arrays, body.body))


def apply_body(body: Function, operands: Sequence[Value]) -> list[Value]:
    """The operands broadcast. A body with a loop, a branch or an array runs for each element."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    if is_elementwise(body) and 0 not in shape:
        return [broadcast_to(result, shape) for result in emit_function(body, operands)]
    results = [builder.allocate(ArrayType(shape, var.type.dtype)) for var in body.results]
    if 0 in shape:
        return results
    inputs = [reshape(broadcast_to(x, shape), (-1,)) for x in operands]

    def step(i: Register) -> None:
        scalars = emit_function(body, [reshape(slice_at(x, 0, i), ()) for x in inputs])
        for result, scalar in zip(results, scalars, strict=True):
            copy_into(slice_at(reshape(result, (-1,)), 0, i), scalar)

    counted_loop(results[0].size, step)
    return results


def combining(body: Function) -> Combine:
    return lambda earlier, later: apply_body(body, [*earlier, *later])
