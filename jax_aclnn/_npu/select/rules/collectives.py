"""The operations between devices, as calls of HCCL. It takes dense arrays, split along axis 0."""

import math
from collections.abc import Callable, Sequence

from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.dtypes import BOOL, FLOAT32, INT32, INT64, is_float
from jax_aclnn._npu.ir.graph import Operation, combiner_name
from jax_aclnn._npu.ir.program import (
    RAGGED_COLLECTIVE,
    REDUCTIONS,
    Argument,
    Collective,
    Launch,
    Shape,
)
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import as_movable, copy_into, reshape, retag, whole, writable
from jax_aclnn._npu.select.rules.arithmetic import (
    as_ordered,
    equal,
    from_ordered,
    in_total_order,
    select,
)
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.elementwise import as_wrapping, from_wrapping
from jax_aclnn._npu.select.rules.reductions import reduce_by_pairs
from jax_aclnn._npu.select.rules.shapes import concatenate
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, full, memory_order, transpose, untranspose

Groups = tuple[tuple[int, ...], ...]

_ON_BOOLS = {"or": "maximum", "add": "maximum", "and": "minimum", "multiply": "minimum"}


def _groups(op: Operation) -> Groups:
    """Those with more than one device. Short rows of the table are filled up with -1."""
    count = math.prod(builder.current().device_counts.values())
    if count == 1:
        return ()
    rows = op["replica_groups"].tolist() or [range(count)]
    groups = (tuple(position for position in row if position >= 0) for row in rows)
    return tuple(group for group in groups if len(group) > 1)


def _sorted(groups: Groups) -> Groups:
    """Where the order makes no difference, this lets more collectives share a communicator."""
    return tuple(tuple(sorted(group)) for group in groups)


def _sendable(x: Value) -> Value:
    return x if x.dtype in dtypes.SUPPORTED else as_movable(x)


def _launch(name: str, x: Value, result: Value, collective: Collective) -> Value:
    sent, received = (builder.tensor_of(_sendable(each)) for each in (whole(x), result))
    arguments = Argument("send", "tensor", sent), Argument("receive", "tensor", received, True)
    builder.emit(Launch(name, arguments, builder.current().source, collective=collective))
    return result


def _call(name: str, x: Value, shape: Shape, collective: Collective) -> Value:
    x = whole(x)
    return _launch(name, x, builder.allocate(x.type._replace(shape=shape)), collective)


def _gather(x: Value, groups: Groups) -> Value:
    """With a first axis for the ranks."""
    return _call("HcclAllGather", x, (len(groups[0]), *x.shape), Collective(groups))


def _split_off(x: Value, axis: int, count: int) -> Value:
    """With a first axis for the ranks, taken from ``axis``."""
    x = reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])


def _join(x: Value, axis: int) -> Value:
    """The inverse of `_split_off`."""
    x = transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
    return reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))


def _reduce(combiner: str, x: Value, call: Callable[[Value, str], Value]) -> Value:
    """HCCL reduces no unsigned integer and no bool, and promises nothing of NaN or of overflow."""
    if combiner == "add" and is_float(x.dtype):
        return call(x, combiner)
    if combiner == "multiply" and is_float(x.dtype):
        return convert(call(convert(x, FLOAT32), combiner), x.dtype)
    if combiner in ("add", "multiply"):
        return from_wrapping(call(as_wrapping(x), combiner), x.dtype)
    if not is_float(x.dtype):
        return from_ordered(call(as_ordered(x), combiner), x.dtype)
    # In the total order, the greatest and the least integer are both NaN.
    wide, winner = convert(x, FLOAT32), dtypes.value_range(INT32)[combiner == "maximum"]
    keys = call(select(equal(wide, wide), in_total_order(wide), winner), combiner)
    return convert(retag(in_total_order(keys), FLOAT32), x.dtype)


def _combiner(op: Operation, x: Value) -> str | None:
    name = combiner_name(op.regions[0]) or ""
    name = _ON_BOOLS.get(name, name) if x.dtype == BOOL else name
    return name if name in REDUCTIONS and x.dtype in dtypes.SUPPORTED else None


def _reduce_ranks(op: Operation, x: Value) -> Value:
    """For a body that HCCL lacks. The first axis has each rank's operand."""
    columns = transpose(reshape(x, (x.shape[0], -1)), [1, 0])
    return reshape(reduce_by_pairs(op.regions[0], [columns])[0], x.shape[1:])


def _all_reduce_one(op: Operation, x: Value, groups: Groups) -> Value:
    if not (combiner := _combiner(op, x)):
        count, size = op["replica_groups"].shape
        if len(groups) < count or any(len(group) != size for group in groups):
            raise UnimplementedError(
                "The npu platform reduces over groups of unequal size only with a sum, a product, "
                f"a maximum or a minimum.{called_from(op.source)}"
            )
        return _reduce_ranks(op, _gather(x, groups))

    def call(x: Value, reduction: str) -> Value:
        x = transpose(x, order := memory_order(x))
        return untranspose(
            _call("HcclAllReduce", x, x.shape, Collective(_sorted(groups), reduction)), order
        )

    return _reduce(combiner, x, call)


@rule("all_reduce")
def _all_reduce(op: Operation, *operands: Value) -> Sequence[Value]:
    groups = _groups(op)
    return [_all_reduce_one(op, x, groups) if groups and x.size else x for x in operands]


@rule("reduce_scatter")
def _reduce_scatter(op: Operation, x: Value) -> Value:
    if not (groups := _groups(op)):
        return x
    x = _split_off(x, op["scatter_dimension"], len(groups[0]))
    if not (combiner := _combiner(op, x)):
        return _reduce_ranks(op, _call("HcclAlltoAll", x, x.shape, Collective(groups)))

    def call(x: Value, reduction: str) -> Value:
        return _call("HcclReduceScatter", x, x.shape[1:], Collective(groups, reduction))

    return _reduce(combiner, x, call)


@rule("all_gather")
def _all_gather(op: Operation, *operands: Value) -> Sequence[Value]:
    if not (groups := _groups(op)):
        return operands
    return [_join(_gather(x, groups), op["all_gather_dim"]) for x in operands]


@rule("all_to_all")
def _all_to_all(op: Operation, *operands: Value) -> Sequence[Value]:
    if not (groups := _groups(op)):
        return operands
    pieces = (_split_off(x, op["split_dimension"], len(groups[0])) for x in operands)
    received = (_call("HcclAlltoAll", x, x.shape, Collective(groups)) for x in pieces)
    return [_join(x, op["concat_dimension"]) for x in received]


@rule("ragged_all_to_all")
def _ragged_all_to_all(op: Operation, x: Value, output: Value, *slices: Value) -> Value:
    """HCCL wants to be told where to put what it receives, which only the senders know."""
    groups = _groups(op)
    sources, sizes, targets, expected = (
        reshape(convert(each, INT64), (1, len(groups[0]), -1)) for each in slices
    )
    ours = transpose(concatenate([targets, sizes], 0), [1, 0, 2])
    theirs = transpose(_call("HcclAlltoAll", ours, ours.shape, Collective(groups)), [1, 0, 2])
    table = whole(concatenate([sources, sizes, expected, theirs], 0))
    x, result = whole(x), writable(output)
    sent, received = (
        builder.tensor_of(_sendable(reshape(each, (each.shape[0], -1)))) for each in (x, result)
    )
    arguments = (
        Argument("send", "tensor", sent),
        Argument("receive", "tensor", received, True),
        Argument("slices", "tensor", builder.tensor_of(table)),
    )
    source = builder.current().source
    builder.emit(Launch(RAGGED_COLLECTIVE, arguments, source, collective=Collective(groups)))
    return result


@rule("collective_permute")
def _collective_permute(op: Operation, x: Value) -> Value:
    """A device that nobody sends to gets zeros. Each chain or ring of devices is a group."""
    pairs = tuple(map(tuple, op["source_target_pairs"].reshape(-1, 2).tolist()))
    count = math.prod(builder.current().device_counts.values())
    if not pairs or (len(pairs) == count and all(source == target for source, target in pairs)):
        return x if pairs else full(x.shape, 0, x.dtype)
    linked = {position: {position} for position in range(count)}
    for source, target in pairs:
        linked |= dict.fromkeys(both := linked[source] | linked[target], both)
    groups = tuple(dict.fromkeys(tuple(sorted(each)) for each in linked.values() if len(each) > 1))
    x = whole(x)
    result = builder.allocate(x.type)
    if len(pairs) < count:
        copy_into(result, full((), 0, x.dtype))
    return _launch("HcclBatchSendRecv", x, result, Collective(groups, pairs=pairs))


@rule("partition_id", "replica_id")
def _position(op: Operation) -> Value:
    if builder.current().device_counts[op.name] == 1:
        return full((), 0, op.type.dtype)
    return builder.in_register(builder.compute("position", dtype=op.type.dtype), op.type)
