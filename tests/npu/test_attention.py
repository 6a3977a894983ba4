"""Plain attention reaches the flash kernels with the CPU's answers. Near misses say why not."""

import attention_spellings as spellings
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import on_cpu
from jax import lax

import jax_aclnn

B, T, S, N, K, D = 2, 6, 6, 4, 2, 6  # equal sizes, so that a mistaken axis would still fit


def inputs(dtype="float32", queries=T, keys=S, size=D, value_size=D):
    random = np.random.default_rng(0)
    shapes = (queries, N, value_size), (queries, N, size), (keys, K, size), (keys, K, value_size)
    return [random.normal(size=(B, *shape)).astype(jnp.dtype(dtype)) for shape in shapes]


def with_gradients(attend):
    def function(g, q, k, v, *others):
        y, pull_back = jax.vjp(lambda *arrays: attend(*arrays, *others), q, k, v)
        return y, *pull_back(g)

    return function


def flash_launches(report):
    return [each for each in report.launches if "Attention" in each.kernel]


def checked(function, *args, tolerance=None):
    """The report, after comparing the answers with the CPU's in float32."""
    dtype = args[0].dtype
    wide = jax.tree.map(lambda x: np.asarray(x, np.float32 if x.dtype == dtype else None), args)
    tolerance = tolerance or {"float32": 2e-5, "float16": 6e-3, "bfloat16": 5e-2}[dtype.name]
    actual, expected = jax.jit(function)(*args), on_cpu(function, *wide)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(x, np.float32), y, tolerance, tolerance)
    return jax_aclnn.explain(function, *args)


def assert_fused(function, *args, launches=2):
    report = checked(function, *args)
    assert report.missed == [] and len(flash_launches(report)) == launches
    return flash_launches(report)


def mask_with_an_empty_row():
    mask = np.random.default_rng(1).random((B, 1, T, S)) < 0.6
    mask[..., 0], mask[1, :, 2] = True, False
    return mask


def causal(q, k):
    return jnp.tril(jnp.ones((q.shape[1], k.shape[1]), bool))[None, None]


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize("attend", spellings.SPELLINGS, ids=name_of)
@pytest.mark.long
def test_a_mask_with_a_row_that_sees_no_key(attend):
    assert_fused(with_gradients(attend), *inputs(), mask_with_an_empty_row())


def test_weights_of_zero_pass_on_a_value_that_is_not_finite():
    _, q, k, v = inputs()
    v[1, 3, 0, :2] = np.nan, np.inf
    assert_fused(spellings.masked_softmax, q, k, v, mask_with_an_empty_row(), launches=1)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
@pytest.mark.parametrize("attend", spellings.SPELLINGS, ids=name_of)
def test_a_causal_mask_in_half_precision(attend, dtype):
    function = with_gradients(lambda q, k, v: attend(q, k, v, causal(q, k)))
    for launch in assert_fused(function, *inputs(dtype)):
        assert launch.arguments["query"].dtype == dtype and launch.arguments["key"].shape[2] == K


def real_size(length=8192):
    heads = (32, 32, 8, 8)
    return [jax.ShapeDtypeStruct((1, length, n, 128), jnp.bfloat16) for n in heads]


@pytest.mark.parametrize("mask", ["causal", "packed"])
@pytest.mark.parametrize("attend", spellings.SPELLINGS, ids=name_of)
def test_the_memory_at_8192_tokens(attend, mask):
    def masked(q, k, v, ids):
        same = ids[:, None, :, None] == ids[:, None, None] if mask == "packed" else True
        return attend(q, k, v, causal(q, k) & same)

    ids = jax.ShapeDtypeStruct((1, 8192), jnp.int32)
    report = jax_aclnn.explain(with_gradients(masked), *real_size(), ids)
    assert report.missed == [] and report.peak_bytes < 1.5 * 2**30
    full = 7 * 2 * 32 * 8192**2 * 128
    assert report.flops["bfloat16"] == pytest.approx(full / 2 if mask == "causal" else full, 0.01)


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: f], ids=["remat", "plain"])
def test_a_scan_over_layers_keeps_its_mask_sparse_and_saves_no_scores(wrap):
    def layers(q, k, v):
        mask = causal(q, k)
        return in_a_scan(wrap(lambda *arrays: spellings.jax_nn(*arrays, mask)))(q, k, v)

    report = jax_aclnn.explain(with_gradients(layers), *real_size())
    assert report.missed == [] and report.peak_bytes < 1.5 * 2**30
    assert report.flops["bfloat16"] == pytest.approx(2 * 9 * 32 * 8192**2 * 128, 0.01)


def test_a_scan_that_returns_its_weights_too():
    def layers(q, k, v):
        def layer(q, pair):
            kept = []
            return written_out(weights=lambda p: kept.append(p) or p)(q, *pair), kept[0]

        q, weights = lax.scan(layer, q, (jnp.stack([k, v]), jnp.stack([v, k])), reverse=True)
        return q + (weights**2).sum()

    assert checked(with_gradients(layers), *inputs()).missed


def from_positions(compare):
    return lambda n: compare(jnp.arange(n)[:, None], jnp.arange(n))


KNOWN_MASKS = {
    "flax": (lambda n: nn.make_causal_mask(jnp.ones((1, n)))[0, 0] > 0, 1 / 2),
    "numpy": (lambda n: np.tri(n, dtype=bool), 1 / 2),
    "cut from a larger one": (lambda n: jnp.tri(2 * n, dtype=bool)[:n, :n], 1 / 2),
    "not above": (lambda n: ~jnp.triu(jnp.ones((n, n), bool), 1), 1 / 2),
    "all true": (lambda n: jnp.ones((n, n), bool), 1),
    "a window": (from_positions(lambda i, j: (i >= j) & (i - j < 3)), 3 / 4100),
    "a window on both sides": (from_positions(lambda i, j: (j <= i + 1) & (j >= i - 2)), 4 / 4100),
    "blocks": (from_positions(lambda i, j: i // 4 >= j // 4), 1),
    "every other": (from_positions(lambda i, j: (i >= j) & ((i - j) % 2 == 0)), 1),
    "below the diagonal": (from_positions(lambda i, j: i > j), 1),
    "rounded positions": (
        from_positions(lambda i, j: i.astype("bfloat16") >= j.astype("bfloat16")),
        1,
    ),
}


@pytest.mark.parametrize("name", KNOWN_MASKS)
@pytest.mark.long
def test_only_a_band_becomes_a_sparse_mode(name):
    make, share = KNOWN_MASKS[name]

    def attend(q, k, v):
        return spellings.flax_linen(q, k, v, make(q.shape[1])[None, None])

    assert_fused(with_gradients(attend), *inputs())
    if name == "numpy" and "%arg0" in jax.jit(lambda: jnp.asarray(make(99))).lower().as_text():
        share = 1  # A newer JAX passes a large constant as an argument.
    [launch] = flash_launches(jax_aclnn.explain(attend, *real_size(4100)[1:]))
    assert launch.flops["bfloat16"] == pytest.approx(share * 4 * 32 * 4100**2 * 128, 0.01)


@pytest.mark.parametrize("keys", [4, 6, 9])
def test_the_window_of_jax_nn(keys):
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(1, 0))

    assert_fused(with_gradients(attend), *inputs(keys=keys))


def alibi(q):
    slopes = 2.0 ** -np.arange(N, dtype=np.float32)[:, None, None]
    return (slopes * (jnp.arange(S) - jnp.arange(T)[:, None])).astype(q.dtype)[None]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", [None, mask_with_an_empty_row()], ids=["causal", "any"])
def test_a_bias_that_is_known_to_be_moderate_beside_a_mask(mask, dtype):
    def attend(q, k, v, mask):
        return jax.nn.dot_product_attention(q, k, v, alibi(q), mask, is_causal=mask is None)

    assert_fused(with_gradients(attend), *inputs(dtype), mask)


def with_a_bias(q, k, v, bias):
    return jax.nn.dot_product_attention(q, k, v, bias)


@pytest.mark.parametrize("shape", [(B, N, T, S), (1, 1, T, S), (B, 1, 1, S)])
def test_any_bias_that_is_not_learned(shape):
    bias = np.random.default_rng(4).normal(size=shape).astype(np.float32)
    bias[..., 1], bias[..., 4] = -np.inf, np.finfo(np.float32).min
    assert_fused(with_gradients(with_a_bias), *inputs(), bias)


def test_a_bias_that_hides_every_key_of_a_row():
    bias, least = np.zeros((B, 1, T, S), np.float32), np.finfo(np.float32).min
    bias[0, :, :3], bias[0, :, 1, :2], bias[0, :, 2, 3:] = least, -np.inf, least / 2
    bias[1, :, 4] = -np.inf
    assert_fused(with_a_bias, *inputs()[1:], bias, launches=1)


def test_a_learned_bias_and_one_that_may_undo_a_mask_stay_apart():
    def learned(g, q, k, v, bias):
        return jax.vjp(with_a_bias, q, k, v, bias)[1](g)

    def padded(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True)

    bias = np.zeros((B, 1, 1, S), np.float32)
    assert "learned" in checked(learned, *inputs(), bias).missed[0].reason
    bias[0, ..., :2] = np.finfo(np.float32).min
    assert "undo its mask" in checked(padded, *inputs()[1:], bias).missed[0].reason


def in_a_scan(attend):
    def layers(q, k, v):
        return lax.scan(
            lambda q, pair: (attend(q, *pair), None), q, (jnp.stack([k, v]), jnp.stack([v, k]))
        )[0]

    return layers


def causally(attend):
    return lambda q, k, v: attend(q, k, v, causal(q, k))


SETTINGS = {
    "remat": (jax.checkpoint, 3),
    "scan with remat": (lambda f: in_a_scan(jax.checkpoint(f)), 3),
    "scan": (in_a_scan, 3),
    "vmap": (
        lambda f: lambda q, k, v: jax.vmap(f, (0, None, None))(jnp.stack([q, -q]), k, v).sum(0),
        2,
    ),
    "keys as values": (lambda f: lambda q, k, v: f(q, k, k) + v.sum(), 2),
    "no projections": (lambda f: lambda q, k, v: f(q, q, q) + k.sum() + v.sum(), 2),
    "twice on the same keys": (lambda f: lambda q, k, v: f(f(q, k, v), k, v), 4),
    "frozen keys": (lambda f: lambda q, k, v: f(q, lax.stop_gradient(k), v), 2),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "attend",
    [
        spellings.jax_nn,
        *(pytest.param(f, marks=pytest.mark.long) for f in spellings.SPELLINGS[1:7]),
    ],
    ids=name_of,
)
def test_among_other_operations(attend, setting):
    wrap, launches = SETTINGS[setting]
    assert_fused(with_gradients(wrap(causally(attend))), *inputs(), launches=launches)


@pytest.mark.parametrize("attend", [spellings.jax_nn, spellings.divided_last], ids=name_of)
def test_a_loss_whose_cotangent_is_a_constant(attend):
    assert_fused(jax.grad(lambda *a: attend(*a, None).sum(), (0, 1, 2)), *inputs()[1:])


@pytest.mark.parametrize("spec", [jax.P("i"), jax.P(None, None, "i")], ids=["batch", "heads"])
def test_sharded(spec):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    args = jax.device_put(inputs(), jax.NamedSharding(mesh, spec))
    assert_fused(with_gradients(causally(spellings.divided_last)), *args)


@pytest.mark.parametrize(
    "sizes", [{"queries": 1}, {"keys": 9}, {"queries": 9}, {"value_size": 4}, {"value_size": 8}]
)
@pytest.mark.long
def test_other_sizes(sizes):
    assert_fused(with_gradients(causally(spellings.heads_first)), *inputs(**sizes))


@pytest.mark.parametrize("shape", [(), (N, 1, 1)])
def test_a_scale_that_is_an_array(shape):
    def attend(q, k, v, scale):
        return spellings.with_matmul(q, k, v, True, lambda scores, _: scores * scale)

    scale = np.random.default_rng(2).uniform(0.5, 2, shape).astype(np.float32)
    assert_fused(with_gradients(attend), *inputs(), scale)


def test_modules():
    x, linen = inputs()[0].reshape(B, T, -1), nn.MultiHeadAttention(N)
    params = jax.jit(linen.init)(jax.random.key(0), x)
    module = eqx.nn.MultiheadAttention(N, N * D, key=jax.random.key(0))
    losses = (
        lambda x: (linen.apply(params, x, mask=nn.make_causal_mask(x[..., 0])) ** 2).mean(),
        lambda x: (jax.vmap(lambda x: module(x, x, x, np.tri(T, dtype=bool)))(x) ** 2).mean(),
    )
    params, module = jax.device_get((params, module))
    for loss in losses:
        assert_fused(jax.value_and_grad(loss), x)


def test_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.
    structure, state = nnx.split(nnx.MultiHeadAttention(N, N * D, decode=False, rngs=nnx.Rngs(0)))
    state = jax.device_get(state)

    def loss(x):
        return (nnx.merge(structure, state)(x, mask=np.tri(T, dtype=bool)) ** 2).mean()

    assert_fused(jax.value_and_grad(loss), inputs()[0].reshape(B, T, -1))


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v: nn.dot_product_attention(
            q, *spellings.repeated(q, k, v), precision="highest"
        ),
        lambda *arrays: spellings.jax_nn(*(x.astype("float32") for x in arrays), None),
    ],
    ids=["highest", "upcast"],
)
def test_what_asks_for_float32_gets_it(attend):
    [launch] = assert_fused(attend, *inputs("bfloat16")[1:], launches=1)
    assert launch.arguments["query"].dtype == "float32"


def written_out(scores=lambda x: x, weights=lambda x: x, softmax=jax.nn.softmax):
    def attend(q, k, v):
        k, v = spellings.repeated(q, k, v)
        shares = weights(softmax(scores(jnp.einsum("btnd,bsnd->bnts", q, k))))
        return jnp.einsum("bnts,bsnd->btnd", shares, v)

    return attend


def with_a_sink_column(x):
    return jax.nn.softmax(jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1))[..., :-1]


def with_a_sink_term(x):
    powers = jnp.exp(x - (highest := x.max(-1, keepdims=True)))
    return powers / (powers.sum(-1, keepdims=True) + jnp.exp(-highest))


def guarded(x):
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return powers / jnp.maximum(powers.sum(-1, keepdims=True), 1.5)


KEEP = np.random.default_rng(3).random((B, N, T, S)) < 0.9
NEAR_MISSES = {
    "capped": (written_out(lambda x: 5 * jnp.tanh(x / 5)), "capped"),
    "clipped": (written_out(lambda x: jnp.minimum(x, 3)), "pass through minimum"),
    "a sink column": (written_out(softmax=with_a_sink_column), "sinks"),
    "a sink term": (written_out(softmax=with_a_sink_term), "sinks"),
    "a guard on the sum": (written_out(softmax=guarded), "not the softmax"),
    "dropout": (written_out(weights=lambda p: jnp.where(KEEP, p / 0.9, 0)), "dropout"),
    "a mild mask": (written_out(lambda x: jnp.where(KEEP, x, -5)), "mask does not"),
    "along the heads": (written_out(softmax=lambda x: jax.nn.softmax(x, 1)), "along the keys"),
    "squared weights": (written_out(weights=lambda p: p * p), "not the softmax"),
    "frozen weights of one path": (
        written_out(weights=lambda p: (p + lax.stop_gradient(p)) / 2),
        "weights",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_right_and_says_why(name):
    attend, reason = NEAR_MISSES[name]
    report = checked(with_gradients(attend), *inputs())
    [missed] = report.missed
    assert reason in missed.reason, missed.reason
    assert flash_launches(report) == []
    assert "test_attention.py" in missed.source and missed.reason in str(report)


@pytest.mark.parametrize(
    "attend",
    [written_out(softmax=lambda x: jax.nn.softmax(x, -2)), written_out(weights=lambda p: p.mT)],
)
def test_a_softmax_along_the_other_axis_is_right(attend):
    checked(with_gradients(attend), *inputs())
    assert checked(attend, *inputs()[1:]).missed


def test_weights_that_are_returned():
    def function(q, k, v):
        kept = []
        return written_out(weights=lambda p: kept.append(p) or p)(q, k, v), kept

    [missed] = checked(function, *inputs()[1:]).missed
    assert "used elsewhere" in missed.reason


def test_a_classifier_is_no_attention():
    def loss(w, x):
        return -jax.nn.log_softmax(x @ w)[:, 0].mean() + (jax.nn.softmax(x @ w) ** 2).sum()

    x = inputs()[0].reshape(-1, D)
    report = checked(jax.grad(loss, (0, 1)), x[:D], x)
    assert report.missed == flash_launches(report) == []


@pytest.mark.parametrize("weights", [("b", "m"), ("m", "b")])
@pytest.mark.parametrize("width", [None, "m"])
def test_nor_is_a_sharded_one(weights, width):
    def loss(w, x):
        return -jax.nn.log_softmax(x @ w)[..., 0].mean()

    def split(shape, *spec):
        return jax.ShapeDtypeStruct(
            shape, "float32", sharding=jax.NamedSharding(mesh, jax.P(*spec))
        )

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("b", "m"))
    args = split((32, 64), *weights), split((8, 16, 32), "b", None, width)
    assert jax_aclnn.explain(jax.grad(loss, (0, 1)), *args).missed == []


@pytest.mark.parametrize("size", [768, 769])
def test_the_largest_head(size):
    x = jax.ShapeDtypeStruct((1, 8, 2, size), jnp.bfloat16)
    report = jax_aclnn.explain(jax.nn.dot_product_attention, x, x, x)
    assert [len(flash_launches(report)), len(report.missed)] == [size == 768, size == 769]


def test_forward_mode_and_second_derivatives_are_right():
    def function(g, q, k, v):
        attend = lambda q: spellings.jax_nn(q, k, v, None)  # noqa: E731
        gradient = jax.grad(lambda q: (attend(q) * g).sum())
        return jax.jvp(attend, (q,), (g,)), jax.jvp(gradient, (q,), (g,))

    checked(function, *inputs())
