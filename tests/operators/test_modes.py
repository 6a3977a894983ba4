"""JAX's debugging and strictness modes."""

import contextlib
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax.experimental import checkify
from table import assert_close, kinds_of_primitive, representatives

import jax_aclnn
from jax_aclnn._core.samples import Draw

pytestmark = pytest.mark.usefixtures("backend")


def pulled_back(function, args):
    """The value and the gradient of `table.weighted_sum`, with no promotion of the test's own."""
    result, pullback = jax.vjp(function, *args)
    seeds = jax.tree.map(lambda y: table.weights_like(y).astype(y.dtype), result)
    gradients = pullback(seeds)
    return result, tuple(gradients[i] for i in table.float_positions(args))


def check(sample, actual, args, tolerance=1e-5):
    reference = table.reference_of(sample)
    more = table.slack(sample, jax_aclnn.get_backend(), jax.tree.leaves(args)[0].dtype.name)
    assert_close(
        actual,
        (reference(*args), table.numerical_gradients(reference, args)),
        tolerance,
        1e-6 + more,
    )


@representatives
def test_x64_with_strict_promotion_and_leak_checks(sample):
    args = sample.arrays(Draw((3, 2), np.float16))
    with contextlib.ExitStack() as modes:
        # Each leak check collects garbage, which would visit all that earlier tests have cached.
        gc.freeze()
        modes.callback(gc.unfreeze)
        modes.enter_context(jax.enable_x64())
        modes.enter_context(jax.numpy_dtype_promotion("strict"))
        modes.enter_context(jax.numpy_rank_promotion("raise"))
        modes.enter_context(jax.check_tracer_leaks())
        modes.enter_context(jax.debug_nans())
        actual = jax.jit(lambda *args: pulled_back(table.function_of(sample), args))(*args)
    assert {y.dtype for y in jax.tree.leaves(actual)} == {np.dtype("float16")}
    check(sample, actual, args, table.TOLERANCES["float16"])


@kinds_of_primitive
def test_disable_jit_with_debug_nans(sample):
    args = sample.arrays(Draw((3, 2)))
    with jax.disable_jit(), jax.debug_nans():
        check(sample, pulled_back(table.function_of(sample), args), args)


def test_debug_nans_sees_no_discarded_branch():
    with jax.debug_nans():
        assert jax.grad(lambda beta: jax_aclnn.smooth_l1_loss(3.0, 0.0, beta=beta))(1.0) == -0.5
        with jax.disable_jit():
            hessian = jax.hessian(jax_aclnn.cross_entropy)(jnp.zeros(2), 0)
    assert_close(hessian, np.array([[0.25, -0.25], [-0.25, 0.25]]))


def test_debug_nans_finds_ours():
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jax_aclnn.foreach_acos([jnp.array(2.0)])


def test_strict_promotion_refuses_mixed_dtypes():
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        jax_aclnn.mse_loss(np.float16([1]), np.float32([1]))


@pytest.mark.parametrize("name", ["nll_loss2d", "cross_entropy"])
def test_checkify_names_a_label_out_of_range(name):
    x, labels = np.zeros((1, 3, 1, 2), np.float32), np.int32([[[0, -100]]])
    loss = jax.value_and_grad(jax.jit(getattr(jax_aclnn, name)))
    checked = jax.jit(checkify.checkify(loss, checkify.index_checks))
    assert checked(x, labels)[0].get() is None
    for bad in (17, -1):
        labels[0, 0, 0] = bad
        assert f"index {bad} is out of bounds" in checked(x, labels)[0].get()


def test_checkify_raises_no_false_alarm():
    def curvature(x, labels):
        def loss(x):
            distance = jax_aclnn.smooth_l1_loss(x, 1.0, "sum", beta=0.0)
            return distance + jax_aclnn.cross_entropy(x, labels, jnp.ones(3), "sum")

        return jax.jvp(jax.grad(loss), [x], [x])[1]

    checked = jax.jit(checkify.checkify(curvature, checkify.all_checks))
    for labels in (np.int32([-100, 1]), np.int32([])):
        assert checked(np.zeros((len(labels), 3), np.float32), labels)[0].get() is None


def test_the_lookup_for_checkify_is_compiled_away():
    losses = jax.jit(lambda x, labels: jax_aclnn.nll_loss(x, labels, reduction="none"))
    compiled = losses.lower(jnp.ones((5, 7)), jnp.arange(5)).compile()
    assert "pred[7]" not in compiled.as_text()


def test_a_second_call_does_not_trace():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(x, rate):
        gradient = jax.grad(lambda x: jax_aclnn.mse_loss(jax_aclnn.hardshrink(x, rate), 0))(x)
        return jax_aclnn.foreach_sub(x, gradient, rate)

    assert_close(step(step(np.float32([4]), 0.25), 0.125), np.float32([1.5]))


@representatives
def test_a_second_eager_call_does_not_trace(sample):
    function, args = table.function_of(sample), jax.device_put(sample.arrays(Draw()))
    expected = function(*args)
    with jax.no_tracing():
        assert_close(function(*args), expected, 0, 0)
