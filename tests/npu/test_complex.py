"""complex64 computes on the device, FFTs included. Host operations are errors here."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from against_cpu import assert_same, check, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.passes.types.fourier import LONGEST_STAGE

EPS = np.finfo(np.float32).eps
long = pytest.mark.long


def normal(*shape, seed=0):
    return (
        np.random.default_rng(seed).normal(size=(*shape, 2)).astype(np.float32).view("c8")[..., 0]
    )


def plane(*magnitudes):
    """Every pair of these with either sign, so both sides of each cut are there."""
    parts = np.float32([*magnitudes, *(-x for x in magnitudes)])
    return np.float32(list(itertools.product(parts, parts))).view("c8")[:, 0]


def assert_close(actual, expected, roundings=8):
    """Relative to the magnitude, wherever float32 can hold the answer."""
    fits = (abs(expected) < 1e38) & ((abs(expected) > 1e-36) | (expected == 0))
    assert fits.mean() > 0.3
    np.testing.assert_allclose(actual[fits], expected[fits], roundings * EPS)


ORDINARY = 0.0, 1e-30, 1e-9, 1e-3, 0.3, 0.6, 0.8, 1.0, 1.4, 1.6, 3.0, 21.0, 70.0, 88.9
WHOLE_RANGE = *ORDINARY, 1e9, 1e20, 2e38


@pytest.mark.parametrize(
    ("name", "magnitudes"),
    [(name, WHOLE_RANGE) for name in ("abs", "log", "angle", "reciprocal", "sign")]
    + [(name, ORDINARY) for name in ("exp", "sin", "cos", "tan", "tanh")],
)
def test_range_and_branch_cuts(name, magnitudes):
    z = plane(*magnitudes)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z.astype("c16"))
    assert_close(on_npu(getattr(jnp, name), z), expected)


@pytest.mark.parametrize(
    "name",
    [
        "sqrt",
        *(pytest.param(x, marks=long) for x in ("cosh", "arcsin", "arccos", "arccosh", "arctan")),
    ],
)
def test_what_jax_expands_by_itself_is_as_on_the_cpu(name):
    z = plane(*(ORDINARY[:-2] if name == "cosh" else WHOLE_RANGE))
    assert_close(*(run(getattr(jnp, name), z) for run in (on_npu, on_cpu)))


def test_near_zero_and_near_one():
    z = plane(0.0, 1e-20, 1e-6, 1e-4)
    wide = z.astype("c16")
    assert_close(on_npu(jnp.expm1, z), wide + wide**2 / 2 + wide**3 / 6)
    assert_close(on_npu(jnp.log1p, z), wide - wide**2 / 2 + wide**3 / 3)
    check(lambda z: (jnp.expm1(z), jnp.log1p(z)), 3 * normal(50), roundings=4)


def test_division_keeps_its_range():
    z, w = np.meshgrid(*[plane(0.0, 1e-30, 1.0, 3.0, 1e30)] * 2)
    with np.errstate(all="ignore"):
        assert_close(on_npu(lax.div, z, w), z.astype("c16") / w)
    special = np.complex64([1 + 1j, 0, complex(np.inf, 1), complex(np.inf, np.inf)])
    quotient, magnitude = on_npu(lambda w: ((1 + 2j) / w, abs(w)), special)
    assert np.isinf(quotient[1]) and (quotient[2:] == 0).all() and np.isinf(magnitude[2:]).all()


def test_other_elementwise_operations():
    def function(z, w):
        powers = z**w, z**3, z**-2, (0 * z) ** abs(w), (0 * z) ** (0 * w), lax.rsqrt(z)
        others = z.conj() * w - z, jax.nn.sigmoid(z), lax.atan2(z, w), jnp.maximum(z, w)
        casts = z.real.astype("int8").astype("c8"), (z * 0).astype(bool), lax.iota("c8", 3)
        return powers, others, casts, z == w, z != z, jnp.where(z.imag > 0, z, w), jnp.isnan(z)

    check(function, normal(3, 5), normal(5, seed=1) + np.zeros((3, 1), "c8"), roundings=8)


def test_moves_reductions_and_scatters():
    def function(z, i):
        moved = jnp.pad(z, 1, constant_values=2j)[::-1].T, jnp.concatenate([z, z[:1]]), z[i]
        windows = lax.dynamic_update_slice(z, lax.dynamic_slice(z, i[:2], (2, 2)), i[1:])
        totals = z.sum(0), z.prod(1), z.max(), z.cumsum(1), z.cumprod(0), z.var(), jnp.sort(z)
        scatters = z.at[i].add(1j), z.at[i].multiply(z[0]), z.at[i[:2]].set(3), z.at[i].max(z[1])
        return moved, windows, totals, scatters, z.view("float32"), z[:0].sum(0), z[:0] * z[0]

    check(function, normal(4, 5), np.int32([3, 1, 3]), roundings=8, atol=1e-6)


def test_products_use_the_matrix_unit():
    def function(z, w, x):
        images = z.reshape(1, 2, 3, 4), w.reshape(5, 2, 2, 1)
        return z @ w, x @ w, lax.conv(*images, (1, 1), "SAME")

    args = normal(6, 4), normal(4, 5, seed=1), normal(3, 4).real.copy()
    check(function, *args, roundings=4, atol=1e-6)
    report = jax_aclnn.explain(lambda *args: function(*args)[:2], *args)
    assert report.flops == {"float32": 2 * 4 * 5 * (4 * 6 + 2 * 3)}


def test_loops_branches_and_gradients():
    def loss(z, steps):
        def step(carry, row):
            turn = lambda: carry * row[::-1] / jnp.linalg.norm(row)  # noqa: E731
            return lax.cond(row[0].real > 0, turn, lambda: carry @ z[:3] + row), carry

        last, history = lax.scan(jax.checkpoint(step), z[0], z)
        return (abs(history) ** 2).sum() + last.imag.sum()

    check(jax.value_and_grad(loss), normal(5, 3), np.int32(2), roundings=16, atol=1e-4)
    check(lambda z: lax.while_loop(lambda z: abs(z[0]) < 50, lambda z: z * (1 + 1j), z), normal(2))


def test_a_scan_keeps_its_stack_in_parts():
    def bytes_of(length):
        function = lambda z: lax.scan(lambda c, x: (c * x, c), z[0], z)[1]  # noqa: E731
        return jax_aclnn.explain(function, jax.ShapeDtypeStruct((length, 512), "c8")).device_bytes

    assert bytes_of(2000) < 2.1 * bytes_of(1000)


def test_eagerly_and_with_donation():
    x = jnp.arange(1.0, 5)
    z = jnp.fft.rfft(x)
    assert z.device.platform == "npu"
    np.testing.assert_allclose(abs(z), [10, 8**0.5, 2], 1e-6)
    np.testing.assert_allclose(jax.jit(lambda z: z * 1j, donate_argnums=0)(z), [10j, -2 - 2j, -2j])
    gradient = jax.grad(jax.jit(lambda x: abs(jnp.fft.rfft(x)).sum()))(x)
    np.testing.assert_allclose(
        gradient, np.array([0, 2, 0, 2]) + np.array([-1, -1, 1, 1]) * 0.5**0.5, 1e-6
    )


def test_collectives():
    def function(z):
        ring = lax.ppermute(z, "i", [(0, 1), (1, 0)])
        pieces = lax.psum_scatter(z, "i", tiled=True), lax.all_to_all(z, "i", 1, 0, tiled=True)
        return lax.psum(z, "i") + ring, lax.all_gather(z, "i").prod(0), *pieces

    def on(devices):
        mesh = jax.sharding.Mesh(devices, ("i",))
        mapped = jax.shard_map(function, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
        placed = jax.device_put(z, jax.NamedSharding(mesh, jax.P("i")))
        return jax.device_get(
            (jax.jit(mapped)(placed), jax.jit(lambda z: jnp.sinh(z).prod(0))(placed))
        )

    z = normal(4, 2)
    (total, products, scattered, _), product = on(jax.devices()[:2])
    np.testing.assert_allclose(total, np.tile(z[:2] + z[2:], (2, 1)) + np.roll(z, 2, 0), 1e-6)
    np.testing.assert_allclose(products, np.tile(z[:2] * z[2:], (2, 1)), 1e-6)
    np.testing.assert_allclose(scattered, z[:2] + z[2:], 1e-6)
    np.testing.assert_allclose(product, np.sinh(z).prod(0), 1e-5)


def test_linear_algebra():
    def function(a, b):
        solves = [
            lax.linalg.triangular_solve(
                a,
                b if left else b.mT,
                left_side=left,
                lower=lower,
                transpose_a=t,
                conjugate_a=t,
                unit_diagonal=unit,
            )
            for left, lower, t, unit in np.bool_(
                [(1, 1, 0, 0), (0, 1, 1, 0), (1, 0, 1, 1), (0, 0, 0, 0)]
            ).tolist()
        ]
        return jnp.linalg.cholesky(a), jnp.linalg.solve(a[:, ::-1], b), solves

    a = normal(2, 4, 4)
    args = a @ a.conj().mT / 4 + np.eye(4, dtype="c8"), normal(2, 4, 3)
    assert_same(on_npu(function, *args), on_cpu(function, *args), roundings=8, atol=1e-5)


def assert_transform(name, x, **options):
    actual = on_npu(lambda x: getattr(jnp.fft, name)(x, **options), x)
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, "f8")), **options)
    assert np.linalg.norm(actual - expected) <= 4 * EPS * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "length",
    [1, 6, LONGEST_STAGE, LONGEST_STAGE + 1, 131]
    + [
        pytest.param(n, marks=long) for n in (2, 7, 127, 262, 1000, 131 * 137, 2**14 + 2**13, 65537)
    ],
)
def test_every_kind_of_transform(length):
    z = normal(2, length)
    for name, x in [("fft", z), ("ifft", z), ("rfft", z.real), ("irfft", z[:, : length // 2 + 1])]:
        assert_transform(name, x, n=length)


@pytest.mark.parametrize("shape", [(3, 4, 5), pytest.param((130, 2, 6), marks=long)])
def test_several_axes(shape):
    z = normal(2, *shape)
    for name, x in [("fftn", z), ("ifftn", z), ("rfftn", z.real), ("irfftn", z)]:
        assert_transform(name, x, axes=(1, 3, 2))


@pytest.mark.parametrize("length", [2**10, 2**16, 2**20, 10**6, 100_003])
def test_the_work_grows_as_n_log_n(length):
    report = jax_aclnn.explain(jnp.fft.fft, jax.ShapeDtypeStruct((length,), "c8"))
    padding = 2 * 2**18 / length if length == 100_003 else 1
    assert report.flops["float32"] < padding * 150 * length * np.log2(length)
    assert report.synchronisations == []


def neural_operator(params, x):
    modes = jnp.einsum("bki,kio->bko", jnp.fft.rfft(x, axis=1)[:, :4], params["spectral"])
    return jax.nn.gelu(jnp.fft.irfft(modes, x.shape[1], 1) + x @ params["local"])


def state_space_layer(params, x):
    decay = jnp.exp(-jnp.exp(params["spectral"][0, 0].real) + 1j * params["local"][0])
    inputs = x @ params["spectral"][1]
    elements = jnp.broadcast_to(decay, inputs.shape), inputs
    _, states = lax.associative_scan(
        lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), elements, axis=1
    )
    return (states @ params["spectral"][2]).real


@pytest.mark.parametrize("model", [neural_operator, pytest.param(state_space_layer, marks=long)])
def test_a_model_initialises_eagerly_and_trains(model):
    def train():
        first, second = jax.random.split(jax.random.key(0))
        spectral = jax.random.normal(first, (4, 3, 3), jnp.complex64) / 3
        params = {"spectral": spectral, "local": jax.random.normal(second, (3, 3))}
        state, losses = optimiser.init(params), []
        for _ in range(4):
            params, state, loss = step(params, state)
            losses.append(float(loss))
        return losses

    @jax.jit
    def step(params, state):
        loss, slopes = jax.value_and_grad(lambda p: ((model(p, x) - x[:, ::-1]) ** 2).mean())(
            params
        )
        updates, state = optimiser.update(jax.tree.map(jnp.conj, slopes), state)
        return optax.apply_updates(params, updates), state, loss

    x, optimiser = normal(2, 16, 3).real.copy(), optax.adam(1e-2)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = train()
    np.testing.assert_allclose(train(), expected, 1e-4)
    assert expected[-1] < expected[0]


def test_an_angle_that_is_not_finite():
    z = np.complex64([complex(x, y) for x in (-np.inf, 1e8) for y in (np.inf, np.nan)])
    expm1, tanh = on_npu(lambda z: (jnp.expm1(z), jnp.tanh(z)), z)
    assert np.isnan(expm1).all()
    np.testing.assert_array_equal(tanh, [-1, -1, np.nan, np.nan])
