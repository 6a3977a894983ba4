"""The models in examples/ give the CPU's losses, with no host operation."""

import collections
import importlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from against_cpu import assert_same

import jax_aclnn

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = ["gpt", "resnet", "unet", "lstm"]
DTYPES = [("float32", 1e-3), pytest.param("bfloat16", 5e-2, marks=pytest.mark.long)]
CPU = jax.devices("cpu")[0]


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def load(*names):
    return map(importlib.import_module, names)


def on_cpu_too(task):
    """Initialising there would take longer than the test."""
    copies = jax.device_put(jax.device_get(task[1:]), CPU)
    return task._make([task.loss, *copies])


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(
    "name", [MODELS[0], *(pytest.param(x, marks=pytest.mark.long) for x in MODELS[1:])]
)
def test_the_losses_are_the_cpus(name, dtype, tolerance):
    example, training = load(name, "training")
    task = example.make_task(dtype)
    with jax.default_device(CPU), jax_aclnn.backend("xla"):
        _, expected = training.train(on_cpu_too(task), 4)
    state, losses = training.train(task, 4)
    np.testing.assert_allclose(losses, expected, tolerance)
    assert losses[-1] < losses[0]
    assert {x.device.platform for x in jax.tree.leaves(state)} == {"npu"}


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
def test_the_llama_on_the_fused_kernels_matches_plain_jax_on_the_cpu(dtype, tolerance):
    llama, training = load("llama", "training")
    with jax.default_device(CPU):
        _, expected = training.train(llama.make_task(dtype, llama.PLAIN), 6)
    task = llama.make_task(dtype)
    np.testing.assert_allclose(training.train(task, 6)[1], expected, tolerance)
    report = jax_aclnn.explain(training.step, task.loss, training.start(task), task.batch)
    names = (launch.kernel.removeprefix("aclnn").removesuffix("V2") for launch in report.launches)
    counts = collections.Counter(names)
    each_layer = {
        "FlashAttentionScore": 1,
        "RotaryPositionEmbedding": 2,
        "SwiGlu": 1,
        "RmsNorm": 2.5,
    }
    for kernel, count in each_layer.items():  # so no forward kernel runs twice
        assert counts[kernel] == counts[f"{kernel}Grad"] == count * llama.LAYERS


@pytest.mark.long
def test_the_gpt_writes_what_it_learnt_and_updates_its_cache_in_place():
    gpt, training = load("gpt", "training")
    model, (state, _) = gpt.GPT(), training.train(gpt.make_task("float32"), 40)
    assert gpt.write(model, state.params, "the q") == gpt.TEXT[: model.length + 1]

    def addresses(cache):
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(cache) if x.ndim]

    rest = np.int32([5]), 0, jax.random.key(0)
    cache, _ = gpt.decode(model, state.params, model.empty_cache(1), *rest)
    before = addresses(cache)
    assert addresses(gpt.decode(model, state.params, cache, *rest)[0]) == before


# Orbax uses a name that the newest JAX has deprecated.
@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding:DeprecationWarning")
@pytest.mark.parametrize(("source", "target"), [("npu", "cpu"), ("cpu", "npu")])
def test_an_orbax_checkpoint_moves_between_platforms(source, target, tmp_path):
    [orbax] = load("orbax.checkpoint")
    tree = {
        name: np.arange(6).reshape(2, 3).astype(name) for name in ("float32", "bfloat16", "int32")
    }
    place = jax.sharding.SingleDeviceSharding(jax.devices(target)[0])
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), tree)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", jax.device_put(tree, jax.devices(source)[0]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", like)
    assert {x.device.platform for x in restored.values()} == {target}
    assert_same(jax.device_get(restored), tree)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_it_runs_as_a_script(name):
    chosen = {"JAX_PLATFORMS": "npu,cpu", "JAX_ACLNN_BACKEND": "emulator"}
    command = [sys.executable, EXAMPLES / f"{name}.py", "--steps=2"]
    assert "On npu:0" in subprocess.check_output(command, env=os.environ | chosen, text=True)
