"""The fused layers, beyond their samples: JAX's own answers, real shapes, limits and refusals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from table import REFERENCES, assert_close, value_and_gradients

import jax_aclnn as ja
from jax_aclnn._families import attention, rotary
from jax_aclnn._numerics.attention import MOST_SCORES
from jax_aclnn.testing import check_operator, emulator


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def inputs(batch=(2,), queries=5, keys=7, heads=4, key_heads=2, size=3):
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [normal(*batch, *shape, size, seed=seed) for seed, shape in enumerate(shapes)]


def compare(ours, theirs, *args):
    run = jax.jit(value_and_gradients, static_argnums=0)
    assert_close(run(ours, args), run(theirs, args), 2e-5, 2e-5)


def kernels():
    return [launch.kernel.removeprefix("aclnn") for launch in emulator.launches()]


@pytest.mark.parametrize(
    ("mask_shape", "is_causal"),
    [(None, True), ((5, 7), False), ((2, 1, 1, 7), True), ((4, 5, 1), False), ((2, 4, 5, 7), True)],
)
def test_attention_is_jaxs_even_for_a_query_that_sees_nothing(mask_shape, is_causal, backend):
    options = {"mask": mask_shape and normal(*mask_shape) > 0.5, "is_causal": is_causal}
    functions = ja.dot_product_attention, jax.nn.dot_product_attention
    compare(*(functools.partial(f, **options) for f in functions), *inputs())


@pytest.mark.parametrize("size", [1, 4, 33, 767])
def test_the_kernels_get_only_float32_heads_that_torch_npu_trusts(size, on_emulator):
    arrays = inputs((1,), 2, 3, size=size)
    compare(ja.dot_product_attention, jax.nn.dot_product_attention, *arrays)
    assert kernels() == ["FlashAttentionScore", "FlashAttentionScoreGrad"]


@pytest.mark.parametrize("queries", [1024, 1025])
def test_long_attention_goes_block_by_block(queries):
    assert MOST_SCORES == 1024**2
    options = {"mask": normal(queries, 1024) < 1, "is_causal": True}
    functions = ja.dot_product_attention, jax.nn.dot_product_attention
    arrays = inputs((), queries, 1024, 2, 1)
    compare(*(functools.partial(f, **options) for f in functions), *arrays)


def test_causal_attention_needs_memory_linear_in_the_length():
    gradient = jax.jit(jax.grad(lambda x: ja.dot_product_attention(x, x, x, is_causal=True).sum()))
    x = jax.ShapeDtypeStruct((1, 16384, 1, 16), jnp.float32)
    assert ja.explain(gradient, x).peak_bytes < 16384**2 / 8
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 16384**2 / 4


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("limit", ["heads", "size"])
def test_attention_past_the_kernels_limits_uses_the_formula(limit, excess, on_emulator):
    most = attention.LIMITS[1 if limit == "heads" else 2]
    arrays = inputs((1,), 2, 2, **{"key_heads": 1, limit: most + excess})
    # Their products add up exactly, so the order of a sum of 769 terms makes no difference.
    arrays = [np.round(x * 8) / 8 for x in arrays]
    assert_close(ja.dot_product_attention(*arrays), REFERENCES["dot_product_attention"](*arrays))
    assert kernels() == ["FlashAttentionScore"] * (1 - excess)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "given", "meant"),
    [
        ((2, 3, 3, 4), (3, 4), (1, 3, 1, 4)),
        ((2, 3, 5, 4), (3, 1, 4), (1, 3, 1, 4)),
        ((3, 3, 3, 4), (3, 3, 4), (3, 3, 1, 4)),
        ((2, 3, 5, 4), (1, 1, 5, 4), (1, 1, 5, 4)),
        ((2, 1, rotary.MOST_SHARING // 2, 2), (1, 2), (1, 1, 1, 2)),
        ((40, 2, 32, 2), (2, 2), (1, 2, 1, 2)),
        ((1, 2, 1200, 2), (2, 2), (1, 2, 1, 2)),
        ((1, 2, 1, rotary.MOST_SIZE), (2, rotary.MOST_SIZE), (1, 2, 1, rotary.MOST_SIZE)),
        ((1, 2, 1, 896), (2, 896), (1, 2, 1, 896)),
    ],
)
def test_rotary_tables_of_each_shape(shape, given, meant, interleaved, on_emulator):
    x, cos, sin = normal(*shape), normal(*given, seed=1), normal(*given, seed=2)
    y, pull_back = jax.vjp(lambda x: ja.rotary_embedding(x, cos, sin, interleaved), x)
    tables = np.float64(cos.reshape(meant)), np.float64(sin.reshape(meant))
    assert_close(y, REFERENCES["rotary_embedding"](x, *tables, interleaved))
    assert_close(np.vdot(*pull_back(y), x), np.vdot(y, y), 1e-4)  # as a transpose must
    assert len(kernels()) == 2 * (shape[-1] <= rotary.MOST_SIZE)


@pytest.mark.parametrize("interleaved", [False, True])
def test_an_angle_for_each_pair_is_a_rotation(interleaved, backend):
    x, angles = normal(1, 3, 2, 4, dtype=jnp.bfloat16), normal(3, 2)
    y = ja.rotary_embedding(x, np.cos(angles), np.sin(angles), interleaved)
    assert y.dtype == x.dtype

    def as_complex(x):
        x = np.float64(x)
        return x[..., ::2] + 1j * x[..., 1::2] if interleaved else x[..., :2] + 1j * x[..., 2:]

    expected = as_complex(x) * np.exp(1j * angles[:, None])
    np.testing.assert_allclose(as_complex(y), expected, 2**-8)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_of_half_precision_rows_with_an_offset_and_float32_weights(name, backend):
    x, weight = (100 + normal(3, 300)).astype(jnp.bfloat16), 1 + normal(300) / 1000
    result, (_, gradient) = value_and_gradients(getattr(ja, name), (x, weight))
    assert (result.dtype, gradient.dtype) == (x.dtype, weight.dtype)
    assert_close(result, REFERENCES[name](np.float64(x), weight), 2**-8, 1e-4)
    slopes = REFERENCES[name](np.float64(x)) * table.weights_like(x)
    assert_close(gradient, slopes.sum(0), atol=1e-4)


def test_layer_norm_with_only_a_bias(on_emulator):
    check_operator(lambda x, bias: ja.layer_norm(x, None, bias), normal(5), normal(5, seed=1))


@pytest.mark.parametrize("half", [16, 17])
def test_swiglu_on_both_sides_of_the_gradients_alignment(half, on_emulator):
    compare(ja.swiglu, lambda x: jax.nn.silu(x[:, :half]) * x[:, half:], normal(3, 2 * half))


def test_a_traced_option_uses_the_formula(on_emulator):
    arrays = inputs()
    y = jax.jit(lambda scale: ja.dot_product_attention(*arrays, scale=scale))(0.5)
    assert_close(y, REFERENCES["dot_product_attention"](*arrays, scale=0.5))
    assert_close(
        jax.jit(ja.rms_norm)(arrays[0], None, 1.0), REFERENCES["rms_norm"](arrays[0], 1, 1)
    )
    assert kernels() == []


X = normal(2, 3, 4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ja.layer_norm(X, X[0, 0]), r"weight has shape \(4, 6\).* must be \(6,\)"),
        (lambda: ja.rms_norm(1.0), "x is a scalar"),
        (lambda: ja.rms_norm(X, eps=np.nan), "eps is nan"),
        (lambda: ja.swiglu(X, 1), "even length"),
        (lambda: ja.swiglu(X, 4), "axis is 4"),
        (lambda: ja.rotary_embedding(X[0], X, X), "batch, length, heads, size"),
        (lambda: ja.rotary_embedding(X, X[0, 0], X[0, 0]), r"must be \(3, 6\)"),
        (lambda: ja.dot_product_attention(X, X[:, :, :3], X[:, :, :3]), "a multiple of the 3"),
        (lambda: ja.dot_product_attention(X, X, X[:, :2]), "must have one shape"),
        (lambda: ja.dot_product_attention(X, X, X, mask=np.ones((3, 3))), "mask != 0"),
        (lambda: ja.dot_product_attention(X, X, X, mask=X > 0), r"broadcast to \(2, 4, 3, 3\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ja.AclnnError, match=message):
        call()
