"""A kernel lowering is the kernel and a few repairs, and it launches no kernel twice."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from table import SAMPLES, assert_close

import jax_aclnn as ja
from jax_aclnn._core.registry import FUNCTIONS
from jax_aclnn._core.samples import Draw
from jax_aclnn._families import foreach_norm
from jax_aclnn.testing import emulator

# On an NPU each of these operations is a launch.
MOST_FOR_AN_ACTIVATION = 24
MOST_OPERATIONS = {
    "binary_cross_entropy_with_logits": 30,
    "nll_loss": 36,
    "nll_loss2d": 36,
    "cross_entropy": 40,
}
MOST_WITH_SMOOTHING_AND_WEIGHTS = 52
FREE = ("constant", "broadcast_in_dim", "reshape")
WITH_BACKWARD_KERNEL = [s for s in SAMPLES if FUNCTIONS[s.operator][0].backward_kernels]


def operations_on_npu(function, *args):
    """By name, with calls inlined. A custom call counts under its kernel's name."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("npu",)).as_text()
    bodies = dict(re.findall(r"func\.func \w+ @(\w+)\(.*?\n(.*?)\n  }", text, re.DOTALL))

    def walk(name):
        for line in bodies[name].splitlines():
            if found := re.search(r"custom_call @jax_aclnn\.v\d+\.(\w+)", line):
                yield found[1]
            elif found := re.search(r"\bcall @(\w+)", line):
                yield from walk(found[1])
            elif found := re.search(r'= "?(?:stablehlo|chlo)\.(\w+)', line):
                yield found[1]

    return collections.Counter(name for name in walk("main") if name not in FREE)


def value_and_gradient(function):
    def both(x, *others):
        y, pullback = jax.vjp(lambda x: function(x, *others), x)
        return y, pullback(jnp.ones_like(y))

    return both


def kernels_in(operations):
    return {name: count for name, count in operations.items() if name.startswith("aclnn")}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("sample", WITH_BACKWARD_KERNEL, ids=str)
def test_value_and_gradient_take_few_operations_and_each_kernel_once(sample, dtype):
    args = sample.arrays(Draw((6,), dtype))
    operations = operations_on_npu(value_and_gradient(table.function_of(sample)), *args)
    most = MOST_OPERATIONS.get(sample.operator, MOST_FOR_AN_ACTIVATION)
    if "label_smoothing" in sample.options:
        most = MOST_WITH_SMOOTHING_AND_WEIGHTS
    assert operations.total() <= most, operations
    assert kernels_in(operations) == {k.name: 1 for k in FUNCTIONS[sample.operator][0].kernels}


def test_smoothing_alone_keeps_within_the_limit_of_cross_entropy():
    loss = value_and_gradient(lambda x, y: ja.cross_entropy(x, y, label_smoothing=0.1))
    operations = operations_on_npu(loss, *Draw((6,), jnp.bfloat16).labelled(3))
    assert operations.total() <= MOST_OPERATIONS["cross_entropy"], operations


@pytest.mark.parametrize("name", ["hardshrink", "softshrink", "leaky_relu"])
def test_no_kernel_is_launched_as_an_identity(name):
    traced = operations_on_npu(value_and_gradient(getattr(ja, name)), np.ones(3, np.float32), 0.25)
    assert not kernels_in(traced)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (ja.softmax, "aclnnSoftmax"),
        (ja.sigmoid, "aclnnSigmoid"),
        (lambda x: x * ja.cross_entropy(x, np.int32([0, 2])), "aclnnLogSoftmax"),
    ],
)
def test_a_forward_kernel_runs_once_for_each_step_of_a_scan(function, kernel, on_emulator):
    def loss(x):
        return jax.lax.scan(lambda x, _: (function(x), None), x, length=5)[0].sum()

    gradient = jax.jit(jax.value_and_grad(loss))
    jax.block_until_ready(gradient(Draw((2, 3), jnp.bfloat16).floats()))
    assert emulator.call_counts()[kernel] == emulator.call_counts()[f"{kernel}Backward"] == 5
    x = Draw((2, 3)).floats()
    with ja.backend("xla"):
        expected = gradient(x)
    assert_close(gradient(x), expected, 1e-4, 1e-6)


def spanning(low, high):
    magnitudes = np.geomspace(low, high, 2001).astype(np.float32)
    return np.concatenate([magnitudes, -magnitudes])


@pytest.mark.usefixtures("on_emulator")
class TestRepairs:
    @pytest.mark.parametrize("name", ["tanh", "sinh", "expm1", "log1p", "asin"])
    def test_foreach_near_zero(self, name):
        x = spanning(1e-30, 0.45)
        expected = table.REFERENCES[f"foreach_{name}"]([np.float64(x)])
        assert_close(getattr(ja, f"foreach_{name}")([x]), expected, 4e-6, 0)

    @pytest.mark.parametrize("name", ["sin", "cos", "tan", "atan"])
    def test_foreach_far_out(self, name):
        x = spanning(1e3, 3e38)
        expected = table.REFERENCES[f"foreach_{name}"]([np.float64(x)])
        assert_close(getattr(ja, f"foreach_{name}")([x]), expected, 4e-6, 2e-7)

    @pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
    @pytest.mark.parametrize("name", ["silu", "mish", "gelu", "hardswish", "softplus", "elu"])
    def test_activations_over_the_whole_range(self, name, dtype):
        x = spanning(1e-3, float(jnp.finfo(dtype).max) / 1.01).astype(dtype)
        with np.errstate(all="ignore"):
            expected = table.REFERENCES[name](np.float64(x))
        assert_close(getattr(ja, name)(x), expected, table.TOLERANCES[x.dtype.name], 2e-7)

    @pytest.mark.parametrize("alpha", [1.0, -1e30])
    def test_elu_near_zero(self, alpha):
        x = spanning(1e-30, 0.45)
        assert_close(ja.elu(x, alpha), table.REFERENCES["elu"](np.float64(x), alpha), 4e-6, 0)

    @pytest.mark.parametrize("delta", [1e-20, 1e-7, 0.3, 1e10, 1e30, 3e38])
    def test_huber_loss_over_the_whole_range(self, delta):
        def both(x, delta):
            return value_and_gradient(ja.huber_loss)(x, 0.0, "none", delta)

        x = spanning(1e-6, 3e38)
        with np.errstate(over="ignore"):
            losses = np.float32(table.REFERENCES["huber_loss"](np.float64(x), 0, "none", delta))
        for actual in jax.jit(lambda x, traced: [both(x, delta), both(x, traced)])(x, delta):
            assert_close(actual, (losses, (np.clip(x, -delta, delta),)), 4e-6, 0)

    @pytest.mark.parametrize("target", [0, 1e-9, 0.3, 1])
    def test_binary_cross_entropy_over_the_whole_range(self, target):
        x, options = spanning(1e-3, 1e37), {"reduction": "none", "pos_weight": 2.5}
        reference = table.REFERENCES["binary_cross_entropy_with_logits"]
        expected = reference(np.float64(x), np.float64(np.float32(target)), **options)
        assert_close(
            ja.binary_cross_entropy_with_logits(x, target, **options), expected, 4e-6, 4e-6
        )

    def test_the_float16_mean_gradient_of_kl_div_does_not_vanish(self):
        count, loss_scale = 3_000_000, 30_000
        x, target = np.zeros(count, np.float16), np.ones(count, np.float16)
        gradient = jax.grad(lambda x: loss_scale * ja.kl_div(x, target))(x)
        assert_close(np.unique(gradient), np.array([-loss_scale / count]), 2**-11, 0)

    @pytest.mark.parametrize("beta", [1e-8, -1e-8, 1e-5])
    def test_softplus_with_a_tiny_beta_on_the_950(self, beta):
        with emulator.configured(soc="Ascend950PR_9599"):
            y = jax.jit(lambda x: ja.softplus(x, beta))(np.float32([0]))
            assert_close(y, np.array([math.log(2) / beta]))

    @pytest.mark.parametrize(
        ("size", "kernel"), [(100, "aclnnForeachNorm"), (101, "aclnnForeachMulList")]
    )
    def test_a_list_too_large_for_the_norm_kernel(self, size, kernel, monkeypatch):
        monkeypatch.setattr(foreach_norm, "MOST_ELEMENTS", 100)
        norms = ja.foreach_norm([np.ones(36, np.float32), np.ones(size - 36, np.float32)])
        assert_close(norms, [np.array(6), np.array(math.sqrt(size - 36))])
        assert [launch.kernel for launch in emulator.launches()] == [kernel]
