"""Convolutions. StableHLO has one operation for what the vendor does with three.

A layer is the forward kernel. Its input's gradient, which has a dilated input, is the transposed
one. Its weight's gradient, which sums over the batch, is the backward one. What none of them takes
becomes a matrix product of windows.

Here ``x`` has the axes (group, batch, channel, *space), ``weight`` has (group, feature, channel,
*space), and a result has (group, batch, feature, *space).
"""

import functools
import itertools
import math
from collections.abc import Sequence

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, is_float
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select.builder import allocate, launch, launch_into
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.arithmetic import add
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.dot import as_factors, as_matrices, math_type_of, multiply_rows
from jax_aclnn._npu.select.rules.shapes import pad, pad_for_windows, reverse
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_in_dim,
    full,
    slice_axis,
    transpose,
    untranspose,
)
from jax_aclnn._npu.select.windows import Window, parse_windows, windows_view

Windows = tuple[Window, ...]

# The vendor's limits. The first bounds padding too, and spares the windows of the forward kernel in
# 1-D and 2-D. The second holds only in 3-D.
MOST_REACH, MOST_STRIDE, MOST_LENGTH, MOST_GROUPS = 255, 63, 10**6, 65535
_MOST_TRANSPOSED_WIDTH_IN_3D = 4096
# How many elements of windows a matrix product may copy, unless the operands are larger.
MOST_COPIED = 2**24


@rule("convolution", "biased_convolution")
def _convolution(op: Operation, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """The bias has an element for each feature."""
    numbers, (shape, dtype) = op["dimension_numbers"], op.type
    bias = bias and reshape(bias, (-1,))
    if x.size == 0 or weight.size == 0:
        return full(shape, 0, dtype)

    def order(side: str, first: str, second: str) -> list[int]:
        leading = (numbers[f"{side}_{name}_dimension"] for name in (first, second))
        return [*leading, *numbers[f"{side}_spatial_dimensions"]]

    x, weight = as_factors(op, x, weight)
    x = transpose(x, order("input", "batch", "feature"))
    weight = transpose(weight, order("kernel", "output_feature", "input_feature"))
    if op["batch_group_count"] > 1:
        x = _split(x, 0, op["batch_group_count"])
    else:
        x = _swap(_split(x, 1, op["feature_group_count"]), 0, 1)
    weight = _split(weight, 0, x.shape[0])

    names = "window_strides", "padding", "rhs_dilation", "lhs_dilation"
    windows = tuple(parse_windows(weight.shape[3:], *map(op.attributes.get, names)))
    flipped = tuple(
        3 + i for i, flag in enumerate(op.attributes.get("window_reversal", ())) if flag
    )
    math_type = math_type_of(op, x.dtype)
    if bias and not flipped and _is_plain_layer(x, weight, windows):
        result = _as_forward(x, weight, windows, math_type, convert(bias, x.dtype))
    else:
        # It sums over the first axis of both operands, which is the layer's batch. A large window
        # is no sign of it, and the backward kernel is not deterministic, so no layer may go there.
        is_weight_gradient = (
            numbers["input_feature_dimension"] == numbers["kernel_input_feature_dimension"] == 0
        )
        result = _convolve(x, weight, windows, flipped, math_type, is_weight_gradient)
        if bias:
            features = _split(convert(bias, result.dtype), 0, x.shape[0])
            result = add(result, broadcast_in_dim(features, result.shape, [0, 2]))
    return untranspose(convert(_to_channels(result), dtype), order("output", "batch", "feature"))


def _split(x: Value, axis: int, count: int) -> Value:
    return reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))


def _merge(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))


def _swap(x: Value, first: int, second: int) -> Value:
    return transpose(x, [{first: second, second: first}.get(i, i) for i in range(x.ndim)])


def _to_channels(x: Value) -> Value:
    """The groups side by side along the channels, as the kernels have them."""
    return _merge(_swap(x, 0, 1), 1)


def _from_channels(x: Value, groups: int) -> Value:
    return _swap(_split(x, 1, groups), 0, 1)


def _counts(x: Value, windows: Windows) -> Shape:
    return tuple(map(Window.count, windows, x.shape[3:]))


def _has_kernel(x: Value, weight: Value, windows: Windows) -> bool:
    lengths = [*map(Window.padded_length, windows, x.shape[3:]), *_counts(x, windows)]
    lengths += [x.shape[0] * size for size in (*x.shape[1:3], weight.shape[1])]
    fits = x.shape[0] <= MOST_GROUPS and max(lengths) <= MOST_LENGTH
    return fits and is_float(x.dtype) and 1 <= len(windows) <= 3


def _is_plain_layer(x: Value, weight: Value, windows: Windows) -> bool:
    is_dense = all(w.base_dilation == 1 for w in windows)
    return is_dense and _has_kernel(x, weight, windows) and _suits_forward(x, windows)


def _convolve(
    x: Value,
    weight: Value,
    windows: Windows,
    flipped: Shape,
    math_type: int,
    is_weight_gradient: bool,
) -> Value:
    counts = _counts(x, windows)
    has_large_window = math.prod(weight.shape[3:]) > math.prod(counts)
    spread = math.prod(w.base_dilation for w in windows)
    if has_large_window and spread > 1 and all(w.dilation == 1 for w in windows):
        return _commuted(x, reverse(weight, flipped), windows, math_type, is_weight_gradient)

    has_kernel = _has_kernel(x, weight, windows)
    # The backward kernel sees the result as a window, and our window as its result.
    exchanged = tuple(
        w._replace(size=count, stride=w.dilation, dilation=w.stride)
        for w, count in zip(windows, counts, strict=True)
    )

    if has_kernel and is_weight_gradient and _are_within_limits(exchanged):
        return _as_weight_gradient(x, reverse(weight, flipped), exchanged, math_type)
    # With more pieces than that, it is cheaper to dilate the input.
    has_few_pieces = math.prod(len(_pieces(w)) for w in windows) <= spread
    if has_kernel and has_few_pieces and _suits_transposed(windows, counts, flipped):
        unflipped = [axis for axis in range(3, x.ndim) if axis not in flipped]
        return _as_transposed_pieces(x, reverse(weight, unflipped), windows, math_type)
    if has_kernel and _suits_forward(x, windows):
        return _as_forward(x, reverse(weight, flipped), windows, math_type)
    wide = FLOAT32 if is_float(x.dtype) else x.dtype
    padded = pad_for_windows(convert(x, wide), full((), 0, wide), windows)
    weight = convert(reverse(weight, flipped), wide)
    return _as_matrix_product(windows_view(padded, windows), weight, math_type)


def _commuted(
    x: Value, weight: Value, windows: Windows, math_type: int, is_weight_gradient: bool
) -> Value:
    """Slide ``x`` over ``weight``, the other way. A dilated window needs no zeros in memory."""
    slid = []
    for w, length in zip(windows, x.shape[3:], strict=True):
        travel = (w.count(length) - 1) * w.stride
        window = Window(length, w.stride, low=travel - w.low, dilation=w.base_dilation)
        slid.append(window._replace(high=w.low + window.reach - w.size))
    return reverse(
        _swap(_convolve(weight, x, tuple(slid), (), math_type, is_weight_gradient), 1, 2),
        range(3, x.ndim),
    )


def _are_within_limits(windows: Windows) -> bool:
    if len(windows) == 3 and any(w.stride > MOST_STRIDE for w in windows):
        return False
    return all(max(w.reach, w.dilation) <= MOST_REACH for w in windows)


def _suits_forward(x: Value, windows: Windows) -> bool:
    if len(windows) == 1 and x.shape[0] * x.shape[2] == 1:
        # The wrapper cuts such a signal into frames, and misplaces them if there is a remainder.
        return not MOST_STRIDE < windows[0].stride == windows[0].size
    return len(windows) < 3 or _are_within_limits(windows)


def _suits_transposed(windows: Windows, counts: Shape, flipped: Shape) -> bool:
    """It spares dilating the input, or else flipping the weight."""
    if any(w.stride > 1 or w.dilation > MOST_REACH for w in windows):
        return False
    if len(windows) == 3:
        depth, _, width = windows
        length = counts[2] + abs(width.low) + abs(width.high) + 2 * MOST_REACH
        if depth.base_dilation > depth.size or length > _MOST_TRANSPOSED_WIDTH_IN_3D:
            return False
        if any(w.base_dilation > MOST_STRIDE or w.reach > MOST_REACH for w in windows):
            return False
    return len(flipped) == len(windows) or any(w.base_dilation > 1 for w in windows)


def _leave_padding(x: Value, windows: Windows) -> tuple[Value, Shape]:
    """Pad as far as a kernel cannot, and give the rest. Only in 2-D may the two ends differ."""
    zero, ends = full((), 0, x.dtype), [(max(0, w.low), max(0, w.high)) for w in windows]
    crops = [w._replace(low=min(0, w.low), high=min(0, w.high)) for w in windows]
    is_even = all(low == high for low, high in ends)
    is_cropped_away = min(map(Window.padded_length, crops, x.shape[3:])) <= 0
    if is_cropped_away or max(map(max, ends)) > MOST_REACH or not (is_even or len(ends) == 2):
        return pad_for_windows(x, zero, windows), (0,) * len(ends)
    padding = tuple(low for low, _ in ends) if is_even else sum(ends, ())
    return pad_for_windows(x, zero, crops), padding


def _geometry(windows: Windows, padding: Shape) -> tuple[Shape, ...]:
    return tuple(w.stride for w in windows), padding, tuple(w.dilation for w in windows)


def _launch(
    x: Value,
    weight: Value,
    counts: Shape,
    features: int,
    geometry: Sequence[object],
    math_type: int,
    bias: Value | None = None,
) -> Value:
    groups, batch = x.shape[:2]
    out = ArrayType((batch, groups * features, *counts), x.dtype)
    arguments = _to_channels(x), _merge(weight, 0), bias, *geometry, groups, math_type
    return _from_channels(launch(kernels.CONVOLUTION, *arguments, out=out), groups)


def _as_forward(
    x: Value, weight: Value, windows: Windows, math_type: int, bias: Value | None = None
) -> Value:
    counts, (x, padding) = _counts(x, windows), _leave_padding(x, windows)
    geometry = *_geometry(windows, padding), False, (0,) * len(windows)
    return _launch(x, weight, counts, weight.shape[1], geometry, math_type, bias)


def _pieces(window: Window) -> list[range]:
    """Its offsets, in runs that the transposed kernel takes."""
    offsets, most = range(window.size), (MOST_REACH - 1) // window.dilation + 1
    return [offsets[start : start + most] for start in offsets[::most]]


def _as_transposed_pieces(x: Value, weight: Value, windows: Windows, math_type: int) -> Value:
    """The sum over the pieces of a long window. ``weight`` runs backwards, as the kernel has it."""
    pieces = list(itertools.product(*map(_pieces, windows)))
    if len(pieces) > 1:
        x, weight = convert(x, FLOAT32), convert(weight, FLOAT32)

    def term(piece: Sequence[range]) -> Value:
        part, shorter = weight, []
        for axis, (w, run) in enumerate(zip(windows, piece, strict=True), 3):
            part = slice_axis(part, axis, run.start, run.stop)
            low, high = w.low - (w.size - run.stop) * w.dilation, w.high - run.start * w.dilation
            shorter.append(w._replace(size=len(run), low=low, high=high))
        return _as_transposed(x, part, tuple(shorter), math_type)

    return functools.reduce(add, map(term, pieces))


def _as_transposed(x: Value, weight: Value, windows: Windows, math_type: int) -> Value:
    """The kernel crops what a fully padded input gives, by the same amount at both ends."""
    crops, extras, lengths, lows = [], [], [], []
    for window, length in zip(windows, x.shape[3:], strict=True):
        before, after = (window.reach - 1 - end for end in (window.low, window.high))
        uncropped = (length - 1) * window.base_dilation + window.reach
        crops.append(max(0, min(before, after, window.reach - 1, (uncropped - 1) // 2)))
        extras.append(min(max(0, crops[-1] - after), window.base_dilation - 1))
        lengths.append(uncropped - 2 * crops[-1] + extras[-1])
        lows.append(crops[-1] - before)
    steps = tuple(w._replace(stride=w.base_dilation) for w in windows)
    geometry = *_geometry(steps, tuple(crops)), True, tuple(extras)
    result = _launch(x, _swap(weight, 1, 2), tuple(lengths), weight.shape[1], geometry, math_type)
    shape = result.shape[:3] + _counts(x, windows)
    return pad(result, full((), 0, x.dtype), shape, [0, 0, 0, *lows], [0] * len(shape))


def _as_weight_gradient(x: Value, weight: Value, windows: Windows, math_type: int) -> Value:
    """To the kernel, ``x`` is an input and ``weight`` a gradient, with channels as their batch."""
    # It demands that the input give exactly the gradient's size, so drop what no window reads.
    windows = tuple(
        w._replace(high=w.high - max(0, w.count(length) - size) * w.stride)
        for w, length, size in zip(windows, x.shape[3:], weight.shape[3:], strict=True)
    )
    x, padding = _leave_padding(x, windows)
    groups, batch = x.shape[:2]
    sizes = ArrayType((groups * weight.shape[1], batch, *(w.size for w in windows)), x.dtype)
    unread, out = allocate(sizes), allocate(sizes)
    operands = *(_to_channels(_swap(a, 1, 2)) for a in (weight, x)), unread
    launch_into(
        kernels.CONVOLUTION_BACKWARD,
        *operands,
        *(None, *_geometry(windows, padding), False, (0,) * len(windows), groups),
        *((False, True, False), math_type, None, out, None),
    )
    return _swap(_split(out, 0, groups), 1, 2)


def _as_matrix_product(patches: Value, weight: Value, math_type: int) -> Value:
    """``patches`` is a view with the axes (group, batch, channel, *places, *offsets)."""
    rank = weight.ndim - 3
    places, offsets = patches.shape[3 : 3 + rank], range(3 + rank, patches.ndim)
    shape = (*patches.shape[:2], *places, weight.shape[1])
    if rank and patches.size > MOST_COPIED and max(weight.shape[3:]) > 1:
        axis = max(range(3, weight.ndim), key=weight.shape.__getitem__)
        middle = weight.shape[axis] // 2
        first, second = (
            _as_matrix_product(
                slice_axis(patches, axis + rank, *half), slice_axis(weight, axis, *half), math_type
            )
            for half in ((0, middle), (middle, None))
        )
        return add(first, second)
    rows = as_matrices(patches, [0], [2, *offsets])
    product = multiply_rows(rows, as_matrices(weight, [0], range(2, weight.ndim)), math_type)
    return transpose(reshape(product, shape), [0, 1, rank + 2, *range(2, rank + 2)])
