"""Scatters. A window that is not wholly inside the array is dropped, as on the CPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_aclnn._kernels import tensor_kernels as kernels
from jax_aclnn._npu import builder, dtypes
from jax_aclnn._npu.copies import reshape, writable
from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.evaluate import combiner_name, evaluate, require_elementwise, rule
from jax_aclnn._npu.graph import Operation
from jax_aclnn._npu.rules.arithmetic import (
    add,
    bitwise_and,
    equal,
    less,
    negate,
    not_equal,
    select,
    unit_alpha,
)
from jax_aclnn._npu.rules.elementwise import as_wrapping, from_wrapping
from jax_aclnn._npu.rules.gather import split_indices
from jax_aclnn._npu.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.rules.rows import arange, as_rows, clamp_start, select_rows, write_rows
from jax_aclnn._npu.rules.shapes import concatenate
from jax_aclnn._npu.rules.sort import argsort
from jax_aclnn._npu.values import Value, broadcast_to, full, move_axes_last, slice_axis

_ASSOCIATIVE = ("add", "multiply", "minimum", "maximum", "and", "or", "xor")
# Updates are few if the array has more than this many elements for each of theirs.
FEW_UPDATES = 16


class _Updates(NamedTuple):
    """Rows for a table. Where ``is_valid`` is false, the index is harmless but means nothing."""

    table: Value
    indices: Value
    is_valid: Value
    rows: Value

    def where_valid(self, rows: Value, otherwise: Value | float) -> Value:
        return select(reshape(self.is_valid, (-1, 1)), rows, otherwise)


@rule("scatter")
def _scatter(op: Operation, *operands: Value) -> Value:
    if len(op.results) > 1:
        raise NoKernelError
    (x, indices, update), [body] = operands, op.regions
    combiner = combiner_name(body)
    if update.size == 0:
        return x
    if combiner == "subtract":
        combiner, update = "add", negate(update)
    # The kernel adds no narrow integers, and widening all of ``x`` is too much for a few updates.
    is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4
    if combiner == "add" and not (is_narrow and update.size * FEW_UPDATES < x.size):
        result = writable(as_wrapping(x))
        _add(_locate(op, result, indices, as_wrapping(update)))
        return from_wrapping(result, x.dtype)

    def combine(old: Value, new: Value) -> Value:
        return add(old, new) if combiner == "add" else evaluate(body, [old, new])[0]

    result = writable(x)
    updates = _locate(op, result, indices, update)
    if body.results != body.parameters[1:]:  # which would just overwrite
        require_elementwise(body)
        if not op.attributes.get("unique_indices") and updates.indices.size > 1:
            if combiner not in _ASSOCIATIVE:
                raise NoKernelError
            updates = _merge_duplicates(updates, combine)
        rows = combine(select_rows(updates.table, updates.indices), updates.rows)
        updates = updates._replace(rows=broadcast_to(rows, updates.rows.shape))
    _overwrite(updates)
    return result


def _locate(op: Operation, x: Value, indices: Value, update: Value) -> _Updates:
    numbers = op["scatter_dimension_numbers"]
    pairs = zip(
        numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"], strict=True
    )
    batch, indexed, batching = split_indices(
        indices, numbers["index_vector_dim"], numbers["scattered_dims_to_operand_dims"], dict(pairs)
    )
    sizes = (update.shape[axis] for axis in numbers["update_window_dims"])
    without_window = (*numbers["inserted_window_dims"], *batching)
    window = tuple(1 if axis in without_window else next(sizes) for axis in range(x.ndim))

    count = math.prod(batch)
    starts, is_valid = {}, full((count,), True, dtypes.BOOL)
    for axis, start in (indexed | batching).items():
        starts[axis] = given = reshape(start, (-1,))
        if axis in indexed:
            starts[axis] = clamp_start(given, x.shape[axis] - window[axis])
            is_valid = bitwise_and(is_valid, equal(starts[axis], given))
    if is_valid.is_constant and is_valid.to_numpy().all():
        is_valid = full((count,), True, dtypes.BOOL)
    table, index = as_rows(x, window, starts, count)
    is_valid = reshape(broadcast_to(reshape(is_valid, (-1, 1)), index.shape), (-1,))
    rows = reshape(move_axes_last(update, numbers["update_window_dims"]), (index.size, -1))
    return _Updates(table, reshape(index, (-1,)), is_valid, rows)


def _add(updates: _Updates) -> None:
    table, index, _, rows = updates
    rows = updates.where_valid(rows, -0.0)  # the one number that changes no other
    builder.launch_into(kernels.INDEX_ADD, table, 0, index, rows, unit_alpha(table.dtype), table)


def _overwrite(updates: _Updates) -> None:
    """The kernel cannot skip a row, so an invalid one repeats a valid one, or what is there."""
    table, index, is_valid, rows = updates
    if is_valid.number is not True:
        positions = select(is_valid, arange(index.size), 0)
        chosen = reshape(reduce_with_kernel("maximum", positions, (0,)), (1,))
        its_index, any_is_valid = select_rows(index, chosen), select_rows(is_valid, chosen)
        its_row = select(any_is_valid, select_rows(rows, chosen), select_rows(table, its_index))
        index, rows = select(is_valid, index, its_index), updates.where_valid(rows, its_row)
    write_rows(table, index, rows)


def _merge_duplicates(updates: _Updates, combine: Callable[[Value, Value], Value]) -> _Updates:
    """Sort by index, and combine each run of equal ones into its last row. Only that is valid."""
    table, index, is_valid, rows = updates
    count, keys = index.size, select(is_valid, index, -1)
    order = argsort([keys])
    keys, rows = select_rows(keys, order), select_rows(rows, order)
    distance = 1
    while distance < count:
        earlier, later = slice_axis(rows, 0, 0, -distance), slice_axis(rows, 0, distance)
        same = equal(slice_axis(keys, 0, 0, -distance), slice_axis(keys, 0, distance))
        combined = select(reshape(same, (-1, 1)), combine(earlier, later), later)
        rows = concatenate([slice_axis(rows, 0, 0, distance), combined], 0)
        distance *= 2
    following = concatenate([slice_axis(keys, 0, 1), full((1,), -1, keys.dtype)], 0)
    is_last = bitwise_and(less(-1, keys), not_equal(keys, following))
    return _Updates(table, select_rows(index, order), is_last, rows)
