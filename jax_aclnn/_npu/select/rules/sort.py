"""Sorting. The AI Core sorts only floats, and promises no place for NaN or -0.

So every key becomes an integer, which is sorted stably by each 16 bits in turn, from the lowest.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.ir.dtypes import FLOAT32, INT64, is_float
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.ir.structure import structure_of
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.bodies import is_elementwise
from jax_aclnn._npu.select.copies import reshape, retag
from jax_aclnn._npu.select.rules.arithmetic import add, bitwise_not, in_total_order
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.rows import read_windows
from jax_aclnn._npu.select.rules.shapes import iota
from jax_aclnn._npu.select.selection import emit_function, rule
from jax_aclnn._npu.select.values import Value, broadcast_to, move_axes_last, slice_axis, transpose


def _digits(key: Value) -> list[Value]:
    """From the lowest. Only the highest has a sign."""
    count = key.dtype.itemsize // 2
    if count <= 1:
        return [key]
    kinds = "u" * (count - 1) + key.dtype.kind
    return [retag(key, np.dtype(f"{kind}2"), part) for part, kind in enumerate(kinds)]


def _take_along_last_axis(x: Value, order: Value) -> Value:
    matrix, columns = reshape(x, (-1, x.shape[-1])), reshape(order, (-1, order.shape[-1]))
    starts = {0: iota(columns.type, 0), 1: columns}
    return reshape(read_windows(matrix, (1, 1), starts, columns.shape), order.shape)


def order_of_rows(matrix: Value, descending: bool = False) -> Value:
    """The kernel alone, which is stable."""
    values, order = map(builder.allocate, (matrix.type, ArrayType(matrix.shape, INT64)))
    builder.launch_into(kernels.SORT, matrix, True, 1, descending, values, order)
    return order


def argsort(keys: Sequence[Value]) -> Value:
    """The stable order along the last axis, for integer keys of which the first counts most."""
    order = None
    for digit in (digit for key in reversed(keys) for digit in _digits(key)):
        digit = reshape(convert(digit, FLOAT32), (-1, digit.shape[-1]))
        if order:
            digit = _take_along_last_axis(digit, order)
        moves = order_of_rows(digit)
        order = _take_along_last_axis(order, moves) if order else moves
    assert order
    return reshape(order, keys[0].shape)


def _expressions(comparator: Function) -> list[dict[Var, Hashable]]:
    """For the left and the right elements: what each variable computes from them alone."""
    numbers: dict[Hashable, Hashable] = {}
    sides = []
    for side in (0, 1):
        names: dict[Var, Hashable] = {
            var: (i,) for i, var in enumerate(comparator.parameters[side::2])
        }
        for op in comparator.body:
            names[op.results[0]] = numbers.setdefault(structure_of(op, names), len(numbers))
        sides.append(names)
    return sides


def _keys(comparator: Function, operands: Sequence[Value]) -> list[Value]:
    """The keys of a comparator of the form ``a < b or (a == b and ...)``, as JAX writes it."""
    if not is_elementwise(comparator):
        raise NoKernelError
    emit_function(comparator, [x for x in operands for _ in range(2)])
    producers = {op.results[0]: op for op in comparator.body}
    values, expressions = builder.current().values, _expressions(comparator)

    def key_of(op: Operation | None, *directions: str) -> Value:
        if not op or op.attributes.get("comparison_direction") not in directions:
            raise NoKernelError
        left, right = op.operands
        if expressions[0].get(left, left) != expressions[1].get(right, right):
            raise NoKernelError
        key = values[left]
        if is_float(key.dtype):
            is_total = op.attributes.get("compare_type") == "TOTALORDER"
            key = in_total_order(key if is_total else add(key, 0.0))  # which makes -0 into +0
        return broadcast_to(key, operands[0].shape)

    keys: list[Value] = []
    rest = producers.get(comparator.results[0])
    while True:
        has_more = rest is not None and rest.name == "or"
        test, tie = map(producers.get, rest.operands) if rest and has_more else (rest, None)
        key = key_of(test, "LT", "GT")
        keys.append(key if test and test["comparison_direction"] == "LT" else bitwise_not(key))
        if not has_more:
            return keys
        if not tie or tie.name != "and" or not (same := producers.get(tie.operands[0])):
            raise NoKernelError
        key_of(same, "EQ")
        if not test or len({expressions[0].get(op.operands[0]) for op in (same, test)}) > 1:
            raise NoKernelError
        rest = producers.get(tie.operands[1])


@rule("sort")
def _sort(op: Operation, *operands: Value) -> list[Value]:
    rank = operands[0].ndim
    axis = op.attributes.get("dimension", -1) % rank
    lanes = [move_axes_last(x, [axis]) for x in operands]
    order = argsort(_keys(op.regions[0], lanes))
    back = [*range(axis), rank - 1, *range(axis, rank - 1)]
    return [transpose(_take_along_last_axis(x, order), back) for x in lanes]


@rule("top_k")
def _top_k(op: Operation, x: Value) -> list[Value]:
    """The kernel of this name promises nothing about ties."""
    order = argsort([bitwise_not(in_total_order(x) if is_float(x.dtype) else x)])
    order = slice_axis(order, x.ndim - 1, 0, op.type.shape[-1])
    return [_take_along_last_axis(x, order), convert(order, op.results[1].type.dtype)]
