"""The general kernels keep the vendor's refusals and traps, so that a careless rule fails."""

import numpy as np
import pytest
from calling import Labelled, Out, StatusError, f16, f32, fails_with, run, unwritten

ONE = np.int64(1)


def like(x):
    return Out(x.shape, x.dtype.name)


def binary(kernel, x, y, *more):
    return run(kernel, x, y, *more, like(x)).tolist()


@pytest.mark.parametrize(
    ("kernel", "more"),
    [
        ("Add", [ONE]),
        ("Mul", []),
        ("Maximum", []),
        ("BitwiseAndTensor", []),
        ("BitwiseXorTensor", []),
    ],
)
def test_uint32_is_refused(kernel, more):
    with fails_with(161002):
        binary(kernel, np.uint32([1]), np.uint32([1]), *more)


def test_other_refusals():
    for kernel, *arguments in [
        ("Add", np.int32([1]), np.int32([1]), 1.0, Out((1,), "int32")),
        ("Mul", np.ones((1,) * 9, np.float32), f32(1), Out((1,) * 9)),
        ("Cat", [np.uint16([1])], 0, Out((1,), "uint16")),
        ("Sort", np.uint32([1]), True, 0, False, Out((1,), "uint32"), Out((1,), "int64")),
        ("Sort", f32(1), True, 0, False, Out((1,)), Out((1,), "int32")),
        ("Mm", np.int32([[1]]), np.int32([[1]]), Out((1, 1), "int32"), 0),
        ("IndexSelect", f32(1), 0, np.int32([[0]]), Out((1,))),
    ]:
        with fails_with(161002):
            run(kernel, *arguments)


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("Mul", (np.int32([1]), np.int32([1]), Out((1,), "uint32"))),
        ("EqTensor", (f32(1), f32(1), Out((1,), "uint32"))),
        ("Add", (np.complex64([1]), f32(1), 1.0, Out((1,)))),
        ("Exp", (np.complex64([1]), Out((1,)))),
        ("Asin", (f32(1), Out((1,), "complex64"))),
        ("Tanh", (f32(1), Out((1,), "float64"))),
        ("Cat", ([np.complex64([1]), np.float64([1])], 0, Out((2,), "complex64"))),
    ],
)
def test_the_dtype_of_out_is_checked(kernel, arguments):
    with fails_with(161002):
        run(kernel, *arguments)


def test_some_kernels_want_one_format():
    x = np.ones((1, 1, 1), np.float32)
    for kernel, *inputs in [("Abs", Labelled(x)), ("Tanh", Labelled(x)), ("Cat", [Labelled(x)], 0)]:
        run(kernel, *inputs, Labelled(like(x)))
        with fails_with(161002):
            run(kernel, *inputs, like(x))


def test_a_scalar_takes_one_index():
    with fails_with(561103):
        run("IndexSelect", np.ones((), np.float32), 0, np.int32([0, 0]), Out(()))


def test_a_shift_has_at_most_8_axes():
    with fails_with(161002):
        binary("RightShift", np.ones((1,) * 9, np.int64), np.int64([1]))


def test_a_shift_broadcasts_its_input_only_from_cann_9():
    arguments = np.int64([8]), np.int64([1, 2]), Out((2,), "int64")
    assert run("RightShift", *arguments, cann_release="9.0.0").tolist() == [4, 2]
    with fails_with(161002):
        run("RightShift", *arguments, cann_release="8.5.0")


def test_wide_unsigned_integers_are_filled_only_from_cann_9_1():
    def fill(release):
        with pytest.raises(StatusError) as error:
            run("InplaceFillScalar", Out((1,), "uint32"), ONE, cann_release=release)
        return "does not take" in str(error.value)

    # The later refusal is of the scalar, which is not uint32.
    assert [fill("9.0.0"), fill("9.1.0")] == [True, False]


def test_hidden_casts():
    assert binary("Add", np.int32([0]), np.int32([1]), np.int64(2**24 + 1)) == [2**24]
    assert run("Cat", [np.int32([2049]), f16(1)], 0, Out((2,))).tolist() == [2048, 1]
    assert run("Log1p", np.int32([10**5]), Out((1,), "float16")) == np.inf
    assert run("Sqrt", np.int64([(2**24 + 1) ** 2]), Out((1,), "float64")) == 2**24 + 1


def test_what_the_vendor_accepts():
    assert run("Sigmoid", np.int16([0]), Out((1,))) == 0.5
    assert binary("Div", np.int32([7]), np.int32([2])) == [3]
    assert binary("PowTensorTensor", np.float64([0.1]), np.float64([1])) == [0.1]


def test_rounding_gives_no_negative_zero():
    assert not np.signbit(run("Round", f32(-0.5, -0.0), Out((2,)))).any()


def test_int64_is_exact_and_8_bits_saturate():
    assert binary("Add", np.int64([2**62 + 1]), np.int64([2**62]), ONE) == [1 - 2**63]
    assert binary("Add", np.int8([100]), np.int8([100]), ONE) == [127]


def test_int32_divides_in_float32():
    assert binary("FloorDivide", np.int32([2**24 + 1]), np.int32([1])) == [2**24]
    assert binary("FloorDivide", np.int64([2**60 + 1, -7]), np.int64([1, 2])) == [2**60 + 1, -4]


def test_only_float64_has_an_exact_remainder():
    x, y = f32(1e30), f32(7)
    assert binary("FmodTensor", np.float64(x), np.float64(y)) == np.fmod(x, y).tolist()
    assert binary("FmodTensor", x, y) != np.fmod(x, y).tolist()


def test_a_shift_count_is_clamped():
    assert binary("RightShift", np.uint32([2**31] * 2), np.uint32([31, 32])) == [1, 1]


def test_casts_that_the_vendor_does_not_promise():
    assert run("Cast", np.int32([1921, 3]), "int8", Out((2,), "int8")).tolist() == [-128, 3]
    assert run("Cast", f32(2.0**31), "int32", Out((1,), "int32")) != 2**31 - 1


def test_no_axes_mean_all_of_them():
    assert run("ReduceSum", np.ones((2, 3), np.float32), [], False, "float32", Out(())) == 6


def test_half_precision_accumulates_in_half_precision():
    ones = np.ones(4096, np.float16)
    assert run("ReduceSum", ones, [0], False, "float16", Out((), "float16")) == 2048
    assert run("ReduceSum", ones, [0], False, "float32", Out(())) == 4096


def test_the_maximum_of_nothing_is_not_written():
    assert unwritten(run("Amax", f32(), [], False, Out(())))


def test_nan_sorts_first_and_ties_turn_round_unless_stable():
    outputs = Out((3,)), Out((3,), "int64")
    assert run("Sort", f32(1, 1, np.nan), True, 0, False, *outputs)[1].tolist() == [2, 0, 1]
    assert run("Sort", f32(1, 1, np.nan), False, 0, False, *outputs)[1].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("IndexSelect", (f32(1, 2), 0, np.int32([2]), Out((1,)))),
        ("IndexSelect", (f32(1, 2), 0, np.int32([-1]), Out((1,)))),
        ("IndexAdd", (f32(1, 2), 0, np.int32([2]), f32(1), 1.0, Out((2,)))),
        ("InplaceIndexCopy", (f32(1, 2), 0, np.int32([-1]), f32(1))),
        ("FloorDivide", (np.int64([1]), np.int64([0]), Out((1,), "int64"))),
    ],
)
def test_what_no_kernel_checks_is_a_fault_on_the_device(kernel, arguments):
    with pytest.raises(StatusError, match=r"^507\d+:"):
        run(kernel, *arguments)
