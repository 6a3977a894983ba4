"""Derivatives of any order in any mix of modes, inside any control flow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax import lax
from jax.test_util import check_grads
from table import SAMPLES, assert_close, kinds_of_primitive, long, representatives

import jax_aclnn
from jax_aclnn._core.samples import Draw
from jax_aclnn.testing import emulator


def as_scalar_function(sample, shape=(2, 2)):
    """Ours and the reference as functions of one vector that holds every float argument."""
    args = sample.arrays(Draw(shape, seed=3))
    leaves, tree = jax.tree.flatten(args)
    floats = {i: x for i, x in enumerate(leaves) if table.is_float(x)}
    ends = np.cumsum([x.size for x in floats.values()])

    def scalar(function):
        def of_vector(vector):
            parts = {
                i: vector[end - x.size : end].reshape(x.shape)
                for (i, x), end in zip(floats.items(), ends, strict=True)
            }
            result = function(*tree.unflatten(parts.get(i, x) for i, x in enumerate(leaves)))
            return table.weighted_sum(result)

        return of_vector

    point = np.concatenate([x.ravel() for x in floats.values()])
    return scalar(table.function_of(sample)), scalar(table.reference_of(sample)), point


def differences(function, point, *directions, step=2e-3):
    """The mixed directional derivative, by central differences in float64."""
    if not directions:
        return function(point)
    shift = step * np.float64(directions[0])
    ahead, behind = (differences(function, point + s, *directions[1:]) for s in (shift, -shift))
    return (ahead - behind) / (2 * step)


def forward_along(function, direction):
    return lambda x: jax.jvp(function, [x], [direction])[1]


def reverse_along(function, direction):
    return lambda x: jax.grad(function)(x) @ direction


def directions_like(point, count):
    return np.random.default_rng(0).uniform(-1, 1, (count, point.size)).astype(np.float32)


ONE_EACH = {sample.operator: sample for sample in SAMPLES}.values()


@pytest.mark.parametrize("sample", [s if s in ONE_EACH else long(s) for s in SAMPLES], ids=str)
def test_second_derivatives(sample):
    function, reference, point = as_scalar_function(sample)
    u, v = directions_like(point, 2)
    actual = jax.jit(forward_along(reverse_along(function, u), v))(point)
    assert_close(actual, differences(reference, point, u, v), 1e-3, 1e-4)


@pytest.mark.long
@representatives
def test_every_mix_of_modes(sample, backend):
    function, reference, point = as_scalar_function(sample)
    u, v, w = directions_like(point, 3)

    @jax.jit
    def derivatives(x):
        _, linear = jax.linearize(function, x)
        first = [linear(u), jax.linear_transpose(linear, x)(1.0)[0] @ u]
        first += [jacobian(function)(x) @ u for jacobian in (jax.jacfwd, jax.jacrev)]
        second = [u @ jax.hessian(function)(x) @ v, reverse_along(forward_along(function, u), v)(x)]
        third = reverse_along(forward_along(reverse_along(function, u), v), w)(x)
        return first, second, [third]

    for order, values in enumerate(derivatives(point), 1):
        expected = differences(reference, point, *(u, v, w)[:order])
        assert_close(values, [expected] * len(values), 1e-3, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["mse_loss()", "nll_loss2d(weight, ignore_index=1)", "mish()"])
def test_check_grads(name, backend):
    function, _, point = as_scalar_function(table.BY_NAME[name])
    check_grads(jax.jit(function), (point,), order=2, modes=("fwd", "rev"), eps=1e-2)


@kinds_of_primitive
def test_control_flow(sample, backend):
    function, reference, point = as_scalar_function(sample)
    (u,) = directions_like(point, 1)

    def scanned(x):
        def step(total, is_on):
            return total + lax.cond(is_on, jax.checkpoint(function), lambda x: 0.0, x), None

        return lax.scan(step, 0.0, np.array([True, False, True]))[0]

    def looped(x):
        return lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + function(x)), (0, 0.0)
        )[1]

    slopes = jax.jit(lambda x: [reverse_along(scanned, u)(x), forward_along(looped, u)(x)])(point)
    assert_close(slopes, [2 * differences(reference, point, u)] * 2, 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("softshrink(lambd=1.25)", "lambd"),
        long("hardshrink(lambd=1.25)", "lambd"),
        ("softplus(beta=2.5, threshold=6.0)", "beta"),
        ("leaky_relu(negative_slope=0.3)", "negative_slope"),
        ("smooth_l1_loss(reduction=none, beta=2.5)", "beta"),
        ("elu(alpha=0.3)", "alpha"),
        ("huber_loss(reduction=none, delta=2.5)", "delta"),
        ("binary_cross_entropy_with_logits(weight, reduction=none, pos_weight=2.5)", "pos_weight"),
        ("cross_entropy(weight, ignore_index=1, label_smoothing=0.25)", "label_smoothing"),
        ("foreach_add(alpha=0.3)", "alpha"),
        long("foreach_sub(alpha=0.3)", "alpha"),
        long("foreach_add(other=0.3)", "other"),
        long("foreach_sub(other=0.3)", "other"),
        long("foreach_mul(other=0.3)", "other"),
        ("foreach_div(other=0.3)", "other"),
        ("foreach_lerp(weight=0.3)", "weight"),
        ("foreach_addcdiv(value=-0.3)", "value"),
    ],
)
def test_an_option_may_be_traced_mapped_and_differentiated(name, option, backend):
    sample = table.BY_NAME[name]
    args, values = sample.arrays(Draw((3, 2))), np.float32([0.25, 0.875])

    def ours(*args):
        return table.function_of(sample)(*args[:-1], **{option: args[-1]})

    def reference(*args):
        options = {**sample.options, option: args[-1]}
        return table.REFERENCES[sample.operator](*table.widened(args[:-1]), **options)

    def both(value):
        return table.value_and_gradients(ours, (*args, value))

    traced, mapped = jax.jit(lambda v: (both(v[1]), jax.vmap(both)(v)))(values)
    for value, actual in [(values[1], traced), (values[0], jax.tree.map(lambda y: y[0], mapped))]:
        gradients = table.numerical_gradients(reference, (*args, value))
        assert_close(actual, (reference(*args, np.float64(value)), gradients))


def test_an_unused_output_puts_no_nan_into_a_gradient(backend):
    def first_only(members):
        return jax_aclnn.foreach_acos(members)[0]

    gradients = jax.grad(first_only)([0.0, 1.0, 2.0])
    assert gradients == [-1, 0, 0]

    def first_sum(alpha):
        return jax_aclnn.foreach_add([1.0, 1.0], [2.0, np.inf], alpha)[0]

    assert jax.grad(first_sum)(1.0) == 2


def test_linear_foreach_operators_transpose(backend):
    def linear(xs):
        mixed = jax_aclnn.foreach_lerp(
            jax_aclnn.foreach_mul(xs, 8), jax_aclnn.foreach_neg(xs), 0.25
        )
        return jax_aclnn.foreach_sub(mixed, jax_aclnn.foreach_div(xs, [np.float32([1, 2])]), 2)

    ones = [np.ones(2, np.float32)]
    assert_close(jax.linear_transpose(linear, ones)(ones), ([np.array([3.75, 4.75])],))
    with pytest.raises(NotImplementedError, match="not linear in tensors"):
        jax.linear_transpose(lambda xs: jax_aclnn.foreach_mul(xs, xs), ones)(ones)


def test_the_total_weight_alone_has_its_own_gradient(backend):
    def total(x, weight):
        labels = np.int32([[[0, 0, 1]]])
        return jax_aclnn.nll_loss2d(x, labels, weight, return_total_weight=True)[1]

    x = np.full((1, 2, 1, 3), np.nan, np.float32)
    assert_close(jax.grad(total, (0, 1))(x, np.ones(2)), (np.zeros_like(x), np.float32([2, 1])))


def test_an_unused_kernel_call_is_dropped(on_emulator):
    x = jnp.arange(3.0)
    jax.block_until_ready(jax.jit(jax.grad(jax_aclnn.mse_loss, (0, 1)))(x, x))
    jax.block_until_ready(jax.jit(lambda x: (jax_aclnn.log_sigmoid(x), x + 1)[1])(x))
    assert [launch.kernel for launch in emulator.launches()] == ["aclnnMseLossBackward"]


def test_derivatives_keep_the_backend_of_their_forward_pass(on_emulator):
    _, pullback = jax.vjp(jax_aclnn.log_sigmoid, jnp.zeros(3))
    with jax_aclnn.backend("xla"):
        assert_close(pullback(jnp.ones(3))[0], np.full(3, 0.5))
    assert emulator.launches()[-1].kernel == "aclnnLogSigmoidBackward"
