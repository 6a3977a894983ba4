"""The emulator's general matrix product, and its product with a sum."""

import numpy as np
import pytest
from calling import (
    INVALID,
    RELEASES,
    Out,
    View,
    copied_unseen,
    f16,
    f32,
    fails_with,
    gapped,
    run,
    transposed,
)
from jax.numpy import bfloat16
from numpy.testing import assert_array_equal

# Their product is 2049, which float16 cannot hold.
ROW, COLUMNS = f16(2048, 1)[None], np.ones((2, 2), np.float16)


def integers(shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 4, 3), (3, 5)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul_is_numpys(left, right):
    a, b = integers(left), integers(right)
    assert_array_equal(run("Matmul", a, b, Out((a @ b).shape), 0), a @ b)


def test_when_a_product_of_halves_stays_float32():
    def first(kernel, a, b, math_type=0):
        out = Out((a @ b).shape)
        return [run(kernel, a, b, out, math_type, cann_release=r).flat[0] for r in RELEASES]

    assert first("Mm", ROW, COLUMNS) == first("Matmul", ROW, COLUMNS) == [2049] * 3
    assert first("BatchMatMul", ROW[None], COLUMNS[None]) == [2048, 2048, 2049]
    assert first("Matmul", ROW, COLUMNS[None]) == [2048, 2048, 2049]
    assert first("Matmul", ROW[0], COLUMNS[0]) == first("Mm", ROW, COLUMNS, 2) == [2048] * 3


@pytest.mark.parametrize(("kernel", "batch"), [("Mm", ()), ("BatchMatMul", (2,)), ("Matmul", ())])
def test_only_a_transposed_factor_is_read_as_it_lies(kernel, batch):
    a, b = integers((*batch, 20, 30)), integers((*batch, 30, 10))
    for view in transposed, gapped, lambda x: View(np.pad(x, 1)[(slice(1, -1),) * x.ndim]):
        assert_array_equal(run(kernel, view(a), transposed(b), Out((a @ b).shape), 0), a @ b)
        assert copied_unseen() == (view is not transposed)
    with fails_with(INVALID):
        run(kernel, a, b, Out((a @ b).shape, "float16"), 0)


@pytest.mark.parametrize("shape", [(4,), (1, 4), (2, 1), (2, 4), (1,)])
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (2, -3), (0, 2), (2, 0)])
def test_addmm(shape, beta, alpha):
    c, a, b = integers(shape), integers((2, 3)), integers((3, 4))
    assert_array_equal(run("Addmm", c, a, b, beta, alpha, Out((2, 4)), 0), beta * c + alpha * a @ b)


def test_only_a_row_is_added_before_rounding_in_every_release():
    def first(addend, dtype="float16", math_type=0):
        arguments = addend, ROW.repeat(2, 0), COLUMNS, 1, 1, Out((2, 2), dtype), math_type
        return [run("Addmm", *arguments, cann_release=r).flat[0] for r in RELEASES]

    assert first(f16(1, 1)) == first(f32(1, 1)) == [2050] * 3
    assert first(COLUMNS) == [2048, 2048, 2050]
    assert first(COLUMNS, math_type=1) == [2048] * 3
    assert first(COLUMNS, math_type=4) == [2048, 2050, 2050]
    assert first(f32(0.5, 0.5), "float32") == [2050, 2050, 2049.5]


def test_a_tiny_factor_drops_its_term():
    one, nan = f32(1)[None], f32(np.nan)[None]
    assert run("Addmm", nan, one, one, 1e-7, 1, Out((1, 1)), 0) == 1
    assert run("Addmm", one, nan, one, 1, 1e-7, Out((1, 1)), 0) == 1


@pytest.mark.parametrize(
    "call",
    [
        ("Matmul", integers(()), f32(1), Out(), 0),
        ("Matmul", integers((1,) * 7), f32(1), Out((1,) * 6), 0),
        ("Matmul", integers((2, 1, 1)), integers((3, 1, 1)), Out((3, 1, 1)), 0),
        ("Matmul", f32(1).astype(bfloat16), f32(1), Out(), 0),
        ("Addmm", integers(()), ROW, COLUMNS, 1, 1, Out((1, 2)), 0),
        ("Addmm", COLUMNS, ROW, COLUMNS, 1, 1, Out((1, 2)), 0),
        ("Addmm", f16(1, 1), ROW, COLUMNS, 1, 1, Out((1, 2)), 4),
    ],
)
def test_refusals(call):
    with fails_with(161002):
        run(*call, cann_release="9.1.0")
