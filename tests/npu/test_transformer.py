"""The plain JAX transformer of examples/, tiny, against the CPU on one NPU and on eight."""

import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn

TINY = dict(layers=2, width=32, heads=4, key_heads=2, head_size=8, hidden=32, vocabulary=64)
EXPERTS = {"experts": 4, "chosen": 2}
TOKENS = np.random.default_rng(0).integers(64, size=(8, 9), dtype=np.int32)
long = pytest.mark.long


@pytest.fixture
def transformer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("transformer")


def on_cpu(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(function(*args))


def initial(transformer, config, is_stacked):
    return on_cpu(jax.jit(lambda: transformer.initialise(config, jax.random.key(0), is_stacked)))


def placed(transformer, config, devices, params):
    """Fully sharded, with the batch split too."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    shardings = jax.tree.map(lambda x: transformer.fully_sharded(mesh, x), params)
    rows = jax.NamedSharding(mesh, jax.P("i"))
    return config._replace(batch_sharding=rows), jax.device_put(params, shardings)


def kernels(report):
    return {launch.kernel for launch in report.launches}


@pytest.mark.parametrize(
    ("options", "dtype", "devices"),
    [
        ({}, "bfloat16", 8),
        pytest.param(EXPERTS, "float32", 1, marks=long),
        pytest.param({}, "float32", 1, marks=long),
        pytest.param({}, "float32", 8, marks=long),
        pytest.param({}, "bfloat16", 1, marks=long),
        pytest.param(EXPERTS, "float32", 8, marks=long),
    ],
)
def test_the_loss_and_its_gradients(transformer, options, dtype, devices):
    config = transformer.Config(**TINY, **options, dtype="float32")
    function = jax.jit(jax.value_and_grad(transformer.loss, 1), static_argnums=0)
    params = initial(transformer, config, is_stacked=True)
    expected = on_cpu(function, config, params, TOKENS)
    args = *placed(transformer, config._replace(dtype=dtype), devices, params), TOKENS
    tolerance = {"float32": 1e-4, "bfloat16": 6e-2}[dtype]
    for x, y in zip(*map(jax.tree.leaves, (function(*args), expected)), strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance * abs(y).max())
    report = jax_aclnn.explain(function, *args)
    assert report.missed == report.synchronisations == []
    assert "aclnnFlashAttentionScoreGradV2" in kernels(report)
    assert ("aclnnGroupedMatmulV4" in kernels(report)) == bool(options)


@pytest.mark.parametrize(
    ("is_int8", "devices"),
    [(True, 1), pytest.param(True, 8, marks=long), pytest.param(False, 1, marks=long)],
)
def test_decoding_with_a_cache(transformer, is_int8, devices):
    forward = jax.jit(transformer.forward, static_argnums=0)

    def logits(config, params):
        caches, results = jax.jit(lambda: transformer.empty_caches(config, 8, 16, is_int8))(), []
        for start, stop in [(0, 7), (7, 8), (8, 9)]:
            result, caches = forward(config, params, TOKENS[:, start:stop], start, caches)
            results.append(np.float32(result))
        return np.concatenate(results, 1), caches

    config = transformer.Config(**TINY)
    convert = jax.jit(lambda params: transformer.for_decoding(config, params, is_int8))
    params = on_cpu(convert, initial(transformer, config, is_stacked=False))
    expected, _ = on_cpu(logits, config, params)
    actual, caches = logits(*(args := placed(transformer, config, devices, params)))
    np.testing.assert_allclose(actual, expected, atol=0.04 * abs(expected).max())
    report = jax_aclnn.explain(forward, *args, TOKENS[:, :1], jnp.int32(9), caches)
    assert not any(launch.on_ai_cpu for launch in report.launches)
    assert ("aclnnWeightQuantBatchMatmulV2" in kernels(report)) == is_int8
