"""The emulator's split into pieces of given sizes."""

import numpy as np
import pytest
from calling import ASCEND_950, Out, f32, fails_with, run
from numpy.testing import assert_array_equal


def split(x, sizes, dim=0, **options):
    expected = np.split(x, np.cumsum(sizes)[:-1], dim)
    outs = [Out(piece.shape, x.dtype.name) for piece in expected]
    results = run("SplitWithSize", x, sizes, dim, outs, **options)
    for result, piece in zip(results, expected, strict=True):
        assert_array_equal(result, piece)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32", "bool"])
def test_splits_along_any_axis(dtype):
    x = np.arange(24).reshape(2, 4, 3).astype(dtype)
    split(x, [1, 0, 3], -2)
    split(x, [1, 1])


def test_thousands_of_outputs():
    split(np.arange(4000, dtype=np.float32), [1, 3] * 1000)


def test_outputs_are_cast_and_one_element_may_have_any_rank():
    first, rest = run("SplitWithSize", f32(1.5, 2.5, 3), [1, 2], 0, [Out(), Out((2,), "int32")])
    assert (first.tolist(), rest.tolist()) == (1.5, [2, 3])


def test_dtypes_depend_on_the_chip_and_the_count():
    split(np.arange(32.0), [1] * 32)
    for x in np.arange(33.0), np.arange(2, dtype=np.uint32):
        split(x, [1] * len(x), soc=ASCEND_950)
        with fails_with(161002):
            split(x, [1] * len(x))


@pytest.mark.parametrize(
    ("sizes", "dim", "shapes"),
    [
        ([2, 1], 0, [(2,), (1,)]),
        ([2, 2], 1, [(2,), (2,)]),
        ([2, 2], 0, [(2,)]),
        ([2, 2], 0, [(1, 2), (2,)]),
        ([5, -1], 0, [(5,), (0,)]),
    ],
)
def test_refusals(sizes, dim, shapes):
    with fails_with(161002):
        run("SplitWithSize", f32(1, 2, 3, 4), sizes, dim, [Out(shape) for shape in shapes])
