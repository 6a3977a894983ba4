"""The emulator's kernels, called directly through CANN's C interface, and its Python controls.

The protocol checks are tested natively, in lowering/tests/emulator_*.cc.
"""

import ctypes
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from calling import (
    A2,
    A3,
    ASCEND_950,
    DTYPES,
    POINTER,
    SIZE,
    Call,
    Out,
    StatusError,
    cann,
    f16,
    f32,
    fails_with,
    run,
    unwritten,
)
from numpy.testing import assert_allclose, assert_array_equal

from jax_aclnn.testing import emulator

VENDOR_DATA = Path(__file__).resolve().parents[3] / "shared" / "cann"
needs_vendor_data = pytest.mark.skipif(not VENDOR_DATA.is_dir(), reason="no vendor data")

NONE, MEAN, SUM = 0, 1, 2


@needs_vendor_data
def test_signatures_are_the_vendors():
    def normal(c_type):
        c_type = c_type if c_type.endswith("*") else c_type.removeprefix("const ")
        return "int32_t" if c_type == "int" else c_type

    vendor = json.loads((VENDOR_DATA / "kernels.json").read_text())
    # The vendor's list leaves out its ops-transformer repository.
    unlisted = "aclnnTest|Attention|RotaryPosition|GroupedMatmul"
    ours = {k: v for k, v in emulator.kernels().items() if not re.search(unlisted, k)}
    assert "aclnnMseLoss" in ours
    for kernel, parameters in ours.items():
        expected = [normal(c_type) for c_type, _ in vendor[kernel]["parameters"]]
        assert [c_type for c_type, _ in parameters] == expected, kernel


def test_outputs_are_known_whatever_their_c_type():
    outputs = emulator.kernel_outputs()
    assert outputs["aclnnSilu"] == ["out"]
    assert outputs["aclnnRmsNorm"] == ["yOut", "rstdOut"]  # both const
    assert outputs["aclnnNLLLoss2dBackward"] == ["out"]  # totalWeight is not const
    assert outputs["aclnnForeachAcos"] == ["out"]
    assert outputs["aclnnLogSigmoidForward"] == ["out", "buffer"]
    for kernel, parameters in emulator.kernels().items():
        names = [name for _, name in parameters]
        assert outputs[kernel] and set(outputs[kernel]) <= set(names)


@needs_vendor_data
def test_phase_one_gives_the_vendors_verdicts():
    class Unallocated(Call):
        def tensor(self, value):
            dims, rank = (
                (ctypes.c_int64 * len(value["shape"]))(*value["shape"]),
                len(value["shape"]),
            )
            layout = (dims, SIZE(rank), DTYPES[value["dtype"]], None, SIZE(0), 2, dims, SIZE(rank))
            return cann("aclCreateTensor", *layout, None, returns=POINTER)

    kernels = emulator.kernels()
    cases = json.loads((VENDOR_DATA / "argument_cases.json").read_text())
    cases = [case for case in cases if case["kernel"] in kernels]
    assert len(cases) > 200
    disagreements = []
    for case in cases:
        values = case["inputs"] | case["attrs"] | case["outputs"]
        values.setdefault("self", values.get("input"))  # aclnnAcos's name for it
        with emulator.configured(soc=A2), Unallocated() as call:
            try:
                _, executor = call.plan(
                    case["kernel"], [values[name] for _, name in kernels[case["kernel"]]]
                )
                cann("aclDestroyAclOpExecutor", executor)
                verdict = "ok: accepted"
            except StatusError as error:
                verdict = str(error)
        if not verdict.startswith(f"{case['expect']}:"):
            disagreements.append((case, verdict))
    assert disagreements == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_convert_as_numpy_does(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
        exact = every.astype(np.float32)
        assert_array_equal(run("Hardshrink", every, 0, Out(every.shape)), exact)
        ties = (exact[:-1] / 2 + exact[1:] / 2)[np.isfinite(exact[1:])]
        x = np.concatenate(
            [
                exact,
                ties,
                np.nextafter(ties, np.inf),
                np.nextafter(ties, -np.inf),
                f32(65520, 3.4e38),
            ]
        )
        rounded = run("Hardshrink", x, 0, Out(x.shape, dtype))
        assert_array_equal(rounded.astype(np.float32), x.astype(dtype).astype(np.float32))


def test_mse_loss_broadcasts_and_rounds_once():
    assert_allclose(run("MseLoss", f32([1], [2], [3]), f32(1, 2, 3), MEAN, Out()), 4 / 3, rtol=1e-7)
    assert run("MseLoss", f16(300, 0, 0, 0), f16(0), MEAN, Out((), "float16")) == 22496
    with fails_with(161002):
        run("MseLoss", f32(1), f32(1), MEAN, Out((1,)))


def test_mse_loss_out_reduces_axis_zero_in_the_input_dtype():
    assert_array_equal(run("MseLossOut", f32([0, 1], [2, 3]), f32(1), MEAN, Out((2,))), [1, 2])
    assert run("MseLossOut", f16(300, 0, 0, 0), f16(0), MEAN, Out((), "float16")) == np.inf
    with fails_with(561103):
        run("MseLossOut", np.float32(1), np.float32(1), SUM, Out())


def test_empty_losses():
    empty = np.zeros((0, 3), np.float32)
    assert unwritten(run("MseLossOut", empty, empty, SUM, Out((3,))))
    for kernel, options in [("MseLoss", []), ("SmoothL1Loss", [1])]:
        mean = run(kernel, empty, empty, MEAN, *options, Out())
        assert np.isnan(mean) and not unwritten(mean)
        assert run(kernel, empty, empty, SUM, *options, Out()) == 0


def test_backward_means_divide_by_the_count_of_self():
    inputs = np.float32(1), f32(0.5), f32(0, 0, 0, 0)
    assert_array_equal(run("MseLossBackward", *inputs, MEAN, Out((4,))), [1] * 4)
    assert_allclose(run("SmoothL1LossBackward", *inputs, MEAN, 1, Out((4,))), 0.5, rtol=2e-6)


SCORES = f32([[-1, -3]], [[-2, -4]])[None]


def labels(*values):
    return np.array([[values]], np.int64)


def nll(target, reduction, shape=(), scores=SCORES):
    return run("NLLLoss2d", scores, target, f32(1, 3), reduction, -100, Out(shape), Out())


def nll_backward(target, total, dtype="float32", soc=A2):
    g, x, weight, total = (np.asarray(a, dtype) for a in (1, SCORES, [1, 3], total))
    out = Out(x.shape, dtype)
    return run("NLLLoss2dBackward", g, x, target, weight, MEAN, -100, total, out, soc=soc).ravel()


def test_nll_mean_divides_by_the_weights():
    assert nll(labels(0, 1), MEAN) == [3.25, 4]
    assert_array_equal(nll(labels(-100, -100), MEAN), [np.nan, 0])
    assert nll(labels(0, -100), SUM, scores=SCORES * f32(1, np.nan)) == [1, 1]
    assert_array_equal(nll_backward(labels(0, 1), 4), [-0.25, 0, 0, -0.75])
    assert_array_equal(nll_backward(labels(-100, -100), 0), [0, 0, 0, 0])


def test_nll_without_reduction_leaves_outputs_unwritten():
    losses, total = nll(labels(0, 1), NONE, (1, 1, 2))
    assert_array_equal(losses, [[[1, 12]]])
    assert unwritten(total)
    no_classes = SCORES[:, :0], labels(-100, -100), f32()
    assert unwritten(run("NLLLoss2d", *no_classes, NONE, -100, Out((1, 1, 2)), Out())[0])


@pytest.mark.parametrize("label", [-1, 2])
def test_nll_label_out_of_range_is_a_device_fault(label):
    with fails_with(507015):
        nll(labels(0, label), SUM)
    with fails_with(507015):
        nll_backward(labels(0, label), 1)
    [violation] = emulator.violations()
    assert (violation.kind, violation.function) == ("device_fault", "aclnnNLLLoss2dBackward")


def test_nll_backward_cuts_labels_to_int32_off_the_950():
    assert_array_equal(nll_backward(labels(0, 2**32 + 1), 4), [-0.25, 0, 0, -0.75])
    with fails_with(507015):
        nll_backward(labels(0, 2**32 + 1), 4, soc=ASCEND_950)


def test_nll_total_weight_overflows_float16():
    x, target = np.full((1, 1, 256, 256), -0.5, np.float16), np.zeros((1, 256, 256), np.uint8)
    out = Out((), "float16")
    assert run("NLLLoss2d", x, target, f16(1), MEAN, -100, out, out) == [0.5, np.inf]
    assert not nll_backward(labels(0, 1), np.inf, "float16").any()


def test_log_sigmoid_ignores_its_buffer():
    x = f32(-np.inf, -300, 0, 20, np.inf, np.nan)
    expected = [-np.inf, -300, -math.log(2), -2.0611536e-9, 0, np.nan]
    assert_allclose(run("LogSigmoid", x, Out((6,))), expected, rtol=1e-6)
    y, buffer = run("LogSigmoidForward", x, Out((6,)), Out((2,), "int32"))
    assert_allclose(y, expected, rtol=1e-6)
    assert not buffer.any()
    slopes = run("LogSigmoidBackward", np.ones_like(x), x, f16(), Out((6,)))
    assert_allclose(slopes, [1, 1, 0.5, 2.0611536e-9, 0, np.nan], rtol=1e-6)


def test_hardshrink_edges():
    x = f32(np.nan, np.inf, 0.5, -0.5, 0.75, 0)
    assert_array_equal(run("Hardshrink", x, 0.5, Out((6,))), [np.nan, np.inf, 0, 0, 0.75, 0])
    assert_array_equal(run("HardshrinkBackward", f32(2), x, 0.5, Out((6,))), [2, 2, 0, 0, 2, 0])
    assert run("HardshrinkBackward", f32(2), f32(0), -1, Out((1,))) == 0


@pytest.mark.parametrize(
    ("soc", "dtype", "forward_rounds", "backward_rounds"),
    [
        (A2, "float16", True, True),
        (ASCEND_950, "float16", False, True),
        (A2, "bfloat16", False, False),
        (ASCEND_950, "bfloat16", False, False),
    ],
)
def test_hardshrink_rounds_lambd_by_chip(soc, dtype, forward_rounds, backward_rounds):
    x, out = f32(0.3).astype(dtype), Out((1,), dtype)  # rounds up in both dtypes
    assert (run("Hardshrink", x, 0.3, out, soc=soc) == 0) == forward_rounds
    assert (run("HardshrinkBackward", x, x, 0.3, out, soc=soc) == 0) == backward_rounds


@pytest.mark.parametrize(("soc", "expected"), [(A2, np.nan), (ASCEND_950, 0)])
def test_hardshrink_backward_masks_or_selects(soc, expected):
    slope = run("HardshrinkBackward", f32(np.inf), f32(0), 0.5, Out((1,)), soc=soc)
    assert_array_equal(slope, [expected])


@pytest.mark.parametrize(("soc", "written"), [(A2, 50), (A3, 50), (ASCEND_950, 256)])
def test_foreach_list_limits(soc, written):
    results = run("ForeachAcos", [f32(-1)] * 256, [Out((1,))] * 256, soc=soc)
    assert_array_equal(results[:written], np.float32(np.pi))
    assert all(map(unwritten, results[written:]))
    with fails_with(161002):
        run("ForeachAcos", [f32(0)] * 257, [Out((1,))] * 257, soc=soc)


def test_foreach_members():
    results = run("ForeachAcos", [f32(), np.float32(1), f32(2)], [Out((0,)), Out((2,)), Out()])
    assert results[1][0] == 0 and unwritten(results[1][1:]) and np.isnan(results[2])
    with fails_with(161001):
        run("ForeachAcos", [], [])
    with fails_with(561002):
        run("ForeachAcos", [f32(0), f16(0)], [Out(), Out((), "float16")])
    with fails_with(561002):
        run("ForeachAcos", [np.zeros((1,) * 9, np.float32)], [Out()])
    for soc, status in [(A2, 561002), (ASCEND_950, 507015)]:
        with fails_with(status):
            run("ForeachAcos", [f32(0, 0)], [Out()], soc=soc)


def foreach(name, x, soc=A2):
    return run(f"Foreach{name}", [x], [Out(x.shape, x.dtype.name)], soc=soc)


@pytest.mark.parametrize(
    ("name", "exact", "good", "bad", "least_error"),
    [
        ("Tanh", np.tanh, (0.1, 20), (1e-7, 2e-7), 0.1),
        ("Sinh", np.sinh, (0.2, 8), (1e-7, 2e-7), 0.1),
        ("Cosh", np.cosh, (0, 8), (65, 88), 1e-6),
        ("Sin", np.sin, (0.1, 3), (3e5, 1e6), 0.01),
        ("Cos", np.cos, (0, 1.5), (3e5, 1e6), 0.01),
        ("Tan", np.tan, (0.1, 1.5), (3e5, 1e6), 0.01),
        ("Asin", np.arcsin, (1e-18, 1), (1e-30, 1e-23), 0.99),
        ("Atan", np.arctan, (1e-6, 1e4), (1e7, 1e30), 6e-5),
    ],
)
def test_the_a2s_math_library_is_good_only_in_a_range(name, exact, good, bad, least_error):
    def error(ends, soc):
        x = np.linspace(*ends, 1000, dtype=np.float32)
        return np.abs(foreach(name, x, soc) / exact(x.astype(np.float64)) - 1).max()

    assert error(good, A2) < 1e-6
    assert error(bad, A2) > least_error
    assert max(error(good, ASCEND_950), error(bad, ASCEND_950)) < 2e-7


def test_the_a2s_sine_is_good_to_65504_and_unbounded_far_out():
    x = np.linspace(-65504, 65504, 10001, dtype=np.float32)
    assert_allclose(foreach("Sin", x), np.sin(x.astype(np.float64)), rtol=0, atol=2e-7)
    assert_allclose(foreach("Cos", x), np.cos(x.astype(np.float64)), rtol=0, atol=2e-7)
    assert np.abs(foreach("Sin", x * 1e5)).max() > 1
    assert np.abs(foreach("Cos", x * 1e5)).max() == 1


def test_the_a2_keeps_float16_between_steps():
    assert foreach("Sigmoid", f16(-11.5)) == 0
    assert foreach("Sigmoid", f16(-11.5), ASCEND_950) == np.float16(1.013e-5)
    x = np.arange(2, 1000, dtype=np.float16)
    exact = np.log10(x.astype(np.float64)).astype(np.float16)
    assert_array_equal(foreach("Log10", x, ASCEND_950), exact)
    assert (foreach("Log10", x) != exact).any()
    assert_allclose(foreach("Log10", x), exact, rtol=2e-3)


def test_the_a2s_log2_misses_some_powers_of_two():
    exponents = np.arange(-100, 100, dtype=np.float32)
    assert_array_equal(foreach("Log2", 2**exponents, ASCEND_950), exponents)
    assert (foreach("Log2", 2**exponents) != exponents).any()
    assert_allclose(foreach("Log2", 2**exponents), exponents, rtol=2e-7)


@pytest.mark.parametrize(
    ("soc", "release", "size", "exact"),
    [
        (A2, "9.0.0", 63, 63),
        (A2, "9.0.0", 128, 128),
        (A2, "9.0.0", 130, 128),
        (A2, "8.5.0", 130, 128),
        (A2, "9.1.0", 130, 130),
        (ASCEND_950, "9.0.0", 130, 130),
    ],
)
def test_lerp_list_may_miss_the_end_in_trailing_elements(soc, release, size, exact):
    start, end, weight = ([np.full(size, v, np.float32)] for v in (1e8, 1, 1))
    y = run("ForeachLerpList", start, end, weight, [Out((size,))], soc=soc, cann_release=release)
    assert_array_equal(y, [1] * exact + [0] * (size - exact))


def test_norm_squares_in_float32():
    assert run("ForeachNorm", [f32(1e-23, 1e-23)], 2, [Out()]) == 0
    assert run("ForeachNorm", [f32(1.5e19, 1.5e19)], 2, [Out()]) == np.inf
    assert run("ForeachNorm", [f16(3e4, 4e4)], 2, [Out((), "float16")]) == np.float16(5e4)


@pytest.mark.parametrize(
    ("soc", "release", "dtype", "ratio"),
    [
        (A2, "9.0.0", "float16", 1.0133),
        (A2, "9.1.0", "float16", 1.0133),
        (A2, "8.5.0", "float16", 1),
        (A2, "9.1.0", "float32", 1),
        (ASCEND_950, "9.1.0", "float16", 1),
    ],
)
def test_kl_div_backward_holds_one_over_the_count_in_float16(soc, release, dtype, ratio):
    grad, ones = np.array([1e4], dtype), np.ones(10**6, dtype)
    arguments = grad, ones, ones, MEAN, False, Out(ones.shape, dtype)
    slopes = run("KlDivBackward", *arguments, soc=soc, cann_release=release)
    assert_allclose(slopes, -0.01 * ratio, rtol=1e-3)


@pytest.mark.parametrize(("soc", "expected"), [(A2, 0), (ASCEND_950, np.float16(1e-4))])
def test_leaky_relu_backward_rounds_the_slope(soc, expected):
    out = Out((1,), "float16")
    assert run("LeakyReluBackward", f16(1e4), f16(-1), 1e-8, False, out, soc=soc) == expected


def elu(x, alpha=1, scale=1, input_scale=1, out=None, **machine):
    return run("Elu", x, alpha, scale, input_scale, out or Out(x.shape, x.dtype.name), **machine)


def elu_backward(g, x, alpha=1, scale=1, input_scale=1, is_result=False, out=None, **machine):
    out = out or Out(g.shape, g.dtype.name)
    return run("EluBackward", g, alpha, scale, input_scale, is_result, x, out, **machine)


def test_elu_applies_its_three_scalars():
    x, scalars = f32(-np.inf, -2, 0, 4), (2, 3, 0.5)
    y = elu(x, *scalars)
    assert_allclose(y, [-6, 6 / math.e - 6, 0, 12], rtol=1e-6)
    for given, is_result in [(x, False), (y, True)]:
        slopes = elu_backward(np.full_like(x, 5), given, *scalars, is_result)
        assert_allclose(slopes, [0, 15 / math.e, 15, 15], rtol=1e-6)


@pytest.mark.parametrize(
    ("soc", "release", "expected"),
    [(A2, "9.1.0", 0), (ASCEND_950, "9.0.0", 0), (ASCEND_950, "9.1.0", -1e-8)],
)
def test_elu_cancels_near_zero(soc, release, expected):
    assert_allclose(elu(f32(-1e-8), soc=soc, cann_release=release), [expected], rtol=1e-6)


def test_elu_with_an_infinite_option_depends_on_the_release():
    x = f32(-1, 0, 2)
    assert_array_equal(elu(x, np.inf, cann_release="9.0.0"), [-np.inf, np.nan, 2])
    assert_array_equal(elu(x, np.inf, cann_release="9.1.0"), [-np.inf, -np.inf, 2])
    assert_array_equal(elu(x, 3, 2, np.inf, cann_release="9.1.0"), [-6, -6, 4])


def test_elu_backward_ignores_nan_and_overflows_before_the_exponential():
    slopes = elu_backward(f32(2, 2, 2), f32(np.nan, -10, -np.inf), 3e38)
    assert_array_equal(slopes, [2, np.inf, np.nan])


def test_what_the_elu_kernels_refuse():
    x, deep, brain = f32(-1, 1), np.zeros((1,) * 9, np.float32), f32(1).astype("bfloat16")
    assert elu(brain, soc="Ascend910B") == elu(np.ones(1)) == 1
    assert elu_backward(f32(1), f32(0), -2) == -2
    for call in [
        lambda: elu(np.int32([1])),
        lambda: elu(x, out=Out((2,), "int32")),
        lambda: elu(x, out=Out((1, 2))),
        lambda: elu(deep),
        lambda: elu_backward(np.ones(1), np.ones(1)),
        lambda: elu_backward(brain, brain, soc="Ascend910B"),
        lambda: elu_backward(x, f16(-1, 1)),
        lambda: elu_backward(x, f32(1)),
        lambda: elu_backward(x, x, out=Out((2,), "int32")),
        lambda: elu_backward(x, x, out=Out((1, 2))),
        lambda: elu_backward(deep, deep),
        lambda: elu_backward(x, x, -1, is_result=True),
    ]:
        with fails_with(161002):
            call()
    for call in [lambda: elu(x, soc="Ascend310B1"), lambda: elu_backward(x, x, soc="Ascend310B1")]:
        with fails_with(561103):
            call()


def test_the_tails_of_silu_and_gelu():
    x = f16(-8, -1000)
    assert_allclose(run("Silu", x, Out((2,), "float16")), [-2.683e-3, -1000 / 65504], rtol=1e-3)
    assert run("Silu", x, Out((2,), "float16"), soc=ASCEND_950)[1] == 0
    assert run("Silu", f32(-np.inf), Out((1,))) == -np.inf
    assert np.isnan(run("SiluBackward", f32(1, 1), f32(np.inf, -np.inf), Out((2,)))).all()
    y = run("GeluV2", f32(-4, -6, -8, -np.inf), 0, Out((4,)))
    assert_allclose(y, [-1.2668e-4, -3.2e-10, 0, np.nan], rtol=0.1)  # -5.9e-9 at -6 is right


def test_log_softmax_rounds_its_total_to_float32():
    assert_array_equal(run("LogSoftmax", f32(0, -20), 0, Out((2,))), [0, -20])
    assert run("LogSoftmax", np.array([0, -20.0]), 0, Out((2,), "float64"))[0] < 0


def test_smooth_l1_loss():
    x = f32(0, 0.5, -2)
    assert_array_equal(run("SmoothL1Loss", x, f32(0), NONE, 1, Out((3,))), [0, 0.125, 1.5])
    assert run("SmoothL1Loss", x, f32(0), SUM, 0, Out((1, 1))) == 2.5
    for beta, out, status in [(-1, Out(), 161002), (np.nan, Out(), 161002), (1, Out((2,)), 561103)]:
        with fails_with(status):
            run("SmoothL1Loss", x, f32(0), SUM, beta, out)


@pytest.mark.parametrize(
    ("soc", "grads", "beta", "expected"),
    [
        (A2, 2, 0, [0, -1]),
        (ASCEND_950, 1, 0, [0, -1]),
        (ASCEND_950, 2, 0, [np.nan, -1]),
        (A2, 2, 2e-6, [1 / 3, -1]),
        (ASCEND_950, 2, 2e-6, [0.5, -1]),
    ],
)
def test_smooth_l1_backward_near_beta_zero(soc, grads, beta, expected):
    inputs = np.ones(grads, np.float32), f32(beta / 2, -2), f32(0)
    slopes = run("SmoothL1LossBackward", *inputs, NONE, beta, Out((2,)), soc=soc)
    assert_allclose(slopes, expected, rtol=1e-6)


def test_chips_lack_dtypes_and_kernels():
    x, out = f32(0).astype("bfloat16"), Out((1,), "bfloat16")
    assert run("Hardshrink", x, 0, out, soc="Ascend910B4-1") == 0
    with fails_with(161002):
        run("Hardshrink", x, 0, out, soc="Ascend910B")
    with fails_with(561103):
        run("LogSigmoid", f32(0), Out((1,)), soc="Ascend310P3")
    with fails_with(561003):
        run("ForeachAcos", [f32(0)], [Out()], soc="Ascend310P3")


def test_older_chips_saturate():
    y = run("Hardshrink", f16(np.nan, -np.inf), 0, Out((2,), "float16"), soc="Ascend910A")
    assert_array_equal(y, [0, -65504])


def soc_name():
    return cann("aclrtGetSocName", returns=ctypes.c_char_p).decode()


def test_configurations_nest():
    with emulator.configured(soc='any "name"', devices=3):
        with emulator.configured(memory=64), Call() as call, fails_with(207001):
            cann("aclrtSetDevice", 2)
            assert soc_name() == 'any "name"'
            call.allocate(64)
        with Call() as call:
            call.allocate(64)
    assert soc_name() != 'any "name"'


def test_records_and_planned_failures():
    run("MseLoss", f32(1), f32(1), SUM, Out())
    assert emulator.launches() == [emulator.Launch("aclnnMseLoss", 0, 512, 0, 0)]
    assert emulator.call_counts()["aclCreateTensor"] == 3
    emulator.clear_records()
    emulator.fail_call(2, 207001)
    emulator.fail_next("aclrtCreateEvent")
    with Call() as call, fails_with(207001):
        call.allocate(8)
        call.allocate(8)
    assert emulator.calls() == ["aclrtMalloc", "aclrtMalloc", "aclrtFree"]
    assert emulator.cancel_failures() == 1


def test_assert_clean_names_violations_and_leaks():
    emulator.assert_clean()
    with Call() as call:
        call.allocate(8)
        with fails_with(100000):
            cann("aclrtFree", None)
        with pytest.raises(AssertionError, match=r"(?s)bad_argument in aclrtFree.*allocations: 1"):
            emulator.assert_clean()


def test_controls_refuse_bad_input(tmp_path):
    with pytest.raises(ValueError, match="no function 'aclrtMaloc'"):
        emulator.fail_next("aclrtMaloc")
    with pytest.raises(ValueError, match="n must be from 1"):
        emulator.fail_call(0)
    with pytest.raises(ValueError, match="devices must be"), emulator.configured(devices=-1):
        pass
    with pytest.raises(ValueError, match="layout must be"):
        emulator.install(tmp_path, "9")


@pytest.mark.parametrize(
    ("layout", "runtime", "absent"), [("split", "acl_rt", "opapi"), ("8.3", "ascendcl", "opapi_nn")]
)
def test_an_installed_root_follows_the_environment(tmp_path, layout, runtime, absent):
    libraries = emulator.install(tmp_path, layout) / "lib64"
    assert not (libraries / f"lib{absent}.so").exists()
    script = (
        "import ctypes as c, sys; acl = c.CDLL(sys.argv[1]); count = c.c_uint32();"
        "acl.aclrtGetSocName.restype = c.c_char_p; acl.aclrtGetDeviceCount(c.byref(count));"
        "print(acl.aclrtGetSocName().decode(), count.value)"
    )
    env = os.environ | {"JAX_ACLNN_EMULATOR_SOC": A3, "JAX_ACLNN_EMULATOR_DEVICES": "4"}
    command = [sys.executable, "-c", script, libraries / f"lib{runtime}.so"]
    assert subprocess.check_output(command, env=env, text=True).split() == [A3, "4"]
