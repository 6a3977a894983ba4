"""`jax.profiler.trace` shows what each NPU ran."""

import contextlib
import gzip
import json
import tempfile
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach
from jax_aclnn.testing import emulator

# The newest jaxlib aborts if this warning of its own is an error.
pytestmark = pytest.mark.filterwarnings("ignore:builtin type event_stats has no __module__")

X = np.eye(8, dtype=np.float32)


def lines_in(folder):
    """The events of the NPUs, by the device's number and the line's name."""
    profile = jax.profiler.ProfileData.from_file(str(*Path(folder).rglob("*.xplane.pb")))
    assert profile.find_plane_with_name("/host:CPU")
    planes = {i: f"/device:CUSTOM:{device!r}" for i, device in enumerate(jax.devices())}
    found = ((i, profile.find_plane_with_name(name)) for i, name in planes.items())
    lines = ((i, line) for i, plane in found if plane for line in plane.lines)
    return {
        (i, line.name): [
            types.SimpleNamespace(name=x.name, stats=dict(x.stats)) for x in line.events
        ]
        for i, line in lines
    }


@contextlib.contextmanager
def profiled():
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            yield (lines := {})
        lines.update(lines_in(folder))


def names(events):
    return [event.name for event in events]


@jax.jit
def power(x):
    with jax.named_scope("läyer"):
        return lax.fori_loop(0, 9, lambda _, y: y @ x, x)


def test_each_kernel_has_its_time_its_scope_and_its_source(tmp_path):
    for _ in range(3):
        x = power(X).block_until_ready()
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        with jax.profiler.TraceAnnotation("steps"):
            power(x).block_until_ready()
        power(x)  # Nothing waits for this one.
    lines = lines_in(tmp_path)
    assert lines.keys() == {(0, "Kernels"), (0, "Programs")}
    assert names(lines[0, "Programs"]) == ["jit_power"] * 2
    products = [event for event in lines[0, "Kernels"] if event.name == "aclnnMm"]
    assert len(products) == 18
    stats = products[-1].stats
    assert "läyer" in stats["scope"] and stats["program"] == "jit_power"
    assert stats["source"] == f"{__file__}:{power.__wrapped__.__code__.co_firstlineno + 3}"
    assert stats["device_kernel"] == "emulated_aclnnMm" and "float32[8,8]" in stats["arguments"]

    [path] = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    [steps] = (event for event in events if event.get("name") == "steps")
    kernels = [event for event in events if event.get("name") == "aclnnMm"]
    is_within = [steps["ts"] < each["ts"] < steps["ts"] + steps["dur"] for each in kernels]
    assert is_within == [True] * 9 + [False] * 9 and kernels[0]["args"]["scope"] == stats["scope"]

    with jax_aclnn.trace() as calls:
        power(x)
    assert all(call.replayed for call in calls)


def test_the_threads_of_several_devices_keep_their_labels_apart():
    def differently(x):
        with jax.named_scope("own"):
            y = lax.switch(lax.axis_index("i") % 2, [lambda: power(x), lambda: jnp.sort(x)])
        with jax.named_scope("shared"):
            return lax.all_gather(lax.psum(y, "i"), "i")

    mesh, rows = jax.sharding.Mesh(jax.devices()[2:6], "i"), jax.P("i")
    step = jax.jit(jax.shard_map(differently, mesh=mesh, in_specs=rows, out_specs=rows))
    step(x := np.tile(X, (4, 1)))
    with profiled() as lines:
        step(x)
    assert {device for device, _ in lines} == {2, 3, 4, 5}
    for device in range(2, 6):
        assert ("aclnnSort" in names(lines[device, "Kernels"])) == device % 2
        assert names(lines[device, "Collectives"]) == ["HcclAllReduce", "HcclAllGather"]
        for event in lines[device, "Kernels"] + lines[device, "Collectives"]:
            assert event.stats["device_kernel"] == f"emulated_{event.name}"
        assert "shared" in lines[device, "Collectives"][0].stats["scope"]


def test_a_generated_kernel_is_shown():
    def chain(x):
        return jnp.tanh(x * x + 1) - x

    [launch] = jax_aclnn.explain(chain, X).launches
    with profiled() as lines:
        jax.jit(chain)(X)
    [event] = lines[0, "Kernels"]
    assert event.name == launch.kernel and launch.ir and event.stats["source"] == launch.source


def test_a_fault_in_a_profile_is_still_raised_afterwards():
    emulator.fault_next("aclnnMm")
    with profiled():
        result = power(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="injected fault"):
        result.block_until_ready()


@pytest.mark.parametrize(
    ("function", "status", "advice"),
    [("msptiSubscribe", 2, "stop the other"), ("msptiActivityEnable", 6, "LD_PRELOAD")],
)
def test_if_mspti_refuses_it_warns_once_and_profiles_the_host(function, status, advice, capfd):
    for _ in range(2):
        emulator.fail_next(function, status)
        with profiled() as lines:
            power(X)
        assert not lines
    assert capfd.readouterr().err.count(advice) == 1
    assert find_breach(ASSUMPTIONS["MSPTI sees launches"], jax.devices()[1]) is None


def test_the_probe_finds_an_mspti_that_records_nothing(capfd, monkeypatch):
    trace = jax.profiler.trace

    @contextlib.contextmanager
    def blind_trace(folder):
        with trace(folder):
            library.load("emulator").msptiActivityDisable(2)
            yield

    monkeypatch.setattr(jax.profiler, "trace", blind_trace)
    assert "does not have it" in find_breach(ASSUMPTIONS["MSPTI sees launches"], jax.devices()[0])
    assert "recorded none of the launches" in capfd.readouterr().err


def test_a_cann_without_mspti_and_then_with_it(run_python, tmp_path):
    program = """
import os, pathlib, sys, jax
os.dup2(1, 2)
folder, libraries = map(pathlib.Path, sys.argv[1:])
for name in "abc":
    if name == "c":
        (libraries / "libmspti.so").symlink_to("libhccl.so")
    with jax.profiler.trace(folder / name):
        jax.numpy.ones((2, 2)) @ jax.numpy.ones((2, 2))
    print(b"emulated_aclnnMm" in next((folder / name).rglob("*.pb")).read_bytes(), flush=True)
"""
    root = emulator.install(tmp_path / "cann")
    settings = {"ASCEND_HOME_PATH": root, "JAX_PLATFORMS": "npu,cpu"}
    output = run_python(program, tmp_path, root / "lib64", **settings)
    assert output.count("MSPTI could not be loaded") == 1 and "libmspti.so" in output
    assert output.split()[-3:] == ["False", "False", "True"]
