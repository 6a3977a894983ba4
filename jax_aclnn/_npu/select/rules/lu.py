"""LU factors with partial pivoting, as LAPACK gives them. No vendor's kernel does this."""

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, INT32, INT64
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import reshape, whole
from jax_aclnn._npu.select.rules.arithmetic import absolute, add, equal, multiply, select, subtract
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.elementwise import cast
from jax_aclnn._npu.select.rules.linalg import as_batch, matmul, solve, subtract_product_from
from jax_aclnn._npu.select.rules.rows import arange, read_windows
from jax_aclnn._npu.select.rules.shapes import concatenate, iota
from jax_aclnn._npu.select.rules.sort import order_of_rows
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, full, slice_axis, transpose

# So many columns are factored one by one. The rest then gets their update as a matrix product.
WIDEST_PANEL = 256


def _pivot_offset(column: Value) -> Value:
    """The first of the largest in each row of this matrix. With a NaN it is any."""
    return slice_axis(order_of_rows(absolute(column), descending=True), 1, 0, 1)


def _factor_panel(a: Value) -> tuple[Value, Value, Value]:
    """Each row carries its own number through the swaps, as a column before the others."""
    batch, height, width = a.shape
    numbers = iota(ArrayType((1, batch, height), FLOAT32), 2)
    # With the columns outermost, those that a step changes lie together.
    rest, finished, offsets = concatenate([numbers, transpose(a, [2, 0, 1])], 0), [], []
    for j in range(steps := min(height - 1, width)):
        rest, rows = whole(rest), height - j
        offsets.append(_pivot_offset(reshape(slice_axis(rest, 0, j + 1, j + 2), (batch, rows))))
        index = add(reshape(offsets[-1], (batch,)), multiply(arange(batch, INT64), rows))
        chosen = ArrayType((width + 1, batch), FLOAT32)
        row = builder.launch(
            kernels.INDEX_SELECT, reshape(rest, (width + 1, -1)), 1, index, out=chosen
        )
        finished.append(row := reshape(row, (width + 1, batch, 1)))
        is_pivot = equal(slice_axis(arange(rows, INT64), 0, 1), offsets[-1])
        pivot = slice_axis(row, 0, j + 1, j + 2)
        divisor = select(equal(pivot, 0), 1, pivot)
        below = builder.allocate(ArrayType((width + 1, batch, rows - 1), FLOAT32))
        builder.launch_into(
            kernels.WHERE, is_pivot, slice_axis(rest, 2, 0, 1), slice_axis(rest, 2, 1), below
        )
        column = slice_axis(below, 0, j + 1, j + 2)
        builder.launch_into(kernels.DIVIDE, column, divisor, column)
        subtract_product_from(slice_axis(below, 0, j + 2), column, slice_axis(row, 0, j + 2))
        rest = below
    packed = transpose(concatenate([*finished, rest], 2), [1, 2, 0])
    order = cast(reshape(slice_axis(packed, 2, 0, 1), (batch, height)), INT32)
    last = full((batch, min(height, width) - steps), 0, INT64)
    pivots = add(concatenate([*offsets, last], 1), arange(min(height, width), INT64))
    return slice_axis(packed, 2, 1), convert(pivots, INT32), order


def _reordered(x: Value, order: Value) -> Value:
    starts = {0: iota(order.type, 0), 1: order}
    return reshape(read_windows(x, (1, 1, *x.shape[2:]), starts, order.shape), x.shape)


def _factor(a: Value) -> tuple[Value, Value, Value]:
    """The packed factors, the row that each step swaps in, and the order of the rows."""
    if min(a.shape[1:]) <= WIDEST_PANEL:
        return _factor_panel(a)
    half = min(a.shape[1:]) // 2
    left, pivots, order = _factor(slice_axis(a, 2, 0, half))
    right = _reordered(slice_axis(a, 2, half), order)
    (top, bottom), (upper, lower), (placed, others) = (
        (slice_axis(x, 1, 0, half), slice_axis(x, 1, half)) for x in (left, right, order)
    )
    upper = solve(top, upper, is_lower=True, has_unit_diagonal=True)
    lower, later, moves = _factor(subtract(lower, matmul(bottom, upper)))
    rows = concatenate([top, upper], 2), concatenate([_reordered(bottom, moves), lower], 2)
    pairs = rows, (pivots, add(later, half)), (placed, _reordered(others, moves))
    packed, pivots, order = (concatenate(pair, 1) for pair in pairs)
    return packed, pivots, order


@rule("lu")
def _lu(op: Operation, a: Value) -> list[Value]:
    pairs = zip(_factor(as_batch(a)), op.results, strict=True)
    return [reshape(convert(x, var.type.dtype), var.type.shape) for x, var in pairs]
