"""The emulator's grouped products: values, refusals and traps."""

import numpy as np
import pytest
from calling import (
    FAULT,
    INVALID,
    UNSUPPORTED,
    Out,
    View,
    copied_unseen,
    fails_with,
    gapped,
    normal,
    run,
    transposed,
    unwritten,
)
from numpy.testing import assert_allclose, assert_array_equal

SIZES = [2, 0, 5]
X, WEIGHT, DY = normal(7, 40), normal(3, 40, 6), normal(7, 6)


def launch(x, weight, sizes, out, group_type, bias=None, scale=None, split=3, list_type=1, act=0):
    sizes = np.int64(sizes) if isinstance(sizes, list) else sizes
    lists = [None if tensor is None else [tensor] for tensor in (x, weight, bias, scale)]
    options = split, group_type, list_type, act
    return run(
        "GroupedMatmulV4", *lists, *[None] * 4, sizes, *[None] * 3, *options, [out], None, None
    )


def by_rows(x=X, weight=WEIGHT, sizes=SIZES, out=(7, 6), dtype="float32", **options):
    return launch(x, weight, sizes, Out(out, dtype), **dict(group_type=0) | options)


def by_depth(x=None, weight=DY, sizes=SIZES, out=(3, 40, 6), **options):
    return launch(transposed(X.T) if x is None else x, weight, sizes, Out(out), 2, **options)


@pytest.mark.parametrize("sizes, list_type", [(SIZES, 1), ([2, 2, 7], 0)])
@pytest.mark.parametrize(
    "dtype, error", [("float32", 2**-24), ("float16", 2**-11), ("bfloat16", 2**-8)]
)
def test_each_group_of_rows_has_its_matrix_and_its_bias(sizes, list_type, dtype, error):
    x, weight = normal(7, 40, dtype=dtype), normal(3, 40, 6, dtype=dtype)
    bias = normal(3, 6, dtype="float32" if dtype == "bfloat16" else dtype)
    group = np.repeat(range(3), SIZES)
    expected = np.einsum("mk,mkn->mn", x.astype(float), weight[group].astype(float)) + bias[group]
    result = by_rows(x, weight, sizes, dtype=dtype, bias=bias, list_type=list_type)
    assert_allclose(result.astype(float), expected, error)


@pytest.mark.parametrize("sizes, list_type", [([2, 0, 4], 1), ([2, 2, 6], 0)])
def test_an_empty_group_of_the_contracted_axis_is_zero_and_the_rest_is_not_read(sizes, list_type):
    dy = np.where(np.arange(7)[:, None] < 6, DY, np.float32("nan"))
    expected = [X[:2].T @ DY[:2], np.zeros((40, 6)), X[2:6].T @ DY[2:6]]
    assert_allclose(by_depth(weight=dy, sizes=sizes, list_type=list_type), expected, atol=1e-6)


def test_rows_past_the_last_group_are_garbage():
    result = by_rows(sizes=[2, 0, 3])
    assert_array_equal(result[:5], by_rows()[:5])
    assert np.isnan(result[5:]).all()


def test_a_contraction_of_nothing_is_not_written():
    assert unwritten(by_rows(X[:, :0], WEIGHT[:, :0]))
    assert unwritten(by_depth(transposed(X[:0].T), DY[:0], [0, 0, 0]))


@pytest.mark.parametrize("sizes, list_type", [([2, 0, 6], 1), ([3, -1, 5], 1), ([3, 2, 7], 0)])
@pytest.mark.parametrize("product", [by_rows, by_depth])
def test_nothing_checks_the_sizes(product, sizes, list_type):
    with fails_with(FAULT):
        product(sizes=sizes, list_type=list_type)


def test_nor_how_many_there_are_for_one_matrix():
    assert_allclose(by_rows(weight=WEIGHT[:1], sizes=[7]), X @ WEIGHT[0], atol=1e-5)
    with fails_with(FAULT):
        by_rows(weight=WEIGHT[:1])


def test_which_views_are_copied():
    expected = by_rows()
    assert_array_equal(by_rows(weight=transposed(WEIGHT)), expected)
    assert not copied_unseen()
    assert_array_equal(by_rows(gapped(X)), expected)
    assert copied_unseen()
    by_depth()
    assert not copied_unseen()


def test_the_strides_of_an_axis_of_size_one_decide_what_is_transposed():
    row, out = X[:1], dict(sizes=[1, 0, 0], out=(1, 6))
    by_rows(View(row, (40, 1)), **out)
    with fails_with(INVALID):
        by_rows(View(row, (1, 1)), **out)
    by_depth(View(X.T[:1], (1, 1)), out=(3, 1, 6))
    with fails_with(INVALID):
        by_depth(X.T[:1], out=(3, 1, 6))


def test_only_the_innermost_axis_is_limited():
    x, weight = np.ones((1, 2), np.float32), np.ones((1, 2, 2**16), np.float32)
    assert (by_rows(x, transposed(weight), [1], (1, 2**16)) == 2).all()
    with fails_with(INVALID):
        by_rows(x, weight, [1], (1, 2**16))
    with fails_with(INVALID):
        by_rows(weight[0], weight.swapaxes(1, 2), [2], (2, 2))


@pytest.mark.parametrize(
    "status, product, options",
    [
        (INVALID, by_rows, dict(x=transposed(X))),
        (INVALID, by_rows, dict(x=X.astype(np.float16), weight=WEIGHT.astype(np.float16))),
        (INVALID, by_rows, dict(sizes=np.int32(SIZES))),
        (INVALID, by_rows, dict(sizes=[2, 5])),
        (INVALID, by_rows, dict(sizes=None)),
        (INVALID, by_rows, dict(weight=normal(1025, 40, 6), sizes=[0] * 1025)),
        (INVALID, by_rows, dict(bias=normal(6))),
        (INVALID, by_rows, dict(scale=normal(3, 6))),
        (INVALID, by_rows, dict(split=0)),
        (INVALID, by_rows, dict(list_type=2)),
        (INVALID, by_rows, dict(group_type=1)),
        (INVALID, by_rows, dict(act=1)),
        (UNSUPPORTED, by_rows, dict(weight=WEIGHT.astype(np.int8))),
        (INVALID, by_depth, dict(x=X.T)),
        (INVALID, by_depth, dict(weight=transposed(DY))),
        (INVALID, by_depth, dict(bias=normal(3, 6))),
        (INVALID, by_depth, dict(out=(3, 6, 40))),
    ],
)
def test_refusals(status, product, options):
    with fails_with(status):
        product(**options)
