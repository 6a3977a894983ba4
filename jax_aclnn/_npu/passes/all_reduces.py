"""Fewer and smaller all-reduces. XLA's partitioner leaves one for each gradient."""

import collections
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jax_aclnn._npu.ir.constants import evaluate
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name
from jax_aclnn._npu.passes.joining import (
    concatenated,
    independent_groups,
    reorderable_sums,
    replace_by_slices,
    sum_of,
)
from jax_aclnn._npu.passes.rewriter import Rewriter

# Below the first, an all-reduce costs mostly its latency. The second bounds the memory.
MOST_SMALL_BYTES, MOST_BUCKET_BYTES = 2**20, 2**25

# The partitioner computes a shard's start in a few steps.
_MOST_STEPS = 8


def fuse_all_reduces(graph: Rewriter) -> None:
    if not any(op.name == "all_reduce" for op in graph.function.body):
        return
    for op, terms in reorderable_sums(graph):
        _add_first(graph, op, terms)
    graph.commit()
    for op in graph.operations("all_reduce"):
        if len(op.results) == 1 and op.type.nbytes > MOST_SMALL_BYTES:
            _scatter_instead(graph, op)
    # One kind at a time, since two kinds may each wait for the other.
    for kind in dict.fromkeys(filter(None, map(_kind_if_small, graph.function.body))):
        graph.commit()
        for group in independent_groups(graph, lambda op: _kind_if_small(op) == kind):  # noqa: B023
            for bucket in _buckets(group):
                graph.work_on(bucket[-1])
                joined = concatenated(graph, [op.operands[0] for op in bucket])
                total = graph.add_like(bucket[0], [joined], joined.type.shape)
                replace_by_slices(graph, [op.results[0] for op in bucket], total)


def _kind_if_small(op: Operation) -> Hashable:
    if op.name != "all_reduce" or len(op.results) > 1 or not 0 < op.type.nbytes <= MOST_SMALL_BYTES:
        return None
    groups, combiner = op["replica_groups"], combiner_name(op.regions[0])
    # On one device the groups may have any form.
    has_partners = isinstance(groups, np.ndarray) and groups.size > len(groups)
    return (combiner, op.type.dtype, str(groups.tolist())) if combiner and has_partners else None


def _add_first(graph: Rewriter, last: Operation, terms: list[Var]) -> None:
    """A sum of all-reduces, as in the norm of sharded gradients, is one all-reduce of a sum."""
    alike: dict[Hashable, list[Operation]] = collections.defaultdict(list)
    for op in filter(None, (graph.single_use_producer(var, "all_reduce") for var in terms)):
        # A long sum in half precision would lose more than the short ones that it replaces.
        is_sum = combiner_name(op.regions[0]) == "add" and op.type.dtype.itemsize >= 4
        if is_sum and (kind := _kind_if_small(op)):
            alike[kind].append(op)
    if not (groups := [ops for ops in alike.values() if len(ops) > 1]):
        return
    merged = {op.results[0] for ops in groups for op in ops}
    terms = [var for var in terms if var not in merged]
    for ops in groups:
        local = sum_of(graph, [op.operands[0] for op in ops])
        terms.append(graph.add_like(ops[0], [local], last.type.shape))
    graph.replace(last.results[0], sum_of(graph, terms))


def _buckets(operations: Sequence[Operation]) -> Iterator[list[Operation]]:
    buckets: list[list[Operation]] = []
    room = 0
    for op in operations:
        if op.type.nbytes > room:
            buckets.append([])
            room = MOST_BUCKET_BYTES
        buckets[-1].append(op)
        room -= op.type.nbytes
    return (bucket for bucket in buckets if len(bucket) > 1)


def _scatter_instead(graph: Rewriter, total: Operation) -> None:
    """If each rank keeps only its own share, a reduce-scatter moves half the bytes."""
    part, groups = graph.only_user(total.results[0], "dynamic_slice"), total["replica_groups"]
    if not part or not isinstance(groups, np.ndarray) or groups.size == 0 or groups.min() < 0:
        return
    before, after = total.type.shape, part.type.shape
    axes = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    if len(axes) != 1 or before[axes[0]] != groups.shape[1] * after[axes[0]]:
        return
    [axis] = axes
    if all(
        _on_device(part.operands[1 + axis], position) == rank * after[axis]
        for (_, rank), position in np.ndenumerate(groups)
    ):
        attributes = {**total.attributes, "scatter_dimension": axis}
        share = graph.add(
            "reduce_scatter", total.operands, [part.type], total.regions, **attributes
        )
        graph.replace_operation(part, share)


def _on_device(var: Var, position: int, depth: int = _MOST_STEPS) -> np.ndarray | None:
    """An index, if it follows from the device's position alone."""
    if not (op := var.producer) or not depth or len(op.results) > 1:
        return None
    if op.name == "partition_id":
        return np.array(position, var.type.dtype)
    operands = [_on_device(each, position, depth - 1) for each in op.operands]
    known = [each for each in operands if each is not None]
    return evaluate(op, known) if len(known) == len(operands) else None
