"""The emulator's padding with a constant."""

import numpy as np
import pytest
from calling import (
    Out,
    f32,
    fails_with,
    run,
)
from numpy.testing import assert_array_equal


def pad(x, widths, value, shape):
    return run("ConstantPadNd", x, widths, value, Out(shape, x.dtype.name))


@pytest.mark.parametrize("dtype", ["bfloat16", "uint32", "bool", "complex128"])
def test_pads_and_crops_from_the_last_axis(dtype):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype)
    expected = np.pad(x[:, :2, 1:], [(0, 0), (1, 0), (0, 2)], constant_values=1)
    assert_array_equal(pad(x, [-1, 2, 1, -1], 1, expected.shape), expected)


def test_nothing_is_left_of_self():
    assert pad(f32(), [1, 1], 7, (2,)).tolist() == [7, 7]
    assert pad(f32(1, 2), [-2, 1], 7, (1,)).tolist() == [7]


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("int64", np.int64(2**62 + 1), 2**62 + 1),
        ("int32", -2.9, -2),
        ("int8", np.int64(200), -56),
        ("bool", 1e-8, False),
        ("float32", -np.inf, -np.inf),
    ],
)
def test_the_value_is_cast(dtype, value, expected):
    assert pad(np.ones(1, dtype), [1, 0], value, (2,))[0] == expected


@pytest.mark.parametrize(
    ("shape", "widths", "padded"),
    [
        ((2,), [1], (3,)),
        ((2,), [0, 0, 0, 0], (2,)),
        ((2,), [-3, 2], (1,)),
        ((2,), [1, 1], (3,)),
        ((2, 2), [-1, -1, 1, 0], (3, 0)),
        ((1,) * 9, [0, 0], (1,) * 9),
    ],
)
def test_refusals(shape, widths, padded):
    with fails_with(161002):
        pad(np.ones(shape, np.float32), widths, 0, padded)
