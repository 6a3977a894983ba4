"""Which factors of an attention become which axes of a kernel."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_aclnn._families.attention_arguments import LIMITS
from jax_aclnn._npu.ir.graph import Var
from jax_aclnn._npu.passes.attention.formulas import Attention
from jax_aclnn._npu.passes.attention.inputs import Input
from jax_aclnn._npu.passes.factors import (
    TANGLED,
    Axes,
    Factor,
    MismatchError,
    Placed,
    factors_of,
    look_back,
    rearrange,
    resolved,
    size_of,
)
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_STEPS = 16


class Roles(NamedTuple):
    """The factors of the kernel's axes. The query's heads are ``key_heads`` and then ``group``."""

    batch: list[Factor]
    key_heads: list[Factor]
    group: list[Factor]
    queries: list[Factor]
    keys: list[Factor]

    def of_queries(self, size: Sequence[Factor]) -> Axes:
        return [self.batch, self.queries, self.key_heads + self.group, size]

    def of_keys(self, size: Sequence[Factor]) -> Axes:
        return [self.batch, self.keys, self.key_heads, size]

    def of_scores(self) -> Axes:
        return [self.batch, self.key_heads + self.group, self.queries, self.keys]


def assign_roles(found: Attention) -> Roles:
    """Any choice is right. This one usually needs no copy, and no larger mask."""
    arrays = filter(None, (*(mask.array for mask in found.masks), found.bias))
    masked = {factor for each in arrays for factor in resolved(each.varying)}
    shared, keys = found.shared_rows(), resolved(found.keys)
    order = _memory_order(found.sides[1].root)
    own = sorted(set(found.rows()) - set(shared), key=lambda x: (order + found.rows()).index(x))
    # Repeated keys and the heads of a group are shared too, but have no axis in the first operand.
    queries = sorted(shared, key=lambda factor: (factor in masked, factor.size))[-1:]
    group = [factor for factor in shared if factor not in queries]
    later = order[order.index(keys[0]) :] if keys[0] in order else own[-1:]
    if queries and masked.intersection(own) and queries[0] in masked:
        later = [factor for factor in own if factor not in masked]
    key_heads = [factor for factor in own if factor in later]
    if size_of(key_heads + group) > LIMITS[1]:
        key_heads = []
    return Roles([x for x in own if x not in key_heads], key_heads, group, queries, keys)


def _memory_order(array: Placed) -> list[Factor]:
    """An elementwise result lies in memory as its operand does."""
    for _ in range(_MOST_STEPS):
        op = array.var.producer
        same = [x for x in op.operands if x.type.shape == op.type.shape] if op else []
        if not op or not op.is_elementwise or not same:
            break
        roots = (look_back(Placed(var, array.axes)) for var in same)
        array = max(roots, key=lambda root: root.var.type.size)
    return factors_of(array.axes)


def arranged(graph: Rewriter, array: Placed, axes: Axes, dtype: np.dtype) -> Var:
    if not set(factors_of(array.axes)) <= set(factors_of(axes)):
        raise MismatchError(TANGLED)
    return rearrange(graph, graph.convert(array.var, dtype), array.axes, axes)


def combined(graph: Rewriter, name: str, arrays: Sequence[tuple[Var, Input]], axes: Axes) -> Var:
    """Each stands for the root of an input. An axis along which none varies gets size 1."""
    varying = {factor for _, each in arrays for factor in resolved(each.varying)}
    axes = [axis if varying.intersection(resolved(axis)) else [] for axis in axes]
    views = [rearrange(graph, var, each.root.axes, axes) for var, each in arrays]
    return functools.reduce(functools.partial(graph.elementwise, name), views)
