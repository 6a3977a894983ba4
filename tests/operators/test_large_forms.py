"""The forms that only large arrays take on a CPU: tables, branches, bands and groups.

Each is set against float64, or against the form that a smaller array of the same numbers takes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax.experimental import checkify
from scipy import special
from table import REFERENCES, assert_close, long, value_and_gradients

import jax_aclnn as ja

pytestmark = pytest.mark.optimised

LARGE, HUGE = 2**15, 2**19
BFLOAT16_AND_LONG = [jnp.bfloat16, long(jnp.float16)]


@pytest.fixture(autouse=True)
def on_xla():
    with ja.backend("xla"):
        yield


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def foreach(name):
    return lambda x: getattr(ja, f"foreach_{name}")([x])[0]


@functools.partial(jax.jit, static_argnums=0)
def with_gradient(function, x, cotangent):
    value, pullback = jax.vjp(function, x)
    return value, *pullback(cotangent)


def has(operation, function, *args):
    return f"stablehlo.{operation}" in jax.jit(function).lower(*args).as_text()


def every_number(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


ACTIVATIONS = "log_sigmoid sigmoid softplus elu silu mish gelu"
MEMBERWISE = "acos asin atan cos cosh erf erfc exp expm1 log log10 log1p log2 sin sinh tan tanh"
TABULATED = {name: getattr(ja, name) for name in ACTIVATIONS.split()} | {
    f"foreach_{name}": foreach(name) for name in [*MEMBERWISE.split(), "sigmoid"]
}
QUICK = "log_sigmoid", "sigmoid", "foreach_acos"


@pytest.mark.parametrize("dtype", BFLOAT16_AND_LONG)
@pytest.mark.parametrize("name", [n if n in QUICK else long(n) for n in TABULATED])
def test_a_table_gives_the_formulas_result_for_every_number(name, dtype):
    x = every_number(dtype)
    g = (1 + normal(x.size) / 4).astype(dtype)
    many = [np.tile(each, HUGE // x.size) for each in (x, g)]
    assert has("gather", TABULATED[name], many[0]) and not has(
        "gather", TABULATED[name], many[0][1:]
    )
    value, gradient = with_gradient(TABULATED[name], x, g)
    looked_up, scaled = (y[-x.size :] for y in with_gradient(TABULATED[name], *many))
    np.testing.assert_array_equal(np.float32(looked_up), np.float32(value))
    # The product with the cotangent may round in float32 once more, or flush to 0 one step sooner.
    limits = jnp.finfo(dtype)
    least = max(float(limits.smallest_subnormal), 2.0**-124)
    np.testing.assert_allclose(np.float32(scaled), np.float32(gradient), float(limits.eps), least)


def test_a_table_under_each_transformation():
    x = normal(4, HUGE, dtype=jnp.bfloat16)
    wide, betas = np.float64(x), np.float32([0.5, 1, 2, 4])

    def expected(beta):
        return np.logaddexp(0, beta * wide) / beta

    close = functools.partial(assert_close, rtol=2**-7)
    close(jax.jit(ja.softplus)(x, 2.0), expected(2))
    close(jax.jit(jax.vmap(ja.softplus))(x, betas), expected(betas[:, None]))
    close(jax.jit(lambda x: jax.jvp(ja.softplus, (x,), (x,))[1])(x), special.expit(wide) * wide)
    slope = jax.grad(lambda x: ja.softplus(x).sum(dtype=jnp.float32))
    curvature = jax.jit(jax.grad(lambda x: slope(x).sum(dtype=jnp.float32)))
    close(curvature(x), special.expit(wide) * special.expit(-wide))
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.P("rows")
    sharded = jax.jit(jax.shard_map(slope, mesh=mesh, in_specs=rows, out_specs=rows))
    close(sharded(x), special.expit(wide))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, long(np.float16)])
@pytest.mark.parametrize("name", ["acos", *map(long, MEMBERWISE.split()[1:])])
def test_small_members_computed_together_get_their_own_results(name, dtype):
    function = getattr(ja, f"foreach_{name}")
    shapes = [(4097,), (), (0, 3), (64, 64), *[(2, 3)] * 15, (5,)]
    members = [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    members[4][0] = np.nan, np.inf, -0.0
    # Sixteen small ones make a group, and neither the large one nor the empty one counts.
    assert has("concatenate", function, members[:18])
    assert not has("concatenate", function, members[:17])
    rtol = 2 * float(jnp.finfo(dtype).eps)
    assert_close(function(members), [function([x])[0] for x in members], rtol, 0)
    stacked = [np.stack([x, -x]) for x in members[4:]]
    assert_close(jax.vmap(function)(stacked), [function([x])[0] for x in stacked], rtol, 0)


def mean_nll(x, labels, weight, ignore_index):
    kept = labels != ignore_index
    index = np.where(kept, labels, 0)
    picked = np.take_along_axis(np.float64(x), index[:, None], 1)[:, 0]
    weights = np.float64(np.ones(x.shape[1]) if weight is None else weight)[index]
    return -(weights * picked)[kept].sum() / weights[kept].sum()


@pytest.mark.parametrize(
    ("shape", "dtype", "label_dtype", "ignore_index", "is_weighted"),
    [
        ((2, 4, 64, 64), np.float32, np.int32, -100, True),
        ((2, 4, 64, 63), np.float32, np.int32, -100, True),  # not yet large
        ((1, 255, 13, 11), jnp.bfloat16, np.uint8, 255, True),
        ((3, 127, 10, 9), np.float16, np.int8, 2, False),
    ],
)
def test_the_mean_of_many_labels(shape, dtype, label_dtype, ignore_index, is_weighted):
    x, classes = -abs(normal(*shape, dtype=dtype)), shape[1]
    labels = np.random.default_rng(0).integers(classes, size=(shape[0], *shape[2:]))
    labels = labels.astype(label_dtype)
    labels[:, 0], x[:, :, 0] = ignore_index, np.nan
    weight = (0.5 + abs(normal(classes))).astype(dtype) if is_weighted else None
    loss = jax.jit(functools.partial(ja.nll_loss2d, weight=weight, ignore_index=ignore_index))
    # A float32 sum of thousands of terms rounds many times, in an order that is XLA's choice.
    rtol = max(2 * float(jnp.finfo(dtype).eps), 4e-6)
    assert_close(loss(x, labels), mean_nll(x, labels, weight, ignore_index), rtol, 0)
    lowest = np.full_like(x, jnp.finfo(dtype).min / 2)  # their sum overflows
    assert_close(loss(lowest, labels), -lowest.flat[0], 2**-7 if dtype != np.float32 else 1e-5)
    assert np.isnan(loss(x, np.full_like(labels, ignore_index)))
    for wrong in np.array([classes, -1, -128]).astype(label_dtype):
        if wrong != ignore_index and not 0 <= wrong < classes:
            labels[-1, -1, -1] = wrong
            assert np.isnan(loss(x, labels))


def test_the_mean_of_many_labels_under_each_transformation():
    x, weight = normal(4 * 2048, 16), 0.5 + abs(normal(16))
    labels = np.random.default_rng(0).integers(16, size=len(x), dtype=np.int32)
    expected = mean_nll(x, labels, weight, -100)
    slopes = -np.eye(16)[labels] * weight / weight[labels].sum(dtype=np.float64)
    checked = checkify.checkify(jax.value_and_grad(ja.nll_loss), checkify.all_checks)
    error, results = jax.jit(checked)(x, labels, weight)
    assert error.get() is None
    assert_close(results, (expected, slopes), 1e-5, 0)
    second = jax.grad(lambda w: jax.jvp(lambda x: ja.nll_loss(x, labels, w), (x,), (x,))[1])
    assert_close(jax.jit(second)(weight), jax.grad(ja.nll_loss, 2)(x, labels, weight))
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    rows = jax.P("rows")
    parts = [
        mean_nll(*part, weight, -100)
        for part in zip(np.split(x, 4), np.split(labels, 4), strict=True)
    ]
    each = jax.shard_map(
        lambda *a: ja.nll_loss(*a, weight)[None], mesh=mesh, in_specs=rows, out_specs=rows
    )
    assert_close(jax.jit(each)(x, labels), np.array(parts))


def test_an_option_is_differentiated_beside_a_table():
    x = normal(HUGE, dtype=jnp.bfloat16)
    expected = np.expm1(np.minimum(np.float64(x), 0))
    total = jax.value_and_grad(lambda alpha: ja.elu(x, alpha).sum(dtype=jnp.float32))
    assert_close(total(2.0)[1], expected.sum(), 1e-4)
    tangent = jax.jit(lambda x: jax.jvp(lambda alpha: ja.elu(x, alpha), (2.0,), (1.0,))[1])(x)
    assert_close(tangent, expected, 2**-7)


def test_a_large_norm_mapped_over_no_weights():
    x = jnp.ones((512, 64), jnp.bfloat16)
    assert jax.vmap(lambda weight: ja.rms_norm(x, weight))(jnp.ones((0, 64))).shape == (0, 512, 64)


@pytest.mark.parametrize("name", ["abs", "neg"])
def test_a_sign_is_changed_in_the_bits_of_every_bfloat16(name):
    x = every_number(jnp.bfloat16)
    value, gradient = with_gradient(foreach(name), x, np.ones_like(x))
    expected = abs(np.float32(x)) if name == "abs" else -np.float32(x)
    np.testing.assert_array_equal(np.float32(value), expected)
    is_normal = abs(expected) > 1e-37
    slopes = np.sign(np.float32(x)) if name == "abs" else np.full(x.shape, -1)
    np.testing.assert_array_equal(np.float32(gradient)[is_normal], slopes[is_normal])


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_an_angle_gets_the_same_bits_whatever_its_neighbours(name):
    zeros = np.float32(np.arange(1, 5215) * (np.pi / 4))  # and the poles, and where k changes
    hard = [np.nextafter(zeros, np.float32(side)) for side in (0, 5000)]
    x = np.resize(np.concatenate([zeros, *hard, normal(10**5) * 900, normal(10**5)]), HUGE)
    x = x.clip(-4095.9, 4095.9)
    function = jax.jit(foreach(name))
    near = np.asarray(function(x))
    np.testing.assert_allclose(near, getattr(np, name)(np.float64(x)), 5 * 2.0**-24)
    np.testing.assert_array_equal(function(x[1:]), near[1:])  # too few for a branch
    for last in np.float32([4096, -1e30, np.inf, np.nan]):
        y = np.asarray(function(np.append(x[:-1], last)))
        np.testing.assert_array_equal(y[:-1], near[:-1])
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(y[-1], getattr(np, name)(np.float64(last)), 1e-6)


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [
        *[(10, jnp.bfloat16), (15, np.float32), (33, np.float32), (33, jnp.bfloat16)],
        *[long(10, np.float32), long(15, jnp.bfloat16), long(16, np.float32)],
        long(16, jnp.bfloat16),
    ],
)
def test_the_gradient_at_a_confident_class_keeps_its_digits(classes, dtype):
    rows, rtol = LARGE // 10 + 1, 2e-5 if dtype == np.float32 else 2**-7
    x, g = normal(rows, classes, dtype=dtype), normal(rows, classes, seed=1, dtype=dtype)
    x[:, 0], g[:, 0] = np.linspace(0, 40, rows), 8
    p, wide = special.softmax(np.float64(x), 1), np.float64(g)
    expected = p[:, 0] * (p * (8 - wide)).sum(1)
    np.testing.assert_allclose(np.float64(with_gradient(ja.softmax, x, g)[1])[:, 0], expected, rtol)
    g[:, 1:] = 0
    gradient = np.float64(with_gradient(ja.log_softmax, x, g)[1])
    np.testing.assert_allclose(gradient[:, 0], 8 * p[:, 1:].sum(1), rtol)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1024, 32), np.float32), ((1024, 33), np.float32), ((16, 70, 6, 5), jnp.bfloat16)],
)
def test_cross_entropy_wherever_the_label_and_the_peak_are(shape, dtype):
    x = np.float64(normal(*shape, dtype=dtype))
    labels = np.ones((shape[0], *shape[2:]), np.int32)
    x[0, 1] = x[1, 2] = x[2, 1] = x[2, 2] = 30  # right, wrong and tied
    x[3, 1], x[4, 2], x[5, 1], x[6, 2] = np.nan, np.nan, np.inf, np.inf
    x[7, 1] = x[8, 2] = -np.inf
    x[9], labels[9], labels[10] = np.nan, -100, shape[1]
    is_label = np.arange(shape[1]).reshape(-1, *[1] * len(shape[2:])) == 1
    with np.errstate(invalid="ignore"):
        p = special.softmax(x, 1)
        rest = np.where(is_label, 0, p).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        losses = np.where(rest < 0.5, -np.log1p(-rest), -np.log(p[:, 1]))
    slopes = np.where(is_label, -rest[:, None], p)
    losses[9], slopes[9], losses[10], slopes[10] = 0, 0, np.nan, np.nan
    function = functools.partial(ja.cross_entropy, target=labels, reduction="none")
    results = with_gradient(function, x.astype(dtype), np.ones(labels.shape, dtype))
    for result, expected in zip(results, (losses, slopes), strict=True):
        np.testing.assert_allclose(
            np.float64(result), expected, 1e-5 if dtype == np.float32 else 2**-7
        )


@pytest.mark.parametrize("classes", [2**24, 2**24 + 2])
def test_cross_entropy_tells_apart_more_classes_than_float32_can(classes):
    x = np.full((1, classes), -np.inf, np.float32)
    x[0, -2:] = 0, 20
    assert_close(ja.cross_entropy(x, np.int32([classes - 1])), np.log1p(np.exp(-20.0)), atol=0)


@pytest.mark.parametrize("dtype", [np.float32, *BFLOAT16_AND_LONG])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_of_many_rows_and_all_its_gradients(name, dtype):
    def plain(x, weight, bias=0):
        x = x - x.mean(-1, keepdims=True) if name == "layer_norm" else x
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * weight + bias

    ours = functools.partial(getattr(ja, name), eps=0.01)
    x, *affine = (3 + normal(128, 256, dtype=dtype), normal(256, seed=1), normal(256, seed=2))
    args = (x.astype(dtype), *affine[: 1 + (name == "layer_norm")])
    run, tolerance = (
        jax.jit(value_and_gradients, static_argnums=0),
        table.TOLERANCES[dtype.__name__],
    )
    expected = run(lambda *a: plain(a[0].astype(np.float32), *a[1:]).astype(dtype), args)
    assert_close(run(ours, args), expected, 2 * tolerance, 1e-4)
    if dtype == np.float32:  # each example has its own weight, and they share x
        mapped = [jax.vmap(f, (None, 0)) for f in (ours, plain)]
        assert_close(*(run(f, (x, normal(2, 256))) for f in mapped), 2e-5, 1e-4)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [long(127, 128), (128, 128), long(300, 200), long(200, 300), long(3100, 3100)],
)
def test_causal_attention_in_bands_is_jaxs(queries, keys):
    size = 128 if queries < 1000 else 8
    shapes = (queries, 4), (keys, 2), (keys, 2)
    arrays = [normal(1, *shape, size, seed=seed) for seed, shape in enumerate(shapes)]
    run = jax.jit(value_and_gradients, static_argnums=0)
    functions = ja.dot_product_attention, jax.nn.dot_product_attention
    results = (run(functools.partial(f, is_causal=True), arrays) for f in functions)
    assert_close(*results, 2e-5, 5e-5)


def test_attention_averages_the_largest_values_without_overflow():
    query, value = normal(1, 50, 1, 4), np.full((1, 50, 1, 4), 3e38, np.float32)
    expected = REFERENCES["dot_product_attention"](query, query, np.float64(value))
    assert_close(ja.dot_product_attention(query, query, value), expected)


def test_attention_of_tiny_values_and_huge_cotangents():
    query, key, value, g = (normal(1, 50, 1, 16, seed=seed) for seed in range(4))

    @functools.partial(jax.jit, static_argnums=0)
    def with_slope(attend, *arrays, g):
        y, pullback = jax.vjp(attend, *arrays)
        return y, pullback(g)[0]

    def run(attend, value_scale, g_scale):
        y, slope = table.widened(with_slope(attend, query, key, value * value_scale, g=g * g_scale))
        return y / value_scale, slope / (value_scale * g_scale)

    for scales in (1e-30, 1), (1, 1e30):
        expected = run(jax.nn.dot_product_attention, *scales)
        assert_close(run(ja.dot_product_attention, *scales), expected, 1e-4, 1e-4)
