"""Convolutions of any form give the CPU's answers, and the usual ones take one kernel each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import FLOATS, array, assert_same, check, on_cpu, on_npu
from hypothesis import assume, given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn._npu.select.rules import convolution

NHWC = ("NHWC", "HWIO", "NHWC")


def kernels_of(function, *args):
    return [launch.kernel for launch in jax_aclnn.explain(function, *args).launches]


def with_gradients(function):
    def run(x, weight):
        y, pull_back = jax.vjp(function, x, weight)
        return y, pull_back((jnp.arange(y.size) % 3 - 1).reshape(y.shape).astype(y.dtype))

    return run


@given(st.data())
def test_any_form(data):
    rank = data.draw(st.sampled_from([2, 1, 3, 2, 0, 4]))

    def each_axis(*choices):
        return [data.draw(st.sampled_from(choices)) for _ in range(rank)]

    groups, splits_batch = data.draw(st.sampled_from([1, 2, 3])), data.draw(st.booleans())
    batch, channels, features = (data.draw(st.integers(1, 2)) for _ in range(3))
    shapes = [
        [batch * groups, channels] if splits_batch else [batch, channels * groups],
        [features * groups, channels],
    ]
    shapes[0] += each_axis(5, 1, 2, 4)
    shapes[1] += each_axis(3, 1, 2)
    orders = [data.draw(st.permutations(range(rank + 2))) for _ in range(3)]
    dtype = data.draw(st.sampled_from([*FLOATS, *FLOATS, "int8", "int32"]))
    x, weight = (
        array(shape, dtype, seed).transpose(np.argsort(order))
        for seed, (shape, order) in enumerate(zip(shapes, orders, strict=False))
    )
    options = {
        "window_strides": each_axis(1, 1, 2, 3),
        "padding": list(zip(each_axis(1, 0, 2, 4, -1), each_axis(1, 0, 2, 4, -1), strict=True)),
        "lhs_dilation": each_axis(1, 1, 1, 2, 3),
        "rhs_dilation": each_axis(1, 1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*map(tuple, orders)),
        "batch_group_count" if splits_batch else "feature_group_count": groups,
    }
    assume(
        all(n + sum(ends) > 0 for n, ends in zip(shapes[0][2:], options["padding"], strict=True))
    )

    def convolve(x, weight):
        return lax.conv_general_dilated(x, weight, **options)

    assume(jax.eval_shape(convolve, x, weight).size)
    if dtype in FLOATS:  # the sums are exact in float32, so there is one rounding
        run = with_gradients(convolve)
        wide = on_cpu(run, x.astype(np.float32), weight.astype(np.float32))
        assert_same(on_npu(run, x, weight), jax.tree.map(lambda y: y.astype(dtype), wide))
    else:
        assert_same(on_npu(convolve, x, weight), on_cpu(convolve, x, weight))


@pytest.mark.parametrize(("size", "stride", "groups"), [(3, 1, 1), (3, 2, 1), (1, 2, 1), (3, 2, 4)])
def test_a_layer_and_its_gradients_are_one_kernel_each(size, stride, groups):
    def layer(x, weight):
        return lax.conv_general_dilated(x, weight, (stride,) * 2, "SAME", None, None, NHWC, groups)

    x, weight = array((2, 12, 12, 4)), array((size, size, 4 // groups, 8))
    check(with_gradients(layer), x, weight)
    launched = [name for name in kernels_of(with_gradients(layer), x, weight) if "Copy" not in name]
    assert sorted(launched) == ["aclnnConvolution"] * 2 + ["aclnnConvolutionBackward"]


@pytest.mark.parametrize("layout", [NHWC, ("NCHW", "OIHW", "NCHW")])
def test_a_patch_embedding_is_a_layer_though_its_window_is_larger_than_its_result(layout):
    def layer(x, weight):
        return lax.conv_general_dilated(x, weight, (4, 4), "VALID", dimension_numbers=layout)

    sizes = {"N": 2, "C": 3, "H": 12, "W": 12}, {"O": 5, "I": 3, "H": 4, "W": 4}
    x, weight = (
        array([each[axis] for axis in axes]) for each, axes in zip(sizes, layout[:2], strict=True)
    )
    check(with_gradients(layer), x, weight)
    assert "aclnnConvolutionBackward" not in kernels_of(layer, x, weight)
    gradient = kernels_of(lambda x, weight: with_gradients(layer)(x, weight)[1][1], x, weight)
    assert [name for name in gradient if "Conv" in name] == ["aclnnConvolutionBackward"]


def test_a_transposed_layer():
    def layer(x, weight):
        return lax.conv_transpose(x, weight, (2, 2), "SAME", dimension_numbers=NHWC)

    check(with_gradients(layer), array((2, 5, 6, 3)), array((3, 4, 3, 2)))


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("limit", ["size", "stride", "padding", "lhs_dilation"])
@pytest.mark.long
def test_both_sides_of_the_kernels_limits(limit, rank, excess):
    most = convolution.MOST_REACH if limit in ("size", "padding") else convolution.MOST_STRIDE
    given = {"size": 2, "stride": 1, "padding": 0, "lhs_dilation": 1, limit: most + excess}
    ones, length = (1,) * (rank - 1), 3 if limit == "lhs_dilation" else 600

    def convolve(x, weight):
        padding = [(0, 0)] * (rank - 1) + [(given["padding"],) * 2]
        strides, dilations = (*ones, given["stride"]), (*ones, given["lhs_dilation"])
        return lax.conv_general_dilated(x, weight, strides, padding, dilations)

    operands = array((2, 1, *ones, length)), array((2, 1, *ones, given["size"]), seed=1)
    assert_same(*(run(with_gradients(convolve), *operands) for run in (on_npu, on_cpu)))


@pytest.mark.parametrize(
    ("rank", "kernel", "count"), [(1, "aclnnConvolution", 1), (3, "aclnnMm", 4)]
)
def test_a_long_filter_is_not_copied_for_every_place_at_once(rank, kernel, count):
    def correlate(*operands):
        x, taps = (a.reshape(*[1] * (rank + 1), -1) for a in operands)
        return lax.conv(x, taps, [1] * rank, "VALID").ravel()

    x, taps = array((22_000,)), array((2_000,), seed=1)
    assert x.size * taps.size > 2 * convolution.MOST_COPIED
    np.testing.assert_array_equal(on_npu(correlate, x, taps), np.correlate(x, taps))
    assert kernels_of(correlate, x, taps).count(kernel) == count


@pytest.mark.parametrize(
    ("sizes", "spreads", "dilations", "launches"),
    [
        ([255], [256], [1], 1),
        ([256], [256], [1], 2),
        ([510], [2], [1], 2),
        ([511], [2], [1], 1),
        ([130], [70], [4], 3),
        ([2], [70], [255], 2),
        ([2], [70], [256], 1),
        ([2, 300], [2, 64], [1, 1], 2),
    ],
)
def test_a_long_transposed_window_goes_in_pieces(sizes, spreads, dilations, launches):
    def layer(x, weight):
        padding = [
            (size * step, size * step - 3) for size, step in zip(sizes, dilations, strict=True)
        ]
        return lax.conv_general_dilated(x, weight, [1] * len(sizes), padding, spreads, dilations)

    x, weight = array((2, 2, *[3] * len(sizes)), "bfloat16"), array((1, 2, *sizes), "bfloat16", 1)
    wide = on_cpu(with_gradients(layer), np.float32(x), np.float32(weight))
    expected = jax.tree.map(lambda y: y.astype(x.dtype), wide)
    assert_same(on_npu(with_gradients(layer), x, weight), expected)
    assert kernels_of(layer, x, weight).count("aclnnConvolution") == launches


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("size", [convolution.MOST_STRIDE, convolution.MOST_STRIDE + 1])
def test_frames_of_a_signal_with_a_remainder(size, channels):
    frames = with_gradients(lambda x, weight: lax.conv(x, weight, [size], "VALID"))
    operands = array((3, channels, 200)), array((2, channels, size), seed=1)
    assert_same(on_npu(frames, *operands), on_cpu(frames, *operands))


def upsample(x, weight):
    return lax.conv_transpose(x, weight, [256], "SAME")


def depthwise(x, weight):
    numbers = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, weight, [1], [(4095, 0)], None, None, numbers, 256)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [(upsample, [(4, 200, 512), (1024, 512, 1)]), (depthwise, [(4, 4096, 256), (4096, 1, 256)])],
)
def test_a_long_window_takes_few_launches_and_little_memory(layer, shapes):
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    report = jax_aclnn.explain(with_gradients(layer), *operands)
    assert len(report.launches) < 50
    assert report.peak_bytes < 8 * sum(4 * x.size for x in operands)


def test_halves_into_float32_are_not_rounded():
    def convolve(x, weight):
        return lax.conv(x, weight, (1,), "VALID", preferred_element_type=jnp.float32)

    x = (1 + np.arange(40) / 64).astype(jnp.bfloat16).reshape(1, 4, 10)
    check(convolve, x, x[:, :, :3])
