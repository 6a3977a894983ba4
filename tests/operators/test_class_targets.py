"""Class losses as JAX's users hold their data: classes last, and probabilities for targets."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from table import REFERENCES, assert_close, value_and_gradients

import jax_aclnn as ja
from jax_aclnn._core.samples import Draw

X, LABELS = Draw((2, 5)).labelled(3)
WEIGHT = np.float32([0.5, 1, 2])
PROBABILITIES = np.float32(REFERENCES["softmax"](np.float64(X[::-1]), 1))


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("function", [ja.nll_loss, ja.cross_entropy])
def test_the_classes_may_be_on_any_axis(function, axis, backend):
    def moved(x):
        return jax.vmap(lambda x: function(jnp.moveaxis(x, 1, axis), LABELS, WEIGHT, axis=axis))(x)

    def plain(x):
        return jax.vmap(lambda x: function(x, LABELS, WEIGHT))(x)

    run, batch = jax.jit(value_and_gradients, static_argnums=0), (np.stack([X, -X]),)
    assert_close(run(moved, batch), run(plain, batch))


def test_classes_last_need_no_transpose():
    gradient = jax.jit(jax.grad(lambda x: ja.cross_entropy(x, LABELS, axis=-1)))
    lowered = gradient.trace(np.moveaxis(X, 1, -1)).lower(lowering_platforms=("npu",))
    assert "stablehlo.transpose" not in lowered.as_text()


def test_it_warns_when_the_labels_fit_both_readings():
    x, labels = Draw((2, 3)).labelled(3)
    with pytest.warns(UserWarning, match="axis=1 or axis=-1") as caught:
        assert ja.cross_entropy(x, labels) == ja.cross_entropy(x, labels, axis=1)
    assert [warning.filename for warning in caught] == [__file__]
    expected = optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()
    assert_close(ja.cross_entropy(x, labels, axis=-1), expected)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_probabilities_with_weights_and_smoothing(reduction, backend):
    def ours(x, target):
        return ja.cross_entropy(x, target, WEIGHT, reduction, label_smoothing=0.25)

    def plain(x, target):
        losses = -((0.75 * target + 0.25 / 3) * WEIGHT[:, None] * jax.nn.log_softmax(x, 1)).sum(1)
        return losses if reduction == "none" else getattr(losses, reduction)()

    run = jax.jit(value_and_gradients, static_argnums=0)
    assert_close(run(ours, (X, PROBABILITIES)), run(plain, (X, PROBABILITIES)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_masked_class_of_probability_0_costs_nothing(dtype, backend):
    x = np.array([[1, 1, -np.inf], [-np.inf] * 3], dtype)
    target = np.array([[1, 0, 0], [0, 0, 0]], dtype)
    loss, gradient = jax.value_and_grad(ja.cross_entropy)(x, target, reduction="sum")
    assert loss.dtype == dtype
    assert_close((loss, gradient), (np.log(2), np.array([[-0.5, 0.5, 0], [0, 0, 0]])), 2**-8)
    assert ja.cross_entropy(x[0], target[0, ::-1]) == np.inf


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (LABELS, {"axis": 3}, "axis is 3"),
        (LABELS, {"axis": 0}, r"classes on axis 0, so it must be \(3, 5\)"),
        (PROBABILITIES, {"axis": -4}, "axis is -4"),
        (PROBABILITIES, {"ignore_index": 0}, "no label to ignore"),
        (PROBABILITIES, {"weight": WEIGHT[:2]}, "one weight for each class"),
        (PROBABILITIES, {"label_smoothing": 2}, "from 0 to 1"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(ja.AclnnError, match=message):
        ja.cross_entropy(X, target, **options)
