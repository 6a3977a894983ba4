"""An optimisation never changes what a program means: values, precision, constants or guards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rounding_model
from against_cpu import array, assert_same, check, kernels_of, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.passes import branches

BF16, F32 = jnp.bfloat16, jnp.float32
on_the_host = pytest.mark.filterwarnings(
    "ignore:The npu platform has no kernel", "ignore:This program"
)


def check_rounding(function, *args):
    [model] = rounding_model.model(function, [args])
    rounding_model.assert_within_rounding(on_npu(function, *args), model)


def sharded(x, *spec, devices=2):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("update", ["min", "max", "multiply", "add", "set", "power"])
def test_a_read_sees_the_write_before_it(update, dtype):
    def write_and_read(row, i):
        written = getattr(row.at[i], update)(2)
        return row[i], written[i], getattr(written.at[i], update)(3)[i]

    check(jax.vmap(write_and_read), np.arange(8).reshape(2, 4).astype(dtype), np.int32([3, 1]))


def test_a_read_sees_each_round_of_an_update_whose_order_matters():
    function = lambda x, i: x.at[i].apply(lambda v: v * v + 1)[i]  # noqa: E731
    check(function, array((4,)), np.int32([3, 1, 3, 3]))


@on_the_host
@pytest.mark.usefixtures("host_operations", "x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"], ids=["device", "host"])
def test_a_gradient_through_an_fft_has_every_devices_share(dtype):
    gradient = jax.jit(jax.grad(lambda w, x: (abs(jnp.fft.fft(w) * x - 1) ** 2).sum()))
    w, x = np.array([1, 2, 0, 1], dtype), np.arange(8, dtype=dtype).reshape(2, 4)
    np.testing.assert_allclose(gradient(w, sharded(x, "i")), [80, 464, -192, 128], 1e-5)


@pytest.mark.parametrize(
    "exchange",
    [
        lambda z: lax.all_gather(z, "i")[::-1].sum(1),
        lambda z: lax.ppermute(z, "i", [(0, 1)]),
        lambda z: lax.all_to_all(z, "i", 1, 1, tiled=True),
        lambda z: lax.psum_scatter(z, "i", tiled=True),
    ],
    ids=["gather", "permute", "all to all", "scatter"],
)
def test_complex_numbers_cross_between_devices(exchange):
    def run(platform):
        mesh = jax.sharding.Mesh(jax.devices(platform)[:2], ("i",))
        function = lambda x: (lambda z: z.real - 3 * z.imag)(exchange(jnp.fft.fft(x)))  # noqa: E731
        mapped = jax.shard_map(function, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        return np.asarray(jax.jit(mapped)(array((4, 4))))

    assert_same(run("npu"), run("cpu"), 4, 1e-6)


def flipped_filter(x):
    signal, taps = jnp.fft.fft(x[None, None, 0]), jnp.fft.fft(x[None, None, 1, :3])
    return lax.conv(signal, jnp.flip(taps, 2), (1,), "VALID").real


def chosen_spectrum(x):
    z = jnp.fft.fft(x)
    return lax.cond(x[0, 0] > 0, lambda: z.T.T * 2, lambda: z + z).imag


@on_the_host
@pytest.mark.usefixtures("host_operations", "x64")
@pytest.mark.parametrize("dtype", ["float32", "float64"], ids=["device", "host"])
@pytest.mark.parametrize(
    "function",
    [
        flipped_filter,
        chosen_spectrum,
        lambda x: lax.fori_loop(0, 2, lambda i, c: (c * c).T.T, jnp.fft.fft(x)).real,
        lambda x: (jnp.fft.fft(x) @ jnp.fft.fft(x[:2]).T).T.real,
        lambda x: jnp.sort(jnp.fft.fft(x)).at[np.int32([1, 1])].add(2j).cumsum(0).imag,
        lambda x: [jnp.fft.fft(row).imag * 2 + 1 for row in x],
    ],
)
def test_complex_numbers_go_through_all_passes(function, dtype):
    check(function, array((4, 4)).astype(dtype), roundings=8, atol=1e-3)


CONFIDENT = np.float32([[8, 0, 0, 0], [0, 1, 9, 2], [1, 0, 2, 1], [0, -7, 0, 7]])


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layer", [jax.nn.softmax, jax.nn.log_softmax])
def test_an_upcast_around_a_softmax_is_kept(layer, dtype):
    def function(x, g):
        y, pull_back = jax.vjp(lambda x: layer(x.astype(F32)).astype(dtype), x)
        return y, pull_back(g)

    x, g = CONFIDENT.astype(dtype), np.eye(4)[[0, 2, 1, 3]].astype(dtype)
    assert_same(on_npu(function, x, g), on_cpu(function, x, g), 1, 1e-7)
    assert any("SoftmaxBackward" in kernel for kernel in kernels_of(function, x, g))


def test_a_log_softmax_in_half_precision_keeps_its_probabilities():
    x = np.zeros((2, 30_000), BF16)
    gradient = on_npu(jax.grad(lambda x: -jax.nn.log_softmax(x)[:, 0].sum()), x)
    np.testing.assert_allclose(gradient[:, 1:].astype(F32), 1 / 30_000, 2**-8)


def rms_norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@pytest.mark.parametrize("layer", [rms_norm, jax.nn.standardize, jax.nn.gelu, jax.nn.softmax])
def test_a_float32_gradient_between_half_precision_arrays_is_not_rounded(layer):
    def function(x, g):
        return jax.vjp(lambda wide: layer(wide).astype(BF16), x.astype(F32))[1](g)

    check_rounding(function, array((4, 8), BF16), array((4, 8), BF16, 1))


def layer_norm(x, guard):
    mean = x.mean(-1, keepdims=True)
    variance = jnp.maximum((x * x).mean(-1, keepdims=True) - mean * mean, 0)
    return (x - mean) * guard(variance, lax.rsqrt(variance + 1e-6))


@pytest.mark.parametrize(
    "guard",
    [
        lambda v, factor: factor,
        lambda v, factor: jnp.where(v > 0, factor, 0),
        lambda v, factor: jnp.where(v == 0, 1, factor),
        lambda v, factor: factor * (v > 0),
        lambda v, factor: factor / jnp.where(v == 0, 2.0, 1.0),
        lambda v, factor: factor * jnp.where(v > 1, 3.0, 1.0),
    ],
)
def test_a_guard_on_the_variance_stays(guard):
    def function(x, g):
        y, pull_back = jax.vjp(lambda x: layer_norm(x, guard), x)
        return y, pull_back(g)

    x = np.float32([[0, 0, 0, 0], [1, 2, 4, 8], [2, 2, 2, 2], [1, 0, 0, 0]])
    g = array(x.shape, seed=1)
    assert_same(on_npu(function, x, g), on_cpu(function, x, g), 20, 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: rms_norm(x) * w * w / w,
        lambda x, w: jax.nn.softmax(x) + 0 * x,
        lambda x, w: jax.nn.gelu(x) * x / x,
    ],
)
def test_what_cancels_in_algebra_still_gives_its_nan(function):
    x, w = np.float32([[1, 0, -np.inf, 2], [1, 0, 3, 2]]), np.float32([1, 2, 0, 3])
    assert_same(on_npu(function, x, w), on_cpu(function, x, w), 4)


def with_gradient(layer):
    def function(x, g):
        y, pull_back = jax.vjp(layer, x)
        return y, pull_back(g)

    return function


def standardised(x, axis, is_one_pass):
    mean = x.mean(axis, keepdims=True)
    if is_one_pass:
        variance = jnp.maximum((x * x).mean(axis, keepdims=True) - mean * mean, 0)
    else:
        variance = ((x - mean) ** 2).mean(axis, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + 1e-5)


@pytest.mark.parametrize("generated", ["0", "1"])
@pytest.mark.parametrize(("axis", "kernel"), [(1, "LayerNorm"), (0, "BatchNorm")])
@pytest.mark.parametrize("is_one_pass", [True, False])
def test_a_variance_whose_squares_overflow(is_one_pass, axis, kernel, generated, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", generated)
    function = with_gradient(lambda x: standardised(x, axis, is_one_pass))
    x = array((64, 8)) + np.float32(3)
    x[:3] *= np.float32([[1e10], [1e20], [-1e30]])
    x = x if axis else x.T
    actual, expected = (run(function, x, array(x.shape, seed=1)) for run in (on_npu, on_cpu))
    assert np.isnan(expected[0]).sum() == 16 * is_one_pass
    assert_same(actual, expected, 20, 1e-5)
    assert generated == "1" or kernel in kernels_of(function, x, x)


@pytest.mark.parametrize("generated", ["0", "1"])
@pytest.mark.parametrize("approximate", [True, False])
def test_the_gradient_of_a_gelu_at_infinity(approximate, generated, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", generated)
    function = with_gradient(lambda x: jax.nn.gelu(x, approximate))
    x = np.float32([np.inf, -np.inf, np.nan, 1e10, -1e10, 2, 0])
    assert_same(*(run(function, x, np.ones_like(x)) for run in (on_npu, on_cpu)), 4)


def gelu(x, half=0.5, one=1, scale=np.sqrt(2 / np.pi).item(), cubic=0.044715):  # noqa: B008
    return half * x * (one + jnp.tanh(scale * (x + cubic * x**3)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("constant", ["half", "one", "scale", "cubic"])
def test_a_constant_counts_only_if_it_is_correctly_rounded(constant, dtype):
    x, dtype = array((8,), dtype), jnp.dtype(dtype)
    names = "half", "one", "scale", "cubic"
    right = dtype.type(gelu.__defaults__[names.index(constant)])
    assert kernels_of(lambda x: gelu(x, **{constant: right}), x) == ["GeluV2"]
    for direction in (0, 2):
        near = np.nextafter(right, dtype.type(direction))
        assert "GeluV2" not in kernels_of(lambda x: gelu(x, **{constant: near}), x)  # noqa: B023


def test_a_gelu_with_another_factor():
    assert on_npu(lambda x: gelu(x, half=0.5 * 1.015625), np.array([4], BF16)) == 4.0625


def test_a_long_row_does_not_hide_an_unbiased_variance():
    x = jax.ShapeDtypeStruct((2, 2**23), F32)
    unbiased = lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) / (2**23 - 1) + 1e-6)  # noqa: E731
    assert "RmsNorm" in kernels_of(rms_norm, x) and "RmsNorm" not in kernels_of(unbiased, x)


def all_pairs(a):
    return abs(a[:, None] - a).mean()


@pytest.mark.parametrize(
    "function",
    [
        lambda n, a: lax.cond(n > 0, lambda: all_pairs(a), lambda: 0.0),
        lambda n, a: lax.cond(n > 0, lambda: abs(a[:, None] - a).sum(0), lambda: 0 * a)[0],
        lambda n, a: lax.fori_loop(0, n, lambda i, total: total + all_pairs(a), 0.0),
    ],
    ids=["branch", "branch with a large result", "loop"],
)
def test_work_that_the_program_skips_is_not_done(function):
    with jax_aclnn.trace() as calls:
        assert on_npu(function, 0, np.ones(2**12, np.float32)) == 0
    assert "aclnnAbs" not in [call.kernel for call in calls]


@pytest.mark.parametrize("excess", [0, 1])
def test_a_small_branch_runs_anyway_and_a_large_one_waits(excess):
    a = jax.ShapeDtypeStruct((branches.MOST_SMALL_ELEMENTS + excess,), F32)
    function = lambda n, a: lax.cond(n > 0, lambda: (a * a).sum(), lambda: 0.0)  # noqa: E731
    assert len(jax_aclnn.explain(function, 0, a).synchronisations) == excess


@pytest.mark.parametrize("excess", [0, 1])
def test_a_long_branch_waits(excess):
    def long(a):
        for _ in range(branches.MOST_WORK + excess):
            a = jnp.sin(a)
        return a

    a = jax.ShapeDtypeStruct((2**20,), F32)
    report = jax_aclnn.explain(lambda n, a: lax.cond(n > 0, long, lambda a: a, a), 0, a)
    assert len(report.synchronisations) == excess


def test_sums_that_cancel_keep_their_order():
    leaves = [np.float32([1, 1]), np.float32([2**30, -(2**30)]), *[np.float32([1, 1])] * 3]
    assert on_npu(lambda xs: sum((x * 3).sum() for x in xs), leaves) == 24
    x, y = sharded(leaves[1], "i"), sharded(leaves[0], "i")
    assert jax.jit(lambda x, y: x.sum() + y.sum())(x, y) == 2


@pytest.mark.parametrize("layer", [jax.nn.gelu, lambda x: x * lax.rsqrt((x * x).mean() + 1e-6)])
@pytest.mark.parametrize(("dtype", "factor"), [(F32, 1e8), (BF16, 300)])
def test_other_gradients_that_cancel_do_so_before_the_layers_is_added(layer, dtype, factor):
    def gradient(x, g, a):
        return jax.vjp(lambda x: (layer(x), x * a, -x * a), x)[1]((g, g, g))[0]

    args = np.array([1, 2, 3, -1], dtype), np.ones(4, dtype), np.array(factor, dtype)
    actual, expected = (np.float32(run(gradient, *args)) for run in (on_npu, on_cpu))
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("name", ["reshard_tokens", "ShardingOfMine"])
def test_a_call_that_is_named_like_an_annotation_is_none(name):
    with pytest.raises(Exception, match=name):
        jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((2,), F32))(jnp.ones(2))


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_folded_conversion_saturates(dtype):
    check(lambda: jnp.array([9.0, -20, 500]).astype(dtype).astype("int32"))
