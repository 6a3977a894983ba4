"""The emulator's aclnnSwiGlu and aclnnSwiGluGrad."""

import numpy as np
import pytest
from calling import Out, f16, f32, fails_with, run


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_values_and_gradients(dim):
    x = np.random.default_rng(0).normal(size=(2, 4, 32)).astype(np.float32)
    a, b = np.split(x, 2, dim)
    sigmoid, slope = 1 / (1 + np.exp(-a)), np.cos(a)
    np.testing.assert_allclose(run("SwiGlu", x, dim, Out(a.shape)), a * sigmoid * b, atol=1e-5)
    halves = slope * b * sigmoid * (1 + a * (1 - sigmoid)), slope * a * sigmoid
    actual = run("SwiGluGrad", slope, x, dim, Out(x.shape))
    np.testing.assert_allclose(actual, np.concatenate(halves, dim), atol=1e-5)


def test_infinite_gates():
    x = np.stack([np.tile(f32(np.inf, -np.inf, -100, 100), 4), np.ones(16, np.float32)])
    np.testing.assert_equal(run("SwiGlu", x, 0, Out((1, 16)))[0, :4], [np.inf, np.nan, 0, 100])
    actual = run("SwiGluGrad", x[1:], x, 0, Out(x.shape))[:, :4]
    np.testing.assert_equal(actual, [[np.nan, np.nan, 0, 1], [np.inf, np.nan, 0, 100]])


def test_refusals():
    for x, dim in [(f32(1, 2, 3), 0), (f32(1, 2), 1), (np.float32(1), 0)]:
        with fails_with(561002):
            run("SwiGlu", x, dim, Out((1,)))
    with fails_with(161002):
        run("SwiGlu", f16(1, 2), 0, Out((1,)))
    with fails_with(507015):
        run("SwiGlu", f32(1, 2, 3, 4), 0, Out((1,)))
    for slope, x in [(f32(1), f32(1, 2)), (f32(), f32())]:
        with fails_with(561002):
            run("SwiGluGrad", slope, x, 0, Out(x.shape))
    assert run("SwiGlu", f32(), 0, Out((0,))).size == 0
