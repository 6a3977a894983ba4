"""The emulator's sums with a factor."""

import numpy as np
import pytest
from calling import (
    A2,
    ASCEND_950,
    Out,
    f16,
    f32,
    fails_with,
    run,
)
from jax.numpy import bfloat16
from numpy.testing import assert_array_equal


def like_first(kernel, *arguments, soc=A2):
    return run(kernel, *arguments, Out((1,), arguments[0].dtype.name), soc=soc).item()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_add_rounds_alpha_to_a_half_and_sub_does_not(dtype):
    x, y, alpha = np.array([-1], dtype), np.array([1], dtype), 1 + 2**-13
    assert like_first("Add", x, y, alpha) == 0
    assert like_first("Add", x, y, alpha, soc=ASCEND_950) == 2**-13
    assert like_first("Sub", x, y, -alpha) == 2**-13


def test_add_scales_int32_in_float32():
    x, y = np.int32([2**24 + 1]), np.int32([0])
    assert like_first("Add", x, y, np.int64(2)) == 2**24
    assert like_first("Sub", x, y, np.int64(2)) == 2**24 + 1


def test_a_nan_alpha_counts_as_one():
    assert like_first("Add", f32(1), f32(2), np.nan) == 3


def test_add_in_place():
    # `Out` starts as zeros.
    assert run("InplaceAdd", Out((2, 2)), f16(1, 2), 3).tolist() == [[3, 6], [3, 6]]


@pytest.mark.parametrize(("kernel", "combine"), [("Addcmul", np.multiply), ("Addcdiv", np.divide)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_each_step_is_rounded_and_all_three_broadcast(kernel, combine, dtype):
    rng = np.random.default_rng(0)
    x, y, z = (rng.uniform(1, 2, shape).astype(dtype) for shape in [(4, 1, 1), (3, 1), (5,)])
    expected = x + np.array(0.3, dtype) * combine(y, z)
    assert_array_equal(run(kernel, x, y, z, 0.3, Out((4, 3, 5), dtype)), expected)


def test_the_value_is_rounded_to_bfloat16():
    one = np.ones(1, bfloat16)
    assert like_first("Addcmul", -one, one, one, 0.999) == 0
    assert like_first("Addcdiv", -one, one, one, 0.999, soc=ASCEND_950) < 0


def test_a_value_of_one_widens_float16():
    assert like_first("Addcmul", f16(-32768), f16(256), f16(256), 1) == 32768
    assert like_first("Addcmul", f16(0), f16(256), f16(256), 0.5) == np.inf


def test_integers_are_exact():
    assert like_first("Addcmul", *np.int32([[2**24 + 1], [2], [3]]), 2.5) == 2**24 + 13


@pytest.mark.parametrize(
    "call",
    [
        ("InplaceAdd", Out((1,)), f32(1, 2), 1),
        ("InplaceAdd", Out((1,), "int32"), f32(1), 1),
        ("Addcmul", np.int16([1]), f32(1), f32(1), 1, Out((1,))),
        ("Addcmul", f32(1), f32(1), f32(1), 1, Out((2,))),
        ("Addcdiv", f32(1), np.int32([1]), f32(1), 1, Out((1,))),
    ],
)
def test_refusals(call):
    with fails_with(161002):
        run(*call)
