"""What XLA makes of large arrays on a CPU, where the jnp lowering takes forms of its own."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from table import REFERENCES, assert_close, long

import jax_aclnn

pytestmark = pytest.mark.optimised

SHAPE = (512, 512)


@pytest.fixture(autouse=True)
def on_xla():
    with jax_aclnn.backend("xla"):
        yield


def compiled(function, *args):
    """Never run, so LLVM need not optimise it. XLA's loops and buffers are the same."""
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})


def array(dtype="float32", shape=SHAPE):
    return jax.ShapeDtypeStruct(shape, dtype)


def passes(program):
    """How many operations write an array as large as the input."""
    entry = program.as_text().partition("\nENTRY")[2]
    results = re.findall(r"= \w+\[([\d,]+)\]\S* (?!parameter|bitcast)", entry)
    return sum(math.prod(map(int, shape.split(","))) >= math.prod(SHAPE) for shape in results)


def temporary_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def with_gradient(function):
    def both(x, cotangent):
        value, pullback = jax.vjp(function, x)
        return value, pullback(cotangent)

    return both


def foreach(name):
    return lambda x: getattr(jax_aclnn, f"foreach_{name}")([x])[0]


ELEMENTWISE = {
    **{
        name: getattr(jax_aclnn, name)
        for name in ("log_sigmoid", "hardshrink", "sigmoid", "silu", "gelu", "mish", "softplus")
    },
    "elu": jax_aclnn.elu,
    **{name: foreach(name) for name in ("acos", "erfc", "sinh", "sin")},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_value_and_its_gradient_take_one_pass_each(name, dtype):
    program = compiled(with_gradient(ELEMENTWISE[name]), array(dtype), array(dtype))
    assert (passes(program), temporary_bytes(program)) == (2, 0)


@pytest.mark.parametrize("name", ["log_sigmoid", "acos", "gelu"])
def test_a_formula_stays_in_one_pass_before_a_sum(name):
    assert passes(compiled(lambda x: ELEMENTWISE[name](x).sum(), array())) == 1


PAIRWISE = [
    "mse_loss",
    "mse_loss_out",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy_with_logits",
    "kl_div",
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PAIRWISE)
def test_a_reduced_loss_has_no_temporary_as_large_as_its_input(name, dtype):
    x = array(dtype, (1001, 300))
    program = compiled(getattr(jax_aclnn, name), x, x)
    assert temporary_bytes(program) < x.size * x.dtype.itemsize / 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("classes", [2, 21, 150])
def test_a_class_loss_has_no_temporary_as_large_as_its_input(classes, dtype):
    x = array(dtype, (4, classes, 128, 128))
    program = compiled(
        jax_aclnn.nll_loss2d, x, array("int32", (4, 128, 128)), array(dtype, (classes,))
    )
    assert temporary_bytes(program) < 0.6 * x.size * x.dtype.itemsize


def test_the_gradient_of_nll_is_one_pass_without_a_scatter():
    x, labels = array(shape=(4, 16, 64, 64)), array("int32", (4, 64, 64))
    program = compiled(jax.value_and_grad(jax_aclnn.nll_loss2d), x, labels)
    assert passes(program) == 1
    assert " scatter(" not in program.as_text()


@pytest.mark.parametrize(("size", "shapes"), [(5000, 2), (1, 3)])
def test_a_long_list_is_traced_once_for_each_shape(size, shapes):
    """Small members have one more, that of sixteen which are joined."""
    members = [array(shape=(size + i % 2,)) for i in range(40)]
    text = jax.jit(jax_aclnn.foreach_acos).lower(members).as_text()
    assert text.count("stablehlo.sqrt") == shapes


def uniform(shape, low=-4, high=4, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32)


@pytest.mark.parametrize("shape", [(2**15,), (40_003,), (3, 15, 1301), (7, 7, 7, 7, 7, 7)])
def test_a_sliced_sum_counts_every_element_once(shape):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape) % 7 + 1  # sums are exact
    value, gradient = jax.jit(jax.value_and_grad(lambda x: jax_aclnn.mse_loss(x, 0, "sum")))(x)
    assert value == np.square(x, dtype=np.float64).sum()
    np.testing.assert_array_equal(gradient, 2 * x)


def test_a_sliced_sum_keeps_the_other_axes_apart():
    x = uniform((3, 67, 200))
    expected = np.square(x, dtype=np.float64)
    assert_close(jax.vmap(lambda x: jax_aclnn.mse_loss_out(x, 0.0))(x), expected.mean(1))
    assert_close(jax.vmap(lambda x: jax_aclnn.mse_loss(x, 0.0))(x), expected.mean((1, 2)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_many_short_rows_are_normalised(name):
    x, cotangent = uniform((8000, 5)) + 1000, uniform((8000, 5), seed=1)
    x[0, 0], x[1, 1], x[2, 4] = -np.inf, np.nan, np.nan
    value, (gradient,) = jax.jit(with_gradient(getattr(jax_aclnn, name)))(x, cotangent)
    with np.errstate(all="ignore"):
        p = special.softmax(np.float64(x), 1)
        assert_close(value, p if name == "softmax" else np.log(p))
    scaled = cotangent * p if name == "softmax" else cotangent
    assert_close(gradient, scaled - p * scaled.sum(1, keepdims=True), atol=1e-5)


def class_problem(shape, dtype):
    """Scores with a masked class, and an ignored pixel that holds NaN."""
    x = np.moveaxis(uniform(shape), 1, -1).copy()
    labels = np.random.default_rng(1).integers(shape[1], size=x.shape[:-1], dtype=np.int32)
    rows = x.reshape(-1, shape[1])
    rows[0], rows[1, 0], labels.flat[:2] = np.nan, -np.inf, (-100, 1)
    weight = uniform(shape[1], 0.5, 2)
    return np.moveaxis(x, -1, 1).astype(dtype), labels, weight.astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "rtol"),
    [
        ((4, 2, 96, 96), jnp.float32, 1e-5),
        long((33_001, 2), jnp.bfloat16, 2**-8),
        ((3, 5, 47, 53), jnp.bfloat16, 2**-8),
        ((1000, 40), jnp.float32, 1e-5),
    ],
)
@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_class_losses_of_many_pixels(name, shape, dtype, rtol):
    x, labels, weight = class_problem(shape, dtype)
    loss = jax.jit(jax.value_and_grad(getattr(jax_aclnn, name)))
    value, gradient = loss(x, labels, weight)

    wide, weight64 = np.float64(x), np.float64(weight)
    weights = np.where(labels < 0, 0, weight64[labels.clip(0)])[:, None]
    slopes = -np.moveaxis(np.eye(shape[1])[labels.clip(0)], -1, 1)
    with np.errstate(all="ignore"):
        assert_close(value, REFERENCES[name](wide, labels, weight64), rtol)
        if name == "cross_entropy":
            slopes += np.nan_to_num(special.softmax(wide, 1))
    assert_close(gradient, slopes * weights / weights.sum(), rtol, atol=1e-10)

    labels.flat[-1] = shape[1]
    value, gradient = loss(x, labels, weight)
    is_invalid = np.broadcast_to((labels == shape[1])[:, None], shape)
    assert np.isnan(value)
    np.testing.assert_array_equal(np.isnan(gradient), is_invalid)


def test_second_derivatives_of_many_short_rows_skip_an_ignored_nan():
    x, labels, _ = class_problem((8000, 5), np.float32)
    direction = uniform(x.shape, seed=2)
    gradient = jax.grad(functools.partial(jax_aclnn.cross_entropy, target=labels, reduction="sum"))
    with np.errstate(all="ignore"):
        p = np.nan_to_num(special.softmax(np.float64(x), 1))
    expected = p * (direction - (p * direction).sum(1, keepdims=True))
    assert_close(
        jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,))[1])(x), expected, atol=1e-5
    )
    assert_close(jax.jit(lambda x: jax.vjp(gradient, x)[1](direction)[0])(x), expected, atol=1e-5)
