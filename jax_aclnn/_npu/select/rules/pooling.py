"""The windows that the pooling kernels take: floats, over one or two axes, with no dilation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, INT32, is_float
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select.builder import allocate, launch, launch_into, memoized
from jax_aclnn._npu.select.copies import reshape
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.shapes import pad, pad_for_windows
from jax_aclnn._npu.select.values import Value, full, slice_axis, transpose, untranspose
from jax_aclnn._npu.select.windows import Window

# The kernels read each element once for each window that holds it. Past this, doubling is cheaper.
MOST_OVERLAP = 64
# With more padding, the index that the kernel gives for a window of -inf may lie in the padding.
_MOST_PADDING = 8


class _Pooling(NamedTuple):
    """The arguments of a kernel. It may give more windows than are wanted, after the last."""

    images: Value
    sizes: Shape
    strides: Shape
    padding: Shape
    counts: Shape

    @property
    def geometry(self) -> tuple[Shape, ...]:
        return self.sizes, self.strides, self.padding

    def result_type(self) -> ArrayType:
        return ArrayType(self.images.shape[:2] + self.counts, self.images.dtype)


def can_pool(x: Value, windows: Sequence[Window]) -> bool:
    moving = [axis for axis, window in enumerate(windows) if window != Window()]
    return (
        is_float(x.dtype)
        and len(moving) in (1, 2)
        and all(w.dilation == w.base_dilation == 1 and min(w.low, w.high) >= 0 for w in windows)
        and math.prod(w.size for w in windows) > 1
        and math.prod(w.size / w.stride for w in windows) <= MOST_OVERLAP
        and math.prod(windows[axis].padded_length(x.shape[axis]) for axis in moving) < 2**31
    )


def _axis_order(windows: Sequence[Window]) -> list[int]:
    """The moving axes come last."""
    return sorted(range(len(windows)), key=lambda axis: windows[axis] != Window())


def _image_windows(windows: Sequence[Window]) -> list[Window]:
    return [Window(), *(window for window in windows if window != Window())][-2:]


def _as_images(x: Value, windows: Sequence[Window]) -> Value:
    """With the axes (batch, channel, height, width)."""
    x, fixed = transpose(x, _axis_order(windows)), windows.count(Window())
    leading, image = (1, 1, *x.shape[:fixed]), (1, *x.shape[fixed:])[-2:]
    return reshape(x, (math.prod(leading[:-1]), leading[-1], *image))


def _from_images(images: Value, windows: Sequence[Window], shape: Shape) -> Value:
    """The inverse of `_as_images`, from the start of each image."""
    order = _axis_order(windows)
    sizes = [shape[axis] for axis in order]
    for axis, size in zip((2, 3), (1, *sizes[windows.count(Window()) :])[-2:], strict=True):
        images = slice_axis(images, axis, 0, size)
    return untranspose(reshape(images, tuple(sizes)), order)


def _count_rounding_up(window: Window, length: int) -> int:
    """In the kernels' ``ceilMode``, whose last window may pass the end but must start inside."""
    count = -((window.size - length - 2 * window.low) // window.stride) + 1
    return count - ((count - 1) * window.stride >= length + window.low)


def _arrange(x: Value, windows: Sequence[Window], padding: float) -> _Pooling:
    """The kernels pad both ends alike. ``ceilMode`` covers the usual extra row at the end."""
    images, pair = _as_images(x, windows), _image_windows(windows)

    def kernel_can_pad(window: Window, length: int) -> bool:
        fits = window.low <= min(window.size // 2, window.stride, _MOST_PADDING)
        fits &= window.size <= length + 2 * window.low
        return fits and window.count(length) <= _count_rounding_up(window, length)

    if not all(map(kernel_can_pad, pair, images.shape[2:])):
        images = pad_for_windows(images, full((), padding, x.dtype), pair)
        pair = [window.unpadded() for window in pair]
    sizes, strides, lows = zip(*((w.size, w.stride, w.low) for w in pair), strict=True)
    return _Pooling(
        images, sizes, strides, lows, tuple(map(_count_rounding_up, pair, images.shape[2:]))
    )


def _pooled_shape(x: Value, windows: Sequence[Window]) -> Shape:
    return tuple(map(Window.count, windows, x.shape))


@memoized
def _maxima_and_indices(x: Value, windows: tuple[Window, ...]) -> tuple[_Pooling, Value, Value]:
    pooling = _arrange(x, windows, -math.inf)
    maxima = allocate(pooling.result_type())
    indices = allocate(ArrayType(maxima.shape, INT32))
    launch_into(kernels.MAX_POOL, pooling.images, *pooling.geometry, (1, 1), True, maxima, indices)
    return pooling, maxima, indices


def max_pool(x: Value, windows: Sequence[Window]) -> Value:
    _, maxima, _ = _maxima_and_indices(x, tuple(windows))
    return _from_images(maxima, windows, _pooled_shape(x, windows))


def max_pool_gradient(x: Value, windows: Sequence[Window], source: Value) -> Value:
    """Adds each element of ``source`` at the first maximum of its window."""
    pooling, _, indices = _maxima_and_indices(x, tuple(windows))
    images, source = (convert(a, FLOAT32) for a in (pooling.images, _as_images(source, windows)))
    source = pad(source, full((), 0, FLOAT32), indices.shape, [0] * 4, [0] * 4)
    arguments = source, images, indices, *pooling.geometry, (1, 1), True
    gradient = launch(kernels.MAX_POOL_BACKWARD, *arguments, out=images.type)
    for axis, window, low in zip((2, 3), _image_windows(windows), pooling.padding, strict=True):
        gradient = slice_axis(gradient, axis, window.low - low)
    return _from_images(convert(gradient, x.dtype), windows, x.shape)


def sum_pool(x: Value, windows: Sequence[Window]) -> Value:
    """``ceilMode`` also keeps the kernel off the matrix unit, where a NaN may cross channels."""
    pooling = _arrange(x, windows, 0)
    rounds_up, counts_padding, divisor, keeps_dtype = True, True, 1, 0
    arguments = pooling.images, *pooling.geometry, rounds_up, counts_padding, divisor, keeps_dtype
    sums = launch(kernels.AVERAGE_POOL, *arguments, out=pooling.result_type())
    return _from_images(sums, windows, _pooled_shape(x, windows))
