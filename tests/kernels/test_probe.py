"""Huawei's plugin drops custom calls without a word, so a live npu backend is probed first."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest

import jax_aclnn
from jax_aclnn._kernels import launcher, probe
from jax_aclnn._settings import Settings
from jax_aclnn.testing import emulator

# A second CPU client stands in for the plugin, and an imitation CANN for the chip.
WITH_A_LIVE_NPU = """
import contextlib, io, json, unittest.mock
import jax, jax.extend.backend, jax.numpy as jnp, jax_aclnn
from jaxlib import xla_client
from jax_aclnn._cli import main
from jax_aclnn._kernels import launcher

jax.extend.backend.register_backend_factory("npu", xla_client.make_cpu_client, priority=-1)

def lower(backend, platform="npu"):
    with jax_aclnn.backend(backend):
        gradient = jax.jit(jax.grad(lambda x: jax_aclnn.silu(x).sum()))
        return gradient.trace(jnp.ones(3)).lower(lowering_platforms=(platform,)).as_text()

def doctor():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["doctor"])
    return output.getvalue()

def attempt(action, *arguments):
    try:
        return ["returned", action(*arguments)]
    except RuntimeError as error:
        return ["raised", str(error)]

def zeros(operands, results, *_, **__):
    return [jnp.zeros(result.shape, result.dtype) for result in results]

seen = {}
with unittest.mock.patch.object(launcher, "custom_call", zeros):
    for backend in ("auto", "ascend", "xla"):
        seen[f"dropping, {backend}"] = attempt(lower, backend)
    seen["dropping, loaded programs"] = attempt(jax_aclnn.register_targets)
    seen["dropping, doctor"] = doctor()
    seen["dropping, cpu"] = attempt(lower, "ascend", "cpu")
jax.clear_caches()
with jax_aclnn.trace() as calls:
    seen["working"] = [attempt(lower, backend) for backend in ("auto", "ascend")]
    seen["working, doctor"] = doctor()
seen["probes"] = [[call.kernel, call.library] for call in calls]
print(json.dumps(seen))
"""


@pytest.fixture
def verify(on_emulator):
    probe.verify.cache_clear()
    yield lambda: probe.verify(jax.devices("cpu")[1], Settings("emulator"))
    probe.verify.cache_clear()


def test_a_backend_that_runs_custom_calls_is_probed_once(verify):
    verify()
    verify()
    assert [launch.kernel for launch in emulator.launches()] == ["aclnnMseLoss"]


@pytest.mark.parametrize("leftover", [jnp.zeros_like, jnp.copy], ids=["zeros", "stale input"])
def test_a_backend_that_drops_custom_calls_is_refused(verify, monkeypatch, leftover):
    monkeypatch.setattr(launcher, "custom_call", lambda operands, *_, **__: [leftover(operands[0])])
    with pytest.raises(RuntimeError, match=r'does not run custom calls.*backend\("ascend"\)'):
        verify()


def test_a_failed_probe_gives_its_cause_and_is_not_remembered(verify):
    emulator.fail_next("aclnnMseLoss", 507899)
    with pytest.raises(RuntimeError, match=r"(?s)failed a probe.*507899.*JAX_PLATFORMS=cpu"):
        verify()
    verify()
    assert len(emulator.launches()) == 1


def under_shard_map(function):
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))

    def mapped(x):
        with jax.set_mesh(mesh), jax.default_device(None):
            spec = jax.P("i")
            return jax.shard_map(function, in_specs=spec, out_specs=spec)(jax.device_put(x, spec))

    return mapped


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.vmap, jax.disable_jit(), under_shard_map],
    ids=["jit", "vmap", "disable_jit", "shard_map"],
)
def test_the_probe_runs_apart_from_the_program_around_it(verify, transform):
    def function(x):
        verify()
        assert len(emulator.launches()) == 1
        return x

    np.testing.assert_array_equal(transform(function)(np.float32([1, 2, 3, 4])), [1, 2, 3, 4])


def test_lowering_for_npu_needs_no_plugin_and_runs_nothing():
    with jax_aclnn.trace() as calls:
        lowered = jax.jit(jax_aclnn.silu).trace(np.ones(7)).lower(lowering_platforms=("npu",))
    assert "aclnnSilu" in lowered.as_text()
    assert calls == []


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    root = emulator.install(tmp_path_factory.mktemp("probe") / "cann")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "JAX_"))}
    process = processes.run(WITH_A_LIVE_NPU, environment=inherited | {"ASCEND_HOME_PATH": root})
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("use", ["auto", "ascend", "loaded programs"])
def test_a_live_npu_that_drops_calls_is_refused_before_any_program_runs(seen, use):
    outcome, message = seen[f"dropping, {use}"]
    assert outcome == "raised"
    assert "a probe gave [0. 0. 0.]" in message


def test_a_live_npu_that_drops_calls_leaves_the_ways_out_open(seen):
    assert seen["dropping, xla"][0] == seen["dropping, cpu"][0] == "returned"
    assert "does not run custom calls" in seen["dropping, doctor"]


def test_a_live_npu_that_runs_calls_gets_them_after_one_probe(seen):
    for outcome, text in seen["working"]:
        assert outcome == "returned"
        assert "@jax_aclnn.v1.aclnnSiluBackward(" in text
        assert "aclnnMseLoss" not in text
    assert seen["probes"] == [["aclnnMseLoss", "cann"]]
    assert "runs our custom calls" in seen["working, doctor"]
