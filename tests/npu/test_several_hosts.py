"""`jax.distributed` on the npu platform. Processes are dear, so each job checks several things."""

import importlib
import json
from pathlib import Path

import jax
import jobs
import numpy as np
import pytest

from jax_aclnn.testing import emulator

EXAMPLES = Path(__file__).parents[2] / "examples"

TOUR = """
import contextlib, functools
from jax import lax
from jax._src import distributed
from jax.experimental import mesh_utils, multihost_utils
report([(d.id, d.process_index, d.local_hardware_id) for d in jax.devices()])
hybrid = mesh_utils.create_hybrid_device_mesh((1, 2), (2, 1), process_is_granule=True)
assert [[d.id for d in row] for row in hybrid] == [[0, 1], [2, 3]]
mesh = jax.make_mesh((2, 2), ("host", "npu"), (jax.sharding.AxisType.Auto,) * 2)
both = jax.P(("host", "npu"))
x = jax.make_array_from_process_local_data(
    jax.NamedSharding(mesh, both), np.arange(4 * me, 4 * me + 4, dtype=np.float32)
)
assert not x.is_fully_addressable and jnp.ones(1).device.process_index == me

def collectives(x):
    ring = lax.ppermute(x, ("host", "npu"), [(i, (i + 1) % 4) for i in range(4)])
    return jnp.stack([ring, lax.psum(x, "host"), lax.psum(x, "npu")], 1)

# The same program, from another line in each process.
exec("\\n" * me + "shifted = lambda x: lax.neg(-collectives(x))")
mapped = jax.shard_map(shifted, mesh=mesh, in_specs=both, out_specs=both)
report(multihost_utils.process_allgather(jax.jit(mapped)(x), tiled=True).tolist())
assert multihost_utils.broadcast_one_to_all(np.int32(me + 5)) == 5

# A program for the devices of one process.
alone = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "i"), jax.P("i"))
total = jax.jit(jnp.sum)(jax.device_put(np.arange(4.0), alone))
assert [shard.data.item() for shard in total.addressable_shards] == [6, 6] * (me == 0)

# What fails before a first run has started harms nothing.
report(error_of(lambda: jax.jit(lambda x: (x * (me + 2)).sum())(x)))
step = jax.jit(lambda x: (x - x.mean(), jnp.outer(x, jnp.ones(2**20))), donate_argnums=0)
step.lower(x).compile()
if me:
    emulator.exhaust_memory(1, 1)
report(error_of(lambda: step(x)))
emulator.cancel_failures()
assert np.asarray(step(x)[0].addressable_shards[0].data)[0] == 4 * me - 3.5

@functools.partial(jax.jit, donate_argnums=0)
def train(w, x):
    y = x @ w
    for _ in range(20):
        y = y @ w
    return (x.T @ y) / 4, y.sum()

def keys_in_store():
    return len(distributed.global_state.client.key_value_dir_get_bytes("jax_aclnn:run"))

# Each process replays on its own, whatever the other does with its results and its profiler.
swap = np.float32([[0, 1], [1, 0]])
w = jax.make_array_from_callback((2, 2), jax.NamedSharding(mesh, jax.P()), swap.__getitem__)
x = np.tile(np.eye(2, dtype=np.float32), (4, 1))
x = jax.make_array_from_callback((8, 2), jax.NamedSharding(mesh, both), x.__getitem__)
losses, shares = [], []
for i in range(8):
    is_profiled = me and i == 6
    with jax.profiler.trace(sys.argv[4]) if is_profiled else contextlib.nullcontext():
        with jax_aclnn.trace() as calls:
            w, loss = train(w, x)
        losses.append(loss if me else loss.item())
    shares.append(np.mean([call.replayed for call in calls]))
    if i == 0:
        keys = keys_in_store()
assert keys_in_store() == keys > 0
assert shares[0] == 0 and min(shares[5], shares[7]) > 0.6 and (shares[6] == 0) == me, shares
assert list(map(float, losses)) == [8] * 8 and np.array_equal(w, swap)

# Nor does a warm run start, if the processes swap two programs with the same collectives,
@functools.partial(jax.jit, donate_argnums=0)
def lower(x):
    return x - x.sum()

@functools.partial(jax.jit, donate_argnums=0)
def lift(x):
    return x + (2 * x).sum()

x = lift(lower(sharded(np.ones(4, np.float32))))
report([error_of(lambda: each(x)) for each in (lower, lift)[:: 1 - 2 * me]])
with jax_aclnn.deterministic():
    x = lower(x)
with jax_aclnn.deterministic() if me else contextlib.nullcontext():
    report(error_of(lambda: lower(x)))
assert np.asarray(x.addressable_data(0)) == 81

# or if one of them has no memory.
kept = [step(sharded(np.arange(8, dtype=np.float32)))]
if me:
    emulator.exhaust_memory(1, 1)
while not (error := error_of(lambda: kept.append(step(kept[-1][0])))):
    pass
report(error)
emulator.cancel_failures()
assert np.asarray(step(kept[-1][0])[0].addressable_data(0))[0] == 4 * me - 3.5
"""


def test_two_processes_of_two_npus(tmp_path):
    x = np.arange(8).reshape(2, 2, 2)
    sums = (np.broadcast_to(x.sum(axis, keepdims=True), x.shape).ravel() for axis in (0, 1))
    expected = np.stack([np.roll(x.ravel(), 2), *sums], 1).tolist()
    chosen = {}, {"JAX_LOCAL_DEVICE_IDS": "2,1", "JAX_ACLNN_EMULATOR_DEVICES": 3}
    first, second = jobs.run(TOUR, 2, tmp_path, devices=2, each=chosen)
    assert first[0] == [[0, 0, 0], [1, 0, 1], [2, 1, None], [3, 1, None]]
    assert second[0] == [[0, 0, None], [1, 0, None], [2, 1, 2], [3, 1, 1]]
    for _, exchanged, different, full, swapped, modes, full_when_warm in (first, second):
        assert exchanged == expected
        assert "different programs" in different and "process 1 (on " in different
        for error in swapped:
            assert all(words in error for words in ("different programs", "jit_lower", "jit_lift"))
        assert "jit_lower under deterministic()" in modes
        assert all("RESOURCE_EXHAUSTED" in error for error in (full, full_when_warm))
    assert all("In process 1 (on " in first[i] for i in (3, 6))


def test_device_put_to_the_devices_of_another_process():
    program = """
pairs = np.reshape(jax.devices(), (2, 2))
there = [jax.NamedSharding(jax.sharding.Mesh(pair, "i"), jax.P("i")) for pair in pairs]
sent = [np.arange(6, dtype=np.float32), -np.arange(6), np.zeros((2, 0)), np.array([True, False])]

def there_and_back():
    for source, target in (0, 1), (1, 0):
        for kind in "device", "pinned_host":
            arrays = jax.device_put(sent, there[source].with_memory_kind(kind))
            for array, values in zip(jax.device_put(arrays, there[target]), sent, strict=True):
                parts = [shard.data.tolist() for shard in array.addressable_shards]
                assert parts == [half.tolist() for half in np.split(values, 2)] * (me == target)

report(error_of(there_and_back))
source, target = (jax.NamedSharding(jax.sharding.Mesh(pair[:1], "i"), jax.P()) for pair in pairs)
large = jax.device_put(np.ones(2**19, np.float32), source)
if me:
    emulator.exhaust_memory()
report(error_of(lambda: jax.device_put(large, target)))
emulator.cancel_failures()
report(error_of(lambda: jax.device_put(jax.device_put(sent[me], source), target)))
report(error_of(there_and_back))
"""
    for errors in jobs.run(program, 2, devices=2):
        if jax.__version_info__ < (0, 10):
            assert all("cross-host" in error for error in errors), errors
            continue
        before, full, different, after = errors
        assert before is None and after is None and "RESOURCE_EXHAUSTED" in full
        assert "different programs" in different and "device_put from npu:0 to npu:2" in different


FAILING = """
@jax.jit
def step(x):
    for _ in range(9):
        x = jnp.abs(x @ x.T @ x)
    return x / x.sum()

def other(x):
    return x.max()

x, other = sharded(np.ones((count * 2, 2), np.float32)), jax.jit(other)
for _ in range(3):
    step(x).block_until_ready()
start = time.monotonic()
if me == 1:
    {failure}
report(error_of(lambda: {action}))
report(error_of(lambda: step(x)))
report([time.monotonic() - start, x.addressable_shards[0].data.tolist()])
from jax._src import distributed
if me == 0:  # whose coordinator the others need
    for survivor in {survivors}:
        distributed.global_state.client.blocking_key_value_get(f"done/{{survivor}}", 30_000)
else:
    distributed.global_state.client.key_value_set(f"done/{{me}}", "yes")
    time.sleep(60)  # JAX ends it when process 0 has gone.
os._exit(0)
"""
FAILURES = {
    "faults": ("emulator.fault_next('aclnnMm'); step(x); time.sleep(60)", "injected fault"),
    "is refused": ("emulator.fail_next('HcclAllGather', 4)", "HcclAllGather returned"),
    "dies": ("os.kill(os.getpid(), 9)", "does not answer"),
    "raises": ("raise OSError", "has exited without running jit_step"),
    "never arrives": ("time.sleep(60)", "has not reached jit_step after 4 s"),
    "runs another": ("error_of(lambda: other(x)); time.sleep(60)", "runs jit_other"),
}


def errors_when(failure, action="step(x)", count=2):
    program = FAILING.format(failure=failure, action=action, survivors=list(range(2, count)))
    finished = jobs.start(jobs.START + program, count, JAX_ACLNN_PROCESS_TIMEOUT=4)
    for survivor in (finished[0], *finished[2:]):
        reports = jobs.reports_of(survivor)
        assert len(reports) == 3, survivor.stderr
        first, later, (seconds, ready) = reports
        assert "process 1 (on " in first and "process 1 (on " in later and seconds < 30
        assert ready == [[1, 1], [1, 1]]
        yield first


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name != "faults")) for name in FAILURES]
)
def test_the_others_get_an_error_that_names_a_process_which(name):
    failure, words = FAILURES[name]
    [error] = errors_when(failure)
    assert words in error


@pytest.mark.long
def test_a_fault_in_other_work_sends_nothing_bad():
    failure = (
        "own = jax.jit(lambda x: x @ x); own(part := x.addressable_data(0)).block_until_ready(); "
        "emulator.fault_next('aclnnMm'); parts = [own(part)]; "
        "bad = jax.make_array_from_single_device_arrays(x.shape, x.sharding, parts); "
        "error_of(lambda: step(bad)); time.sleep(60)"
    )
    [error] = errors_when(failure)
    assert "injected fault" in error


@pytest.mark.long
def test_a_step_that_a_dead_process_never_joins_leaves_its_donated_state():
    failure = "pass\nlower = jax.jit(lambda x: x - x.sum() / 8, donate_argnums=0)\n"
    failure += (
        "x = lower(lower(x + 1)) + 1\nx.block_until_ready()\nif me == 1: os.kill(os.getpid(), 9)"
    )
    [error] = errors_when(failure, "lower(x)")
    assert "does not answer" in error


@pytest.mark.long
def test_a_process_dies_before_a_first_run_of_three():
    errors = errors_when("os.kill(os.getpid(), 9)", "other(x)", 3)
    assert ["jit_other waits for it" in error for error in errors] == [True, True]


@pytest.mark.long
def test_a_slow_compilation_is_waited_for_and_a_failed_connection_names_its_causes():
    program = """
from jax_aclnn._npu.plugin import bridge
compile_stablehlo = bridge.compile_stablehlo
bridge.compile_stablehlo = lambda *given: time.sleep(6 * me) or compile_stablehlo(*given)
x = sharded(np.ones(2, np.float32))
report(jax.jit(jnp.sum)(x).item())
bridge.compile_stablehlo = compile_stablehlo
backwards = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "i"), jax.P("i"))
if me:
    emulator.fail_next("HcclGetRootInfo", 11)
x = jax.make_array_from_callback((2,), backwards, lambda _: np.ones(1, np.float32))
report(error_of(lambda: jax.jit(jnp.sum)(x)))
"""
    for total, error in jobs.run(program, 2, JAX_ACLNN_PROCESS_TIMEOUT=4):
        assert total == 2 and "process 1 (on " in error
        assert "HCCL_SOCKET_IFNAME" in error and "60000" in error


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"JAX_ACLNN_DISABLE_PASSES": "all"}, "JAX_ACLNN_DISABLE_PASSES is "),
        (
            {"JAX_LOCAL_DEVICE_IDS": "1"},
            "local_device_ids=[1], but they must differ and be below 1",
        ),
        ({"JAX_PLATFORMS": "cpu"}, "Process 0 has not started the npu platform after 4 s"),
    ],
)
def test_processes_that_are_set_up_differently(setting, words):
    program = "report(error_of(jax.devices) if 'npu' in os.environ['JAX_PLATFORMS'] else None)"
    finished = jobs.start(jobs.START + program, 2, each=[setting], JAX_ACLNN_PROCESS_TIMEOUT=4)
    errors = [error for each in finished for error in jobs.reports_of(each) if error]
    assert len(errors) == 2 - ("JAX_PLATFORMS" in setting) and all(words in x for x in errors)


@pytest.mark.long
def test_two_processes_on_one_npu_are_warned_and_slices_are_kept(tmp_path):
    program = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    report([[d.slice_index for d in jax.devices()], str(caught[0].message)])
"""
    on_cann = {"ASCEND_HOME_PATH": emulator.install(tmp_path / "cann"), "JAX_ACLNN_BACKEND": "auto"}
    each = [on_cann | {"JAX_PARTITION_INDEX": index} for index in (3, 5)]
    for [(slices, warning)] in jobs.run(program, 2, each=each):
        assert slices == [3, 5] and "Processes 0 and 1 seem to use the same NPU" in warning


@pytest.mark.long
def test_selftest_checks_the_link():
    program = """
import sys
from jax_aclnn._cli import main
sys.exit(main(["selftest", "--backend", "emulator", "--json", "--link", *sys.argv[1:]]))
"""
    for each in jobs.start(program, 2, devices=2, each=[{"JAX_PLATFORMS": "cpu"}] * 2):
        assert each.returncode == 0, each.stderr
        found = {x["name"]: x["status"] for x in json.loads(each.stdout)["platform"]}
        assert found["all-reduce"] == found["permute"] == "pass"


SMALLER = """
class OneLayer(gpt.GPT):
    layers: int = 1
gpt.GPT = OneLayer
"""
TRAINING = f"""
sys.path.insert(0, {str(EXAMPLES)!r})
import pathlib, gpt, sharded_gpt
{SMALLER}
folder = pathlib.Path(sys.argv[4])
with jax.default_device(jax.local_devices(backend="cpu")[0]):
    task = gpt.make_task("float32")
gpt.make_task = lambda _: task._replace(params=jax.device_get(task.params))
"""
STEPS = 6


@pytest.fixture(scope="module")
def losses_of_one_cpu():
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.syspath_prepend(EXAMPLES)
        gpt, training = map(importlib.import_module, ("gpt", "training"))
        patch.setattr(gpt, "GPT", gpt.GPT)
        exec(SMALLER, {"gpt": gpt})
        return training.train(gpt.make_task("float32"), STEPS)[1]


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """A program suits the same devices in any processes, so later jobs need not compile it."""
    folder = tmp_path_factory.mktemp("cache")
    return {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}


@pytest.mark.long
@pytest.mark.parametrize(("count", "devices"), [(2, 2), (4, 1)])
def test_the_gpt_trains_as_on_one_cpu(count, devices, losses_of_one_cpu, cached, tmp_path):
    program = f"""{TRAINING}
for plan in sharded_gpt.PLANS:
    report([loss.item() for _, loss in sharded_gpt.train(plan, {STEPS})])
"""
    for plans in jobs.run(program, count, tmp_path, devices=devices, **cached):
        np.testing.assert_allclose(plans, [losses_of_one_cpu] * 3, 2e-4)


@pytest.mark.long
def test_a_killed_job_resumes_on_another_number_of_processes(losses_of_one_cpu, cached, tmp_path):
    killed = f"""{jobs.START}{TRAINING}
checkpoints = sharded_gpt.open_checkpoints(folder, 2)
for number, loss in sharded_gpt.train("fully", {STEPS}, checkpoints):
    if number == 3:
        checkpoints.wait_until_finished()
        report(loss.item())
        time.sleep(1)
        os.kill(os.getpid(), 9)
"""
    for each in jobs.start(killed, 2, tmp_path, devices=2, **cached):
        assert each.returncode and jobs.reports_of(each), each.stderr
    resumed = f"""{TRAINING}
steps = sharded_gpt.train("data", {STEPS}, sharded_gpt.open_checkpoints(folder, 2))
report([[number, loss.item()] for number, loss in steps])
"""
    for [steps] in jobs.run(resumed, 3, tmp_path, **cached):
        np.testing.assert_allclose(steps, list(enumerate(losses_of_one_cpu, 1))[2:], 2e-4)
