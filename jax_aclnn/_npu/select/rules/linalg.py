"""Cholesky factors and triangular solves, as matrix products and loops over small blocks.

The vendor's triangular solve runs only on the AI CPU, and its Cholesky faults on a matrix that is
not positive definite. Matrices here have the axes (batch, row, column).
"""

import math

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, INT32
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType, Register
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import copy, copy_into, reshape, whole
from jax_aclnn._npu.select.loops import counted_loop, slice_at
from jax_aclnn._npu.select.rules.arithmetic import less, less_equal, multiply, select, subtract
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.division import divide
from jax_aclnn._npu.select.rules.dot import multiply_rows
from jax_aclnn._npu.select.rules.functions import apply_function
from jax_aclnn._npu.select.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.select.rules.shapes import concatenate, iota
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, full, slice_axis, transpose

# A larger matrix is split in two.
LARGEST_BLOCK = 128


def as_batch(x: Value) -> Value:
    return reshape(convert(x, FLOAT32), (-1, *x.shape[-2:]))


def _transposed(x: Value) -> Value:
    return transpose(x, [0, 2, 1])


def matmul(a: Value, b: Value) -> Value:
    return multiply_rows(a, _transposed(b))


def _diagonal(a: Value) -> Value:
    """As a column."""
    return a.view((*a.shape[:2], 1), (a.strides[0], a.strides[1] + a.strides[2], 0))


def _halve(x: Value, axis: int) -> tuple[Value, Value]:
    middle = x.shape[axis] // 2
    return slice_axis(x, axis, 0, middle), slice_axis(x, axis, middle)


def _quarters(a: Value) -> tuple[Value, ...]:
    """Top left, top right, bottom left and bottom right."""
    return tuple(quarter for half in _halve(a, 1) for quarter in _halve(half, 2))


def subtract_product_from(target: Value, x: Value, y: Value) -> None:
    if target.size:
        builder.launch_into(kernels.ADD_PRODUCT, target, x, y, np.float32(-1), target)


def _substitute(a: Value, b: Value, is_lower: bool, has_unit_diagonal: bool) -> Value:
    """With the columns of ``a`` divided by its diagonal, each row takes one launch."""
    scaled = a if has_unit_diagonal else divide(a, _transposed(_diagonal(a)))
    # With the rows outermost, those that a step changes lie together.
    columns, x = whole(transpose(scaled, [2, 1, 0])), copy(transpose(b, [1, 0, 2]))
    for j in range(size := a.shape[1])[:: 1 if is_lower else -1]:
        later = (j + 1, size) if is_lower else (0, j)
        column = transpose(slice_axis(slice_axis(columns, 0, j, j + 1), 1, *later), [1, 2, 0])
        subtract_product_from(slice_axis(x, 0, *later), column, slice_axis(x, 0, j, j + 1))
    x = transpose(x, [1, 0, 2])
    return x if has_unit_diagonal else divide(x, _diagonal(a))


def solve(a: Value, b: Value, is_lower: bool, has_unit_diagonal: bool = False) -> Value:
    """The ``x`` of ``a @ x = b``. Only one triangle of ``a`` is read."""
    if a.shape[1] <= LARGEST_BLOCK:
        return _substitute(a, b, is_lower, has_unit_diagonal)
    # An upper triangle is solved from the bottom.
    order = 1 if is_lower else -1
    (first, _, corner, second), (b_first, b_second) = _quarters(a)[::order], _halve(b, 1)[::order]
    x_first = solve(first, b_first, is_lower, has_unit_diagonal)
    rest = subtract(b_second, matmul(corner, x_first))
    return concatenate([x_first, solve(second, rest, is_lower, has_unit_diagonal)][::order], 1)


@rule("triangular_solve")
def _triangular_solve(op: Operation, a: Value, b: Value) -> Value:
    a, b, is_lower, is_left = as_batch(a), as_batch(b), op["lower"], op["left_side"]
    # x @ a = b is a.T @ x.T = b.T.
    if (op["transpose_a"] == "NO_TRANSPOSE") != is_left:
        a, is_lower = _transposed(a), not is_lower
    x = solve(a, b if is_left else _transposed(b), is_lower, op["unit_diagonal"])
    return reshape(convert(x if is_left else _transposed(x), op.type.dtype), op.type.shape)


def _factor_by_columns(a: Value) -> Value:
    factor, rows = builder.allocate(a.type), iota(ArrayType((a.shape[1], 1), INT32), 0)

    def step(j: Register, rest: Value) -> list[Value]:
        column = slice_at(rest, 2, j)
        scaled = divide(column, apply_function("sqrt", slice_at(column, 1, j)))
        column = select(less_equal(builder.in_register(j, rows.type), rows), scaled, 0)
        copy_into(slice_at(factor, 2, j), column)
        return [subtract(rest, multiply(column, _transposed(column)))]

    counted_loop(a.shape[1], step, a)
    return factor


def _factor(a: Value) -> Value:
    """The lower factor, from the lower triangle."""
    if a.shape[1] <= LARGEST_BLOCK:
        return _factor_by_columns(a)
    first, unread, corner, second = _quarters(a)
    first = _factor(first)
    corner = _transposed(solve(first, _transposed(corner), is_lower=True))
    second = _factor(subtract(second, multiply_rows(corner, corner)))
    top = concatenate([first, full(unread.shape, 0, FLOAT32)], 2)
    return concatenate([top, concatenate([corner, second], 2)], 1)


@rule("cholesky")
def _cholesky(op: Operation, a: Value) -> Value:
    """A matrix that is not positive definite gives NaN."""
    is_lower = op.attributes.get("lower", False)
    factor = _factor(as_batch(a) if is_lower else _transposed(as_batch(a)))
    is_definite = reduce_with_kernel("and", less(0, _diagonal(factor)), [1, 2])
    factor = select(reshape(is_definite, (-1, 1, 1)), factor, math.nan)
    return reshape(convert(factor if is_lower else _transposed(factor), a.dtype), a.shape)
