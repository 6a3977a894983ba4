"""The geometry that pooling and convolution share: a window that slides over a padded array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_aclnn._npu.select.values import Value


class Window(NamedTuple):
    """Along one axis. The array is spread by ``base_dilation``, and then padded at both ends."""

    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    dilation: int = 1
    base_dilation: int = 1

    @property
    def reach(self) -> int:
        """From its first element to its last, both included."""
        return (self.size - 1) * self.dilation + 1

    @property
    def has_padding(self) -> bool:
        return self.low > 0 or self.high > 0 or self.base_dilation > 1

    def padded_length(self, length: int) -> int:
        return self.low + max(0, (length - 1) * self.base_dilation + 1) + self.high

    def count(self, length: int) -> int:
        """How many places it takes along an axis of this length."""
        return max(0, (self.padded_length(length) - self.reach) // self.stride + 1)

    def overlaps(self, length: int) -> bool:
        return self.size > self.stride and self.count(length) > 1

    def unpadded(self) -> "Window":
        return self._replace(low=0, high=0, base_dilation=1)


def parse_windows(
    sizes: Sequence[int], strides: Any, padding: Any, dilations: Any, base_dilations: Any
) -> list[Window]:
    """From an operation's attributes, of which all but the sizes may be None."""
    ones = [1] * len(sizes)
    lows, highs = [[0] * len(sizes)] * 2 if padding is None else padding.T.tolist()
    steps = dilations or ones, base_dilations or ones
    return list(map(Window, sizes, strides or ones, lows, highs, *steps))


def windows_view(x: Value, windows: Sequence[Window]) -> Value:
    """The last axes of ``x``, padded already, become places and then offsets in a window."""
    first = x.ndim - len(windows)
    axes = list(zip(windows, x.shape[first:], x.strides[first:], strict=True))
    places = [(w.unpadded().count(length), w.stride * step) for w, length, step in axes]
    offsets = [(w.size, w.dilation * step) for w, _, step in axes]
    pairs = [*zip(x.shape[:first], x.strides[:first], strict=True), *places, *offsets]
    return x.view([size for size, _ in pairs], [stride for _, stride in pairs])
