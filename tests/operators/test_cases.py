"""Small inputs on which other libraries go wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from table import assert_close

import jax_aclnn as ja

pytestmark = pytest.mark.usefixtures("backend")

# What docs/sharp-edges.md allows a kernel in a vanishing tail.
TAIL_ERRORS = {"xla": 0, "emulator": 2e-7}


def f32(*values):
    return np.array(values, np.float32)


def check(actual, expected, rtol=1e-6, atol=0):
    assert_close(actual, np.array(expected), rtol, atol)


def slopes(function, x, order=1):
    for _ in range(order):
        function = jax.grad(function)
    return jax.jit(jax.vmap(function))(x)


def pixels(*rows):
    return f32(*rows).T.reshape(1, -1, 1, len(rows))


def labels(*values, dtype=np.int32):
    return np.array(values, dtype).reshape(1, 1, -1)


X = pixels([-1, -2], [-3, -4])


class TestExamples:
    def test_mse(self):
        x, ones = f32([0, 1], [2, 3]), np.ones((2, 2), np.float32)
        check(ja.mse_loss_out(x, ones), [1, 2])
        check(ja.mse_loss(x, ones), 1.5)

    def test_nll_loss2d(self):
        x = (0.1 + np.arange(12, dtype=np.float32)).reshape(1, 2, 3, 2)
        losses = ja.nll_loss2d(x, np.int32([[[1, 0], [1, 1], [2, 1]]]), f32(1.1, 1.2), "none")
        check(losses.ravel(), [-7.32, -1.21, -9.72, -10.92, nan, -13.32])

    def test_log_sigmoid(self):
        x = np.arange(1, 9, dtype=np.float32)
        check(ja.log_sigmoid(x), [-math.log1p(math.exp(-n)) for n in range(1, 9)])

    def test_hardshrink(self):
        x = f32(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
        check(ja.hardshrink(x, 0.5), [0, 0, 0, 0, 0, 0.6, 0.7, 0.8])

    def test_foreach_acos(self):
        first, second = ja.foreach_acos(
            [f32([0.1, 0.2, 0.3], [0.4, 0.5, 0.6]), f32([0.7, 0.8, 0.9])]
        )
        check(first, np.arccos([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]]))
        check(second, [[0.7953988, 0.6435011, 0.4510268]])


class TestNllLoss2d:
    def test_the_float16_total_weight_does_not_overflow(self):
        x, target = np.full((1, 2, 256, 256), -0.5, np.float16), np.zeros((1, 256, 256), np.int32)
        (loss, total), gradient = jax.value_and_grad(
            lambda x: ja.nll_loss2d(x, target, return_total_weight=True), has_aux=True
        )(x)
        assert (loss, total, total.dtype) == (0.5, 65536, np.float32)
        assert np.all(gradient[0, 0] == -(2.0**-16)) and np.all(gradient[0, 1] == 0)

    def test_the_mean_divides_by_the_weights_and_they_have_a_gradient(self):
        loss, gradient = jax.value_and_grad(ja.nll_loss2d, 2)(X, labels(0, 1), f32(1, 3))
        check(loss, 3.25)
        check(gradient, [-0.5625, 0.1875])

    def test_every_label_ignored(self):
        target = labels(-100, -100)
        check(ja.nll_loss2d(X, target), nan)
        check(ja.nll_loss2d(X, target, reduction="sum"), 0)
        for jacobian in (jax.grad, jax.jacfwd):
            by_x, by_weight = jacobian(ja.nll_loss2d, (0, 2))(X, target, f32(1, 3))
            check(by_x, np.zeros_like(X))
            check(by_weight, [0, 0])

    def test_an_ignored_pixel_may_hold_anything(self):
        x = pixels([-1, -2], [nan, -inf])
        loss, (by_x, by_weight) = jax.value_and_grad(ja.nll_loss2d, (0, 2))(
            x, labels(0, -100), f32(1, 1)
        )
        check(loss, 1)
        check(by_x, pixels([-1, 0], [0, 0]))
        check(by_weight, [0, 0])

    def test_another_class_may_be_impossible(self):
        x = pixels([-inf, 0])
        check(ja.nll_loss2d(x, labels(1)), 0)
        for jacobian in (jax.grad, jax.jacfwd):
            check(jacobian(ja.nll_loss2d)(x, labels(1)), pixels([0, -1]))

    @pytest.mark.parametrize("bad", [-1, 2, 2**31 - 1, -(2**31)])
    def test_a_label_out_of_range_gives_nan_at_its_pixel(self, bad):
        check(ja.nll_loss2d(X, labels(0, bad)), nan)
        check(ja.nll_loss2d(X, labels(0, bad), reduction="none"), [[[1, nan]]])
        gradient = jax.grad(ja.nll_loss2d)(X, labels(0, bad), None, "sum")
        check(gradient, pixels([-1, 0], [nan, nan]))

    @pytest.mark.parametrize(
        ("dtype", "label", "ignore_index", "expected"),
        [
            (np.uint8, 255, 255, 1),
            (np.uint8, 156, -100, nan),
            (np.int8, -1, 255, nan),
            (np.int16, -100, -100, 1),
            (np.uint32, 2**32 - 100, -100, nan),
        ],
    )
    def test_narrow_and_unsigned_labels_never_wrap(self, dtype, label, ignore_index, expected):
        check(ja.nll_loss2d(X, labels(0, label, dtype=dtype), ignore_index=ignore_index), expected)

    def test_int64_labels_never_wrap(self):
        with jax.enable_x64():
            check(ja.nll_loss2d(X, labels(0, 2**32 + 1, dtype=np.int64)), nan)
            check(ja.nll_loss2d(X, labels(0, 2**40, dtype=np.int64), ignore_index=2**40), 1)

    def test_numpy_int64_labels_never_wrap_with_x64_off(self):
        check(ja.nll_loss2d(X, labels(0, 2**32 + 1, dtype=np.int64)), nan)
        check(
            ja.nll_loss2d(X, labels(-100, 2**40, dtype=np.int64), None, "none", 2**40), [[[nan, 0]]]
        )

    def test_sizes_past_32_bits_trace_and_lower(self):
        x = jax.ShapeDtypeStruct((65537, 32768, 1, 1), jnp.float32)
        target = jax.ShapeDtypeStruct((65537, 1, 1), jnp.int32)
        assert jax.eval_shape(jax.grad(ja.nll_loss2d), x, target).shape == x.shape
        assert "65537x32768" in jax.jit(jax.grad(ja.nll_loss2d)).lower(x, target).as_text()

    @pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
    def test_the_total_weight_is_valid_for_every_reduction(self, reduction):
        _, total = ja.nll_loss2d(X, labels(1, 1), f32(1, 3), reduction, return_total_weight=True)
        check(total, 6)

    def test_no_classes(self):
        x = np.zeros((1, 0, 1, 2), np.float32)
        check(ja.nll_loss2d(x, labels(-100, 0), reduction="none"), [[[0, nan]]])


class TestMseLoss:
    def test_float16_is_squared_in_float32(self):
        x = np.float16([300, 0, 0, 0])
        check(ja.mse_loss(x, 0), 22496)
        check(ja.mse_loss_out(x, 0), 22496)

    def test_a_column_against_a_row_warns_each_time(self):
        for _ in range(2):
            with pytest.warns(UserWarning, match=r"\(3, 1\).*\(3,\).*\(3, 3\)") as caught:
                check(ja.mse_loss(f32([1], [2], [3]), f32(1, 2, 3)), 4 / 3)
            assert caught[0].filename == __file__

    def test_a_scalar_target(self):
        check(ja.mse_loss(f32(1, 2, 3), 0), 14 / 3)

    def test_an_integer_target(self):
        loss, slope = jax.jvp(
            lambda x: ja.mse_loss(x, np.int32([1, 0])), [f32(0.5, 1.5)], [f32(1, 0)]
        )
        check(loss, 1.25)
        check(slope, -0.5)

    def test_empty(self):
        check(ja.mse_loss(f32(), f32()), nan)
        check(ja.mse_loss(f32(), f32(), "sum"), 0)
        check(ja.mse_loss_out(np.zeros((0, 3), np.float32), 0.0), [nan] * 3)
        check(ja.mse_loss_out(np.zeros((0, 3), np.float32), 0.0, "sum"), [0] * 3)

    def test_hessian(self):
        check(jax.hessian(ja.mse_loss)(f32(1, 2), 0.0), np.eye(2))

    def test_the_mean_gradient_of_a_broadcast_x(self):
        check(jax.grad(ja.mse_loss)(f32(1), f32(0, 0, 0, 4)), [0])
        check(jax.grad(ja.mse_loss)(f32(2), f32(0, 0, 0, 4)), [2])


class TestLogSigmoid:
    def test_tails(self):
        x = f32(-1e38, -300, 20, inf, -inf, nan)
        check(ja.log_sigmoid(x), [-1e38, -300, -2.0611537e-9, 0, -inf, nan])
        check(slopes(ja.log_sigmoid, x), [1, 1, 2.0611537e-9, 0, 1, nan])

    def test_derivatives_at_zero_and_in_both_tails(self):
        x = f32(0, 20, -20)
        check(slopes(ja.log_sigmoid, x)[0], 0.5)
        check(slopes(ja.log_sigmoid, x, 2), [-0.25, -2.0611537e-9, -2.0611537e-9])
        check(slopes(ja.log_sigmoid, x, 3), [0, 2.0611537e-9, -2.0611537e-9])


class TestHardshrink:
    def test_special_values_and_the_boundary(self):
        x = f32(nan, inf, -inf, 0.25, 0.5, -0.5)
        check(ja.hardshrink(x), [nan, inf, -inf, 0, 0, 0])
        check(slopes(ja.hardshrink, x), [1, 1, 1, 0, 0, 0])

    @pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
    @pytest.mark.parametrize("lambd", [0.1, 0.3])
    def test_lambd_is_rounded_to_the_dtype(self, dtype, lambd):
        x = jnp.array([lambd], dtype)
        check(jax.jit(ja.hardshrink)(x, lambd), [0])
        check(jax.jit(lambda x: ja.hardshrink(x, lambd))(x), [0])
        check(slopes(lambda x: ja.hardshrink(x, lambd), x), [0])

    def test_a_negative_lambd_counts_as_zero(self):
        check(slopes(lambda x: ja.hardshrink(x, -1.0), f32(0, 0.5)), [0, 1])

    def test_a_cotangent_in_the_dead_zone_is_dropped(self):
        check(jax.vjp(ja.hardshrink, f32(0.1, 0.1, 2))[1](f32(inf, nan, inf))[0], [0, 0, inf])


class TestForeach:
    def test_acos_at_the_ends(self):
        x = f32(1, -1, 1.0000001)
        check(ja.foreach_acos([x])[0], [0, math.pi, nan])
        check(slopes(lambda x: ja.foreach_acos([x])[0], x), [-inf, -inf, nan])

    def test_empty_lists_and_members(self):
        assert ja.foreach_acos([]) == []
        expected = [f32(0), f32(), np.float32(math.pi / 2)]
        assert_close(ja.foreach_acos([f32(1), f32(), np.float32(0)]), expected)

    def test_each_member_keeps_its_dtype_and_place(self):
        tree = {"a": jnp.float16(0.5), "b": (jnp.float32(0.5), None, [jnp.bfloat16(0.5)])}
        result = ja.foreach_acos(tree)
        assert jax.tree.map(jnp.result_type, result) == jax.tree.map(jnp.result_type, tree)
        assert result == jax.tree.map(lambda x: np.array(math.pi / 3, x.dtype), tree)

    def test_300_members(self):
        members = list(np.linspace(-1, 1, 600, dtype=np.float32).reshape(300, 2))
        assert_close(ja.foreach_acos(members), [np.arccos(np.float64(x)) for x in members])

    def test_a_learning_rate_is_not_rounded_to_float16(self):
        (x,) = ja.foreach_add([np.float16([0])], [np.float16([1000])], alpha=1e-8)
        check(x, np.float16([1e-5]))

    def test_scalar_partners_broadcast(self):
        result = ja.foreach_mul([f32(1, 2), np.float16([3, 4])], [2, 0.5])
        assert_close(result, [f32(2, 4), f32(1.5, 2)])
        assert result[1].dtype == np.float16

    def test_a_scalar_partner_is_not_rounded_to_float16(self):
        (quotient,) = ja.foreach_div([np.float16([1024])], [np.float32(65536)])
        assert (quotient.dtype, quotient.tolist()) == (np.float16, [2**-6])

    def test_lerp_hits_both_ends(self):
        start, end = [f32(1e8, 0.1)], [f32(0.1, 1e8)]
        assert_close(ja.foreach_lerp(start, end, 0), start, 0, 0)
        assert_close(ja.foreach_lerp(start, end, 1), end, 0, 0)

    @pytest.mark.parametrize("order", [0, 0.5, 1, 2, 3, inf, -inf, -1])
    def test_norms_with_zeros(self, order):
        def norms(x):
            return jnp.stack(ja.foreach_norm([x, 0 * x], order))

        x = f32(3, 0, -4)
        with np.errstate(divide="ignore"):
            check(norms(x), [np.linalg.norm(np.float64(x), order), 0])
        assert np.isfinite(jax.grad(lambda x: norms(x).sum())(x)).all()

    def test_small_arguments_keep_their_precision(self):
        check(ja.foreach_expm1([f32(1e-10)])[0], [1e-10])
        check(ja.foreach_log1p([f32(1e-10)])[0], [1e-10])


class TestOtherLosses:
    @pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["static", "traced"])
    def test_smooth_l1_with_beta_zero(self, wrap):
        def losses(x, beta):
            return ja.smooth_l1_loss(x, 0, "none", beta)

        x = f32(0, 2, -2)
        check(wrap(losses)(x, 0), [0, 2, 2])
        check(jax.grad(lambda x: wrap(losses)(x, 0).sum())(x), [0, 1, -1])

    def test_smooth_l1_in_float16(self):
        check(ja.smooth_l1_loss(np.float16([500]), 0, beta=1000), 125)

    def test_smooth_l1_with_a_tiny_beta(self):
        check(jax.grad(ja.smooth_l1_loss)(f32(5e-8), 0, "sum", 1e-7), [0.5], rtol=2e-6)

    def test_huber_in_float16(self):
        x = np.full(1000, 100, np.float16)  # the smooth L1 losses would sum to infinity
        check(ja.huber_loss(x, 0, "sum", 2.0**-10), np.float16(97.656))

    def test_l1_at_the_kink(self):
        check(jax.grad(ja.l1_loss)(f32(1, 2, 0, nan), 1.0, "sum"), [0, 1, -1, nan])

    @pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["static", "traced"])
    def test_cross_entropy_with_a_masked_class(self, wrap):
        def loss(x):
            return wrap(lambda s: ja.cross_entropy(x, np.int32(0), label_smoothing=s))(0.0)

        x = f32(1, -inf, 1)
        check(loss(x), math.log(2))
        check(jax.grad(loss)(x), [-0.5, 0, 0.5])
        check(jax.jit(jax.jacfwd(loss))(x), [-0.5, 0, 0.5])
        check(jax.jit(jax.hessian(loss))(x), [[0.25, 0, -0.25], [0, 0, 0], [-0.25, 0, 0.25]])

    def test_cross_entropy_ignores_rows_of_nan(self):
        loss, gradient = jax.value_and_grad(ja.cross_entropy)(
            f32([0, 0], [nan, -inf]), np.int32([0, -100])
        )
        check(loss, math.log(2))
        check(gradient, [[-0.5, 0.5], [0, 0]])

    def test_binary_cross_entropy_with_infinite_logits(self, backend):
        x, target = f32(inf, -inf, inf, 30), np.int32([1, 0, 0, 1])
        loss = ja.binary_cross_entropy_with_logits
        tail = {"atol": TAIL_ERRORS[backend]}
        check(loss(x, target, reduction="none"), [0, 0, inf, 9.357623e-14], **tail)
        check(jax.grad(loss)(x, target, None, "sum"), [0, 0, 1, -9.357623e-14], **tail)
        check(loss(x, target, f32(1, 1, 0, 0)), 0)

    @pytest.mark.parametrize(("target", "is_log"), [(f32(1, 0), False), (f32(0, -inf), True)])
    def test_kl_div_where_neither_side_has_mass(self, target, is_log):
        loss, (by_x, by_target) = jax.value_and_grad(ja.kl_div, (0, 1))(
            f32(-1, -inf), target, "sum", is_log
        )
        check(loss, 1)
        check(by_x, [-1, 0])
        check(by_target, [2, 0])


class TestOtherActivations:
    @pytest.mark.parametrize("name", ["silu", "mish", "gelu", "hardswish", "softplus"])
    def test_the_limits_are_those_of_relu(self, name):
        function, x = getattr(ja, name), f32(-inf, -3e38, 3e38, inf, nan)
        check(function(x), [0, 0, 3e38, inf, nan])
        check(slopes(function, x), [0, 0, 1, 1, nan])
        check(slopes(function, x[:4], 2), [0, 0, 0, 0])

    def test_the_tails_keep_their_precision(self, backend):
        tail = {"atol": TAIL_ERRORS[backend]}
        check(slopes(ja.sigmoid, f32(-30, 30)), [9.357623e-14] * 2, **tail)
        check(ja.gelu(f32(-10)), [-7.619853e-23], rtol=1e-5, **tail)
        check(ja.softplus(f32(-30, 100), threshold=inf), [9.357623e-14, 100], **tail)
