"""The emulator's ReLU and its gradient."""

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


def backward(g, x, threshold=0, soc=A2):
    return run("ThresholdBackward", g, x, threshold, Out(x.shape, x.dtype.name), soc=soc).astype(
        float
    )


def test_relu():
    x = f32(-np.inf, -1, 2, np.inf, np.nan)
    assert_array_equal(run("Relu", x, Out((5,))), np.maximum(x, 0))
    assert run("Relu", np.int64([-1, 2**62 + 1]), Out((2,), "int64")).tolist() == [0, 2**62 + 1]


def test_gradient_selects_or_multiplies():
    g, x = f32(3, 3, np.inf, 3), f32(1, 0, -1, np.nan)
    assert_array_equal(backward(g, x), [3, 0, 0, 3])
    assert_array_equal(backward(g, x, soc=ASCEND_950), [3, 0, np.nan, 3])
    assert_array_equal(backward(g.astype(bfloat16), x.astype(bfloat16)), [3, 0, np.nan, np.nan])


def test_other_thresholds():
    assert backward(f32(3), f32(1e-8), 1e-7) == 3
    assert backward(f32(3), f32(1, 2), 1).tolist() == [0, 3]
    assert [backward(np.int32([2**24 + 1]), np.int32([2]), t) for t in (0, 1)] == [2**24 + 1, 2**24]


@pytest.mark.parametrize(
    "call",
    [
        ("Relu", np.int16([1]), Out((1,), "int16")),
        ("Relu", f16(1), Out((1,))),
        ("ThresholdBackward", f16(1), f32(1), 0, Out((1,))),
        ("ThresholdBackward", np.int64([1]), np.int64([1]), 0, Out((1,), "int64")),
    ],
)
def test_refusals(call):
    with fails_with(161002):
        run(*call)
