"""Layers in plain JAX become their kernels, with the CPU's answers. Near misses do not."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import assert_same, kernels_of, on_cpu, on_npu

from jax_aclnn._npu.passes.norms import FEWEST_CHANNELS

# With generated kernels, a layer may share one with its neighbours.
pytestmark = pytest.mark.usefixtures("aclnn_only")

SHAPE = 2, 5, 5  # equal sizes, so that a mistaken axis would still fit


def flax(module, **options):
    def apply(x, w, b):
        layer = module(dtype=x.dtype, **options)
        names = jax.eval_shape(layer.init, jax.random.key(0), x).get("params", {})
        return layer.apply({"params": {k: {"scale": w, "bias": b}[k] for k in names}}, x)

    return apply


def equinox(x, w, b):
    layer = eqx.tree_at(lambda norm: (norm.weight, norm.bias), eqx.nn.LayerNorm(5), (w, b))
    return jax.vmap(jax.vmap(layer))(x).astype(x.dtype)


def by_hand(x, w, b, ddof=0, axis=-1):
    deviation = x - x.mean(axis, keepdims=True)
    y = deviation / jnp.sqrt(x.var(axis, keepdims=True, ddof=ddof) + 1e-5)
    return (y * w + b).astype(x.dtype)


def rms_by_hand(x, w, b):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def gelu_by_hand(x, cubic=0.044715):
    return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + cubic * x * x * x)))


def of_x(function, *args):
    return lambda x, w, b: function(x, *args)


LAYER_NORM, RMS_NORM = ["LayerNorm", "LayerNormBackward"], ["RmsNorm", "RmsNormGrad"]
GELU, SOFTMAX = ["GeluV2", "GeluBackwardV2"], ["Softmax", "SoftmaxBackward"]
# The newest JAX differentiates erfc with tricks on bits, which are no polynomial.
IS_ERFC_PLAIN = "bitcast" not in str(jax.make_jaxpr(jax.grad(jax.lax.erfc))(0.5))
LAYERS = {
    "flax layer norm": (flax(nn.LayerNorm), LAYER_NORM),
    "two-pass variance": (flax(nn.LayerNorm, use_fast_variance=False), LAYER_NORM),
    "no bias": (flax(nn.LayerNorm, use_bias=False), LAYER_NORM),
    "no scale": (flax(nn.LayerNorm, use_scale=False), LAYER_NORM),
    "equinox layer norm": (equinox, LAYER_NORM),
    "layer norm by hand": (by_hand, LAYER_NORM),
    "two axes": (lambda x, w, b: by_hand(x, jnp.outer(w, w), b, axis=(1, 2)), LAYER_NORM),
    "weight along another axis": (lambda x, w, b: by_hand(x, w[:, None], b[:, None]), LAYER_NORM),
    "frozen weight": (lambda x, w, b: by_hand(x, jax.lax.stop_gradient(w), b), LAYER_NORM),
    "no weight": (
        of_x(
            lambda x: (
                (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
            )
        ),
        LAYER_NORM,
    ),
    "flax rms norm": (flax(nn.RMSNorm), RMS_NORM),
    "rms norm by hand": (rms_by_hand, RMS_NORM),
    "gelu": (of_x(jax.nn.gelu), GELU),
    "gelu by hand": (of_x(gelu_by_hand), GELU),
    "exact gelu": (of_x(jax.nn.gelu, False), GELU[1:] * IS_ERFC_PLAIN),
    "softmax": (of_x(jax.nn.softmax), SOFTMAX),
    "softmax along another axis": (of_x(jax.nn.softmax, 1), SOFTMAX),
    "transposed softmax": (of_x(lambda x: jax.nn.softmax(x.mT)), SOFTMAX),
    "log softmax": (of_x(jax.nn.log_softmax), ["LogSoftmax", "LogSoftmaxBackward"]),
}
FUSED = {kernel for _, kernels in LAYERS.values() for kernel in kernels}
COMMON = "flax layer norm", "flax rms norm", "gelu", "softmax", "log softmax"


def inputs(dtype="float32", shape=SHAPE):
    random = np.random.default_rng(0)
    g, x = random.normal(size=(2, *shape)).astype(jnp.dtype(dtype))
    return g, x, *random.uniform(0.5, 2, (2, shape[-1])).astype(np.float32)


def with_gradients(layer):
    def function(g, *primals):
        y, backward = jax.vjp(layer, *primals)
        return y, backward(g)

    return function


def fused_kernels(function, *args):
    """Also checks the answers, against the CPU's in float32."""
    wide = jax.tree.map(lambda x: x.astype(np.float32), args)
    actual = jax.tree.map(lambda x: x.astype(np.float32), on_npu(function, *args))
    tolerance = 2e-5 if args[0].dtype == np.float32 else 6e-2
    assert_same(actual, on_cpu(function, *wide), tolerance / 2e-6, tolerance)
    return [kernel for kernel in kernels_of(function, *args) if kernel in FUSED]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients_are_a_kernel_each(name):
    layer, kernels = LAYERS[name]
    assert fused_kernels(with_gradients(layer), *inputs()) == kernels


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", COMMON[:-1])  # log_softmax keeps its result in float32
def test_half_precision_needs_no_cast(name, dtype):
    function, kernels = with_gradients(LAYERS[name][0]), LAYERS[name][1]
    assert fused_kernels(function, *inputs(dtype)) == kernels
    assert "Cast" not in kernels_of(function, *inputs(dtype))


def test_a_float32_result_of_half_precision_is_not_rounded():
    _, x, *_ = inputs("bfloat16")
    function = lambda x: jax.nn.softmax(x.astype(jnp.float32))  # noqa: E731
    assert "Softmax" in kernels_of(function, x)
    assert_same(on_npu(function, x), on_cpu(function, x), 2)


def in_a_scan(layer):
    return lambda x, w, b: jax.lax.scan(
        lambda x, _: (jax.checkpoint(layer)(x, w, b), None), x, length=2
    )[0]


SETTINGS = {
    "beside a path around it": lambda layer: lambda x, w, b: x + layer(x, w, b),
    "beside another use": lambda layer: lambda x, w, b: jnp.sin(x) * layer(x, w, b) + x * x,
    "twice in a row": lambda layer: lambda x, w, b: layer(layer(x, w, b), w, b),
    "twice on one input": lambda layer: lambda x, w, b: layer(x, w, b) * layer(x, b, w),
    "under vmap": lambda layer: jax.vmap(layer, (0, None, None)),
    "in a scan with remat": in_a_scan,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "name", [COMMON[0], *(pytest.param(n, marks=pytest.mark.long) for n in COMMON[1:])]
)
def test_a_layer_among_other_operations(name, setting):
    layer, kernels = LAYERS[name]
    assert set(fused_kernels(with_gradients(SETTINGS[setting](layer)), *inputs())) == set(kernels)


@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (3, 1, 5), (4, 1), (0, 5), (1,) * 8 + (5,)])
@pytest.mark.parametrize("name", ["flax layer norm", "softmax"])
@pytest.mark.long
def test_odd_shapes(name, shape):
    layer, kernels = LAYERS[name]
    has_kernel = shape[-1] > 1 and 0 not in shape and len(shape) <= 8
    found = fused_kernels(with_gradients(layer), *inputs(shape=shape))
    assert found == (kernels if has_kernel else [])


def rows_swapped(x):
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1)[:, None, :]


NEAR_MISSES = {
    "another cubic": of_x(gelu_by_hand, 0.0448),
    "unbiased variance": lambda x, w, b: by_hand(x, w, b, ddof=1),
    "another axis": lambda x, w, b: by_hand(x, w, b, axis=1),
    "rows swapped": of_x(rows_swapped),
    "no shift": of_x(lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)),
    "a gradient stopped": of_x(
        lambda x: x * jax.lax.stop_gradient(jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6))
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert fused_kernels(with_gradients(NEAR_MISSES[name]), *inputs()) == []


@pytest.mark.parametrize("name", COMMON)
def test_forward_mode_and_second_derivatives_are_right(name):
    layer = LAYERS[name][0]

    def function(g, x, w, b):
        gradient = jax.grad(lambda x: (layer(x, w, b) * g).sum())
        return jax.jvp(lambda x: layer(x, w, b), (x,), (g,)), jax.jvp(gradient, (x,), (g,))

    fused_kernels(function, *inputs())


@pytest.mark.parametrize("name", COMMON)
def test_infinities_nan_and_constant_rows(name):
    _, x, w, b = inputs()
    x[0, 0, 0], x[0, 1, 1], x[0, 2, 2], x[0, 3], x[0, 4] = np.inf, -np.inf, np.nan, -np.inf, 3
    actual, expected = (run(LAYERS[name][0], x, w, b) for run in (on_npu, on_cpu))
    assert_same(actual, expected, 10, 1e-6)


def batch_norm(x, w, b, axis=-1):
    variables = {"params": {"scale": w, "bias": b}, "batch_stats": {"mean": b, "var": w}}
    layer = nn.BatchNorm(False, axis, momentum=0.5, dtype=x.dtype)
    return layer.apply(variables, x, mutable="batch_stats")


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((2, 3, 2, FEWEST_CHANNELS), -1, "float32"),
        ((2, 3, 2, FEWEST_CHANNELS), -1, "bfloat16"),
        ((3, FEWEST_CHANNELS, FEWEST_CHANNELS), 1, "float32"),
        ((FEWEST_CHANNELS, FEWEST_CHANNELS), -1, "float32"),
        ((6, FEWEST_CHANNELS - 1), -1, "float32"),
    ],
)
def test_batch_norm_gives_its_statistics_too(shape, axis, dtype):
    def function(g, *primals):
        y, backward, averages = jax.vjp(lambda *a: batch_norm(*a, axis), *primals, has_aux=True)
        return y, backward(g), averages

    args = inputs(dtype, shape)
    assert fused_kernels(function, *args) == []
    found = kernels_of(function, *args)
    if shape[axis] >= FEWEST_CHANNELS:
        two_averages, overflow = ["Mul", "Mul", "Add"] * 2, ["Mul", *["LtTensor", "SWhere"] * 2]
        assert sorted(found) == sorted(["BatchNorm", "BatchNormBackward", *two_averages, *overflow])
    else:
        assert "BatchNorm" not in found


def test_half_precision_does_not_hide_an_unbiased_variance():
    assert "LayerNorm" not in kernels_of(
        NEAR_MISSES["unbiased variance"], *inputs("bfloat16", (2, 72))[1:]
    )


@pytest.mark.parametrize("name", ["flax layer norm", "equinox layer norm", "exact gelu", "softmax"])
def test_a_sharded_layer_is_fused_too(name):
    (layer, kernels), (g, x, w, b) = LAYERS[name], inputs()
    g, x = jax.device_put(
        (g, x), jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.P("i"))
    )
    assert [k for k in kernels_of(with_gradients(layer), g, x, w, b) if k in FUSED] == kernels
