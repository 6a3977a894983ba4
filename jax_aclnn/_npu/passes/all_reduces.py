"""Fewer and smaller all-reduces. XLA's partitioner leaves one for each gradient."""

import collections
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.joining import (
    concatenated,
    independent_groups,
    replace_by_slices,
    sum_of,
    sums_of_terms,
)
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.bodies import combiner_name

# Below the first, an all-reduce costs mostly its latency. The second bounds the memory.
MOST_SMALL_BYTES, MOST_BUCKET_BYTES = 2**20, 2**25

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "reshape": lambda x: x,
    "convert": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "dynamic_slice": lambda table, index: table[index.clip(0, table.size - 1)],
}


def fuse_all_reduces(graph: Rewriter) -> None:
    if not any(op.name == "all_reduce" for op in graph.function.body):
        return
    for op, terms in sums_of_terms(graph):
        _add_first(graph, op, terms)
    graph.reorder()
    for op in graph.operations("all_reduce"):
        if len(op.results) == 1 and op.type.nbytes > MOST_SMALL_BYTES:
            _scatter_instead(graph, op)
    # One kind at a time, since two kinds may each wait for the other.
    for kind in dict.fromkeys(filter(None, map(_kind_if_small, graph.function.body))):
        graph.reorder()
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
    for op in filter(None, (graph.feeding(var, last, "all_reduce") for var in terms)):
        if combiner_name(op.regions[0]) == "add" and (kind := _kind_if_small(op)):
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
    starts = _on_each_device(graph, part.operands[1 + axes[0]], groups)
    if starts is not None and np.all(starts == np.arange(groups.shape[1]) * after[axes[0]]):
        share = graph.add_like(total, total.operands, after)
        scatter = graph.producers[share]
        scatter.name = "reduce_scatter"
        scatter.attributes = total.attributes | {"scatter_dimension": axes[0]}
        graph.replace(part.results[0], share)


def _on_each_device(graph: Rewriter, var: Var, positions: np.ndarray) -> np.ndarray | None:
    """An index, if it follows from the device's position alone."""
    op = graph.producer(var, "partition_id", "constant", *_FUNCTIONS)
    if not op or var.type.dtype.kind not in "iu" or var.type.dtype.itemsize < 4:
        return None
    if op.name == "constant":
        return np.asarray(op["value"], np.int64).ravel()
    if op.name == "partition_id":
        return positions
    if var.type.size != 1 or (
        op.name == "dynamic_slice" and not graph.producer(op.operands[0], "constant")
    ):
        return None
    operands = [_on_each_device(graph, each, positions) for each in op.operands]
    is_known = all(each is not None for each in operands) and len(operands) <= 2 + (
        op.name == "clamp"
    )
    return _FUNCTIONS[op.name](*operands) if is_known else None
