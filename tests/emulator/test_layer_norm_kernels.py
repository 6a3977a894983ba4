"""The emulator's aclnnLayerNorm and aclnnLayerNormBackward."""

import jax.numpy as jnp
import numpy as np
import pytest
from calling import A2, ASCEND_950, Out, f32, fails_with, run, unwritten

ALL = [True] * 3


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(jnp.dtype(dtype))


def forward(x, weight=None, bias=None, **options):
    rows = Out((*x.shape[:-1], 1))
    outputs = Out(x.shape, x.dtype.name), rows, rows
    return run("LayerNorm", x, x.shape[-1:], weight, bias, 1e-5, *outputs, **options)


def test_values_and_gradients():
    x, weight, bias = normal(4, 2, 3), normal(2, 3), normal(2, 3) + 1
    slope, rows, axes = np.cos(x), Out((4, 1, 1)), dict(axis=(1, 2), keepdims=True)
    y, mean, rstd = run("LayerNorm", x, (2, 3), weight, bias, 0.1, Out(x.shape), rows, rows)
    unit = (x - x.mean(**axes)) / np.sqrt(x.var(**axes) + 0.1)
    np.testing.assert_allclose(y, unit * weight + bias, atol=1e-5)
    outputs = Out(x.shape), Out((2, 3)), Out((2, 3))
    actual = run("LayerNormBackward", slope, x, (2, 3), mean, rstd, weight, None, ALL, *outputs)
    g = slope * weight
    dx = rstd * (g - g.mean(**axes) - unit * (g * unit).mean(**axes))
    for got, expected in zip(actual, (dx, (slope * unit).sum(0), slope.sum(0)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_the_variance_takes_two_passes():
    y = run("LayerNorm", f32(1e6 - 1, 1e6 + 1), (2,), None, None, 0, Out((2,)), None, None)
    assert y.tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("width", "weight", "soc", "rounded"),
    [
        (128, "bfloat16", A2, True),
        (128, None, A2, True),
        (128, "float32", A2, False),
        (1024, "bfloat16", A2, False),
        (17, "bfloat16", A2, False),
        (128, "bfloat16", ASCEND_950, False),
    ],
)
def test_statistics_may_pass_through_the_dtype_of_the_weight(width, weight, soc, rounded):
    x = normal(3, width, dtype="bfloat16")
    _, *statistics = forward(x, weight and normal(width, dtype=weight), soc=soc)
    for value in statistics:
        assert np.array_equal(value, value.astype(jnp.bfloat16)) == rounded


def test_bfloat16_ties_go_away_from_zero():
    x, bias = np.zeros((1, 1), jnp.bfloat16), f32(1 + 2**-8)
    assert forward(x, None, bias)[0] == 1 + 2**-7
    assert forward(x, None, bias, soc=ASCEND_950)[0] == 1


def test_empty_rows():
    _, mean, rstd = forward(normal(2, 0))
    assert (mean == 0).all()
    assert np.isnan(rstd).all()


def test_forward_refusals():
    x, half = normal(2, 3), normal(3, dtype="float16")
    for arguments in [(x, half), (x, normal(1, 3)), (half, half, normal(3))]:
        with fails_with(161002):
            forward(*arguments)
    with fails_with(561103):
        run("LayerNorm", x, (3,), None, None, 0, Out((2, 3)), Out((2,)), None)


def test_backward_outputs():
    x, ones = normal(2, 3), np.ones((2, 1), np.float32)

    def backward(mask, *outputs, mean=ones):
        return run("LayerNormBackward", x, x, (3,), mean, mean, None, None, mask, *outputs)

    np.testing.assert_allclose(backward([False, False, True], None, None, Out((3,))), x.sum(0))
    assert unwritten(backward([False, False, True], None, None, Out((1, 3))))
    with fails_with(161001):
        backward(ALL, Out((2, 3)), None, Out((3,)))
    for mean in (ones.ravel(), ones.astype(np.float16)):
        with fails_with(161002):
            backward([True, False, False], Out((2, 3)), None, None, mean=mean)
