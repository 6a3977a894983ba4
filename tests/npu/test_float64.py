"""Scripts with x64 on run, and double precision is never narrowed."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from against_cpu import assert_same, check, on_cpu, on_npu
from jax import lax

import jax_aclnn

pytestmark = pytest.mark.usefixtures("x64")
quietly = pytest.mark.filterwarnings("ignore:This program computes", "ignore:The npu platform has")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_moves_need_no_warning(dtype):
    def function(x, i):
        rows = lax.scan(lambda carry, row: (row[::-1], carry), x[0], x)
        return x.T, x[i], jnp.pad(x, 1), jnp.where(i[:, None] > 1, x, x[::-1]), jnp.copy(x), rows

    x = normal(3, 8).view(dtype)
    check(function, x, np.int32([2, 1, 2]))
    assert_same(np.asarray(jnp.full((100, 100), x[0, 0])), np.full((100, 100), x[0, 0]))


def test_constants_that_fold_away_need_no_warning():
    def function(x):
        return x * (0.5 / np.sqrt(2.0)).astype("f4") + jnp.asarray(normal(5000), "f4") * 0.1

    check(function, np.float32(normal(5000)), roundings=1, atol=1e-6)


@quietly
def test_arithmetic_on_the_ai_cpu():
    def function(x, y, i):
        basic = x + y, x - y, x * y, x / y, -x, abs(x), x % y, jnp.sign(x), jnp.floor(1e9 * x)
        functions = jnp.exp(x), jnp.log(abs(x)), jnp.sqrt(abs(x)), abs(x) ** y, x.clip(0, 1)
        totals = x.sum(0), x.prod(1), x.max(), x.argmin(1), jnp.sort(x), x.at[i].add(1e-12)
        casts = [(x * 1e10).astype(dtype) for dtype in ("f4", "bfloat16", "i4", "i8", "u8", "bool")]
        widened = [each.astype("f8") for each in casts], jnp.arange(5.0)
        return basic, functions, totals, casts, widened, x < x + 1e-13, jnp.isfinite(x * 1e300)

    args = normal(3, 4), normal(3, 4, seed=1), np.int32([2, 1, 2])
    check(function, *args, roundings=2)
    slow = [launch.on_ai_cpu for launch in jax_aclnn.explain(lambda x: x * x + x, args[0]).launches]
    assert slow == [True, True]


@quietly
@pytest.mark.usefixtures("host_operations")
def test_the_rest_runs_on_the_host_in_one_trip():
    def function(x):
        z = jnp.exp(1j * jnp.tanh(x @ x) * 3).cumsum(0)
        return jnp.fft.fft(z / x), jnp.linalg.solve(x, jnp.sin(x))

    check(function, normal(4, 4), roundings=16, atol=1e-14)
    assert len(jax_aclnn.explain(function, normal(4, 4)).synchronisations) == 1


@pytest.mark.usefixtures("host_operations")
@pytest.mark.parametrize("function", [lambda x: x * x + 1, lambda x: jnp.sin(x @ x) * 2])
def test_a_program_gets_one_warning(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_npu(function, normal(3, 3))
    [message] = (str(each.message) for each in caught)
    assert "float64" in message and "jax_enable_x64" in message and "test_float64.py" in message
    assert any("float64" in note for note in jax_aclnn.explain(function, normal(3, 3)).notes)


def test_what_would_go_to_the_host_can_be_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)this sine.*'error'.*float64"):
        on_npu(jnp.sin, normal(3))


@quietly
def test_a_float32_script():
    def script():
        optimiser, weights = optax.adam(0.1), jnp.ones((4, 4), "float32")
        updates, _ = jax.jit(optimiser.update)(weights * 0.5, optimiser.init(weights))
        dropped = nn.Dropout(0.3, deterministic=False).apply(
            {}, weights, rngs={"dropout": jax.random.key(0)}
        )
        return jax.device_get((updates, dropped, jnp.ones(3)))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = script()
    assert_same(script(), expected, roundings=2)


@quietly
def test_a_sum_between_devices():
    x = normal(4, 3)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    for each in (x, x * 1j + 1):
        total = jax.jit(lambda x: x.sum(0))(
            jax.device_put(each, jax.NamedSharding(mesh, jax.P("i")))
        )
        assert_same(np.asarray(total), on_cpu(lambda x: x.sum(0), each), roundings=2, atol=1e-15)
