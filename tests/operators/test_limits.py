"""Options at their limits, and empty arrays under `shard_map`: one answer on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax import P
from numpy import inf, nan
from table import SAMPLES, assert_close

import jax_aclnn as ja
from jax_aclnn._core.samples import Draw

X = np.float32([-inf, -2, 0, 0.25, 3, inf])

WITH_OPTION = {
    "hardshrink": ja.hardshrink,
    "softshrink": ja.softshrink,
    "leaky_relu": ja.leaky_relu,
    "elu": ja.elu,
    "softplus beta": ja.softplus,
    "softplus threshold": lambda x, value: ja.softplus(x, threshold=value),
    "smooth_l1_loss": lambda x, value: ja.smooth_l1_loss(x, 0.0, "none", value),
    "huber_loss": lambda x, value: ja.huber_loss(x, 0.0, "none", value),
    "cross_entropy": lambda x, value: ja.cross_entropy(x, 1, label_smoothing=value),
}
REFUSED = [
    *((name, nan) for name in WITH_OPTION),
    *(("softplus beta", value) for value in (0.0, 1e-60, inf, -inf)),
    *(("smooth_l1_loss", value) for value in (inf, 1e60)),
    *(("elu", value) for value in (inf, -inf, 1e60)),
    *(("huber_loss", value) for value in (0.0, -1.0, 1e-60, inf, 1e60)),
]
ALLOWED = [
    *((name, value) for name in ("hardshrink", "softshrink") for value in (0.0, 3e38, inf)),
    *(("leaky_relu", value) for value in (0.0, -3e38, inf)),
    *(("softplus threshold", value) for value in (-inf, inf)),
    *(("softplus beta", value) for value in (-1.0, 1e-30, 1e30)),
    *(("smooth_l1_loss", value) for value in (0.0, 1e-30, 1e30)),
    *(("elu", value) for value in (0.0, -1.0, 1e-30, 3e38, -3e38)),
    *(("huber_loss", value) for value in (2e-38, 1e-30, 1e-7, 1e30, 3e38)),
    *(("cross_entropy", value) for value in (0.0, 1.0)),
]


def with_gradient(function):
    def both(x, value):
        y, pullback = jax.vjp(lambda x: function(x, value), x)
        return y, pullback(jnp.ones_like(y))[0]

    return both


@pytest.mark.parametrize(("name", "value"), REFUSED)
def test_an_option_with_no_answer_is_refused_or_if_traced_gives_nan(name, value, backend):
    with pytest.raises(ja.AclnnError, match="but must be"):
        WITH_OPTION[name](X, value)
    with np.errstate(over="ignore"):
        traced = np.float32(value)
    assert np.isnan(jax.jit(WITH_OPTION[name])(X[1:-1], traced)).all()


@functools.cache
def traced_and_mapped(name):
    """One program for all the values of an option."""
    both = with_gradient(WITH_OPTION[name])

    def program(x, value):
        mapped = jax.vmap(both, (None, 0))(x, value[None])
        return both(x, value), jax.tree.map(lambda y: y[0], mapped)

    return jax.jit(program)


@pytest.mark.parametrize(("name", "value"), ALLOWED)
def test_backends_agree_however_an_extreme_option_arrives(name, value, on_emulator):
    x, both = X[1:-1] if name == "cross_entropy" else X, with_gradient(WITH_OPTION[name])

    def static_traced_and_mapped(x, traced):
        return jax.jit(both, static_argnums=1)(x, value), *traced_and_mapped(name)(x, traced)

    with ja.backend("xla"):
        expected, *others = static_traced_and_mapped(x, np.float32(value))
    for actual in (*others, *static_traced_and_mapped(x, np.float32(value))):
        assert_close(actual, expected, atol=1e-30 if abs(value) != 1 else 1e-6)


def test_an_explicit_default_is_the_default(backend):
    x, labels, weight = np.float32([[1, 2, 3]]), np.int32([0]), np.float32([1, inf, 1])
    expected = table.REFERENCES["cross_entropy"](np.float64(x), labels)
    loss = with_gradient(
        lambda x, share: ja.cross_entropy(x, labels, weight, label_smoothing=share)
    )
    for actual in (loss(x, 0.0), jax.jit(loss)(x, 0.0)):
        assert_close(actual[0], expected)
        assert np.isfinite(actual[1]).all()
    assert_close(ja.cross_entropy(x, labels, weight, label_smoothing=0.0), expected)


@pytest.mark.parametrize(
    "samples",
    [
        [table.BY_NAME[name] for name in table.ONE_OF_EACH_PRIMITIVE],
        table.long(list({sample.operator: sample for sample in SAMPLES}.values())),
    ],
    ids=["some", "all"],
)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_gradient_of_an_empty_array_inside_shard_map(kind, samples, backend):
    calls = [sample.arrays(Draw((0, 2))) for sample in samples]
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    specs = jax.tree.map(lambda x: P("rows") if x.shape[0] == 0 else P(), calls)

    def gradients(calls):
        return [
            jax.grad(lambda x, s=s, rest=rest: table.weighted_sum(table.function_of(s)(x, *rest)))(
                x
            )
            for s, (x, *rest) in zip(samples, calls, strict=True)
        ]

    sharded = jax.shard_map(
        gradients, mesh=mesh, in_specs=(specs,), out_specs=[s[0] for s in specs]
    )
    placed = jax.tree.map(lambda x, s: jax.device_put(x, jax.NamedSharding(mesh, s)), calls, specs)
    assert_close(jax.jit(sharded)(placed), [jax.tree.map(np.zeros_like, a[0]) for a in calls])


@pytest.mark.skipif(
    jax.__version_info__ < (0, 9), reason="JAX itself fails there, even for jnp.sin"
)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_same_without_jit(kind, backend):
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    gradient = jax.grad(lambda x: ja.silu(x).sum())
    x = jax.device_put(np.zeros((0, 3), np.float32), jax.NamedSharding(mesh, P("rows")))
    assert jax.shard_map(gradient, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))(x).shape == (
        0,
        3,
    )
