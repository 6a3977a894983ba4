"""A nest as separate launches, which check its kernel, and run if that fails."""

from collections.abc import Callable

from jax_aclnn._npu.codegen.operations import as_operation
from jax_aclnn._npu.codegen.plans import Loops
from jax_aclnn._npu.ir.dtypes import INT32, identity_of
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.nests import REDUCTIONS, stored_node
from jax_aclnn._npu.ir.program import ArrayType, Register
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy_into, reshape, retag
from jax_aclnn._npu.select.rules.arithmetic import add, multiply
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.random import CIPHERS
from jax_aclnn._npu.select.rules.reductions import best_and_index, reduce_with_kernel
from jax_aclnn._npu.select.rules.shapes import iota
from jax_aclnn._npu.select.selection import RULES
from jax_aclnn._npu.select.values import Value, broadcast_to, full, unbroadcast

# It gets a node's position, its value and its operands, and returns the value to go on with.
Adjustment = Callable[[int, Value, list[Value]], Value]


def emit_unfused(loops: Loops, adjust: Adjustment = lambda i, value, operands: value) -> None:
    values: dict[int, Value] = {}
    for i, node in enumerate(loops.body):
        operands = [values[each] for each in node.operands]
        if node.name == "store":
            _store(loops, i, *operands)
        else:
            with builder.current().writing():
                values[i] = adjust(i, _evaluate(loops, i, operands), operands)


def reduce_like(loops: Loops, node: int, combiner: str, x: Value, *indices: Value) -> Value:
    """Along the axes of that node, and broadcast back."""
    flags = loops.views[node].strides
    axes = [axis for axis, flag in enumerate(flags) if flag]
    if indices:
        total = best_and_index(combiner, x, indices[0], axes)[1]
    else:
        total = reduce_with_kernel(combiner, x, axes)
    kept = tuple(1 if flag else size for size, flag in zip(loops.shape, flags, strict=True))
    return broadcast_to(reshape(total, kept), loops.shape)


def _evaluate(loops: Loops, i: int, operands: list[Value]) -> Value:
    node, shape = loops.body[i], loops.shape
    result_type = ArrayType(shape, node.dtype)
    if node.name == "scalar":
        if isinstance(scalar := loops.scalars[i], Register):
            return builder.in_register(scalar, result_type)
        return full(shape, scalar, node.dtype)
    if node.name == "load":
        return loops.views[i].view(shape, loops.views[i].strides)
    if node.name == "iota":
        total = full(shape, loops.views[i].offset, INT32)
        for axis, stride in enumerate(loops.views[i].strides):
            total = add(total, multiply(iota(result_type, axis), stride)) if stride else total
        return retag(total, node.dtype)
    if node.name in REDUCTIONS:
        operands = operands if operands[1:] else [convert(operands[0], node.dtype)]
        return reduce_like(loops, i, node.attribute, *operands)
    if node.name in CIPHERS:
        return _random_words(node.name, *operands)[node.attribute]
    name, attributes, position = as_operation(node)
    if position is not None:
        operands = [
            *operands[:position],
            full(shape, node.attribute, node.dtype),
            *operands[position:],
        ]
    return RULES[name](Operation(name, [], [Var(result_type)], attributes, (), ""), *operands)


@builder.memoized
def _random_words(cipher: str, *operands: Value) -> list[Value]:
    return CIPHERS[cipher](operands[:2], operands[2:])


def _store(loops: Loops, i: int, x: Value) -> None:
    """The first core's part of a partial reduction gets it all."""
    target = unbroadcast(loops.views[i].view(loops.shape, loops.views[i].strides))
    if i in loops.part_strides and loops.parts > 1:
        combiner = stored_node(loops.body, i).attribute
        parts = target.view((loops.parts, *target.shape), (loops.part_strides[i], *target.strides))
        copy_into(parts, full((), identity_of(combiner, x.dtype), x.dtype))
    copy_into(target, x.view(target.shape, x.strides))
