"""Integers of under 8 bits and floats of up to 8 are stored, moved and converted on the device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, on_cpu, on_npu
from jax import lax

import jax_aclnn

INTEGERS = ["int4", "uint4", "int2", "uint2"]
FLOATS = [
    "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e4m3fnuz", "float8_e5m2fnuz",
    "float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu",
]  # fmt: skip
SOME = ["int4", "uint2", "float8_e4m3fn"]


def every_value(name):
    dtype = jnp.dtype(name)
    bits = (jnp.finfo if name in FLOATS else jnp.iinfo)(dtype).bits
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_every_value_is_stored_and_widened(name):
    x = every_value(name)
    assert np.asarray(jax.device_put(x[::-1])).tobytes() == x[::-1].tobytes()
    check(lambda x: [x.astype(dtype) for dtype in ("float32", "bfloat16", "bool")], x)
    # The CPU's own conversion to an integer makes the largest float4 the largest integer.
    assert_same(
        on_npu(lambda x: x.astype("int32"), x), on_cpu(lambda x: x.astype("int32"), np.float32(x))
    )


@pytest.mark.parametrize("name", INTEGERS + FLOATS)
def test_narrowing_rounds_as_the_cpu_does(name):
    values = np.unique(every_value(name).astype(np.float32))
    ties = np.concatenate([values, values[1:] / 2 + values[:-1] / 2, [np.inf, 0, 1e30, 1e-30]])
    ties = np.float32([*ties, *-ties, *(values[np.isfinite(values)][-1] * np.linspace(1, 1.3, 40))])
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = x[~(abs(x) < np.finfo(np.float32).tiny) | (x == 0)]
    sources = x, x.astype(jnp.bfloat16), np.arange(-500, 500, dtype=np.int32)
    check(lambda *sources: [each.astype(name) for each in sources], *sources)


@pytest.mark.parametrize("name", SOME)
def test_moves(name):
    def function(x, i):
        x = jnp.tile(x, 4).reshape(4, -1)
        written = lax.dynamic_update_slice(x, x[:2, :2], i[:2]), x.at[i[:2]].set(x[0])
        carried = lax.scan(lambda carry, row: (row[::-1], carry), x[0], x)
        return (
            x.T[::-1],
            x[i],
            jnp.pad(x, 1),
            jnp.where(i[:, None] > 1, x[1:], x[:3]),
            written,
            carried,
        )

    check(function, every_value(name), np.int32([3, 1, 3]))


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(name):
    def function(x, y):
        arithmetic = x + y, x - y, x * y, -x, lax.div(x, y), lax.rem(x, y), lax.max(x, y), x < y
        bits = x & y, ~x, x << y, lax.shift_right_logical(x, y), lax.shift_right_arithmetic(x, y)
        return arithmetic, bits

    x, y = np.meshgrid(*[every_value(name)] * 2)
    check(function, x, y)


@pytest.mark.parametrize("name", FLOATS[:2])
def test_floats_compute(name):
    def function(x, y):
        product = jnp.matmul(x[:8, :8], y[:8, :8], preferred_element_type="float32")
        return x + y, x * y, -x, x < y, jnp.isnan(x), x.max(0), x.argmax(1), jnp.sort(y, 0), product

    x, y = np.meshgrid(*[every_value(name)[::7]] * 2)
    check(function, x, y)


@pytest.mark.parametrize("wide", ["uint8", "int32", "float4_e2m1fn"])
@pytest.mark.parametrize("name", ["int4", "uint2"])
def test_packed_checkpoints_unpack(name, wide):
    def function(x):
        unpacked = lax.bitcast_convert_type(x, name)
        return unpacked, lax.bitcast_convert_type(unpacked, wide)

    x = np.random.default_rng(0).integers(16, size=48, dtype=np.uint8)
    x = (x if "4" in wide else x * 16 + x[::-1]).view(jnp.dtype(wide))
    unpacked, packed = on_npu(function, x)
    bits, width = jnp.iinfo(jnp.dtype(name)).bits, 4 if "4" in wide else 8
    expected = x.view(np.uint8)[:, None] >> np.arange(0, width, bits, dtype=np.uint8) & 2**bits - 1
    assert unpacked.tobytes() == expected.tobytes() and packed.tobytes() == x.tobytes()


@pytest.mark.parametrize("name", ["int4", "uint4"])
def test_4_bit_weights_reach_the_kernel(name):
    def layer(x, w, scale):
        return x @ w.T.astype(x.dtype) * scale

    args = (
        array((8, 64), jnp.bfloat16),
        np.resize(every_value(name), (33, 64)),
        array((33,), jnp.bfloat16),
    )
    assert_same(on_npu(layer, *args), on_cpu(layer, *args), roundings=2)
    assert "aclnnWeightQuantBatchMatmulV2" in [
        each.kernel for each in jax_aclnn.explain(layer, *args).launches
    ]


@pytest.mark.parametrize("name", SOME)
def test_through_a_callback_and_between_devices(name):
    def function(x):
        return jax.pure_callback(lambda x: x[::-1], x, x).astype("float32")

    x, mesh = every_value(name), jax.sharding.Mesh(jax.devices()[:2], ("i",))
    assert_same(on_npu(function, x), x[::-1].astype(np.float32))
    gather = jax.jit(lambda x: x[::-1], out_shardings=jax.NamedSharding(mesh, jax.P()))
    assert_same(np.asarray(gather(jax.device_put(x, jax.NamedSharding(mesh, jax.P("i"))))), x[::-1])
