"""A failure raises in Python, says where it came from, and leaves one device usable."""

import gc
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn.testing import emulator

INJECTED = 507899
# jit's fast path turns XLA's error into a ValueError.
FAILURES = (jax.errors.JaxRuntimeError, ValueError)


@jax.jit
def program(x):
    x = lax.while_loop(lambda x: x.sum() < 10, lambda x: x * 2, x)
    return jax_aclnn.hardshrink(x.at[1].set(0.25))


LINE = f"test_faults.py:{program.__wrapped__.__code__.co_firstlineno + 2}"


def run():
    return program(jax.device_put(np.float32([1, 2, 3]))).tolist()


def settle():
    """JAX has the plugin's own thread wait for each program. Let that finish."""
    library.load("handler").jax_aclnn_npu_drain()


def test_each_cann_call_fails_in_turn():
    expected, failed = run(), set()
    gc.collect()
    in_use = jax.devices()[0].memory_stats()["bytes_in_use"]
    for n in itertools.count(1):
        settle()
        emulator.release()  # which empties the pool, so that allocations are among the calls
        emulator.clear_records()
        emulator.fail_call(n, INJECTED)
        try:
            assert run() == expected
            message = ""
        except FAILURES as error:
            message = str(error)
        settle()
        if emulator.cancel_failures():
            break
        function = emulator.calls()[n - 1]
        # If the plugin's thread cannot even begin a wait that nobody asked for, nothing is lost.
        if message or "Context" not in function:
            assert f"{function}: injected failure" in message
            failed.add(function)
        assert run() == expected
        assert emulator.violations() == []
        assert not {"descriptors", "executors"} & set(emulator.live_resources())
    assert {"aclrtMalloc", "aclCreateTensor", "aclnnHardshrink", "aclrtSynchronizeStream"} <= failed
    gc.collect()
    assert jax.devices()[0].memory_stats()["bytes_in_use"] == in_use


@pytest.mark.parametrize("function", ["aclnnMul", "aclnnMulGetWorkspaceSize"])
def test_a_failed_launch_names_the_kernel_its_arguments_and_the_line(function):
    run()
    emulator.fail_next(function, INJECTED)
    with pytest.raises(FAILURES) as caught:
        run()
    assert re.search(rf"aclnnMul: phase \d \({function}\)", str(caught.value))
    assert "self=float32[3], other=float32[1], out=float32[3]" in str(caught.value)
    assert re.search(f"called from: .*{LINE}\n", str(caught.value))
    assert run() == [2, 0, 6]


def test_an_eager_call_fails_once():
    x = jnp.ones(3)
    emulator.fail_next("aclnnForeachAcos", INJECTED)
    with pytest.raises(FAILURES, match="aclnnForeachAcos"):
        jax_aclnn.foreach_acos([x])
    assert emulator.call_counts()["aclnnForeachAcos"] == 1


@pytest.mark.usefixtures("aclnn_only")
def test_running_out_of_memory():
    def outer(x):
        return (x[:, None] * x).sum()

    message = r"(?s)RESOURCE_EXHAUSTED.*needed for: float32\[4194304, 4194304\] at .*test_faults.py"
    with pytest.raises(FAILURES, match=message):
        jax.jit(outer)(np.ones(2**22, np.float32))
    assert jax.jit(outer)(np.ones(4, np.float32)) == 16


def test_a_fault_on_the_device_spoils_only_what_was_in_flight():
    before = jnp.arange(3.0).block_until_ready()
    double = jax.jit(lambda x: x + x)
    double(before).block_until_ready()
    emulator.fail_next("aclrtSynchronizeStream", 507015)
    hit = double(before)
    for use in (jax.block_until_ready, np.asarray, lambda x: np.asarray(double(x))):
        with pytest.raises(FAILURES, match="507015"):
            use(hit)
    assert double(before).tolist() == [0, 2, 4]


def test_a_fault_in_a_replay_on_one_device_spoils_only_that_call():
    function, x = jax.jit(lambda x: lax.fori_loop(0, 8, lambda _, x: x + x, x)), jnp.ones(2)
    for _ in range(2):
        function(x).block_until_ready()
    emulator.fault_next("aclnnAdd")
    with pytest.raises(FAILURES, match=r"(?s)MODEL_EXECUTE \(507011\).*JAX_ACLNN_REPLAY=0"):
        np.asarray(function(x))
    assert function(x).tolist() == [256, 256]


@pytest.mark.parametrize(
    ("statuses", "advice"),
    [
        ((507034, 507017, 507048, 107020, 107037, 507057, 507011, 507015), "restart the process"),
        ((207005, 207009, 107025, 107027, 107030, 507903), "JAX_ACLNN_REPLAY=0"),
    ],
)
def test_the_usual_failures_have_names_and_advice(statuses, advice):
    x = jnp.ones(2)
    for status in statuses:
        emulator.fail_next("aclnnMul", status)
        with pytest.raises(FAILURES, match=rf"(?s)ACL_ERROR_RT_\w+ \({status}\).*fix: .*{advice}"):
            x * x
