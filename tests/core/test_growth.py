"""New option values compile nothing, and a long list is traced by shape, not by member."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from table import assert_close

import jax_aclnn as ja

X, LABELS = np.float32([[-2, 0.25, 3]]), np.int32([1])
LEAKY_RELU = ja.Kernel("aclnnLeakyRelu", "aclTensor* x, aclScalar* slope, out aclTensor* y")
RMS_NORM = ja.Kernel(
    "aclnnRmsNorm",
    "aclTensor* x, aclTensor* gamma, double epsilon, out aclTensor* y, out aclTensor* rstd",
)
defined = ja.define("defined", LEAKY_RELU, lambda x, slope: jnp.where(x > 0, x, slope * x))

FUNCTIONS = {
    "leaky_relu": ja.leaky_relu,
    "hardshrink": ja.hardshrink,
    "softplus": ja.softplus,
    "smooth_l1_loss": lambda x, value: ja.smooth_l1_loss(x, 0.0, beta=value),
    "cross_entropy": lambda x, value: ja.cross_entropy(x, LABELS, label_smoothing=value),
    "foreach_add": lambda x, value: ja.foreach_add(x, x, value),
    "define": defined,
}


@contextlib.contextmanager
def no_compilation(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_a_compilation_would_be_noticed(caplog):
    with pytest.raises(AssertionError), no_compilation(caplog):
        jax.jit(lambda x: x + 1)(X)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_new_option_value_compiles_nothing_without_jit(function, backend, caplog):
    def value_and_derivatives(value):
        def total(x):
            return function(x, value).sum()

        return function(X, value), jax.grad(total)(X), jax.jvp(jax.grad(total), [X], [X])[1]

    value_and_derivatives(0.125)
    with no_compilation(caplog):
        actual = value_and_derivatives(0.375)
    assert_close(actual, jax.jit(lambda: value_and_derivatives(0.375))())


def test_a_c_double_compiles_nothing_on_the_jnp_lowering(caplog):
    shift = ja.define("shift", RMS_NORM, lambda x, gamma, epsilon: (x + epsilon, gamma))
    shift(X, X, 0.5)
    with no_compilation(caplog):
        y, _ = shift(X, X, 0.25)
    assert_close(y, X + 0.25)


def test_a_reference_may_branch_on_a_number(backend):
    def reference(x, slope):
        return jnp.maximum(x, slope * x) if slope < 1 else jnp.minimum(x, slope * x)

    branching = ja.define("branching", LEAKY_RELU, reference)
    for slope in (0.5, 2.0):
        assert_close(branching(X, slope), np.where(X > 0, X, slope * X))


def test_the_gradient_of_a_long_list_is_lowered_once_for_each_shape():
    def lowered(count):
        loss = jax.grad(lambda p: sum(ja.foreach_norm(ja.foreach_mul(p, p))))
        text = jax.jit(loss).lower([np.ones(1 + i % 2, np.float32) for i in range(count)]).as_text()
        return text.count("stablehlo.multiply")

    assert lowered(40) == lowered(4) > 0
