"""The emulator's products with an integer operand: values, refusals and traps."""

import jax.numpy as jnp
import numpy as np
import pytest
from calling import (
    INVALID,
    NULL,
    TILING,
    UNSUPPORTED,
    Out,
    View,
    copied_unseen,
    f16,
    f32,
    fails_with,
    gapped,
    integers,
    normal,
    run,
    transposed,
)
from numpy.testing import assert_allclose, assert_array_equal

A, B = integers(30, 40), integers(40, 6)
SUMS = A.astype(int) @ B


def int8_product(
    a=A,
    b=B,
    out=(30, 6),
    dtype="int32",
    rows=None,
    columns=None,
    bias=None,
    flags=(False, False),
    a_offset=None,
):
    columns = f32(3) if columns is None else columns
    tensors = a, b, rows, columns, None, a_offset, None, None, bias
    return run("QuantMatmulV5", *tensors, *flags, 0, Out(out, dtype))


class TestInt8ByInt8:
    @pytest.mark.parametrize("left, right", [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,))])
    def test_an_int32_result_is_exact_and_ignores_the_scale(self, left, right):
        a, b, bias = integers(*left, 3, 2000), integers(*right, 2000, 4), integers(4, dtype="int32")
        a[..., 0, :], b[..., 0] = -128, -127  # Their sum is above 2 ** 24.
        expected = a.astype(int) @ b + bias
        assert_array_equal(int8_product(a, b, expected.shape, bias=bias), expected)

    def test_a_flag_or_a_transposed_view_is_free(self):
        for a, b, flags in [
            (A.T, B.T, (True, True)),
            (transposed(A), transposed(B), (False, False)),
            (transposed(A.T), B, (True, False)),
        ]:
            assert_array_equal(int8_product(a, b, flags=flags), SUMS)
            assert not copied_unseen()
        assert_array_equal(int8_product(gapped(A)), SUMS)
        assert copied_unseen()

    @pytest.mark.parametrize(
        "dtype, rows, error",
        [
            ("bfloat16", None, 2**-8),
            ("bfloat16", normal(30), 2**-8),
            ("float16", normal(30), 2**-11),
        ],
    )
    def test_an_integer_bias_is_scaled_and_any_other_is_not(self, dtype, rows, error):
        columns, bias = normal(6) / 100, integers(6, dtype="int32", limit=9999)
        scale = np.float64(columns) * (1 if rows is None else rows[:, None])
        for addend, expected in (bias, (SUMS + bias) * scale), (f32(*bias), SUMS * scale + bias):
            result = int8_product(dtype=dtype, rows=rows, columns=columns, bias=addend)
            assert_allclose(result.astype(float), expected, error, 1e-3)

    def test_only_the_innermost_axis_is_limited(self):
        a, b = np.ones((2, 2), np.int8), np.ones((2, 2**16), np.int8)
        assert (int8_product(a, transposed(b), b.shape) == 2).all()
        with fails_with(TILING):
            int8_product(a, b, b.shape)

    @pytest.mark.parametrize(
        "status, options",
        [
            (INVALID, dict(a=A.astype(np.uint8))),
            (INVALID, dict(dtype="float32", rows=normal(30))),
            (INVALID, dict(dtype="float16")),
            (INVALID, dict(rows=normal(30))),
            (INVALID, dict(dtype="bfloat16", rows=normal(30, 1))),
            (INVALID, dict(dtype="float16", rows=normal(30), columns=normal(6, dtype="bfloat16"))),
            (INVALID, dict(columns=normal(1, 6))),
            (INVALID, dict(bias=normal(6))),
            (INVALID, dict(bias=integers(1, 6, dtype="int32"))),
            (INVALID, dict(a=A[:, :0], b=B[:0])),
            (INVALID, dict(a=A[0], out=(6,))),
            (INVALID, dict(flags=(True, False))),
            (NULL, dict(a_offset=normal(30))),
            (UNSUPPORTED, dict(columns=np.uint64([1]), dtype="float16")),
        ],
    )
    def test_refusals(self, status, options):
        with fails_with(status):
            int8_product(**options)


def weight_product(x, weight, scale, columns, offset=None, bias=None, group=0):
    like = x.array if isinstance(x, View) else x
    out = Out((like.shape[0], columns), like.dtype)
    return run("WeightQuantBatchMatmulV2", x, weight, scale, offset, None, None, bias, group, out)


def packed(weight):
    """Eight int4 to an int32, along the last axis."""
    nibbles = np.uint32(weight.reshape(len(weight), -1, 8) & 15)
    return (nibbles << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32).view(np.int32)


X, WEIGHT, SCALE = normal(3, 40, dtype="float16"), integers(40, 8), normal(8, dtype="float16")


class TestIntegerWeights:
    @pytest.mark.parametrize("dtype, error", [("float16", 2e-3), ("bfloat16", 1e-2)])
    @pytest.mark.parametrize("depth, group", [(128, 0), (72, 0), (128, 64), (72, 32)])
    @pytest.mark.parametrize("is_transposed", [False, True])
    @pytest.mark.parametrize("bits", [8, 4])
    def test_values(self, bits, is_transposed, depth, group, dtype, error):
        x, weight = normal(3, depth, dtype=dtype), integers(depth, 64, limit=2 ** (bits - 1))
        entry = np.arange(depth) // (group or depth)
        scale, offset = (normal(entry[-1] + 1, 64, dtype=dtype, seed=seed) for seed in (1, 2))
        bias = normal(64, dtype="float32" if dtype == "bfloat16" else dtype)
        wide = (weight + offset[entry].astype(float)) * scale[entry].astype(float)
        expected = x.astype(float) @ wide + bias
        if bits == 4:
            weight = packed(weight.T).T if is_transposed else packed(weight)
        if is_transposed:
            weight, scale, offset = map(transposed, (weight, scale, offset))
        result = weight_product(x, weight, scale, 64, offset, bias, group)
        assert_allclose(result.astype(float), expected, atol=error * abs(expected).max())
        assert not copied_unseen()

    @pytest.mark.parametrize("shape", [(1,), (1, 1), (8,), (1, 8)])
    def test_a_scale_for_all_columns_or_for_each(self, shape):
        scale = 2 ** integers(*shape, dtype="float16", limit=2)
        expected = (X.astype(float) @ WEIGHT * scale).astype(np.float16)
        assert_array_equal(weight_product(transposed(X), WEIGHT, scale, 8), expected)

    def test_beside_a_transposed_weight_the_scales_are_read_as_if_transposed(self):
        scale = normal(2, 8, dtype="float16")
        result = weight_product(X, transposed(WEIGHT), scale, 8, group=32)
        assert_array_equal(result, weight_product(X, WEIGHT, scale.reshape(8, 2).T, 8, group=32))

    def test_many_rows_round_the_weight_and_few_round_themselves(self):
        def first(rows, x, weight, scale, scales=32):
            x = np.tile(np.pad(x, (0, 30)), (rows, 1))
            weight = np.tile(np.pad(np.int8(weight), (0, 30))[:, None], 32)
            return weight_product(x, weight, np.tile(scale, scales), 32)[0, 0]

        # 127 * 257 / 256 and 126 * 257 / 256 round to numbers that differ by 1.
        difference = f16(1, -1), [127, 126], f16(257 / 256)
        assert (first(64, *difference), first(65, *difference)) == (257 / 256, 1)
        outlier = f16(6e4, 0.5), [0, 2], f16(1)
        assert (first(64, *outlier), first(65, *outlier)) == (0, 1)
        assert first(64, *outlier, scales=1) == 1
        infinite = f16(np.inf, 0), [1, 1], f16(1)
        assert np.isnan(first(64, *infinite)) and first(65, *infinite) == np.inf
        assert first(64, f16(0, 0), [1, 1], f16(1)) == 0

    def test_no_axis_of_the_weight_may_be_long(self):
        weight = np.ones((2, 2**16), np.int8)
        with fails_with(INVALID):
            weight_product(X[:, :2], transposed(weight), f16(1), 2**16)

    @pytest.mark.parametrize(
        "options",
        [
            dict(x=X.astype(np.float32), scale=SCALE.astype(np.float32)),
            dict(x=gapped(X)),
            dict(x=X[:0]),
            dict(x=X[None]),
            dict(weight=gapped(WEIGHT)),
            dict(weight=WEIGHT.astype(np.uint8)),
            dict(scale=SCALE.astype(np.float32)),
            dict(scale=gapped(SCALE)),
            dict(scale=normal(40, 1, dtype="float16")),
            dict(scale=SCALE[0, ...]),
            dict(offset=f16(1)),
            dict(bias=normal(8)),
            dict(
                x=X.astype(jnp.bfloat16),
                scale=SCALE.astype(jnp.bfloat16),
                bias=SCALE.astype(jnp.bfloat16),
            ),
            dict(group=32),
            dict(group=20, scale=normal(2, 8, dtype="float16")),
            dict(group=64, scale=SCALE[None]),
        ],
    )
    def test_refusals(self, options):
        with fails_with(INVALID):
            weight_product(**dict(x=X, weight=WEIGHT, scale=SCALE, columns=8) | options)
