"""What the compiler knows about an array, and the views that cost nothing."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir.constants import distinct
from jax_aclnn._npu.ir.dtypes import as_stored
from jax_aclnn._npu.ir.program import ArrayType, Register, Shape, Slot


@dataclasses.dataclass(frozen=True)
class Value:
    """A strided view of device memory, of constant bytes, or of one integer on the host.

    Equal values hold equal elements. An axis of size 1 has stride 0, as a broadcast one does. The
    content of ``offset_register`` is added to ``offset``.
    """

    storage: Slot | bytes | Register
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    offset_register: Register | None = None

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self.size == 0 or self.strides == row_major_strides(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.storage, bytes) and self.offset_register is None

    @property
    def is_in_register(self) -> bool:
        return isinstance(self.storage, Register)

    @property
    def number(self) -> Any:
        """The Python number that all its elements are, or None if that is not known."""
        is_uniform = self.is_constant and self.size > 0 and not any(self.strides)
        return self.to_numpy().flat[0].item() if is_uniform else None

    def to_numpy(self) -> np.ndarray:
        assert isinstance(self.storage, bytes) and self.offset_register is None
        if self.size == 0:
            return np.empty(self.shape, self.dtype)
        width = self.dtype.itemsize
        strides = [stride * width for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, self.storage, self.offset * width, strides)

    def view(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Value":
        """Another view of the same storage, which starts ``skip`` elements further on."""
        strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
        return Value(
            self.storage,
            self.dtype,
            tuple(shape),
            strides,
            self.offset + skip,
            self.offset_register,
        )


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(0 if n == 1 else math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def filling(storage: Slot | bytes | Register, array_type: ArrayType) -> Value:
    """The row-major array that is the whole of ``storage``."""
    shape, dtype = array_type
    return Value(storage, dtype, shape, row_major_strides(shape))


def constant(elements: Any) -> Value:
    """From a NumPy array. Its broadcast axes stay broadcast."""
    array = np.asarray(elements)
    elements = distinct(array)
    stored = filling(as_stored(elements).tobytes(), ArrayType(elements.shape, array.dtype))
    return broadcast_to(stored, array.shape)


def full(shape: Sequence[int], number: Any, dtype: np.dtype) -> Value:
    """An integer that ``dtype`` cannot hold wraps, so -1 has all its bits set."""
    if dtype.kind in "iu":
        number = np.uint64(int(number) % 2**64)
    return broadcast_to(constant(np.array(number).astype(dtype)), shape)


def empty(array_type: ArrayType) -> Value:
    return filling(b"", array_type)


def broadcast_in_dim(x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    strides = dict(zip(axes, x.strides, strict=True))
    return x.view(shape, [strides.get(axis, 0) for axis in range(len(shape))])


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    if x.shape == shape:
        return x
    return broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's stops at 32 axes."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(max(sizes) if all(sizes) else 0 for sizes in columns)


def unbroadcast(x: Value) -> Value:
    """With size 1 along each broadcast axis."""
    pairs = zip(x.shape, x.strides, strict=True)
    return x.view([size if stride else min(size, 1) for size, stride in pairs], x.strides)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    return x.view([x.shape[i] for i in permutation], [x.strides[i] for i in permutation])


def move_axes_last(x: Value, axes: Sequence[int]) -> Value:
    return transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])


def untranspose(x: Value, permutation: Sequence[int]) -> Value:
    """The inverse of `transpose`."""
    return transpose(x, sorted(range(x.ndim), key=permutation.__getitem__))


def memory_order(x: Value) -> list[int]:
    """The axes from outermost in memory to innermost. One with no stride keeps its place."""
    by_stride = iter(
        sorted(filter(x.strides.__getitem__, range(x.ndim)), key=lambda i: -x.strides[i])
    )
    return [next(by_stride) if stride else axis for axis, stride in enumerate(x.strides)]


def slice_axis(x: Value, axis: int, start: int, stop: int | None = None, step: int = 1) -> Value:
    chosen = range(x.shape[axis])[start:stop:step]
    shape, strides = list(x.shape), list(x.strides)
    shape[axis], strides[axis] = len(chosen), strides[axis] * step
    return x.view(shape, strides, chosen.start * x.strides[axis] if chosen else 0)


def merge_axes(values: Sequence[Value]) -> list[Value]:
    """Views with as few axes as possible. All have one shape, before and after."""
    shape: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(values[0].shape):
        inner = [x.strides[axis] for x in values]
        if shape and strides[-1] == [stride * size for stride in inner]:
            shape[-1], strides[-1] = shape[-1] * size, inner
        elif size != 1:
            shape.append(size)
            strides.append(inner)
    return [x.view(shape, [column[i] for column in strides]) for i, x in enumerate(values)]


def reshaped_view(x: Value, shape: Sequence[int]) -> Value | None:
    """``x`` in another shape, or None if that needs a copy."""
    if x.is_row_major:
        return x.view(shape, row_major_strides(shape))
    [merged] = merge_axes([x])
    runs = list(zip(merged.shape, merged.strides, strict=True))
    strides, left, stride = [], 1, 0
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return x.view(shape, strides[::-1])
