"""Brings the arithmetic of gathers, scatters and dynamic slices into view, so that it can fuse."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jax_aclnn._npu.ir.constants import number_of, value_of
from jax_aclnn._npu.ir.dtypes import INT32, UINT32, is_float, value_range
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name, overwrites
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.passes.fusion.fusible import Fusible, has_plain_arrays
from jax_aclnn._npu.passes.rewriter import Rewriter

# A pass over so few elements takes less time than a launch.
MOST_REWRITTEN = 2**14


class _Windows(NamedTuple):
    """What a gather and a scatter have in common.

    Attributes:
        indexed: The axes of the array that the indices' vector runs over.
        batching: For each batching axis of the array, the axis of the indices that runs with it.
        sizes: Of a window, along each axis of the array.
        batch_axes: For each axis of the indices but the vector's, that of the windows.
        window_axes: For each axis of the array that a window keeps, that of the windows.
    """

    indexed: Shape
    batching: Mapping[int, int]
    sizes: Shape
    batch_axes: Mapping[int, int]
    window_axes: Mapping[int, int]


_NAMES = {
    "gather": (
        "dimension_numbers", "start_index_map", "operand_batching_dims",
        "start_indices_batching_dims", "collapsed_slice_dims", "offset_dims",
    ),
    "scatter": (
        "scatter_dimension_numbers", "scattered_dims_to_operand_dims", "input_batching_dims",
        "scatter_indices_batching_dims", "inserted_window_dims", "update_window_dims",
    ),
}  # fmt: skip


def _windows_of(op: Operation) -> _Windows:
    numbers = op[_NAMES[op.name][0]]
    indexed, batching, their_axes, dropped, kept = (numbers[name] for name in _NAMES[op.name][1:])
    x, indices = (var.type.shape for var in op.operands[:2])
    shape = op.type.shape if op.name == "gather" else op.operands[2].type.shape
    own = (axis for axis in range(len(x)) if axis not in (*batching, *dropped))
    window_axes = dict(zip(own, kept, strict=True))
    listed = (axis for axis in range(len(indices)) if axis != numbers["index_vector_dim"])
    return _Windows(
        indexed,
        dict(zip(batching, their_axes, strict=True)),
        tuple(shape[window_axes[axis]] if axis in window_axes else 1 for axis in range(len(x))),
        dict(zip(listed, (axis for axis in range(len(shape)) if axis not in kept), strict=True)),
        window_axes,
    )


def expand_indexing(graph: Rewriter) -> None:
    fusible = Fusible(graph)
    for op in graph.operations("gather", "scatter", "dynamic_slice", "dynamic_update_slice"):
        if len(op.results) > 1 or not has_plain_arrays(op):
            continue
        if op.name.startswith("dynamic"):
            _expand_slice(graph, fusible, op)
        elif op.name == "scatter":
            _expand_scatter(graph, fusible, op, _windows_of(op))
        elif _are_on_device(fusible, op.operands[1]):
            _expand_gather(graph, fusible, op, _windows_of(op))
        else:
            _slice_if_one_window(graph, fusible, op, _windows_of(op))


def _are_on_device(fusible: Fusible, indices: Var) -> bool:
    is_known = fusible.may_be_on_host(indices) or value_of(indices) is not None
    return indices.type.dtype == INT32 and not is_known


def _expand_slice(graph: Rewriter, fusible: Fusible, op: Operation) -> None:
    x, is_update = op.operands[0], op.name == "dynamic_update_slice"
    arrays, starts = op.operands[: 1 + is_update], list(op.operands[1 + is_update :])
    shape, sizes = x.type.shape, (arrays[1] if is_update else op.results[0]).type.shape
    moving = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
    if not (on_device := [axis for axis in moving if _are_on_device(fusible, starts[axis])]):
        return
    for axis in on_device:
        starts[axis] = _clamp(graph, starts[axis], np.int32(shape[axis] - sizes[axis]))
    if is_update and x.type.size <= MOST_REWRITTEN and len(moving) == 1 and sizes[moving[0]] == 1:
        mask = _is_at(graph, graph.broadcast(starts[moving[0]], shape), moving[0])
        update = graph.broadcast(arrays[1], shape, range(len(shape)))
        new = graph.elementwise("select", mask, update, x)
    else:
        new = graph.add_like(op, [*arrays, *starts], op.type.shape, inside=tuple(on_device))
    graph.replace(op.results[0], new)


def _slice_if_one_window(
    graph: Rewriter, fusible: Fusible, op: Operation, windows: _Windows
) -> None:
    """As `jnp.take` has it for a number."""
    x, indices = op.operands[0], value_of(op.operands[1])
    if indices is None or indices.size != len(windows.indexed) or x in fusible.updated:
        return
    given = dict(zip(windows.indexed, indices.ravel().tolist(), strict=True))
    room = (length - size for length, size in zip(x.type.shape, windows.sizes, strict=True))
    starts = [min(max(given.get(axis, 0), 0), most) for axis, most in enumerate(room)]
    graph.replace(op.results[0], graph.slice(x, starts, windows.sizes))


def _expand_gather(graph: Rewriter, fusible: Fusible, op: Operation, windows: _Windows) -> None:
    x, indices = op.operands
    indices, axis = _clamp_indices(graph, op, windows), _picked_axis(op, windows)
    is_in_order = [*_places(windows).values()] == sorted(_places(windows).values())
    # The greatest of one element and the lowest number is that element, whatever it is.
    if axis is not None and is_in_order and x.type.dtype != UINT32 and _is_swept(graph, x, axis):
        lowest = graph.full(x.type, value_range(x.type.dtype)[0])
        mask = _is_at(graph, _spread(graph, indices, windows.batching, x.type.shape), axis)
        new = graph.reduce(graph.elementwise("select", mask, x, lowest), "maximum", [axis])
    else:
        # Of a table that is converted for this alone, only the rows that are read need be.
        convert = graph.single_use_producer(x, "convert") if op.type.size < x.type.size else None
        table = convert.operands[0] if convert and fusible.computes(convert) else x
        types = [op.type._replace(dtype=table.type.dtype)]
        attributes = {**op.attributes, "inside": windows.indexed}
        [new] = graph.add("gather", [table, indices], types, **attributes)
        new = graph.convert(new, x.type.dtype)
    graph.replace(op.results[0], new)


def _expand_scatter(graph: Rewriter, fusible: Fusible, op: Operation, windows: _Windows) -> None:
    (x, indices, update), [body], shape = op.operands, op.regions, op.type.shape
    axis, combiner = _picked_axis(op, windows), combiner_name(body)
    is_written_anyway = number_of(x) is not None or (
        fusible.computes(x.producer) and len(graph.users[x]) == 1
    )
    is_cheap = is_written_anyway or x.type.size <= MOST_REWRITTEN
    is_plain = indices.type.dtype == INT32 and (overwrites(body) or combiner)
    if axis is not None and is_cheap and is_plain:
        update = _spread(graph, update, _places(windows), shape)
        update = graph.add_like(body.body[0], [x, update], shape) if combiner else update
        mask = _is_at(graph, _spread(graph, indices, windows.batching, shape), axis)
        graph.replace(op.results[0], graph.elementwise("select", mask, update, x))
    elif combiner == "add" and len(windows.indexed) == 1 and _are_on_device(fusible, indices):
        clamped = _clamp_indices(graph, op, windows)
        places = {own: axis for axis, own in windows.batch_axes.items()}
        is_valid = _spread(graph, graph.compare("EQ", clamped, indices), places, update.type.shape)
        # It is the one number that changes no other.
        nothing = graph.full(update.type, -0.0 if is_float(x.type.dtype) else 0)
        operands = x, clamped, graph.elementwise("select", is_valid, update, nothing)
        options = {"inside": windows.indexed, "unique_indices": False}
        graph.replace(op.results[0], graph.add_like(op, operands, shape, **options))


def _picked_axis(op: Operation, windows: _Windows) -> int | None:
    """The axis along which it takes one element from each row, if that is all that it does."""
    x, indices = (var.type for var in op.operands[:2])
    if len(windows.indexed) != 1:
        return None
    [axis], rows = windows.indexed, [x.shape[axis] for axis in windows.batching]
    others = (i for i in range(len(x.shape)) if i != axis and i not in windows.batching)
    is_whole = all(windows.sizes[i] == x.shape[i] for i in others)
    return axis if is_whole and windows.sizes[axis] == 1 and indices.size == np.prod(rows) else None


def _places(windows: _Windows) -> dict[int, int]:
    """For the axes of the array that the windows have too, in order, which of theirs it is."""
    batching = {axis: windows.batch_axes[own] for axis, own in windows.batching.items()}
    return dict(sorted({**windows.window_axes, **batching}.items()))


def _is_swept(graph: Rewriter, x: Var, axis: int) -> bool:
    """Whether a kernel goes along its rows anyway: to reduce them, or to take that off again."""
    converted = (op.results[0] for op in graph.users[x] if op.name == "convert")
    readers = [op for var in (x, *converted) for op in graph.users[var] if op.name == "reduce"]
    is_normalised = x.made_by("subtract", "divide", "convert") and len(graph.users[x]) == 1
    is_last = np.prod(x.type.shape[axis + 1 :]) == 1
    return is_last and bool(is_normalised or any(op["dimensions"] == (axis,) for op in readers))


def _spread(graph: Rewriter, var: Var, places: Mapping[int, int], shape: Shape) -> Var:
    """``places`` has the axis of ``var`` for some axes of ``shape``. Its others have size 1."""
    axes = sorted(places, key=places.__getitem__)
    squeezed = graph.reshape(var, tuple(var.type.shape[places[axis]] for axis in axes))
    return graph.broadcast(squeezed, shape, axes)


def _clamp_indices(graph: Rewriter, op: Operation, windows: _Windows) -> Var:
    x, indices = op.operands[:2]
    most = np.array([x.type.shape[axis] - windows.sizes[axis] for axis in windows.indexed])
    shape = [1 if i in windows.batch_axes else -1 for i in range(len(indices.type.shape))]
    return _clamp(graph, indices, np.minimum(most, 2**31 - 1).astype(INT32).reshape(shape))


def _clamp(graph: Rewriter, index: Var, most: np.ndarray | np.generic) -> Var:
    highest = graph.constant(np.broadcast_to(most, index.type.shape))
    return graph.elementwise("clamp", graph.full(index.type, 0), index, highest)


def _is_at(graph: Rewriter, index: Var, axis: int) -> Var:
    return graph.compare("EQ", index, *graph.add("iota", [], [index.type], iota_dimension=axis))
