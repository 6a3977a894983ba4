"""Scatters. A window that is not wholly inside the array is dropped, as on the CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.errors import NoKernelError, UnimplementedError, called_from
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Function, Operation, combiner_name, overwrites
from jax_aclnn._npu.ir.program import Register
from jax_aclnn._npu.ir.traits import TRAITS
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.bodies import apply_body
from jax_aclnn._npu.select.copies import copy_into, fetch, reshape, writable
from jax_aclnn._npu.select.loops import counted_loop
from jax_aclnn._npu.select.rules.arithmetic import (
    add,
    bitwise_and,
    bitwise_or,
    equal,
    less,
    maximum,
    negate,
    not_equal,
    select,
    subtract,
    unit_alpha,
)
from jax_aclnn._npu.select.rules.cumulative import cumulate
from jax_aclnn._npu.select.rules.elementwise import as_wrapping, from_wrapping
from jax_aclnn._npu.select.rules.gather import inside_of, split_indices
from jax_aclnn._npu.select.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.select.rules.rows import arange, as_rows, clamp_start, select_rows, write_rows
from jax_aclnn._npu.select.rules.shapes import concatenate
from jax_aclnn._npu.select.rules.sort import argsort
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, broadcast_to, full, move_axes_last, slice_axis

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
    if len(op.results) > 1:  # which JAX never writes
        raise NoKernelError
    x, indices, update = operands
    locate = functools.partial(_locate, op, indices)
    return _update(op.regions[0], x, update, locate, bool(op.attributes.get("unique_indices")))


def scatter_elements(
    body: Function, x: Value, positions: Value, is_valid: Value | None, update: Value
) -> Value:
    """Combine each element of ``update`` into the one of ``x`` at its row-major position."""
    index, valid = reshape(positions, (-1,)), full((positions.size,), True, dtypes.BOOL)
    if is_valid:
        index, valid = maximum(index, 0), reshape(is_valid, (-1,))

    def locate(table: Value, rows: Value) -> _Updates:
        return _Updates(reshape(table, (-1, 1)), index, valid, reshape(rows, (-1, 1)))

    return _update(body, x, update, locate, are_unique=False)


def _update(
    body: Function,
    x: Value,
    update: Value,
    locate: Callable[[Value, Value], _Updates],
    are_unique: bool,
) -> Value:
    combiner = combiner_name(body)
    if update.size == 0:
        return x
    if combiner == "subtract":
        combiner, update = "add", negate(update)
    if combiner == "add" and x.number == 0 and x.dtype in dtypes.FLOATS and x.size < 2**31:
        result = builder.allocate(x.type)
        _add_to_zeros(result, locate(result, update))
        return result
    # The kernel adds no narrow integers, and widening all of ``x`` is too much for a few updates.
    is_narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4
    if combiner == "add" and not (is_narrow and update.size * FEW_UPDATES < x.size):
        result = writable(as_wrapping(x))
        _add(locate(result, as_wrapping(update)))
        return from_wrapping(result, x.dtype)

    def combine(old: Value, new: Value) -> Value:
        return add(old, new) if combiner == "add" else apply_body(body, [old, new])[0]

    def apply(updates: _Updates) -> None:
        rows = combine(select_rows(updates.table, updates.indices), updates.rows)
        _overwrite(updates._replace(rows=rows))

    result = writable(x)
    updates = locate(result, update)
    if overwrites(body):
        _overwrite(updates)
    elif are_unique or updates.indices.size == 1:
        apply(updates)
    elif combiner and TRAITS[combiner].is_associative:
        apply(_merge_duplicates(updates, combine))
    else:
        _apply_in_rounds(updates, apply)
    return result


def _locate(op: Operation, indices: Value, x: Value, update: Value) -> _Updates:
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
        if axis in indexed and axis not in inside_of(op):
            starts[axis] = clamp_start(given, x.shape[axis] - window[axis])
            is_valid = bitwise_and(is_valid, equal(starts[axis], given))
    table, index = as_rows(x, window, starts, count)
    is_valid = reshape(broadcast_to(reshape(is_valid, (-1, 1)), index.shape), (-1,))
    rows = reshape(move_axes_last(update, numbers["update_window_dims"]), (index.size, -1))
    return _Updates(table, reshape(index, (-1,)), is_valid, rows)


def _add(updates: _Updates) -> None:
    table, index, _, rows = updates
    if table.size >= 2**32:  # where the kernel's offsets wrap
        raise UnimplementedError(
            f"The npu platform cannot scatter into {table.size:,} elements at once. Split the "
            f"array into parts of fewer than 2**32.{called_from(builder.current().source)}"
        )
    rows = updates.where_valid(rows, -0.0)  # the one number that changes no other
    builder.launch_into(kernels.INDEX_ADD, table, 0, index, rows, unit_alpha(table.dtype), table)


def _add_to_zeros(result: Value, updates: _Updates) -> None:
    """An embedding's gradient has a kernel that writes the zeros too."""
    table, index, _, rows = updates
    if table.size == result.size and table.shape[1] > 1:
        no_row = 2**64 - 1
        arguments = updates.where_valid(rows, 0), index, table.shape[0], no_row, False, table
        builder.launch_into(kernels.EMBEDDING_BACKWARD, *arguments)
    else:
        copy_into(result, full((), 0, result.dtype))
        _add(updates)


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


def _sort_by_index(updates: _Updates) -> tuple[_Updates, Value]:
    """The updates of each index together and in order; and where each such run starts."""
    table, index, is_valid, rows = updates
    keys = select(is_valid, index, -1)
    order = argsort([keys])
    keys = select_rows(keys, order)
    previous = concatenate([full((1,), -1, keys.dtype), slice_axis(keys, 0, 0, -1)], 0)
    in_order = _Updates(table, maximum(keys, 0), less(-1, keys), select_rows(rows, order))
    return in_order, not_equal(keys, previous)


def _merge_duplicates(updates: _Updates, combine: Callable[[Value, Value], Value]) -> _Updates:
    """Combine each run of equal indices into its last row. Only that is valid."""
    updates, starts_run = _sort_by_index(updates)

    def within_runs(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        (old, old_starts), (new, new_starts) = earlier, later
        return [select(new_starts, new, combine(old, new)), bitwise_or(old_starts, new_starts)]

    rows, _ = cumulate(within_runs, [updates.rows, reshape(starts_run, (-1, 1))], 0)
    ends_run = concatenate([slice_axis(starts_run, 0, 1), full((1,), True, dtypes.BOOL)], 0)
    return updates._replace(is_valid=bitwise_and(updates.is_valid, ends_run), rows=rows)


def _apply_in_rounds(updates: _Updates, apply: Callable[[_Updates], None]) -> None:
    """For a body whose order matters. Round ``i`` applies the ``i``-th update of every index."""
    updates, starts_run = _sort_by_index(updates)
    positions = arange(starts_run.size)
    [run_starts] = cumulate(lambda a, b: [maximum(*a, *b)], [select(starts_run, positions, 0)], 0)
    turns = select(updates.is_valid, subtract(positions, run_starts), -1)
    round_count = add(fetch(reduce_with_kernel("maximum", turns, (0,))), 1)

    def one_round(turn: Register) -> None:
        is_due = equal(turns, builder.in_register(turn, turns.type))
        apply(updates._replace(is_valid=is_due))

    counted_loop(builder.host_operand(round_count), one_round)
