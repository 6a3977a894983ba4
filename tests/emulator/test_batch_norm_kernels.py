"""The emulator's aclnnBatchNorm and aclnnBatchNormBackward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calling import (
    A2,
    A3,
    ASCEND_950,
    SIZE,
    Call,
    Labelled,
    Out,
    cann,
    f32,
    fails_with,
    run,
    unwritten,
)
from numpy.testing import assert_allclose

from jax_aclnn.testing import emulator

ALL, EPS = [True] * 3, 0.125


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(jnp.dtype(dtype))


def label(tensor):
    return Labelled(tensor) if len(tensor.shape) in (4, 5) else tensor


def forward(x, weight=None, bias=None, running=(None, None), training=True, **options):
    saved = Out(x.shape[1:2])
    outputs = label(Out(x.shape, x.dtype.name)), saved, saved
    arguments = label(x), weight, bias, *running, training, 0.25, EPS
    return run("BatchNorm", *arguments, *outputs, **options)


def backward(slope, x, weight, statistics, training=True, mask=ALL, **options):
    outputs = label(Out(x.shape, x.dtype.name)), Out(x.shape[1:2]), Out(x.shape[1:2])
    pairs = (None, None, *statistics) if training else (*statistics, None, None)
    arguments = label(slope), label(x), weight, *pairs, training, EPS, mask
    return run("BatchNormBackward", *arguments, *outputs, **options)


def running_after(x, mean, variance, training=True):
    channels = Out(mean.shape)
    values = x, None, None, channels, channels, training, 0.25, EPS, Out(x.shape), *[channels] * 2
    with emulator.configured(soc=A2), Call() as call:
        size, executor = call.plan("aclnnBatchNorm", values)
        for start, (_, memory, count) in zip((mean, variance), call.outputs, strict=False):
            cann("jax_aclnn_emulator_write", memory, start.tobytes(), SIZE(count))
        cann("aclnnBatchNorm", call.allocate(size.value), size, executor, None)
        cann("aclrtSynchronizeStream", None)
        return list(call.results())[:2]


def reference(x, weight, bias, statistics=None):
    x = jnp.moveaxis(x, 1, -1)
    rows = x.reshape(-1, x.shape[-1])
    mean, variance = statistics or (rows.mean(0), rows.var(0))
    return jnp.moveaxis((x - mean) / jnp.sqrt(variance + EPS) * weight + bias, -1, 1)


@jax.jit
def expected(slope, x, weight, bias, statistics=None):
    y, pull = jax.vjp(lambda *operands: reference(*operands, statistics), x, weight, bias)
    return y, *pull(slope)


@pytest.mark.parametrize("shape", [(5, 3), (3, 64, 2), (2, 3, 2, 4), (2, 3, 2, 1, 2, 2)])
@pytest.mark.parametrize("soc", [A2, ASCEND_950])
def test_training_values_and_gradients(shape, soc):
    x, weight = normal(*shape), normal(shape[1])
    slope, bias = np.cos(3 * x), weight**2
    y, *saved = forward(x, weight, bias, soc=soc)
    actual = y, *backward(slope, x, weight, saved, soc=soc)
    for got, wanted in zip(actual, expected(slope, x, weight, bias), strict=True):
        assert_allclose(got, wanted, atol=2e-5)


def test_inference_uses_the_running_statistics_and_saves_nothing():
    x, weight, bias = normal(2, 2, 3, 1, 2), f32(2, -3), f32(1, 5)
    slope, running = np.cos(x), (f32(0.5, -1), f32(4, 0.25))
    y, *saved = forward(x, weight, bias, running, training=False)
    actual = y, *backward(slope, x, weight, running, training=False)
    for got, wanted in zip(actual, expected(slope, x, weight, bias, running), strict=True):
        assert_allclose(got, wanted, atol=2e-5)
    assert all(map(unwritten, saved))
    assert np.array_equal(running_after(normal(3, 2), *running, training=False), running)


@pytest.mark.parametrize("channels", [63, 64])
@pytest.mark.parametrize("soc", [A2, A3, ASCEND_950])
def test_save_invstd_is_the_biased_variance_except_on_the_950(channels, soc):
    x = normal(4, channels)
    _, mean, spread = forward(x, soc=soc)
    assert_allclose(mean, x.mean(0), atol=1e-6)
    assert_allclose(spread, (x.var(0) + EPS) ** -0.5 if soc == ASCEND_950 else x.var(0), atol=1e-5)


def test_the_variance_cancels_below_64_channels():
    def variance(channels):
        return forward(np.tile(f32(1e5 - 1, 1e5 + 1)[:, None], channels))[2]

    assert (variance(64) == 1).all()
    assert (abs(variance(63) - 1) >= 1).all()


def test_the_variance_of_a_constant_may_be_negative():
    y, _, variance = forward(np.tile(1e4 + normal(63), (3, 1)))
    assert (variance < -EPS).any()
    assert np.isnan(y[:, variance < -EPS]).all()


def test_the_running_variance_is_unbiased():
    x, start = normal(4, 2), f32(1, 2)
    mean, variance = running_after(x, start, start)
    assert_allclose(mean, 0.75 * start + 0.25 * x.mean(0), atol=1e-6)
    assert_allclose(variance, 0.75 * start + 0.25 * x.var(0, ddof=1), atol=1e-6)
    assert np.isnan(running_after(x[:1], start, start)[1]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_take_float32_parameters_and_give_float32_statistics(dtype):
    x, weight = normal(8, 3, dtype=dtype), normal(3)
    wide = x.astype(np.float32)
    y, *saved = forward(x, weight, weight)
    assert_allclose(saved, [wide.mean(0), wide.var(0)], atol=1e-6)
    actual = y, *backward(x[::-1], x, weight, saved)
    for got, wanted in zip(actual, expected(wide[::-1], wide, weight, weight), strict=True):
        assert_allclose(got.astype(np.float32), wanted, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("channels", "rounded"), [(63, 1), (64, 1 + 2**-7)])
def test_bfloat16_ties_go_away_from_zero_from_64_channels(channels, rounded):
    x, bias = np.zeros((2, channels), jnp.bfloat16), np.full(channels, 1 + 2**-8, np.float32)
    assert (forward(x, None, bias)[0] == rounded).all()


def test_missing_saved_statistics_are_taken_as_0_and_1():
    x = normal(4, 2)
    given = backward(np.cos(x), x, f32(1, 1), (f32(0, 0), f32(1, 1)))
    for got, wanted in zip(backward(np.cos(x), x, None, (None, None)), given, strict=True):
        assert np.array_equal(got, wanted)


def test_an_empty_batch():
    x = normal(0, 2)
    _, *saved = forward(x)
    np.testing.assert_array_equal(saved, [[0, 0], [np.nan] * 2])
    assert all(map(unwritten, backward(x, x, None, saved)[1:]))


def test_the_mask_leaves_outputs_unwritten():
    x = normal(4, 2)
    results = backward(x, x, None, forward(x)[1:], mask=[False, True, False])
    assert list(map(unwritten, results)) == [True, False, True]


X, C = normal(4, 2), Out((2,))


def unlabelled(*shape):
    return dict(input=normal(*shape), output=Out(shape))


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (dict(saveMean=None), 161001),
        (dict(input=X.astype(np.float64), output=Out(X.shape, "float64")), 161002),
        (dict(weight=np.ones(2, np.int32)), 161002),
        (dict(weight=normal(1, 2)), 161002),
        (dict(runningVar=normal(3)), 161002),
        (dict(saveInvstd=Out((1, 2))), 161002),
        (dict(output=Out((2, 4))), 161002),
        (dict(output=Out(X.shape, "float16")), 561103),
        (dict(input=Labelled(normal(4, 2, 1)), output=Out((4, 2, 1))), 161002),
        (unlabelled(2), 161002),
        (unlabelled(2, 2, 2, 2), 161002),
        (unlabelled(2, 2, 2, 2, 2), 161002),
        (unlabelled(2, 2, *[1] * 7), 161002),
    ],
)
def test_forward_refusals(change, status):
    valid = dict(input=X, weight=None, bias=None, runningMean=None, runningVar=None, training=True)
    valid |= dict(momentum=0.1, eps=EPS, output=Out(X.shape), saveMean=C, saveInvstd=C)
    run("BatchNorm", *(valid | unlabelled(2, 2, *[1] * 6)).values())
    with fails_with(status):
        run("BatchNorm", *(valid | change).values())


@pytest.mark.parametrize(
    ("change", "soc", "status"),
    [
        (dict(mask=[True] * 2), A2, 161001),
        (dict(gradBias=None), A2, 161001),
        (dict(gradOut=X.astype(np.float16)), A2, 161002),
        (dict(gradOut=normal(3, 2)), A2, 161002),
        (dict(saveMean=normal(1, 2)), A2, 161002),
        (dict(gradWeight=Out((1, 2))), A2, 161002),
        (dict(gradInput=Out(X.shape, "float16")), A2, 561103),
        (dict(weight=np.ones(2, np.float16)), ASCEND_950, 161002),
    ],
)
def test_backward_refusals(change, soc, status):
    valid = dict(gradOut=X, input=X, weight=None, runningMean=None, runningVar=None)
    valid |= dict(saveMean=f32(0, 0), saveInvstd=f32(1, 1), training=True, eps=EPS, mask=ALL)
    valid |= dict(gradInput=Out(X.shape), gradWeight=C, gradBias=C)
    run("BatchNormBackward", *valid.values(), soc=soc)
    with fails_with(status):
        run("BatchNormBackward", *(valid | change).values(), soc=soc)
