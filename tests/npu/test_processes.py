"""Choosing the platform, and ending a process that uses it."""

import json
import os

import pytest

import jax_aclnn
from jax_aclnn.testing import emulator

ASKED = {"JAX_PLATFORMS": "npu,cpu", "JAX_ACLNN_BACKEND": "emulator"}
ATTEMPT = """
def attempt(action):
    try:
        return str(action())
    except RuntimeError as error:
        return str(error)
"""


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("JAX_", "ASCEND_"))]:
        monkeypatch.delenv(name)


def test_unless_asked_for_it_changes_nothing(run_python):
    program = """
import sys, jax, jax.extend.backend
assert "npu" not in jax.extend.backend.backends() and jax.numpy.ones(2).sum() == 2
assert "jax_aclnn_plugin" in sys.modules and "jax_aclnn" not in sys.modules
import jax_aclnn
try:
    jax_aclnn.use_npu(emulate=True)
except RuntimeError as error:
    print(error)
print(jax_aclnn.explain(jax_aclnn.log_sigmoid, jax.numpy.ones(2)).launches[-1].kernel)
"""
    refusal, kernel = run_python(program, JAX_ACLNN_BACKEND="emulator").splitlines()
    assert "must come before JAX's first computation" in refusal and kernel == "aclnnLogSigmoid"


def test_the_environment_is_enough_and_exit_may_find_work_in_flight(run_python):
    program = """
import threading, jax, jax.numpy as jnp
print(jnp.arange(3).sum(), jnp.ones(1).device)
step = jax.jit(lambda x: jnp.sin(x) @ x)
x = step(jnp.ones((200, 200)))
for _ in range(20):
    x = step(x)
x.copy_to_host_async()
"""
    assert run_python(program, **ASKED) == "3 npu:0\n"


@pytest.mark.parametrize(
    "first_call",
    [
        "jax_aclnn.explain(jnp.sin, jax.ShapeDtypeStruct((2,), 'float32'))",
        "with jax_aclnn.backend('xla'): jnp.ones(2)",
    ],
)
def test_a_temporary_setting_does_not_choose_the_platform(run_python, first_call):
    program = (
        f"import jax, jax.numpy as jnp, jax_aclnn\n{first_call}\nprint(repr(jax.devices()[0]))"
    )
    assert run_python(program, **ASKED) == "NpuDevice(id=0, emulated)\n"


SHARDED_STEPS = """
import jax, jax.numpy as jnp, numpy as np
mesh = jax.sharding.Mesh(jax.devices(), ("i",))
x = jax.device_put(np.ones(4, "f"), jax.NamedSharding(mesh, jax.P("i")))
step = jax.jit(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: x * 4 / x.sum(), x))
for _ in range(5):
    x = step(x)
"""


def test_exit_destroys_graphs_and_then_communicators_and_later_hooks_can_still_run(run_python):
    program = f"""
import atexit
from jax_aclnn.testing import emulator

@atexit.register
def last():
    counts, live = emulator.call_counts(), emulator.live_resources()
    print(counts["aclmdlRIDestroy"], counts["HcclCommDestroy"], counts["aclrtDestroyStream"])
    print({{"graphs", "communicators", "queued_tasks"}} & set(live))
    print(np.asarray(step(step(step(x)))), "graphs" in emulator.live_resources())
    print(emulator.violations())
{SHARDED_STEPS}"""
    output = run_python(program, JAX_ACLNN_EMULATOR_DEVICES="2", **ASKED)
    assert output.splitlines() == ["2 2 2", "set()", "[1. 1. 1. 1.] False", "[]"]


@pytest.mark.parametrize("is_first", [True, False])
def test_exit_beside_torch_npu(run_python, is_first):
    """This does what torch_npu does with CANN, whether it is started before us or after."""
    torch_npu = """
stream, finalises = ctypes.c_void_p(), cann.aclInit(None) == 0
cann.aclrtSetDevice(0), cann.aclrtCreateStream(ctypes.byref(stream))

@atexit.register
def shut_down():
    assert not any([cann.aclrtSetDevice(0), cann.aclrtSynchronizeStream(stream)])
    assert not any([cann.aclrtDestroyStream(stream), cann.aclrtResetDevice(0)])
    if finalises:
        cann.aclFinalize()
"""
    program = f"""
import atexit, ctypes
from jax_aclnn._native import library
from jax_aclnn.testing import emulator
cann = library.load("emulator")

@atexit.register
def last():
    held = [each.message for each in emulator.violations() if "allocations" not in each.message]
    print(held, "aclFinalize" in emulator.calls(), "graphs" in emulator.live_resources())
{torch_npu + SHARDED_STEPS if is_first else SHARDED_STEPS + torch_npu}"""
    output = run_python(program, JAX_ACLNN_EMULATOR_DEVICES="2", **ASKED)
    assert output == f"[] {is_first} False\n"


def test_a_forked_child_is_refused_and_can_exit(run_python):
    program = f"""
import os, sys, warnings, jax_aclnn
{SHARDED_STEPS}
warnings.simplefilter("ignore")
one = jnp.ones(2) * 2
if os.fork() == 0:
    for action in (
        lambda: step(x), lambda: one * 2, lambda: np.asarray(one), x.block_until_ready,
        lambda: jax.device_put(np.ones(3, "f")), jax.devices()[0].memory_stats,
    ):
        try:
            jax.block_until_ready(action())
        except (RuntimeError, ValueError) as error:
            print("was forked" in str(error) and "spawn" in str(error), flush=True)
    del one
    import atexit
    atexit._run_exitfuncs()
    os._exit(0)
print(os.wait()[1], np.asarray(step(x)))
"""
    output = run_python(program, JAX_ACLNN_EMULATOR_DEVICES="2", **ASKED)
    assert output.splitlines() == ["True"] * 6 + ["0 [1. 1. 1. 1.]"]


def test_what_stops_the_platform_is_named(run_python, tmp_path):
    program = f"""{ATTEMPT}
import json, os, jax, jax_aclnn
from jax_aclnn.testing import emulator
seen = [attempt(jax.devices), attempt(jax_aclnn.use_npu)]
emulator.install(os.environ["ASCEND_HOME_PATH"])
seen.append(attempt(jax_aclnn.use_npu))
print(json.dumps(seen))
"""
    environment = {"ASCEND_HOME_PATH": str(tmp_path / "cann"), "JAX_PLATFORMS": "npu,cpu"}
    output = run_python(program, JAX_ACLNN_EMULATOR_SOC="Ascend310P3", **environment)
    *no_cann, other_chip = json.loads(output)
    for message in no_cann:
        assert "CANN was not found" in message and "JAX_ACLNN_BACKEND=emulator" in message
        assert "set_env.sh" in message and 'backend("xla")' not in message
    assert "Atlas A2 and A3, but this chip is an Ascend310P3" in other_chip
    assert "JAX_ACLNN_ALLOW_UNCHECKED=1" in other_chip


def test_a_cann_with_no_npu_is_offered_only_cures_that_start_the_platform(run_python, tmp_path):
    program = f"""{ATTEMPT}
import os, jax_aclnn
from jax_aclnn.testing import emulator
emulator.install(os.environ["ASCEND_HOME_PATH"])
print(attempt(jax_aclnn.use_npu))
"""
    environment = {"ASCEND_HOME_PATH": str(tmp_path / "cann"), "JAX_ACLNN_EMULATOR_DEVICES": "0"}
    message = run_python(program, **environment)
    assert "CANN sees no NPU" in message and "npu-smi info" in message
    assert "JAX_ACLNN_BACKEND=emulator" in message and 'backend("xla")' not in message


def test_on_an_imitation_cann_with_an_unchecked_chip_allowed(run_python, tmp_path):
    program = f"""{ATTEMPT}
import jax.numpy as jnp, jax_aclnn
jax_aclnn.use_npu()
with jax_aclnn.backend("ascend"), jax_aclnn.trace() as calls:
    loss = jax_aclnn.mse_loss(jnp.ones(2) * 3, 1.0)
jax_aclnn.use_npu()
print(loss, repr(loss.device), {{call.library for call in calls}})
with jax_aclnn.backend("emulator"):
    print(attempt(lambda: jax_aclnn.silu(loss)))
"""
    result, refusal = run_python(
        program,
        ASCEND_HOME_PATH=str(emulator.install(tmp_path / "cann")),
        JAX_ACLNN_EMULATOR_SOC="Ascend950PR_9599",
        JAX_ACLNN_ALLOW_UNCHECKED="1",
    ).splitlines()
    assert result == "4.0 NpuDevice(id=0) {'cann'}"
    assert "on cpu and on an emulated npu" in refusal


def test_use_npu_again():
    jax_aclnn.use_npu(emulate=True)
    with pytest.raises(RuntimeError, match=r"already chosen NpuDevice\(id=0, emulated\)"):
        jax_aclnn.use_npu()


def test_another_plugin_keeps_its_platform(run_python):
    program = """
import jax, jax.extend.backend
from jaxlib import xla_client
jax.extend.backend.register_backend_factory("npu", xla_client.make_cpu_client)
print(jax.devices("npu")[0].device_kind)
"""
    assert run_python(program, **ASKED) == "cpu\n"


def test_ctrl_c_stops_an_endless_loop_and_a_compilation(run_python):
    program = """
import itertools, os, signal, threading, jax, jax.numpy as jnp
from jax_aclnn._npu.plugin import bridge

def interrupted(action):
    try:
        jax.block_until_ready(action())
        threading.Event().wait(30)
    except KeyboardInterrupt:
        print("interrupted", jnp.arange(3).sum())

# A shell starts a background job with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
counted, measured = (lambda s: s[0] >= 0), (lambda s: s[1].sum() < 9)
sharded = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("i")))
for condition, x in itertools.product((counted, measured), (sharded, jnp.ones(3))):
    loop = lambda x: jax.lax.while_loop(condition, lambda s: (s[0] * 1, jnp.sin(s[1])), (0, x))
    endless = jax.jit(loop).lower(x).compile()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    interrupted(lambda: endless(x))

compile_stablehlo = bridge.compile_stablehlo
def press_ctrl_c(*arguments):
    bridge.compile_stablehlo = compile_stablehlo
    os.kill(os.getpid(), signal.SIGINT)
    return compile_stablehlo(*arguments)
bridge.compile_stablehlo = press_ctrl_c
interrupted(lambda: jnp.cos(x))
"""
    assert run_python(program, **ASKED) == "interrupted 3\n" * 5
