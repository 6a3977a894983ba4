"""The emulator's rotary position embedding and its gradient: values, refusals and traps."""

import jax.numpy as jnp
import numpy as np
import pytest
from calling import Out, f16, fails_with, run, unwritten
from numpy.testing import assert_allclose, assert_array_equal

NULL, INVALID, FAULT, TILING = 161001, 161002, 507015, 561002


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(jnp.dtype(dtype))


def like(x):
    return Out(x.shape, x.dtype.name)


def forward(x, cos, sin, mode=0):
    return run("RotaryPositionEmbedding", x, cos, sin, mode, like(x))


def backward(dy, cos, sin, mode=0, x=None):
    return run("RotaryPositionEmbeddingGrad", dy, cos, sin, x, mode, like(dy), like(cos), like(sin))


def turned(x, mode):
    if mode == 1:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


@pytest.mark.parametrize(
    "mode, table",
    [(mode, table) for mode in (0, 1) for table in [(1, 3, 1), (1, 1, 4), (2, 1, 1)]]
    + [(0, (2, 3, 1)), (0, (2, 1, 4)), (0, (2, 3, 4)), (2, (1, 3, 1)), (3, (1, 3, 1))],
)
def test_values(mode, table):
    x, dy = normal(2, 3, 4, 16), normal(2, 3, 4, 16, seed=1)
    cos, sin = normal(*table, 16, seed=2), normal(*table, 16, seed=3)
    assert_array_equal(forward(x, cos, sin, mode), x * cos + turned(x, mode) * sin)
    dx, dcos, dsin = backward(dy, cos, sin, mode, x)
    axes = tuple(axis for axis, length in enumerate(table) if length == 1)
    assert_array_equal(dx, dy * cos - turned(dy * sin, mode))
    assert_allclose(dcos, (dy * x).sum(axes, keepdims=True), atol=1e-5)
    assert_allclose(dsin, (dy * turned(x, mode)).sum(axes, keepdims=True), atol=1e-5)


def test_half_precision_is_computed_in_float32():
    x = f16(300, 300).reshape(1, 1, 1, 2)
    assert_array_equal(forward(x, x, x).ravel(), [0, np.inf])


def test_without_x_the_other_gradients_are_required_but_unwritten():
    dy = normal(1, 2, 1, 4)
    assert [unwritten(result) for result in backward(dy, dy, dy)] == [False, True, True]
    with fails_with(NULL):
        run("RotaryPositionEmbeddingGrad", dy, dy, dy, None, 0, like(dy), None, None)


@pytest.mark.parametrize("kernel", [forward, backward])
@pytest.mark.parametrize(
    "mode, x, cos",
    [
        (0, (2, 3, 4), (1, 3, 4)),
        (0, (2, 3, 4, 5), (1, 3, 1, 5)),
        (0, (2, 3, 4, 6), (1, 3, 1, 3)),
        (0, (1, 1, 1, 896), (1, 1, 1, 896)),
        (0, (2, 3, 4, 2), (1, 3, 4, 2)),
        (0, (2, 3, 4, 2), (1, 1, 1, 2)),
        (0, (1000, 2, 2, 2), (1, 2, 1, 2)),
        (0, (2, 2, 1000, 2), (1, 2, 1, 2)),
        (1, (2, 3, 4, 2), (2, 3, 1, 2)),
        (1, (25, 2, 40, 2), (1, 2, 1, 2)),
        (4, (1, 1, 1, 2), (1, 1, 1, 2)),
    ],
)
def test_refused_shapes(kernel, mode, x, cos):
    with fails_with(TILING):
        kernel(normal(*x), normal(*cos), normal(*cos), mode)


@pytest.mark.parametrize("kernel", [forward, backward])
def test_dtypes_must_agree(kernel):
    cos = normal(1, 1, 1, 2)
    with fails_with(INVALID):
        kernel(normal(1, 1, 1, 2, dtype="bfloat16"), cos, cos)


@pytest.mark.parametrize("x", [(3, 6, 2, 16), (2, 2, 336, 2)])
def test_only_the_forward_kernel_declines_a_short_bnsd(x):
    x, cos = normal(*x), normal(1, 1, *x[2:])
    backward(x, cos, cos)
    with fails_with(TILING):
        forward(x, cos, cos)


@pytest.mark.parametrize(
    "x, cos", [((2, 3, 2, 2), (2, 1, 2, 2)), ((33, 2, 32, 2), (1, 2, 1, 2)), ((0, 2, 1, 2),) * 2]
)
def test_limits_of_the_gradient_alone(x, cos):
    x, cos = normal(*x), normal(*cos)
    assert forward(x, cos, cos).shape == x.shape
    with fails_with(TILING):
        backward(x, cos, cos, x=x)


def test_the_gradients_stride_wraps():
    dy, cos = np.zeros((1, 2, 632, 832), np.float32), normal(1, 2, 1, 832)
    with fails_with(FAULT):
        backward(dy, cos, cos)
