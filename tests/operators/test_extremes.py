"""Results that fit float32, or are exact, although a careless formula would lose them."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy import float32 as f32, inf, nan
from scipy import special
from table import TOLERANCES, assert_close, long

import jax_aclnn as ja

pytestmark = pytest.mark.optimised

LOWEST = float(np.finfo(f32).min)
# On both sides of the size from which the jnp lowering takes other forms.
repeated = pytest.mark.parametrize("copies", [1, 2**15])


@pytest.fixture
def on_xla():
    with ja.backend("xla"):
        yield


def test_the_gradient_of_a_scalar_is_summed_in_float32(backend):
    x = jnp.array([256, 1, -256], jnp.bfloat16)
    for scale in (lambda s: ja.foreach_mul([x], [s]), lambda s: ja.foreach_mul([x], s)):
        assert jax.grad(lambda s, f=scale: f(s)[0].astype(f32).sum())(jnp.bfloat16(1)) == 1


@pytest.mark.parametrize("size", [3, long(4096), 2**16])
@pytest.mark.parametrize("order", [inf, -inf, 1, 2, 3])
def test_a_norm_keeps_a_nan(order, size, backend):
    x = np.ones(size, f32)
    x[size // 2] = nan
    assert np.isnan(ja.foreach_norm([x], order)[0])


@pytest.mark.parametrize("shape", [(2, 4096), (2**14, 3), (16, 4096)])
@pytest.mark.parametrize("bad", [nan, inf])
def test_a_row_with_a_nan_or_an_infinity_is_all_nan(bad, shape, backend):
    x = np.ones(shape, f32)
    x[1, 1] = bad
    for y in (ja.softmax(x), ja.log_softmax(x)):
        np.testing.assert_array_equal(np.isnan(y).mean(1), np.arange(len(x)) == 1)


@pytest.mark.usefixtures("on_xla")
class TestOverflowAndUnderflow:
    @repeated
    @pytest.mark.parametrize(
        ("pair", "order"),
        [((3e-20, 4e-20), 2), ((3e30, -4e30), 2), long((100, 200), 20), ((1e-20, 3e-20), -3)],
    )
    def test_norm(self, pair, order, copies):
        x = np.tile(f32(pair), copies)
        sizes = np.abs(np.float64(x))
        norm = np.sum(sizes**order) ** (1 / order)
        actual = jax.value_and_grad(lambda x: ja.foreach_norm([x], order)[0])(x)
        assert_close(actual, (norm, np.sign(x) * (sizes / norm) ** (order - 1)), 2e-5, 0)

    def test_the_gradient_of_a_norm_that_overflows(self):
        gradient = jax.grad(lambda x: ja.foreach_norm([x])[0])(f32([3e38, 3e38]))
        assert_close(gradient, np.full(2, 0.5**0.5))

    def test_only_some_examples_need_scaling(self):
        norms = jax.vmap(ja.foreach_norm)([f32([[3, 4], [3e-30, 4e-30], [0, 0], [3e30, 4e30]])])
        assert_close(norms, [np.array([5, 5e-30, 0, 5e30])], atol=0)

    @pytest.mark.parametrize("size", [1e-20, 1e20])
    def test_the_gradient_of_a_divisor(self, size):
        x, zero = f32([size]), f32([0])
        for divide, factor in [
            (lambda y: ja.foreach_div([x], [y]), 1),
            (lambda y: ja.foreach_div([x], y[0]), 1),
            (lambda y: ja.foreach_addcdiv([zero], [x], [y], 0.5), 0.5),
        ]:
            gradient = jax.grad(lambda y, f=divide: f(y)[0].sum())(x)
            assert_close(gradient, np.array([-factor / size]), atol=0)

    @pytest.mark.parametrize(
        ("function", "arguments", "expected"),
        [
            (ja.foreach_addcmul, (0, 1e20, 1e20, 1e-3), 1e37),
            (ja.foreach_addcmul, (0, 1e-20, 1e-20, 1e10), 1e-30),
            (ja.foreach_addcmul, (0, 1e30, 1e-30, 1e20), 1e20),
            (ja.foreach_addcmul, (2, 1e30, 0, 1e20), 2),
            (ja.foreach_addcdiv, (0, 1e20, 1e-20, 1e-3), 1e37),
            (ja.foreach_addcdiv, (0, 1e-20, 1e20, 1e10), 1e-30),
            (ja.foreach_addcdiv, (0, 1e30, 1e30, 1e20), 1e20),
            (ja.foreach_lerp, (-3e38, 3e38, 0.25), -1.5e38),
        ],
    )
    def test_three_operands(self, function, arguments, expected):
        *members, scalar = arguments
        result = function(*([f32([member])] for member in members), scalar)
        assert_close(result, [np.array([expected])], atol=0)

    def test_the_slope_of_a_reciprocal(self):
        gradient = jax.grad(lambda x: ja.foreach_reciprocal([x])[0])(f32(1e-19))
        assert_close(gradient, np.array(-1e38))

    @repeated
    def test_means_of_huge_losses(self, copies):
        x, labels = np.tile(f32([3e19, 0, 0, 0]), copies), np.zeros(4 * copies, np.int32)
        assert_close(ja.mse_loss(x, 0.0), np.array(2.25e38))
        huge = np.full(4 * copies, 3e38, f32)
        for loss in (ja.l1_loss, ja.smooth_l1_loss, ja.binary_cross_entropy_with_logits):
            assert_close(loss(huge, 0.0), np.array(3e38), 1e-4)
        masked = np.stack([-huge, 0 * huge], 1)
        for loss in (ja.nll_loss, ja.cross_entropy):
            assert_close(loss(masked, labels), np.array(3e38), 1e-4)

    def test_means_whose_weighted_losses_leave_the_range(self):
        masked, labels = f32([[1, 1, LOWEST, LOWEST]]), np.int32([0])
        loss = ja.cross_entropy(masked, labels, np.full(4, 4, f32), label_smoothing=0.1)
        assert_close(loss, np.array(-0.05 * LOWEST))
        weights, x = f32([[1e-20, 1], [1, 1], [0, 1]]), f32([[-1e-20, -2]])
        losses = jax.vmap(ja.nll_loss, (None, None, 0))(x, labels, weights)
        assert_close(losses, np.array([1e-20, 1e-20, nan]), atol=0)

    def test_softplus_where_the_product_overflows(self):
        assert ja.softplus(f32(1e30), 1e30, inf) == f32(1e30)

    @repeated
    def test_a_mean_of_huber_losses_of_which_one_overflows(self, copies):
        for first, delta, mean in [(1e38, 10, 2.5e38), (4e19, 1e30, 2e38), (inf, 1e-35, inf)]:
            x = np.tile(f32([first, 0, 0, 0]), copies)
            assert_close(ja.huber_loss(x, 0.0, delta=delta), np.array(mean), 1e-4)


@pytest.mark.parametrize(
    ("function", "x", "value", "slope"),
    [
        (lambda x, beta: ja.smooth_l1_loss(x, 0.0, "sum", beta), 1e38, 2.5e37, 0.5),
        (lambda x, beta: ja.softplus(x, beta).sum(), 5e-38, 5.0000227e-38, 0.9999546),
    ],
)
def test_a_beta_whose_reciprocal_underflows(function, x, value, slope, backend):
    both, x = jax.value_and_grad(function), f32([x, 0])
    eager, static = both(x, 2e38), jax.jit(lambda x: both(x, 2e38))(x)
    for y, gradient in (eager, static, jax.jit(both)(x, 2e38)):
        assert_close((y, gradient[0]), (np.array(value), np.array(slope)), atol=0)


def in_float32(values):
    """As XLA would store them: with no subnormal numbers."""
    with np.errstate(over="ignore"):
        return np.where(abs(values) < np.finfo(f32).tiny, 0, values).astype(f32)


BASES = f32([0, 1e-30, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 3e38, inf, nan])
HUGE_EXPONENTS = f32([2**31 - 2**7, 2**31, 2**31 + 2**8, 1e10, 3e38, inf])


@pytest.mark.parametrize("dtype", [f32, long(jnp.bfloat16), long(np.float16)])
def test_powers_with_huge_exponents_in_every_form(dtype, backend):
    def every_form(x, y):
        def of_scalars(function, scalars):
            return [jax.lax.map(function, scalars), jax.vmap(function)(scalars)]

        grid_x, grid_y = jnp.meshgrid(x.astype(dtype), y.astype(dtype))
        return (
            ja.foreach_pow([grid_x], [grid_y]),
            of_scalars(lambda exponent: ja.foreach_pow([grid_x[0]], exponent)[0], y),
            of_scalars(lambda base: ja.foreach_pow(base, [grid_y[:, 0]])[0], x),
        )

    x, y = np.concatenate([BASES, -BASES]), np.concatenate([HUGE_EXPONENTS, -HUGE_EXPONENTS])
    lists, scalar_exponents, scalar_bases = jax.jit(every_form)(x, y)
    with np.errstate(all="ignore"):
        member_x, member_y = (np.float64(v.astype(dtype)) for v in (x, y))
        assert_close(lists, [in_float32(member_x ** member_y[:, None])], 0, 0)
        assert_close(scalar_exponents, [in_float32(member_x ** y[:, None])] * 2, 0, 0)
        assert_close(scalar_bases, [in_float32(x[:, None] ** member_y)] * 2, 0, 0)


def test_a_huge_python_number_as_an_exponent(backend):
    for exponent in (2**40, 1e30):
        assert_close(ja.foreach_pow([f32([-2, -1, 0.5])], exponent), [f32([inf, 1, 0])])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_negative_base_keeps_the_parity_of_a_huge_exponent(sign, backend):
    exponents = sign * np.array([2**24 - 1, 2**24, 2**24 + 2, 2**31, 2**40])
    x, y = (grid.astype(f32) for grid in np.meshgrid([-2, -1, -0.5, 1], exponents))
    power, pull_back = jax.vjp(lambda x: ja.foreach_pow([x], [y])[0], x)
    with np.errstate(over="ignore"):
        expected = np.float64(x) ** y, y * np.float64(x) ** (np.float64(y) - 1)
    assert_close((power, *pull_back(np.ones_like(x))), expected, atol=0)


@pytest.mark.parametrize(
    ("dtype", "alpha"), [long(f32, 4.0), long(f32, -1e30), (f32, 3e38), (jnp.bfloat16, -1e30)]
)
def test_the_gradient_of_elu_where_alpha_times_the_cotangent_overflows(dtype, alpha, backend):
    grids = np.meshgrid([-inf, -300, -150, -100, -80, -10, 0, 1, nan], [1e-30, 1, 1e30, 3e38])
    x, g = (grid.astype(dtype) for grid in grids)

    def gradient(alpha):
        return jax.vjp(lambda x: ja.elu(x, alpha), x)[1](g)[0]

    @jax.jit
    def static_traced_and_mapped(traced):
        return [gradient(alpha), gradient(traced), jax.vmap(gradient)(traced[None])[0]]

    slopes = in_float32(np.where(grids[0] > 0, 1, alpha * np.exp(grids[0])))
    expected = in_float32(np.float64(slopes) * np.float64(g))
    tolerance = TOLERANCES[jnp.dtype(dtype).name]
    assert_close(static_traced_and_mapped(f32(alpha)), [expected] * 3, tolerance, 0)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: ja.swiglu(jnp.stack([x, 1e20]))[0], -1e5, 0),
        (lambda x: ja.swiglu(jnp.stack([x, 1e9]))[0], -10, -4.0856e5),
        (lambda x: ja.binary_cross_entropy_with_logits(x, 0.0, 1e10), -10, 4.5398e5),
        (lambda x: ja.binary_cross_entropy_with_logits(x, 0.0, 1e10), -300, 0),
        (lambda target: ja.kl_div(0.0, target), 1e10, 24.026),
        (lambda target: ja.kl_div(-1e10, target, log_target=True), -300, 0),
    ],
)
def test_a_huge_cotangent_meets_the_whole_slope_at_once(function, x, slope, backend):
    gradient = jax.jit(lambda x, g: jax.vjp(function, x)[1](g)[0])(f32(x), f32(1e30))
    assert_close(gradient, np.array(1e30 * slope), 1e-4, 0)


def test_smoothing_with_classes_masked_by_the_lowest_float(backend):
    loss = ja.cross_entropy(f32([1, 1, LOWEST, LOWEST]), 0, label_smoothing=0.1)
    assert_close(loss, np.array(-0.05 * LOWEST))


@pytest.mark.parametrize("divisor", [41.0, 1e38])
def test_division_is_not_by_a_reciprocal(divisor, backend):
    x = np.full(100, divisor, f32)
    for quotients in (
        ja.foreach_div([x], divisor),
        ja.foreach_div([x], [f32(divisor)]),
        jax.jit(lambda x: ja.foreach_div([x], divisor))(x),
        jax.jit(lambda: ja.foreach_div([jnp.full(100, divisor)], divisor))(),
        jax.jit(lambda y: ja.foreach_div([jnp.full(100, divisor)], y))(divisor),
        jax.jit(lambda x: ja.foreach_addcdiv([0 * x], [x], [jnp.full_like(x, divisor)]))(x),
    ):
        np.testing.assert_array_equal(quotients, np.ones((1, 100)))


@pytest.mark.usefixtures("on_xla")
class TestExactResults:
    def test_a_mean_of_ones(self):
        assert ja.mse_loss(np.ones(41, f32), 0.0) == 1
        assert ja.nll_loss(-np.ones((41, 2), f32), np.zeros(41, np.int32)) == 1

    @pytest.mark.parametrize(
        ("function", "base", "powers"),
        [
            (ja.foreach_log2, 2.0, np.arange(-126, 128)),
            (ja.foreach_log10, 10.0, np.arange(-37, 39)),
        ],
    )
    def test_logarithms_of_powers(self, function, base, powers):
        np.testing.assert_array_equal(function([f32(base**powers)])[0], powers)
        limits = function([f32([0, -0.0, -1, inf, -inf, nan])])[0]
        np.testing.assert_array_equal(limits, [-inf, -inf, nan, inf, nan, nan])


@pytest.mark.usefixtures("on_xla")
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (2**14, 3), (64, 600)])
def test_a_confident_class_cancels_nothing(rows, classes):
    labels, one_hot = np.ones(rows, np.int32), np.tile(np.eye(classes, dtype=f32)[1], (rows, 1))

    @jax.jit
    def program(x):
        losses, of_loss = jax.vjp(lambda x: ja.cross_entropy(x, labels, reduction="none"), x)
        log_p, of_log = jax.vjp(ja.log_softmax, x)
        reverse = of_loss(jnp.ones(rows)), of_log(one_hot), jax.vjp(ja.softmax, x)[1](one_hot)
        forward = [jax.jvp(f, (x,), (one_hot,))[1] for f in (ja.log_softmax, ja.softmax)]
        return [losses[0], *(y[0, 1] for y in jax.tree.leaves((log_p, reverse, forward)))]

    for lead in 3, 9, 15, 40:
        x = np.zeros((rows, classes), f32)
        x[0, 1] = lead
        with mpmath.workdps(50):
            p = 1 / (1 + (classes - 1) * mpmath.exp(-lead))
            loss, rest = float(-mpmath.log(p)), float(1 - p)
        slope = rest * (1 - rest)
        expected = np.array([loss, -loss, -rest, rest, slope, rest, slope])
        assert_close(np.array(program(x)), expected, atol=0)


@pytest.mark.usefixtures("on_xla")
@pytest.mark.parametrize(("rows", "classes"), [(50, 3), (2**14, 3), (64, 600)])
def test_two_derivatives_of_log_softmax_as_a_class_grows_confident(rows, classes):
    x = np.zeros((rows, classes), f32)
    x[:, 0], x[:, 1] = np.linspace(0, 12, rows), -inf
    one_hot = np.tile(np.eye(classes, dtype=f32)[0], (rows, 1))

    def gradient(x):
        return jax.vjp(ja.log_softmax, x)[1](one_hot)[0]

    first, second = jax.jit(lambda x: (gradient(x), jax.vjp(gradient, x)[1](one_hot)[0]))(x)
    p = special.softmax(np.float64(x), 1)
    assert_close(first, one_hot - p, atol=0)
    assert_close(second, -p[:, :1] * (one_hot - p), atol=0)
