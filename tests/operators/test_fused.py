"""Every operator behind a producer and before a consumer in one `jit`, as programs use them.

XLA copies a producer into each of its readers, and the copies need not round alike.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from scipy import special
from table import SAMPLES, assert_close, long

import jax_aclnn as ja
from jax_aclnn._core.samples import Draw

pytestmark = pytest.mark.optimised

DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16]
# XLA skips roundings most readily in bfloat16, so the quick suite keeps that one.
BFLOAT16_AND_LONG = [jnp.bfloat16, *map(long, DTYPES[:2])]
# The jnp lowering takes other forms from this many elements, and for rows of up to 32.
LARGE = 2**15
# Of attention's samples, this one needs no array of queries by keys.
CAUSAL = table.BY_NAME["dot_product_attention(is_causal=True, scale=0.3)"]
ONE_EACH = list({sample.operator: sample for sample in [*SAMPLES, CAUSAL]}.values())
FAMILIES = {
    "foreach a-l": [s for s in ONE_EACH if "foreach_" < s.operator < "foreach_m"],
    "foreach m-z": [s for s in ONE_EACH if "foreach_m" < s.operator < "g"],
    "others": [s for s in ONE_EACH if not s.operator.startswith("foreach_")],
}


def produce(tree):
    """One inexact operation, so that NumPy rounds its result as the program must."""
    return jax.tree.map(lambda x: x * x.dtype.type(1.1) if table.is_float(x) else x, tree)


@pytest.mark.parametrize(
    ("backend", "shape"),
    [long("xla", (31, 33)), ("xla", (LARGE // 128, 128)), long("emulator", (31, 33))],
    indirect=["backend"],
    ids=str,
)
@pytest.mark.parametrize("dtype", BFLOAT16_AND_LONG)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_operator_sees_its_rounded_argument(family, dtype, shape, backend):
    samples = FAMILIES[family]
    calls = [sample.arrays(Draw(shape, dtype)) for sample in samples]

    @jax.jit
    def program(calls):
        results = [table.function_of(s)(*produce(a)) for s, a in zip(samples, calls, strict=True)]
        return jax.tree.map(lambda y: -2 * y, results)

    rtol = 2 * table.TOLERANCES[np.dtype(dtype).name]
    for sample, args, result in zip(samples, calls, program(calls), strict=True):
        expected = table.reference_of(sample)(*produce(args))
        with np.errstate(over="ignore"):
            expected = jax.tree.map(lambda y: (-2 * y).astype(dtype), expected)
        try:
            assert_close(
                result,
                expected,
                rtol,
                1e-5 + 2 * table.slack(sample, backend, np.dtype(dtype).name),
            )
        except AssertionError as error:
            error.add_note(str(sample))
            raise


PRODUCERS = {
    "scaled": lambda x, w: x * 100,
    "shifted": lambda x, w: x * 10 - 1e4,
    "huge": lambda x, w: x * (float(jnp.finfo(x.dtype).max) / 9),
    "dense layer": lambda x, w: x[:, :2] @ w * 7 + w[0],
}


@pytest.mark.parametrize("dtype", BFLOAT16_AND_LONG)
@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        *(("xla", shape) for shape in [(1023, 32), (4096, 10), (993, 33)]),
        *(long("xla", shape) for shape in [(1024, 32), (40, 1000)]),
        ("emulator", (4096, 10)),
    ],
    indirect=["backend"],
    ids=str,
)
def test_rows_sum_to_one_and_no_loss_is_negative(shape, dtype, backend):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=size).astype(dtype) for size in (shape, (2, shape[1])))

    @jax.jit
    def program(x, w, labels):
        def one(logits, labels):
            losses, pullback = jax.vjp(lambda z: ja.cross_entropy(z, labels, None, "none"), logits)
            return ja.softmax(logits), ja.log_softmax(logits), losses, *pullback(losses * 0 + 1)

        return {name: one(f(x, w), labels[name]) for name, f in PRODUCERS.items()}

    labels = {name: jax.jit(f)(x, w).argmax(1) for name, f in PRODUCERS.items()}
    rounding = 4 * float(jnp.finfo(dtype).eps)
    for name, results in program(x, w, labels).items():
        p, log_p, losses, gradient = table.widened(results)
        np.testing.assert_allclose(p.sum(1), 1, atol=rounding + 1e-6, err_msg=name)
        np.testing.assert_allclose(np.exp(log_p).sum(1), 1, atol=2 * rounding + 1e-6, err_msg=name)
        np.testing.assert_allclose(gradient.sum(1), 0, atol=rounding + 1e-6, err_msg=name)
        assert p.max() <= 1 and log_p.max() <= 0 and losses.min() >= 0, name


@pytest.mark.parametrize("dtype", BFLOAT16_AND_LONG)
@pytest.mark.parametrize(
    ("backend", "shape"),  # the kernel lowering has one form for every size
    [("xla", (64, 10)), ("xla", (4096, 10)), ("xla", (64, 1000)), ("emulator", (64, 1000))],
    indirect=["backend"],
    ids=str,
)
def test_normalising_matches_float64_with_its_gradients(shape, dtype, backend):
    random = np.random.default_rng(1)
    x, g = (random.normal(size=shape).astype(dtype) for _ in range(2))
    labels = random.integers(shape[1], size=shape[0])

    @jax.jit
    def program(x, g):
        functions = ja.softmax, ja.log_softmax, lambda z: ja.cross_entropy(z, labels, None, "none")
        pairs = [jax.vjp(function, x * 7) for function in functions]
        return [(y, *pullback(g if y.ndim == 2 else g[:, 0])) for y, pullback in pairs]

    log_p, g64 = special.log_softmax(np.float64(x * x.dtype.type(7)), 1), np.float64(g)
    p, one_hot = np.exp(log_p), np.eye(shape[1])[labels]
    expected = [
        (p, p * (g64 - (p * g64).sum(1, keepdims=True))),
        (log_p, g64 - p * g64.sum(1, keepdims=True)),
        (-(log_p * one_hot).sum(1), (p - one_hot) * g64[:, :1]),
    ]
    assert_close(program(x, g), expected, 2 * table.TOLERANCES[x.dtype.name], 2e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_rows_sum_to_one(kind):
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    x = np.random.default_rng(0).normal(size=(4096, 40)).astype(jnp.bfloat16)
    p = jax.jit(lambda x: ja.softmax(x * 100))(
        jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    )
    np.testing.assert_allclose(np.float64(p).sum(1), 1, atol=2**-7)
