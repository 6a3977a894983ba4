"""The emulator's aclnnClampTensor."""

import jax.numpy as jnp
import numpy as np
import pytest
from calling import A2, ASCEND_950, Out, f32, fails_with, run, unwritten
from numpy.testing import assert_array_equal

NAN = np.nan


def clamp(x, low, high, **options):
    shape = np.broadcast_shapes(*(a.shape for a in (x, low, high) if a is not None))
    return run("ClampTensor", x, low, high, Out(shape, x.dtype.name), **options)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "int64"],
)
def test_all_three_operands_broadcast(dtype):
    x, low, high = np.arange(8), np.array([[1], [3]]), np.array([4, 6]).reshape(2, 1, 1)
    actual = clamp(*(a.astype(jnp.dtype(dtype)) for a in (x, low, high)))
    assert actual.tolist() == np.clip(x, low, high).tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_are_exact(dtype):
    x = np.iinfo(dtype).max - np.arange(5, dtype=dtype)
    assert_array_equal(clamp(x, x[3:4], x[1:2]), x[[1, 1, 2, 3, 3]])


def test_one_bound_may_be_missing():
    x = f32(-np.inf, 2, np.inf)
    assert_array_equal(clamp(x, f32(0), None), [0, 2, np.inf])
    assert_array_equal(clamp(x, None, f32(0)), [-np.inf, 0, 0])


def test_nan_in_any_operand_spreads():
    assert_array_equal(
        clamp(f32(NAN, 1, 1, 1), f32(0, NAN, 0, 0), f32(2, 2, NAN, 2)), [NAN] * 3 + [1]
    )


@pytest.mark.parametrize(
    ("size", "release", "result"), [(1, "9.0.0", 1), (2, "9.0.0", NAN), (1, "9.1.0", NAN)]
)
def test_one_float64_element_ignores_a_nan_bound_before_9_1(size, release, result):
    nan = np.array(NAN)
    for bounds in (nan, nan), (nan, None), (None, nan):
        assert_array_equal(clamp(np.ones(size), *bounds, cann_release=release), [result] * size)


@pytest.mark.parametrize(
    ("dtype", "soc", "winner"),
    [("float32", A2, 5), ("int32", A2, 5), ("int16", A2, 2), ("float32", ASCEND_950, 2)],
)
def test_bounds_that_cross(dtype, soc, winner):
    x, low, high = (np.array(a, dtype) for a in ([0, 3, 9], 5, 2))
    assert clamp(x, low, high, soc=soc).tolist() == [winner] * 3


def test_the_operands_are_promoted():
    x = np.array([0, 3], np.int32)
    assert_array_equal(run("ClampTensor", x, f32(0.5), np.array(True), Out((2,))), [0.5, 1])


def test_an_empty_bound_leaves_the_output_unwritten():
    assert unwritten(run("ClampTensor", f32(1), f32(), None, Out((1,))))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ((f32(1), None, None, Out((1,))), 161001),
        ((np.ones(1, bool), f32(0), None, Out((1,))), 161002),
        ((np.ones(1, np.uint32), f32(0), None, Out((1,))), 161002),
        ((f32(1), np.ones(1, np.complex64), None, Out((1,))), 161002),
        ((np.ones(1, np.int32), f32(0), None, Out((1,), "int32")), 161002),
        ((f32(1, 2), f32(0, 0, 0), None, Out((2,))), 161002),
        ((f32(1), f32(0), f32(2), Out((2,))), 161002),
        ((f32(1).reshape((1,) * 9), f32(0), None, Out((1,) * 9)), 161002),
    ],
)
def test_refusals(arguments, status):
    with fails_with(status):
        run("ClampTensor", *arguments)
