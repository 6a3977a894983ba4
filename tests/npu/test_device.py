"""Arrays on the device: moving, donating, deleting and sharing them."""

import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import DTYPES, array, assert_same
from jax.experimental import serialize_executable

import jax_aclnn

FAILURES = (jax.errors.JaxRuntimeError, ValueError)


def test_the_devices():
    assert jax.default_backend() == "npu"
    assert [(d.id, d.device_kind) for d in jax.devices()] == [(i, "Ascend910B1") for i in range(8)]
    assert repr(jnp.ones(3).device) == "NpuDevice(id=0, emulated)"


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_round_trip_through_every_device(dtype):
    cube = array((4, 5, 6), dtype)
    for x in (
        cube,
        cube.T,
        cube[::-1, 1:, ::2],
        cube[0, 0, 0, ...],
        cube[:0],
        np.broadcast_to(cube[0], cube.shape),
    ):
        moved = x
        for device in (*jax.devices(), *jax.devices("cpu")[:1], jax.devices()[0]):
            moved = jax.device_put(moved, device)
            assert moved.device == device
        assert_same(np.asarray(moved), x)


@pytest.mark.parametrize("size", [2**20 + 1, 5 * 2**20])
def test_a_large_array_is_copied_before_device_put_returns(size):
    x = np.arange(size, dtype=np.int32)
    with jax_aclnn.trace() as traffic:
        on_device = jax.device_put(x)
        x[:] = 0
        back = np.asarray(on_device)
    assert (back == np.arange(size)).all()
    assert (len(traffic), traffic.bytes_to_device, traffic.bytes_to_host) == (0, 4 * size, 4 * size)


def test_a_program_runs_where_its_arguments_are():
    x = jax.device_put(np.float32([1, 2]), jax.devices()[1])
    with jax_aclnn.trace() as calls:
        y = jax_aclnn.hardshrink(x * x, 2)
    assert (y.device, y.tolist()) == (x.device, [0, 4])
    assert {call.device for call in calls} == {1}


def test_a_result_becomes_ready_with_nobody_waiting():
    y = jax.jit(lambda x: x + x)(jnp.full(3, 2))
    deadline = time.monotonic() + 60
    while not y.is_ready():
        assert time.monotonic() < deadline
    assert y.tolist() == [4, 4, 4]


def test_memory_stats_have_only_what_we_count():
    stats = jax.devices()[0].memory_stats()
    assert {name for name, value in stats.items() if value != -1} == {  # jaxlib's word for unknown
        *("bytes_in_use", "peak_bytes_in_use", "bytes_limit", "pool_bytes"),
        *("num_allocs", "largest_alloc_size"),
    }


def test_memory_stats_follow_the_arrays():
    device = jax.devices()[1]
    gc.collect()
    before = device.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.zeros(1000, np.float32), device)
    stats = device.memory_stats()
    assert (
        stats["bytes_in_use"] == before + 4000 <= stats["peak_bytes_in_use"] < stats["bytes_limit"]
    )
    x.delete()
    assert device.memory_stats()["bytes_in_use"] == before


def test_a_deleted_or_donated_array_cannot_be_used():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    deleted, donated = jnp.arange(3.0), jnp.arange(3.0)
    pending = deleted * 2
    deleted.delete()
    assert step(step(donated)).tolist() == [2, 3, 4]
    for x in (deleted, donated):
        assert x.is_deleted()
        for use in (step, np.asarray, jnp.sin):
            with pytest.raises((RuntimeError, ValueError), match="deleted"):
                use(x)
    assert pending.tolist() == [0, 2, 4]


def test_an_array_that_is_donated_and_also_read_keeps_its_value():
    x = jnp.arange(3.0) + 0
    new, old = jax.jit(lambda x, y: (x.at[0].set(9), y + 0), donate_argnums=0)(x, x)
    assert (new.tolist(), old.tolist()) == ([9, 1, 2], [0, 1, 2])


def test_eight_threads():
    shared = jnp.arange(100.0)

    def work(thread):
        step = jax.jit(lambda x, y: jax_aclnn.hardshrink(x + y * thread, 0.5), donate_argnums=0)
        device = jax.devices()[thread % 2]
        x, y = jax.device_put((np.zeros(100, np.float32), shared), device)
        for i in range(30):
            x = step(x, y)
            assert float(x[7]) == 7 * thread * (i + 1)
        return np.asarray(x)

    with ThreadPoolExecutor(8) as threads:
        for thread, result in enumerate(threads.map(work, range(8))):
            assert_same(result, np.arange(100, dtype=np.float32) * thread * 30)


def test_compiled_programs_and_arrays_can_be_stored():
    x = pickle.loads(pickle.dumps(jnp.arange(3.0)))
    compiled = jax.jit(lambda x: jax_aclnn.hardshrink(x, 1) + 1).lower(x).compile()
    assert "aclnnHardshrink" in compiled.as_text()
    stored = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*stored, execution_devices=[x.device])
    assert loaded(x).tolist() == [1, 1, 3]


def test_deterministic_covers_programs_that_were_compiled_before():
    add = jax.jit(lambda x, at: x.at[at].add(1)).lower(np.zeros(3), np.int32([0, 0])).compile()
    for enabled in (True, False):
        with jax_aclnn.deterministic(enabled), jax_aclnn.trace() as calls:
            assert add(np.zeros(3), np.int32([0, 0])).tolist() == [2, 0, 0]
        assert {call.deterministic for call in calls} == {enabled}


def test_dlpack_is_refused_by_name():
    with pytest.raises((RuntimeError, BufferError), match=r"(?i)dlpack"):
        np.from_dlpack(jnp.ones(3))


def test_a_copy_has_memory_of_its_own():
    x = jnp.arange(5.0)
    assert jnp.copy(x).unsafe_buffer_pointer() != x.unsafe_buffer_pointer()


def test_a_sink_for_dead_code_is_no_host_operation():
    sink = jax.ffi.ffi_call("dce_sink", (), has_side_effect=True)
    assert jax.jit(lambda x: (sink(x + 1), x * 2)[1])(1.0) == 2


def test_xlas_compiler_options_are_checked_and_change_nothing():
    assert jax.jit(jnp.negative, compiler_options={"xla_embed_ir_in_executable": True})(1) == -1
    with pytest.raises(FAILURES, match="No such compile option: 'xla_misspelt'"):
        jax.jit(jnp.negative, compiler_options={"xla_misspelt": True})(1)


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_a_copy_between_npus_does_not_pass_through_the_host(size):
    first, second = jax.devices()[5:7]
    x = np.arange(size, dtype=np.int32)
    on_first, on_second = (jax.device_put(x, each) for each in (first, second))
    # The copy gets memory that queued work has yet to read, and its source has yet to be written.
    earlier, source = (on_second + 1) * 2, on_first * 3
    with jax_aclnn.trace() as calls:
        copied = jax.device_put(source, second)
    assert copied.device == second and calls.bytes_to_host == calls.bytes_to_device == 0
    np.testing.assert_array_equal(copied + earlier, 3 * x + 2 * (x + 1))


@pytest.mark.long
def test_npus_that_cannot_be_opened_to_each_other_copy_through_the_host(run_python):
    program = """
import os, jax, numpy as np, jax_aclnn
from jax_aclnn.testing import emulator
os.dup2(1, 2)
jax_aclnn.use_npu(emulate=True)
def bytes_through_host(source, target):
    x = jax.device_put(np.int32([source, 7]), jax.devices()[source])
    with jax_aclnn.trace() as calls:
        y = jax.device_put(x, jax.devices()[target])
    assert y.tolist() == [source, 7]
    return calls.bytes_to_host
counts = [bytes_through_host(0, target) for target in range(1, 9)]
emulator.fail_next("aclrtDeviceEnablePeerAccess", 507899)
print(counts, bytes_through_host(1, 2), bytes_through_host(2, 1), emulator.violations())
"""
    output = run_python(program, JAX_ACLNN_EMULATOR_DEVICES="9")
    assert output.count("go through the host") == 1 and "open to 7 other NPUs" in output
    assert output.splitlines()[-1] == "[0, 0, 0, 0, 0, 0, 0, 8] 8 8 []"
