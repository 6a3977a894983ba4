"""The emulator's pooling and error function kernels: values, refusals and traps."""

import ctypes

import jax.numpy as jnp
import numpy as np
import pytest
from calling import DTYPES, POINTER, SIZE, Call, Labelled, Out, cann, f16, f32, fails_with, run
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

INVALID, TILING, FAULT = 161002, 561002, 507015
INF, NAN = np.inf, np.nan
# Kernel, stride, padding and ceilMode, and the shape that they make of a 6 by 7 image.
WINDOWS = [
    (((2, 2), (2, 2), (0, 0), False), (3, 3)),
    (((3, 2), (2, 1), (1, 1), False), (3, 8)),
    (((3, 2), (2, 2), (0, 0), True), (3, 4)),
    (((3, 2), (2, 2), (1, 1), True), (4, 4)),  # a fifth column would start in the padding
    (((6, 7), (1, 1), (0, 0), False), (1, 1)),
]
BAD_WINDOWS = [
    ((), (2,), (0,)),
    ((0,), (2,), (0,)),
    ((2,), (0,), (0,)),
    ((2,), (2, 2, 2), (0,)),
    ((2,), (2,), ()),
    ((2,), (2,), (0, 0, 0, 0)),
    ((2,), (4,), (2,)),
    ((1,), (1,), (-1,)),
    ((2,), (1,), (0,)),
]


def ones(*shape, dtype="float32"):
    return np.ones(shape, jnp.dtype(dtype))


def like(x):
    return Out(x.shape, x.dtype.name)


def windows_of(x, window, shape, padding_value, beyond):
    (height, width), (down, across), pads, _ = window
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pads)], constant_values=padding_value)
    x = np.pad(x, [(0, 0), (0, 0), (0, down), (0, across)], constant_values=beyond)
    views = sliding_window_view(x, (height, width), (2, 3))[:, :, ::down, ::across]
    return views[:, :, : shape[0], : shape[1]].reshape(*x.shape[:2], *shape, -1)


def max_pool(x, shape, kernel, stride=(), pad=(0,), ceil=False, dilation=(1,), index="int32"):
    shape = x.shape[:-2] + shape
    outputs = Out(shape, x.dtype.name), Out(shape, index)
    return run("MaxPool2dWithIndices", x, kernel, stride, pad, dilation, ceil, *outputs)


def unpool(gradient, x, indices, kernel=(2,), stride=(), pad=(0,), ceil=False):
    window = kernel, stride, pad, (1,), ceil
    return run("MaxPool2dWithIndicesBackward", gradient, x, indices, *window, like(x))


def average(
    x, shape, kernel, stride=(), pad=(0,), ceil=False, count_pad=True, divisor=0, math=0, **options
):
    out = Labelled(Out(x.shape[:-2] + shape, x.dtype.name))
    window = kernel, stride, pad, ceil
    return run("AvgPool2d", Labelled(x), *window, count_pad, divisor, math, out, **options)


@pytest.mark.parametrize(("window", "shape"), WINDOWS)
def test_max_pooling_takes_the_first_maximum_and_sends_the_gradient_there(window, shape):
    random = np.random.default_rng(0)
    x = random.integers(-4, 0, (2, 3, 6, 7)).astype("float32")
    values = windows_of(x, window, shape, -INF, -INF)
    numbers = windows_of(np.broadcast_to(np.arange(42).reshape(6, 7), x.shape), window, shape, 0, 0)
    out, indices = max_pool(x, shape, *window)
    assert_array_equal(out, values.max(-1))
    assert_array_equal(
        indices, np.take_along_axis(numbers, values.argmax(-1)[..., None], -1)[..., 0]
    )

    gradient = random.integers(1, 9, out.shape).astype("float32")
    expected = np.zeros((6, 42))
    np.add.at(expected, (np.arange(6)[:, None], indices.reshape(6, -1)), gradient.reshape(6, -1))
    assert_array_equal(unpool(gradient, x, indices, *window), expected.reshape(x.shape))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_max_pooling_takes_the_last_nan_and_never_the_padding(dtype):
    x = f32(-INF, -INF, NAN, NAN, 5, 1).astype(jnp.dtype(dtype)).reshape(1, 1, 6)
    out, indices = max_pool(x, (1, 3), (1, 3), (2,), (0, 1), index="int64")
    assert_array_equal(out.astype("float32").ravel(), [-INF, NAN, NAN])
    assert indices.ravel().tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    ("dtype", "stride", "pad", "index"),
    [("float32", 1, 9, 0), ("float16", 1, 8, 0), ("float16", 1, 9, -9), ("float32", 32, 33, -33)],
)
def test_wide_padding_can_take_the_index_of_minus_infinity(dtype, stride, pad, index):
    x = np.full((1, 1, 1), -INF, dtype)
    assert max_pool(x, (1, 1), (1, 2 * pad + 1), (stride,), (0, pad))[1].item() == index


@pytest.mark.parametrize("window", BAD_WINDOWS)
def test_pooling_refuses_a_bad_window(window):
    x, pooled = ones(1, 4, 4), ones(1, 2, 2)
    with fails_with(INVALID):
        max_pool(x, (2, 2), *window)
    with fails_with(INVALID):
        unpool(pooled, x, pooled.astype("int32"), *window)
    with fails_with(INVALID):
        average(x, (2, 2), *window)


@pytest.mark.parametrize("pool", [max_pool, average])
def test_pooling_takes_only_floats_of_rank_3_or_4_with_channels(pool):
    for x in ones(1, 2, 2, dtype="int32"), ones(1, 1, 1, 2, 2), ones(1, 0, 2, 2):
        with fails_with(INVALID):
            pool(x, (1, 1), (2,))
    pool(ones(0, 1, 2, 2), (1, 1), (2,))


def test_max_pooling_refuses():
    x, out, indices = ones(1, 2, 2), Out((1, 1, 1)), Out((1, 1, 1), "int32")
    for options in dict(dilation=(2,)), dict(dilation=()), dict(index="int8"):
        with fails_with(INVALID):
            max_pool(x, (1, 1), (2,), **options)
    with fails_with(INVALID):
        max_pool(x, (1, 1), (3,))
    for outputs in [
        (Labelled(out), indices),
        (Out((1, 1, 1), "float16"), indices),
        (out, Out((1, 1, 2), "int32")),
    ]:
        with fails_with(INVALID):
            run("MaxPool2dWithIndices", x, (2,), (), (0,), (1,), False, *outputs)


@pytest.mark.parametrize(
    ("dtype", "indices", "status"),
    [
        ("float16", np.int32([0, 2]), INVALID),
        ("bfloat16", np.int32([0, 2]), INVALID),
        ("float32", np.int64([0, 2]), INVALID),
        ("float32", np.int8([0, 2]), TILING),
        ("float32", np.int32([0]), TILING),
        ("float32", np.int32([0, 8]), FAULT),
        ("float32", np.int32([-1, 2]), FAULT),
    ],
)
def test_the_max_pooling_gradient_needs_float32_and_sound_int32_indices(dtype, indices, status):
    with fails_with(status):
        unpool(ones(1, 1, 2, dtype=dtype), ones(1, 2, 4, dtype=dtype), indices[None, None])


def test_an_index_outside_its_window_loses_its_gradient():
    result = unpool(f32([[NAN, 3]]), ones(1, 2, 4), np.int32([[[2, 2]]]))
    assert result.ravel().tolist() == [0, 0, 3, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("window", "shape"), WINDOWS)
def test_average_pooling(window, shape):
    x = np.random.default_rng(0).uniform(1, 2, (2, 3, 6, 7)).astype("float32")
    for count_pad, padding_value in (True, 0), (False, NAN):
        values = windows_of(x, window, shape, padding_value, NAN)
        assert_allclose(average(x, shape, *window, count_pad), np.nanmean(values, -1), rtol=1e-6)
        result = average(x, shape, *window, count_pad, divisor=-2)
        assert_allclose(result, np.nansum(values, -1) / -2, rtol=1e-6)


@pytest.mark.parametrize(
    ("image", "shape", "kernel", "options", "leaks"),
    [
        ((4, 7), (2, 3), (2,), {}, True),
        ((21, 21), (1, 1), (20,), {}, True),
        ((22, 22), (1, 1), (21,), {}, False),
        ((4, 8), (2, 4), (2,), {}, False),
        ((4, 4), (1, 1), (4,), {}, False),
        ((4, 4), (2, 2), (2,), dict(ceil=True), False),
        ((4, 4), (2, 2), (2,), dict(divisor=256), False),
    ],
)
def test_on_the_matrix_unit_an_infinity_spoils_16_channels(image, shape, kernel, options, leaks):
    x = ones(2, 17, *image)
    x[1, 1, 0, 0] = INF
    out = average(x, shape, kernel, **options)
    assert out[1, 1, 0, 0] == INF
    assert np.isnan(out[1, :16, 0, 0]).sum() == np.isnan(out).sum() == 15 * leaks


def test_float16_averages_are_rounded_early_except_on_the_vector_unit():
    x = np.full((1, 6, 6), 1.999, "float16")
    scaled = np.float16(float(x[0, 0, 0]) * 25 * float(np.float16(1 / 25)))
    assert average(x, (1, 1), (5,)).item() == scaled
    x[:] = 30000
    assert average(x, (2, 2), (3,), count_pad=False).min() == INF
    assert average(x, (2, 2), (3,), ceil=True, count_pad=False).max() == 30000
    tiny = f16([[2**-24, 0], [0, 0]])
    assert average(tiny, (1, 1), (2,), divisor=1).item() == 0


def test_cube_math_type_matters_except_on_the_vector_unit():
    x = np.full((1, 4, 4), 2049, "float32")
    assert average(x, (2, 2), (2,), math=2).max() == 2048
    for math in 1, 2, 3, 4:
        assert average(x, (2, 2), (2,), ceil=True, math=math).max() == 2049
    for math in -1, 1, 3, 4:
        with fails_with(INVALID):
            average(x, (2, 2), (2,), math=math)
    average(x, (2, 2), (2,), ceil=True, math=5, cann_release="9.0.0")
    with fails_with(INVALID):
        average(x, (2, 2), (2,), ceil=True, math=5, cann_release="9.1.0")


def test_average_pooling_refuses():
    x, out = ones(1, 4, 4), Out((1, 2, 2))
    for source, target in (x, Labelled(out)), (Labelled(x), out):
        with fails_with(INVALID):
            run("AvgPool2d", source, (2,), (), (0,), False, True, 0, 0, target)
    for kernel, stride in ((2,), (64,)), ((5,), (2,)):
        with fails_with(TILING):
            average(x, (1, 1), kernel, stride)
        assert average(x, (1, 1), kernel, stride, ceil=True).item() == 1


@pytest.mark.parametrize(
    ("kernel", "oracle", "taken", "refused"),
    [("Erfc", special.erfc, "float64", "int32"), ("Erfinv", special.erfinv, "int32", "float64")],
)
def test_error_functions(kernel, oracle, taken, refused):
    x = f32(0, 1e-30, 0.1, 0.5, 0.9, 0.9999, 1 - 2**-24, 1, 2, 9, INF, NAN)
    x = np.concatenate([x, -x])
    assert_allclose(run(kernel, x, like(x)), oracle(x.astype("float64")), rtol=1e-7)
    for dtype in taken, "int64", "bool":
        assert_allclose(run(kernel, ones(dtype=dtype), Out()), oracle(1), rtol=1e-7)
    for x, out in [
        (ones(dtype=refused), Out()),
        (ones(), Out((), "int32")),
        (ones(1), Out((2,))),
        (ones(*[1] * 9), Out((1,) * 9)),
    ]:
        with fails_with(INVALID):
            run(kernel, x, out)


class Repeating(Call):
    """Each tensor repeats one element, so a huge one needs no memory."""

    def tensor(self, value):
        rank = len(value.shape)
        dims, zeros = (ctypes.c_int64 * rank)(*value.shape), (ctypes.c_int64 * rank)()
        view = dims, SIZE(rank), DTYPES[value.dtype], zeros, SIZE(0), 2
        storage = (ctypes.c_int64 * 1)(1), SIZE(1), self.allocate(4)
        return cann("aclCreateTensor", *view, *storage, returns=POINTER)


def test_limits_on_size():
    image = Out((1, 2**16, 2**15))
    window, outputs = ((1,), (2**16,), (0,), (1,), False), (Out((1, 1, 1)), Out((1, 1, 1), "int32"))
    with Repeating() as call, fails_with(561103):
        call.plan("aclnnMaxPool2dWithIndices", (image, *window, *outputs))
