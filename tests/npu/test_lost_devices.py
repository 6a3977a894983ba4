"""Failures from which a chip cannot recover. Each test ruins a process of its own."""

import json

import pytest

SETUP = """
import atexit, json
import jax, jax.numpy as jnp, numpy as np, jax_aclnn
from jax_aclnn.testing import emulator

atexit.register(lambda: print(json.dumps([each.kind for each in emulator.violations()])))
jax_aclnn.use_npu(emulate=True)
devices = jax.devices()

def chain(x):
    for _ in range(4):
        x = jnp.abs(x - x.sum(0) / 8) + 1
    return x

def put(devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.device_put(np.ones((6, 2), np.float32), sharding).block_until_ready()

def error_of(action):
    try:
        jax.block_until_ready(action())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return str(error)

def warm(devices, runs):
    step, x = jax.jit(lambda x: chain(x)), put(devices)
    for _ in range(runs):
        step(x).block_until_ready()
    return step, x

def report(first, step, x):
    device = min(x.devices(), key=lambda device: device.id)
    later = error_of(lambda: step(x)), error_of(lambda: jax.device_put(np.ones(2, "f"), device))
    assert np.asarray(x).sum() == 12
    print(json.dumps([first, *later]))
"""
END = """
assert jax.jit(chain)(put(devices[-2:])).sum() > 0
"""


def errors_of(run_python, program, soc="Ascend910B1"):
    """The emulator records a rank that has waited two minutes, and memory that is used again."""
    environment = {"JAX_ACLNN_EMULATOR_DEVICES": "11", "JAX_ACLNN_EMULATOR_SOC": soc}
    environment["JAX_ACLNN_GENERATED_KERNELS"] = "0"  # so that `chain` is long enough to replay
    *reports, violations = map(
        json.loads, run_python(SETUP + program + END, **environment).splitlines()
    )
    assert violations == []
    for _, *later in reports:
        assert all("can run nothing more" in e and "restart the process" in e for e in later)
    return [first for first, *_ in reports]


def test_a_fault_in_a_replay_ends_the_wait_of_every_device(run_python):
    program = """
# One waits for a healthy device, one runs ahead, and one waits for the device that faults.
for first, steps_ahead, position in [(0, 0, 0), (3, 5, 2), (6, 0, 1)]:
    step, x = warm(devices[first : first + 3], 3)
    emulator.fault_next("aclnnAbs", first + 1)

    def read():
        y = step(x)
        for _ in range(steps_ahead):
            y = step(y)
        return np.asarray(y.addressable_shards[position].data)

    message = error_of(read)
    error_of(lambda: step(x))
    report(message, step, x)
"""
    errors = errors_of(run_python, program)
    assert len(errors) == 3
    assert all("MODEL_EXECUTE (507011)" in e and "restart the process" in e for e in errors)
    assert "On npu:1, " in errors[0]


def test_a_collective_or_a_replay_that_only_some_devices_enqueue(run_python):
    program = """
step, x = warm(devices[:2], 0)
jax.jit(chain)(x).block_until_ready()
emulator.fail_next("HcclAllReduce", 4)
report(error_of(lambda: step(x)), step, x)

step, x = warm(devices[2:4], 3)
emulator.fail_next("aclmdlRIExecuteAsync", 507899)
report(error_of(lambda: step(x)), step, x)
"""
    collective, replay = errors_of(run_python, program, soc="Ascend910_9382")
    assert "HcclAllReduce returned HCCL_E_INTERNAL" in collective
    assert "aclmdlRIExecuteAsync returned" in replay
    assert "restart the process" in collective and "restart the process" in replay


def test_a_graph_that_one_device_cannot_start_costs_only_what_precedes_its_collectives(run_python):
    program = """
def update(early, late):
    early = early + 1
    return early, late + chain(early)

step, x = jax.jit(update, donate_argnums=(0, 1)), put(devices[:2])
state = put(devices[:2]), put(devices[:2])
for _ in range(3):
    state = step(*state)
expected = np.asarray(state[1] + 0)
# Each tries twice, so one of them starts, whichever comes first.
for _ in range(3):
    emulator.fail_next("aclmdlRIExecuteAsync", 207005)
first = error_of(lambda: step(*state))
assert state[0].is_deleted() and np.array_equal(state[1], expected)
report(first, jax.jit(chain), x)
"""
    [error] = errors_of(run_python, program)
    assert "RESOURCE_ALLOC_FAIL" in error and "restart the process" in error


@pytest.mark.long
def test_a_thread_that_is_stuck_inside_hccl_is_left_behind(run_python):
    program = """
step, x = warm(devices[:2], 1)
emulator.fail_next("HcclAllGather", 4)
gather = jax.jit(jnp.negative, out_shardings=jax.NamedSharding(x.sharding.mesh, jax.P()))
report(error_of(lambda: gather(x)), step, x)
"""
    assert "restart the process" in errors_of(run_python, program)[0]
