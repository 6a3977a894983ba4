"""Reading and writing windows of an array at positions that the device holds.

The kernels take one index along one axis. So the array is seen as a table of rows, each a run of
neighbouring elements, and a window is a list of row numbers. No kernel checks an index, so every
position must be inside the array before it gets here.
"""

import math
from collections.abc import Mapping

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import as_movable, reshape, retag, whole
from jax_aclnn._npu.select.rules.arithmetic import add, clamp, minimum, multiply
from jax_aclnn._npu.select.rules.elementwise import convert_integer
from jax_aclnn._npu.select.values import Value, constant, filling, full, slice_axis


def index_dtype(count: int) -> np.dtype:
    return dtypes.INT32 if count < 2**31 else dtypes.INT64


@builder.memoized
def arange(count: int, dtype: np.dtype | None = None) -> Value:
    """A long one is a sum of two short ones, so that no large constant is stored."""
    dtype = index_dtype(count) if dtype is None else dtype
    if count <= MOST_FOLDED:
        return constant(np.arange(count, dtype=dtype))
    starts = multiply(arange(-(-count // MOST_FOLDED), dtype), MOST_FOLDED)
    table = add(reshape(starts, (-1, 1)), arange(MOST_FOLDED, dtype))
    return slice_axis(reshape(table, (-1,)), 0, 0, count)


@builder.memoized
def clamp_start(start: Value, most: int) -> Value:
    """Move a window's start into [0, most]. It keeps its dtype."""
    most = min(most, dtypes.value_range(start.dtype)[1])
    if most == 0:
        return full(start.shape, 0, start.dtype)
    return minimum(start, most) if start.dtype.kind == "u" else clamp(0, start, most)


def as_rows(
    x: Value, window: Shape, starts: Mapping[int, Value], count: int
) -> tuple[Value, Value]:
    """``x`` as a table, with no copy, and the rows of each window as a matrix.

    Args:
        x: Any view.
        window: The size of a window along each axis.
        starts: For some axes, a vector of where each window starts. Along the others it is 0.
        count: The number of windows.
    """
    reach = [x.shape[axis] if axis in starts else size for axis, size in enumerate(window)]
    x = x.view(reach, x.strides)
    for split in range(max(starts, default=-1) + 1, x.ndim + 1):
        row = x.view(x.shape[split:], x.strides[split:])
        if row.is_row_major and not any(stride % row.size for stride in x.strides[:split]):
            break
    steps = [stride // row.size for stride in x.strides[:split]]
    row_count = 1 + sum((size - 1) * step for size, step in zip(reach, steps, strict=False))

    dtype = index_dtype(row_count)
    first_rows, further = full((count,), 0, dtype), full((1,), 0, dtype)
    for axis, step in enumerate(steps):
        if axis in starts and step:
            first_rows = add(first_rows, multiply(convert_integer(starts[axis], dtype), step))
        along = multiply(arange(window[axis], dtype), step)
        further = reshape(add(reshape(further, (-1, 1)), along), (-1,))
    return x.view([row_count, row.size], [row.size, 1]), add(reshape(first_rows, (-1, 1)), further)


def select_rows(table: Value, index: Value) -> Value:
    out = ArrayType((index.size, *table.shape[1:]), dtypes.movable(table.dtype))
    if index.is_constant and np.array_equal(index.to_numpy(), np.arange(index.size)):
        return slice_axis(table, 0, 0, index.size)
    if table.is_constant and index.is_constant and out.size <= MOST_FOLDED:
        return constant(table.to_numpy()[index.to_numpy()])
    return retag(
        builder.launch(kernels.INDEX_SELECT, as_movable(table), 0, index, out=out), table.dtype
    )


def write_rows(table: Value, index: Value, rows: Value) -> None:
    """Of two rows for the same index, either may win."""
    if table.dtype.itemsize == 1 and table.shape[1] % 2 == 0:
        # The kernel leaves single bytes to the AI CPU.
        table, rows = _as_pairs(table), _as_pairs(whole(rows))
    builder.launch_into(kernels.INDEX_COPY, as_movable(table), 0, index, as_movable(rows))


def _as_pairs(x: Value) -> Value:
    """For a matrix of bytes that starts where its storage does."""
    assert x.is_row_major and not x.offset and not x.offset_register
    return filling(x.storage, ArrayType((x.shape[0], x.shape[1] // 2), dtypes.FLOAT16))


def read_windows(x: Value, window: Shape, starts: Mapping[int, Value], batch: Shape) -> Value:
    """An array of shape ``batch + window``. Each of ``starts`` has the shape ``batch``."""
    vectors = {axis: reshape(start, (-1,)) for axis, start in starts.items()}
    table, index = as_rows(x, window, vectors, math.prod(batch))
    return reshape(select_rows(table, reshape(index, (-1,))), batch + window)
