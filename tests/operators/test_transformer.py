"""The fused layers, beyond their samples: JAX's own answers, real shapes, limits and refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from table import REFERENCES, assert_close, value_and_gradients

import jax_aclnn as ja
from jax_aclnn._families import rotary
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
    ],
)
def test_refusals(call, message):
    with pytest.raises(ja.AclnnError, match=message):
        call()
