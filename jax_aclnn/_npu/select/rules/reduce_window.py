"""Reductions over sliding windows, and the gradient of max pooling, in their general forms."""

import math
from collections.abc import Sequence

from jax_aclnn._npu.ir.dtypes import FLOAT32, identity_of, is_float
from jax_aclnn._npu.ir.graph import Function, Operation, combiner_name
from jax_aclnn._npu.select.bodies import Combine, apply_body, combining
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.arithmetic import bitwise_and, bitwise_or, less, select
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.cumulative import cumulate, cumulative_sum
from jax_aclnn._npu.select.rules.pooling import can_pool, max_pool, max_pool_gradient, sum_pool
from jax_aclnn._npu.select.rules.reductions import reduce_with_kernel
from jax_aclnn._npu.select.rules.rows import arange
from jax_aclnn._npu.select.rules.scatter import scatter_elements
from jax_aclnn._npu.select.rules.shapes import pad_for_windows
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, broadcast_to, full, slice_axis, transpose
from jax_aclnn._npu.select.windows import Window, parse_windows, windows_view


def _windows_of(op: Operation) -> list[Window]:
    names = "window_strides", "padding", "window_dilations", "base_dilations"
    return parse_windows(op.attributes.get("window_dimensions", ()), *map(op.attributes.get, names))


@rule("reduce_window")
def _reduce_window(op: Operation, *operands: Value) -> list[Value]:
    inputs, initial = operands[: len(op.results)], operands[len(op.results) :]
    [body], windows, x = op.regions, _windows_of(op), inputs[0]
    if x.size == 0:
        return [broadcast_to(value, op.type.shape) for value in initial]
    combiner = combiner_name(body)
    identity = identity_of(combiner, x.dtype)
    if not combiner or identity is None:
        results = _reduce_windows(combining(body), inputs, initial, windows)
    else:
        # Half precision is added and multiplied in float32.
        is_widened = is_float(x.dtype) and combiner in ("add", "multiply")
        terms = convert(x, FLOAT32) if is_widened else x
        padding = full((), identity, terms.dtype)
        results = [
            convert(_reduce_plainly(combiner, combining(body), terms, padding, windows), x.dtype)
        ]
        if initial[0].number == identity:
            return results
    return apply_body(body, [*initial, *results])


def _as_cumulative(x: Value, windows: Sequence[Window]) -> tuple[int, bool] | None:
    """JAX's cumulative operations have a window as long as the axis, padded on one side."""
    moving = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(moving) == 1:
        window, length = windows[moving[0]], x.shape[moving[0]]
        if window in (Window(length, low=length - 1), Window(length, high=length - 1)):
            return moving[0], window.high > 0
    return None


def _reduce_plainly(
    combiner: str, combine: Combine, x: Value, identity: Value, windows: Sequence[Window]
) -> Value:
    """For the combiners that have kernels."""
    if cumulative := _as_cumulative(x, windows):
        if combiner == "add":
            return cumulative_sum(x, *cumulative)
        return cumulate(combine, [x], *cumulative)[0]
    overlaps = any(map(Window.overlaps, windows, x.shape))
    if can_pool(x, windows) and (combiner == "maximum" or (combiner == "add" and overlaps)):
        return (sum_pool if combiner == "add" else max_pool)(x, windows)
    if overlaps:
        return _reduce_windows(combine, [x], [identity], windows)[0]
    # Windows that do not overlap are a reshape, with each axis of offsets after that of places.
    view, rank = windows_view(pad_for_windows(x, identity, windows), windows), x.ndim
    order = [i + own for i in range(rank) for own in (0, rank) if view.shape[i + own] > 1]
    squeezed = transpose(view, order)
    offsets = [position for position, axis in enumerate(order) if axis >= rank]
    return reshape(reduce_with_kernel(combiner, squeezed, offsets), view.shape[:rank])


def _reduce_windows(
    combine: Combine, inputs: Sequence[Value], paddings: Sequence[Value], windows: Sequence[Window]
) -> list[Value]:
    """One axis at a time. The last comes first, so elements are combined in row-major order."""
    if cumulative := _as_cumulative(inputs[0], windows):
        return cumulate(combine, inputs, *cumulative)
    counts = list(map(Window.count, windows, inputs[0].shape))
    arrays = [pad_for_windows(*each, windows) for each in zip(inputs, paddings, strict=True)]
    for axis in reversed(range(len(windows))):
        arrays = _slide(combine, arrays, axis, windows[axis].unpadded(), counts[axis])
    return arrays


def _slide(
    combine: Combine, arrays: Sequence[Value], axis: int, window: Window, count: int
) -> list[Value]:
    """Combining pairs halves the window, so the launches grow with the logarithm of its size."""

    def take(start: int, count: int, step: int) -> list[Value]:
        return [slice_axis(x, axis, start, start + (count - 1) * step + 1, step) for x in arrays]

    size, stride, dilation = window.size, window.stride, window.dilation
    if size == 1:
        return take(0, count, stride)
    if size % 2 or size == 2:
        most = _slide(combine, arrays, axis, window._replace(size=size - 1), count)
        return combine(most, take(window.reach - 1, count, stride))
    # Only the pairs that start at multiples of this belong to a window.
    step = math.gcd(stride, 2 * dilation)
    pair_count = ((count - 1) * stride + (size - 2) * dilation) // step + 1
    pairs = combine(take(0, pair_count, step), take(dilation, pair_count, step))
    halved = Window(size // 2, stride // step, dilation=2 * dilation // step)
    return _slide(combine, pairs, axis, halved, count)


def _is_greater_or_equal(body: Function) -> bool:
    return combiner_name(body) == "compare" and body.body[0]["comparison_direction"] == "GE"


@rule("select_and_scatter")
def _select_and_scatter(op: Operation, x: Value, source: Value, initial: Value) -> Value:
    """Finds the position that each window selects, and scatters to those. Padding is at -1."""
    (prefers_first, scatter), windows = op.regions, _windows_of(op)
    if source.size == 0:
        return broadcast_to(initial, x.shape)
    is_gradient = combiner_name(scatter) == "add" and initial.number == 0
    if is_gradient and _is_greater_or_equal(prefers_first) and can_pool(x, windows):
        return max_pool_gradient(x, windows, source)
    has_padding = any(window.has_padding for window in windows)

    def choose(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        [first_wins] = apply_body(prefers_first, [first[0], second[0]])
        if has_padding:
            first_wins = bitwise_or(bitwise_and(first_wins, less(-1, first[1])), less(second[1], 0))
        return [select(first_wins, *pair) for pair in zip(first, second, strict=True)]

    positions = reshape(arange(x.size), x.shape)
    paddings = full((), 0, x.dtype), full((), -1, positions.dtype)
    _, chosen = _reduce_windows(choose, [x, positions], paddings, windows)
    is_valid = less(-1, chosen) if has_padding else None
    return scatter_elements(scatter, broadcast_to(initial, x.shape), chosen, is_valid, source)
