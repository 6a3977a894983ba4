"""Products in mixed precision, of integers and with int8 weights: their answers and their cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.select.matrices import LONGEST_ROW
from jax_aclnn._npu.select.rules import integer_dot
from jax_aclnn.testing import emulator

BF16, F32 = jnp.bfloat16, jnp.float32


def shaped(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def bytes_over_the_limit(function, *args):
    arrays = jax.tree.leaves((args, jax.eval_shape(function, *args)))
    limit = sum(x.size * x.dtype.itemsize for x in arrays)
    return jax_aclnn.explain(function, *args).device_bytes / limit


def product_into(dtype):
    return lambda x, y: jnp.matmul(x, y, preferred_element_type=dtype)


def any_bits(shape, dtype, seed=0):
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.1
    return np.frombuffer(random.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


@pytest.mark.parametrize("cann", ["8.5.0", "9.0.0", "9.1.0"])
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("lhs", "rhs"), [(BF16, BF16), ("float16", "float16"), (F32, BF16), ("int8", "int8")]
)
def test_a_float32_result_is_never_rounded(lhs, rhs, batch, cann):
    x, y = array((*batch, 4, 300), lhs), array((*batch, 300, 5), rhs, 1)
    numbers = ((x.ndim - 1,), (len(batch),)), (range(len(batch)),) * 2

    def function(x, y, bias):
        return lax.dot_general(x, y, numbers, preferred_element_type=F32) + bias

    with emulator.configured(cann=cann):
        actual = on_npu(function, x, y, bias := array((5,)))
        [dtype] = jax_aclnn.explain(function, x, y, bias).flops
    assert_same(actual, (x.astype(np.float64) @ y.astype(np.float64) + bias).astype(F32))
    stays_narrow = lhs == rhs != "int8" and (not batch or cann == "9.1.0")
    assert dtype == (x.dtype.name if stays_narrow else "float32")


@pytest.mark.parametrize(
    "function",
    [
        product_into(F32),
        lambda x, y: x.astype(F32) @ y.astype(F32).T.T,
        lambda x, y: jnp.matmul(x.astype(F32), y.astype(F32), precision="highest").astype(BF16),
    ],
)
def test_half_factors_are_not_widened(function):
    assert bytes_over_the_limit(function, shaped(512, 1024), shaped(1024, 256)) == 1
    check(function, array((4, 30), BF16), array((30, 5), BF16, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.astype(F32) @ y.astype("float16").astype(F32),
        lambda x, y: (x.astype(F32) * (1 + 2**-9)) @ y.astype(F32),
        lambda x, y: (z := product_into(F32)(x, y), z.astype(BF16))[0] - z.astype(BF16),
        lambda x, y: product_into(F32)(x, y).astype("float16"),
    ],
)
def test_near_misses_of_narrow_products_keep_their_digits(function):
    check(function, array((4, 30), BF16), array((30, 5), BF16, 1))


@pytest.mark.parametrize(
    ("algorithm", "factors", "rounded"),
    [("BF16_BF16_F32", "bfloat16", BF16), ("F16_F16_F32", "float16", "float16")]
    + [(name, "float32", F32) for name in ("F32_F32_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6")],
)
def test_a_dot_algorithm(algorithm, factors, rounded):
    x, y = array((4, 30)), array((30, 5), seed=1)
    function = lambda x, y: jnp.dot(x, y, precision=algorithm)  # noqa: E731
    expected = x.astype(rounded).astype(np.float64) @ y.astype(rounded).astype(np.float64)
    assert_same(on_npu(function, x, y), expected.astype(F32))
    assert list(jax_aclnn.explain(function, x, y).flops) == [factors]


@pytest.mark.parametrize(("cann", "ratio"), [("9.0.0", 3), ("9.1.0", 1)])
def test_a_large_vocabulary_is_not_repacked_for_each_token(cann, ratio):
    with emulator.configured(cann=cann):
        actual = bytes_over_the_limit(lambda x, w: x @ w, shaped(8, 4096), shaped(4096, 128256))
        check(lambda x, w, b: x @ w + b, *(array(s, BF16) for s in [(2, 3), (3, 65536), (65536,)]))
    assert actual == pytest.approx(ratio, 0.02)


@pytest.mark.parametrize("total", [lambda x: x.sum(0), lambda x: lax.reduce_sum(x, (0,))])
def test_a_sum_of_bfloat16_reads_it_once_and_loses_nothing(total):
    assert bytes_over_the_limit(total, shaped(4096, 768)) == 1
    assert (on_npu(total, np.ones((1024, 3), BF16)) == 1024).all()


@pytest.mark.parametrize("most", [0, 2**20], ids=["by digits", "stored"])
@pytest.mark.parametrize(
    ("lhs", "rhs", "out"),
    [
        (name,) * 3
        for name in ("bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")
    ]
    + [("int8", "int8", "int32"), ("uint8", "int8", "int32"), ("uint16", "int16", "int32")]
    + [("int8", "int8", "int64"), ("int32", "uint8", "int64"), ("bool", "int8", "int32")],
)
def test_integer_products_are_exact(lhs, rhs, out, most, monkeypatch):
    monkeypatch.setattr(integer_dot, "MOST_PRODUCTS", most)
    x, y = any_bits((2, 9, 11), lhs), any_bits((2, 10, 11), rhs, 1)
    with jax.enable_x64(True):
        actual = on_npu(lambda x, y: x.astype(out) @ y.mT.astype(out), x, y)
    assert_same(actual, x.astype(out) @ y.mT.astype(out))


@pytest.mark.parametrize("length", [LONGEST_ROW, LONGEST_ROW + 1, 2**17 + 1])
@pytest.mark.parametrize("out", ["int32", "int64"])
def test_long_integer_products(length, out):
    x = np.full((2, length), -128, np.int8)
    with jax.enable_x64(True):
        for a, b in [(x, x.T), (x.T, x[:, :2])]:
            assert_same(on_npu(product_into(out), a, b), a.astype(out) @ b.astype(out))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_the_launches_of_integers_do_not_grow_with_their_size(dtype):
    def counts(n):
        matrix, images = shaped(n, n, dtype=dtype), shaped(n // 16, 64, 56, 56, dtype=dtype)
        weight = shaped(64, 64, 3, 3, dtype=dtype)
        convolution = lambda x, w: lax.conv(x, w, (1, 1), "SAME")  # noqa: E731
        cases = [(jnp.matmul, matrix, matrix), (convolution, images, weight)]
        return [len(jax_aclnn.explain(*case).launches) for case in cases[: 2 - (dtype == "bool")]]

    assert counts(2048) == counts(8192) and counts(2048)[0] < 40


def test_an_int8_convolution_with_a_wide_result():
    def function(x, w):
        return lax.conv(x, w, (2, 1), "SAME", preferred_element_type=jnp.int32)

    args = any_bits((2, 3, 9, 8), "int8"), any_bits((4, 3, 3, 3), "int8", 1)
    check(function, *args)
    assert list(jax_aclnn.explain(function, *args).flops) == ["int8"]


def test_the_bytes_of_quantised_layers():
    weights = shaped(4096, 14336, dtype="int8")
    assert (
        bytes_over_the_limit(product_into("int32"), shaped(512, 4096, dtype="int8"), weights) < 1.01
    )
    for layer in list(WEIGHT_ONLY.values())[:2]:
        assert bytes_over_the_limit(layer, shaped(8, 4096), weights, shaped(14336)) < 1.05


def in_groups(x, w, scale, size):
    scales = scale * jnp.arange(1, 1 + len(w) // size, dtype=x.dtype)[:, None, None]
    return x @ (w.reshape(-1, size, w.shape[1]).astype(x.dtype) * scales).reshape(w.shape)


WEIGHT_ONLY = {
    "scaled after": lambda x, w, scale: x @ w.astype(x.dtype) * scale,
    "scaled before": lambda x, w, scale: x @ (w.astype(x.dtype) * scale),
    "promoted": lambda x, w, scale: x @ w,
    "one scale": lambda x, w, scale: x @ (scale[0] * w),
    "on the left": lambda x, w, scale: (w * scale).T @ x.T,
    "with heads": lambda x, w, scale: jnp.einsum(
        "btd,dnh->btnh", x.reshape(3, -1, len(w)), (w * scale).reshape(len(w), 2, -1)
    ),
    "a part": lambda x, w, scale: x[::2, :40] @ w[:40, 1:].astype(x.dtype),
    "in groups": lambda x, w, scale: in_groups(x, w, scale, 32),
}
MISSED = {
    "same for each 32": lambda x, w, scale: in_groups(x, w, scale, 16),
    "half precision": lambda x, w, scale: x.astype(F32) @ (w * scale.astype(F32)),
    "batch": lambda x, w, scale: x.reshape(2, 3, -1) @ jnp.stack([w, w]).astype(x.dtype),
}


def checked_layer(layer, dtype, is_transposed=False, columns=32):
    x, scale = array((6, 64), dtype), (array((columns,), seed=2) / 64).astype(dtype)
    w = any_bits((64, columns), "int8")
    function = (lambda x, w, scale: layer(x, w.T, scale)) if is_transposed else layer
    args = x, w.T.copy() if is_transposed else w, scale
    expected = on_cpu(function, x.astype(F32), args[1], scale.astype(F32))
    tolerance = 2 * float(jnp.finfo(dtype).eps) * abs(expected).max()
    np.testing.assert_allclose(np.float32(on_npu(function, *args)), expected, atol=tolerance)
    return jax_aclnn.explain(function, *args)


@pytest.mark.parametrize(("dtype", "is_transposed"), [(BF16, False), ("float16", True)])
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_int8_weights_are_read_as_they_are(name, dtype, is_transposed):
    report = checked_layer(WEIGHT_ONLY[name], dtype, is_transposed)
    products = [launch.kernel for launch in report.launches if launch.flops]
    assert products == ["aclnnWeightQuantBatchMatmulV2"] and report.missed == []


@pytest.mark.parametrize("is_transposed", [False, True])
def test_int8_weights_with_more_columns_than_the_kernel_takes(is_transposed):
    assert not checked_layer(WEIGHT_ONLY["scaled before"], BF16, is_transposed, 2**16 + 1).missed


@pytest.mark.parametrize("rows", [1, 8, 64, 65])
@pytest.mark.parametrize(
    "name", ["scaled after", "scaled before", "on the left", "in groups of 64"]
)
def test_int8_weights_keep_the_digits_beside_an_outlier(name, rows):
    layer = WEIGHT_ONLY.get(name, lambda x, w, scale: in_groups(x, w, scale, 64))
    x, w = np.full((rows, 128), 2**-7, BF16), np.ones((128, 64), np.int8)
    x[:, 0], w[0, 1:] = 1e4, 0
    scale = np.full(64, 0.5, BF16)
    assert_same(on_npu(layer, x, w, scale), on_cpu(layer, x, w, scale), roundings=1)
    x[:, 0] = np.inf
    assert_same(on_npu(layer, x, w, scale), on_cpu(layer, x, w, scale))


@pytest.mark.parametrize("reason", MISSED)
def test_int8_weights_that_must_be_widened_say_why(reason):
    [missed] = checked_layer(MISSED[reason], BF16).missed
    assert reason in missed.reason


@pytest.mark.parametrize("size", [128, 6, 5])
def test_writing_an_int8_cache(size):
    def update(cache, new, position, positions):
        cache = lax.dynamic_update_slice_in_dim(cache, new, position, 1)
        return cache.at[jnp.arange(2), positions].set(new[:, 0])

    cache, new = any_bits((2, 8, 3, size), "int8"), any_bits((2, 1, 3, size), "int8", 1)
    args = cache, new, np.int32(5), np.int32([7, 2])
    check(update, *args)
    is_slow = any(launch.on_ai_cpu for launch in jax_aclnn.explain(update, *args).launches)
    assert is_slow == (size == 5)


THIN = {
    "...k,k->...k": [(2, 5, 24), (24,)],
    "k,btk->ktb": [(24,), (2, 5, 24)],
    "ab,cd->dacb": [(3, 2), (4, 5)],
    "ik,kj->ij": [(6, 1), (1, 7)],
    "bk,bk->b": [(6, 24), (6, 24)],
    "btk,kbt->k": [(2, 5, 24), (24, 2, 5)],
}
NEARLY_THIN = {
    "ik,kj->ij": [(6, 2), (2, 7)],
    "bk,k->b": [(6, 24), (24,)],
    "bik,bk->bi": [(6, 2, 24), (6, 24)],
    "k,k->": [(24,), (24,)],
}


@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32)])
@pytest.mark.parametrize(("pattern", "shapes"), [*THIN.items(), *NEARLY_THIN.items()])
def test_a_product_without_a_matrix_is_plain_arithmetic(pattern, shapes, dtypes):
    def product(x, y):
        return jnp.einsum(pattern, x, y, preferred_element_type=dtypes[1])

    # Their products need more digits than bfloat16 has, and their sums are exact in float32.
    x, y = (array(shape, F32, seed) * 16.5 for seed, shape in enumerate(shapes))
    x, y = x.astype(dtypes[0]), y.astype(dtypes[0])
    expected = np.einsum(pattern, np.float64(x), np.float64(y)).astype(dtypes[1])
    assert_same(on_npu(product, x, y), np.asarray(expected))
    assert bool(jax_aclnn.explain(product, x, y).flops) == (THIN.get(pattern) != shapes)


def test_a_norms_scale_as_an_einsum_joins_the_norm():
    def norm(x, scale):
        wide = x.astype(F32)
        normed = (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(BF16)
        return jnp.einsum("...k,k->...k", normed, scale)

    assert bytes_over_the_limit(norm, shaped(1, 4096, 4096), shaped(4096)) < 1.01


@pytest.mark.usefixtures("aclnn_only")
def test_without_generated_kernels_the_matrix_unit_sums_paired_rows():
    rows = shaped(4096, 512)
    assert jax_aclnn.explain(lambda x, y: jnp.einsum("bk,bk->b", x, y), rows, rows).flops
