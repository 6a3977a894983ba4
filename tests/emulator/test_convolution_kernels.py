"""The convolution kernels give the right values, and keep the vendor's refusals and traps."""

import ctypes

import calling
import numpy as np
import pytest
from calling import Labelled, Out, f32, fails_with, run, unwritten

INVALID, NULL, PAST_LIMIT = 161002, 161001, 561103


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


class Case:
    """A convolution from `image` to `features`, which is the other way round if transposed."""

    def __init__(self, image, kernel, stride=1, padding=0, dilation=1, groups=1, dtype="float32",
                 batch=2, channels=2):  # fmt: skip
        self.stride, self.padding, self.dilation = (
            [v] * len(image) if isinstance(v, int) else v for v in (stride, padding, dilation)
        )
        self.groups, self.dtype = groups, dtype
        self.pairs = np.broadcast_to(np.reshape(self.padding, (len(image), -1)), (len(image), 2))
        room = image + self.pairs.sum(1) - np.subtract(kernel, 1) * self.dilation - 1
        windows, self.remainder = (v.tolist() for v in np.divmod(room, self.stride))
        self.image = integers(batch, channels * groups, *image).astype(dtype)
        self.weight = integers(3 * groups, channels, *kernel).astype(dtype)
        self.features = integers(batch, 3 * groups, *(n + 1 for n in windows)).astype(dtype)

    def expected(self):
        """The features of the image, and the gradients of the image and of the weight."""
        padded = np.pad(self.image.astype(float), [(0, 0), (0, 0), *self.pairs])
        features, image, weight = (np.zeros(v.shape) for v in (self.features, padded, self.weight))

        def grouped(v, axis):
            return v.reshape(*v.shape[:axis], self.groups, -1, *v.shape[axis + 1 :]).astype(float)

        def add(target, *einsum):
            target += np.einsum(*einsum).reshape(target.shape)

        y, space = grouped(self.features, 1), "xyz"[: len(self.stride)]
        for tap in np.ndindex(self.weight.shape[2:]):
            steps = zip(tap, self.dilation, self.stride, features.shape[2:], strict=True)
            at = (..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in steps))
            x, w = grouped(padded[at], 1), grouped(self.weight[(..., *tap)], 0)
            add(features, f"ngi{space},goi->ngo{space}", x, w)
            add(image[at], f"ngo{space},goi->ngi{space}", y, w)
            add(weight[(..., *tap)], f"ngi{space},ngo{space}->goi", x, y)
        inside = (slice(a, n - b) for (a, b), n in zip(self.pairs, image.shape[2:], strict=True))
        return features, image[(..., *inside)], weight

    def out(self, like, dtype=None):
        return Labelled(Out(like.shape, dtype or self.dtype))

    def forward(self, transposed=False, dtype=None, **changes):
        x, y = (self.features, self.image) if transposed else (self.image, self.features)
        arguments = dict(
            input=Labelled(x), weight=Labelled(self.weight), bias=None, stride=self.stride,
            padding=self.padding, dilation=self.dilation, transposed=transposed,
            output_padding=self.remainder if transposed else None, groups=self.groups,
            output=self.out(y, dtype), math_type=0,
        )  # fmt: skip
        return run("Convolution", *(arguments | changes).values())

    def transposed(self, **changes):
        return self.forward(True, **changes)

    def backward(self, transposed=False, release=None, **changes):
        x, y = (self.features, self.image) if transposed else (self.image, self.features)
        arguments = dict(
            grad_output=Labelled(y), input=Labelled(x), weight=Labelled(self.weight),
            bias_sizes=None, stride=self.stride, padding=self.padding, dilation=self.dilation,
            transposed=transposed, output_padding=[0] * len(self.stride), groups=self.groups,
            mask=[True] * 3, math_type=0, grad_input=self.out(x), grad_weight=self.out(self.weight),
            grad_bias=Out(y.shape[1:2], self.dtype),
        )  # fmt: skip
        return run("ConvolutionBackward", *(arguments | changes).values(), cann_release=release)

    def weight_gradient(self, dtype=None, **changes):
        only = dict(mask=[False, True, False], grad_input=None, grad_bias=None)
        return self.backward(**only, grad_weight=self.out(self.weight, dtype), **changes)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.astype(float), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case([9], [3], 2, 1, 2),
        Case([8], [2], 3, groups=2, dtype="bfloat16"),
        Case([7, 6], [3, 2], [2, 1], [1, 2], [1, 2], groups=2),
        Case([6, 7], [3, 3], 2, [0, 1, 3, 2], dtype="float16"),
        Case([5, 5], [3, 3], 1, 1, groups=4, channels=1),
        Case([3, 2], [3, 2]),
        Case([5, 4, 6], [2, 3, 2], [2, 1, 3], [2, 1, 0], [1, 1, 2], groups=2),
    ],
)
def test_values(case):
    features, image, weight = case.expected()
    for transposed, result, source in [(False, features, image), (True, image, features)]:
        bias = integers(result.shape[1]).astype(case.dtype)
        offsets = bias.astype(float).reshape(-1, *[1] * len(case.stride))
        assert_equal(case.forward(transposed, bias=bias), result + offsets)
        gradient = (case.image if transposed else case.features).astype(float)
        expected = source, weight, gradient.sum((0, *range(2, gradient.ndim)))
        for pair in zip(case.backward(transposed), expected, strict=True):
            assert_equal(*pair)


def test_only_a_plain_forward_call_takes_uneven_padding_in_1d():
    case = Case([6], [3], padding=[0, 2])
    assert_equal(case.forward(), case.expected()[0])
    for call in (case.transposed, case.backward):
        with fails_with(INVALID):
            call()


PLANE = Case([4, 4], [2, 2], 2)
LINE = Case([4], [2])
BFLOAT16 = Case([4], [2], dtype="bfloat16")


@pytest.mark.parametrize("call", ["forward", "transposed", "backward"])
@pytest.mark.parametrize(
    ("case", "changes", "status"),
    [
        (PLANE, dict(weight=PLANE.weight), INVALID),
        (LINE, dict(weight=LINE.weight), INVALID),
        (PLANE, dict(weight=Labelled(LINE.weight)), INVALID),
        (PLANE, dict(weight=Labelled(PLANE.weight.astype(np.int32))), INVALID),
        (PLANE, dict(weight=Labelled(integers(3, 2, 5, 5))), INVALID),
        (PLANE, dict(stride=[1, 1]), INVALID),
        (PLANE, dict(stride=[2]), INVALID),
        (PLANE, dict(stride=[0, 2]), INVALID),
        (PLANE, dict(stride=None), NULL),
        (PLANE, dict(dilation=[1, 0]), INVALID),
        (PLANE, dict(padding=[-1, 1, 0, 0]), INVALID),
        (PLANE, dict(groups=0), INVALID),
        (PLANE, dict(groups=2), INVALID),
        (PLANE, dict(math_type=4), INVALID),
        (Case([2, 2, 2], [1, 1, 1], padding=[0] * 6), {}, INVALID),
        (Case([1], [1], groups=65536, batch=1, channels=1), {}, INVALID),
        (Case([1, 1, 65], [1, 1, 1], [1, 1, 64]), {}, PAST_LIMIT),
        (Case([1, 1, 1], [1, 1, 1], dilation=[1, 256, 1]), {}, PAST_LIMIT),
    ],
)
def test_refusals_of_every_form(call, case, changes, status):
    with fails_with(status):
        getattr(case, call)(**changes)


@pytest.mark.parametrize(
    ("call", "changes", "status"),
    [
        (PLANE.forward, dict(bias=integers(1, 3, 1, 1)), INVALID),
        (PLANE.transposed, dict(bias=integers(3)), INVALID),
        (BFLOAT16.transposed, dict(dtype="float32"), 361001),
        (LINE.transposed, dict(dtype="float16"), INVALID),
        (PLANE.transposed, dict(output_padding=None), NULL),
        (PLANE.transposed, dict(output_padding=[0] * 4), INVALID),
        (LINE.transposed, dict(output_padding=[1], output=Labelled(Out((2, 2, 5)))), INVALID),
        (Case([1, 1, 1], [1, 1, 1], padding=[0, 0, 1]).transposed, {}, INVALID),
        (PLANE.backward, dict(output_padding=None), NULL),
        (PLANE.backward, dict(output_padding=[0]), INVALID),
        (PLANE.backward, dict(output_padding=[1, 0]), INVALID),
        (PLANE.backward, dict(transposed=True, output_padding=[2, 0]), INVALID),
        (PLANE.backward, dict(mask=[True, True]), NULL),
        (PLANE.backward, dict(grad_weight=None), NULL),
        (PLANE.backward, dict(grad_input=PLANE.out(PLANE.image, "float16")), INVALID),
        (PLANE.backward, dict(grad_bias=Out((3,), "float16")), INVALID),
        (PLANE.backward, dict(mask=[True, True, False], grad_bias=Out((2,))), INVALID),
        (
            Case([2] * 3, [1] * 3, groups=2, dtype="float16").weight_gradient,
            dict(dtype="float32"),
            INVALID,
        ),
    ],
)
def test_refusals_of_one_form(call, changes, status):
    with fails_with(status):
        call(**changes)


@pytest.mark.parametrize(
    ("call", "make", "most", "status"),
    [
        ("forward", lambda n: Case([1], [1], padding=[0, n]), 255, PAST_LIMIT),
        ("forward", lambda n: Case([1, 1, n], [1, 1, n]), 511, PAST_LIMIT),
        ("forward", lambda n: Case([n], [1], n, batch=1, channels=1), 10**6, PAST_LIMIT),
        ("transposed", lambda n: Case([n], [n]), 255, PAST_LIMIT),
        ("transposed", lambda n: Case([300], [3], padding=1, dilation=n), 128, INVALID),
        ("transposed", lambda n: Case([4, 1, 1], [2, 1, 1], [n, 1, 1]), 2, PAST_LIMIT),
        ("transposed", lambda n: Case([1, n], [1, 1], padding=[0] * 4, batch=1), 4096, PAST_LIMIT),
        ("backward", lambda n: Case([n], [n]), 255, PAST_LIMIT),
        ("backward", lambda n: Case([1], [1], padding=n), 255, PAST_LIMIT),
        ("backward", lambda n: Case([1], [1], dilation=n), 255, PAST_LIMIT),
        ("backward", lambda n: Case([4, 1, 1], [2, 1, 1], [n, 1, 1]), 2, PAST_LIMIT),
        ("backward", lambda n: Case([1, 1, n], [1, 1, 1]), 4096, PAST_LIMIT),
        ("backward", lambda n: Case([1, 1, 3], [1, 1, 2], padding=[0, 0, n]), 1, PAST_LIMIT),
    ],
)
def test_limits(call, make, most, status):
    getattr(make(most), call)()
    with fails_with(status):
        getattr(make(most + 1), call)()


def test_the_weight_gradient_is_spared_the_limits_of_the_input_gradient():
    case = Case([4, 2, 2], [1, 1, 1], 2, 1)
    assert_equal(case.weight_gradient(), case.expected()[2])


def test_a_transposed_call_checks_the_width_against_the_bottom_padding():
    Case([1, 300], [1, 3], padding=[0, 1, 0, 0], dilation=[1, 128]).transposed()
    with fails_with(INVALID):
        Case([1, 300], [1, 3], padding=[0, 0, 1, 1], dilation=[1, 128]).transposed()


def test_long_frames_of_one_channel_lose_the_bias_and_shift_later_samples():
    case = Case([130], [64], 64, channels=1)
    frames = case.image.ravel()[:256].reshape(2, 2, 64)
    assert_equal(
        case.forward(bias=f32(1, 2, 3)), np.einsum("nfk,ok->nof", frames, case.weight[:, 0])
    )


def test_an_output_that_is_not_asked_for_is_not_written():
    results = PLANE.backward(mask=[False, True, False])
    assert [unwritten(result) for result in results] == [True, False, True]


def test_empty_operands():
    no_batch, no_channels = Case([4], [2], batch=0), Case([4], [2], channels=0)
    assert no_batch.forward().size == no_batch.transposed().size == 0
    assert not no_batch.weight_gradient().any()
    assert no_channels.features.sum((0, 2)).any()
    assert not no_channels.backward(bias_sizes=[3])[2].any()
    for call in (no_channels.forward, no_batch.backward):
        with fails_with(INVALID):
            call()


def constant(image, weight, features=1, size=(2,), **options):
    case = Case(list(size), [1] * len(size), batch=1, channels=1, **options)
    case.image[:], case.weight[:], case.features[:] = image, weight, features
    return case


@pytest.mark.parametrize(("math_type", "expected"), [(0, 1 + 2**-12), (1, 1), (2, 1), (3, 1)])
def test_cube_math_type_rounds_the_operands(math_type, expected):
    case = constant(1 + 2**-12, 1)
    assert_equal(case.forward(math_type=math_type), expected)
    assert_equal(case.weight_gradient(math_type=math_type), 2 * expected)


def test_use_float16_casts_bfloat16_too():
    assert_equal(constant(2**17, 1, dtype="bfloat16").forward(math_type=2), np.inf)


def test_a_float32_output_is_rounded_to_the_dtype_of_the_operands():
    assert_equal(constant(683, 3, dtype="float16").forward(dtype="float32"), 2048)


def test_a_3d_transposed_call_rounds_before_it_adds_the_bias():
    for size, expected in [((1, 1), 2050), ((1, 1, 1), 2048)]:
        case = constant(0, 683, size=size, dtype="float16")
        assert_equal(case.transposed(bias=np.ones(1, np.float16)), expected)


def test_a_grouped_float32_weight_gradient_passes_through_float16():
    for groups, expected in [(1, 2**17), (2, np.inf)]:
        case = constant(256, 1, 256, groups=groups, dtype="bfloat16")
        assert_equal(case.weight_gradient("float32"), expected)


def test_the_weight_gradient_of_one_window_keeps_float32_from_9_1():
    case = constant(683, 1, 3, size=(1, 1), dtype="float16")
    assert_equal(case.weight_gradient("float32", release="9.0.0"), 2048)
    assert_equal(case.weight_gradient("float32", release="9.1.0"), 2049)


def test_one_3d_window_needs_dense_operands_before_9_0(monkeypatch):
    case, cann = Case([1, 2, 2], [1, 2, 2]), calling.cann

    def swap_axes_of_input(name, *arguments, **options):
        if name == "aclCreateTensor" and tuple(arguments[0]) == case.image.shape:
            arguments = (*arguments[:3], (ctypes.c_int64 * 5)(8, 4, 4, 1, 2), *arguments[4:])
        return cann(name, *arguments, **options)

    monkeypatch.setattr(calling, "cann", swap_axes_of_input)
    assert_equal(case.weight_gradient(release="9.0.0"), case.expected()[2].swapaxes(3, 4))
    with fails_with(INVALID):
        case.weight_gradient(release="8.5.0")
