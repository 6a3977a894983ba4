"""A warm program is captured once and replayed, wherever its arguments and results lie."""

import functools
import importlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import assert_same
from jax import lax
from project import test_docs

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach
from jax_aclnn.testing import emulator

# These tests count on a launch for each operation.
pytestmark = pytest.mark.usefixtures("aclnn_only")

FAILURES = (jax.errors.JaxRuntimeError, ValueError)
MIB = 2**20


def settle():
    library.load("handler").jax_aclnn_npu_drain()


def calls(function):
    return emulator.call_counts()[function]


def captures():
    return calls("aclmdlRICaptureBegin")


def replays():
    return calls("aclmdlRIExecuteAsync")


def mix(x, y, launches=8):
    """One launch for each step, exact in int32. It takes NumPy's arrays too."""
    for i in range(launches):
        x = x * y if i % 2 else x + y
    return x


def update(state, batch, rate):
    state = [mix(leaf, batch) * rate for leaf in state]
    return state, state[0][:2] + batch[:2]


def numbers(seed, size=5):
    return np.random.default_rng(seed).integers(-99, 99, size, np.int32)


def fresh(function, **options):
    """A program of its own, which has not run yet."""
    return jax.jit(lambda *args: function(*args), **options)


class Training:
    """Runs `update` on the device and in NumPy. It holds every batch and every loss."""

    def __init__(self, leaves=3, device=None):
        self.step, self.device = fresh(update, donate_argnums=0), device
        self.expected = [numbers(-i % 99) for i in range(leaves)]
        self.state = jax.device_put(self.expected, device)
        self.held, self.losses = [], []

    def run(self, steps=1):
        for _ in range(steps):
            inputs = numbers(len(self.losses)), np.int32(2 * len(self.losses) + 1)
            self.held.append(jax.device_put(inputs, self.device))
            self.state, loss = self.step(self.state, *self.held[-1])
            self.expected, expected_loss = update(self.expected, *inputs)
            self.losses.append((loss, expected_loss))
        return self

    def check(self):
        assert_same(jax.device_get(self.state), self.expected)
        for loss, expected in self.losses:
            assert_same(np.asarray(loss), expected)


def test_one_graph_serves_new_batches_new_rates_and_results_that_are_held():
    Training().run(20).check()
    assert (captures(), replays()) == (1, 19)


@pytest.mark.parametrize("leaves", [1, 60])
def test_a_warm_step_makes_few_calls_however_many_leaves_are_donated(leaves):
    training = Training(leaves).run(3)
    settle()
    emulator.clear_records()
    training.run()
    settle()
    assert replays() == 1 and len(emulator.calls()) <= 50
    training.check()


@pytest.mark.parametrize(("launches", "expected"), [(7, 0), (8, 2)])
def test_a_short_program_is_not_captured(launches, expected):
    function, x = fresh(functools.partial(mix, launches=launches)), numbers(0)
    for _ in range(3):
        assert_same(np.asarray(function(x, x)), mix(x, x, launches))
    assert replays() == expected


@pytest.mark.long
@pytest.mark.parametrize("layers", [2, 6])
def test_a_warm_step_of_a_gpt_makes_few_calls(layers, monkeypatch):
    monkeypatch.delenv("JAX_ACLNN_GENERATED_KERNELS")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    gpt, training = map(importlib.import_module, ("gpt", "training"))
    model, random = gpt.GPT(layers=layers, width=8, length=4), np.random.default_rng(0)
    loss = functools.partial(gpt.next_token_loss, model)
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((2, 4), np.int32))
    shapes = training.State(params, None, jax.eval_shape(training.OPTIMISER.init, params))
    state = jax.tree.map(lambda x: (random.random(x.shape) / 9).astype(x.dtype), shapes)
    state, losses = jax.device_put(state), []
    for _ in range(4):
        settle()
        emulator.clear_records()
        state, value = training.step(loss, state, random.integers(0, 128, (2, 5), np.int32))
        losses.append(value)
        assert np.isfinite(float(value))
    settle()
    assert len(emulator.launches()) > 25 * layers  # many launches, and yet few calls
    assert replays() == 1 and len(emulator.calls()) <= 50
    assert calls("aclrtCreateEvent") == 0
    assert calls("aclrtMemcpyAsync") <= 3  # the batch to the device and to its slot, and the loss


def test_a_state_that_is_restored_is_not_copied_at_every_step():
    training = Training(leaves=20).run(3)
    old, training.state = training.state, jax.device_put(training.expected)
    training.run(3)
    assert captures() == 2
    emulator.clear_records()
    training.run().check()
    assert replays() == 1 and calls("aclrtMemcpyAsync") == 2 + 3
    assert not old[0].is_deleted()


def test_a_graph_that_copies_a_state_which_has_settled_is_replaced():
    training = Training(leaves=12)
    for _ in range(3):
        training.held.append(training.state)
        training.state = jax.device_put(training.expected)
        training.run()
    training.run(70)
    emulator.clear_records()
    training.run().check()
    assert replays() == 1 and calls("aclrtMemcpyAsync") == 2 + 3


def test_old_states_that_are_not_donated_keep_their_values():
    step, batch, rate = fresh(update), numbers(0), np.int32(3)
    states, expected = [jax.device_put([numbers(1), numbers(2)])], [[numbers(1), numbers(2)]]
    for _ in range(6):
        states.append(step(states[-1], batch, rate)[0])
        expected.append(update(expected[-1], batch, rate)[0])
    assert_same(jax.device_get(states), expected)
    assert replays() == 5


@pytest.mark.parametrize(("extra", "expected"), [(0, 2), (1, 0)])
def test_arguments_that_keep_moving_are_copied_up_to_a_limit(extra, expected):
    function = fresh(lambda x: mix(x[:4], x[-4:]))
    x = np.zeros((16 * MIB - 16) // 4 + extra, np.int32)  # the result has 16 bytes
    held = []
    for seed in range(3):
        x[:4], x[-4:] = numbers(seed, (2, 4))
        held.append(jax.device_put(x))
        assert_same(np.asarray(function(held[-1])), mix(x[:4], x[-4:]))
    assert (captures(), replays()) == (min(expected, 1), expected)


def moving_too_much_to_copy(sets):
    """A program with more arguments than launches, and sets of arguments for it.

    Its result is the smallest array, and so is copied. Its address must not matter, since that
    changes whenever Python collects the arrays of an earlier test.
    """
    function = fresh(lambda *xs: mix(jnp.stack(xs), xs[0]).sum())
    values = [list(numbers(seed, (16, 2))) for seed in range(sets)]
    placed = jax.device_put(values)

    def run(i):
        expected = mix(np.stack(values[i]), values[i][0]).sum(dtype=np.int32)
        assert_same(np.asarray(function(*placed[i])), np.asarray(expected))

    return run


def test_addresses_that_take_turns_get_a_graph_each():
    run = moving_too_much_to_copy(3)
    for i in range(12):
        run(i % 3)
    emulator.clear_records()
    for i in range(12):
        run(i % 3)
    assert (captures(), replays()) == (0, 12)


def test_addresses_that_keep_changing_are_not_captured_again_and_again():
    run = moving_too_much_to_copy(6)
    for i in range(120):
        run(i % 6)
    assert 4 < captures() <= 20


def test_a_result_too_large_to_copy_gets_a_new_graph_when_it_moves():
    function = fresh(lambda x: jnp.full(4 * MIB + 1, mix(x, x)))
    emulator.release()
    held = []
    for x in np.int32([1, 2]):
        for _ in range(3):
            function(x).delete()
        held.append(function(x))
    assert (captures(), replays()) == (2, 6)
    for x, result in zip([1, 2], held, strict=True):
        assert np.all(np.asarray(result) == mix(x, x))


def test_counted_loops_and_their_branches_are_replayed():
    def function(x, rows):
        def body(i, state):
            x, olds = state
            return lax.cond(i % 3 == 0, mix, jnp.subtract, x, rows[i]), olds.at[i].set(x)

        return lax.fori_loop(0, 7, body, (x, rows))

    jitted = jax.jit(function)
    for seed in range(4):
        x, rows, olds = numbers(seed), numbers(seed + 9, (7, 5)), []
        results = jax.device_get(jitted(x, rows))
        for i, row in enumerate(rows):
            olds.append(x)
            x = x - row if i % 3 else mix(x, row)
        assert_same(results, (x, np.stack(olds)))
    assert replays() == 3


def test_the_switch(monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_REPLAY", "0")
    Training().run(4).check()
    assert captures() == 0
    monkeypatch.setenv("JAX_ACLNN_REPLAY", "off")
    with pytest.raises(FAILURES, match="JAX_ACLNN_REPLAY is 'off', but must be '0' or '1'"):
        Training().run()


def test_a_trace_lists_replayed_launches_once_and_in_their_mode():
    training, traces = Training(), []
    for enabled in (False, False, False, True, True, True, False):
        emulator.clear_records()
        with jax_aclnn.deterministic(enabled), jax_aclnn.trace() as trace:
            training.run()
        ran = [(launch.kernel, launch.deterministic) for launch in emulator.launches()]
        assert [(call.kernel, call.deterministic) for call in trace] == ran
        assert {call.deterministic for call in trace} == {enabled}
        traces.append(trace)
    assert all(list(map(str, trace)) == list(map(str, traces[0])) for trace in traces)
    replayed = [{call.replayed for call in trace} for trace in traces]
    assert replayed == [{False}, {True}, {True}, {False}, {True}, {True}, {True}]
    training.check()


def test_a_kernels_workspace_is_kept_for_the_graph():
    function = fresh(lambda x: jax_aclnn.mse_loss(mix(x, x, launches=16), x, "sum"))
    for seed in range(4):
        x = np.float32(numbers(seed) % 2)
        with jax_aclnn.trace() as trace:
            assert function(x) == np.square(mix(x, x, launches=16) - x).sum()
    assert any(call.replayed and call.workspace_bytes for call in trace)


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("aclmdlRICaptureBegin", 207008, "NO_STREAM_RESOURCE.*no stream, queue or notify left"),
        ("aclnnMul", 561000, r"aclnnMul: phase 2.*called from: \S*test_replay.py"),
        ("aclnnAddGetWorkspaceSize", 161002, "aclnnAdd: phase 1"),
        ("aclmdlRICaptureEnd", 107025, "STREAM_UNJOINED.*could not capture"),
        ("aclmdlRIExecuteAsync", 207005, "RESOURCE_ALLOC_FAIL.*while starting a graph"),
        ("aclmdlRIExecuteAsync", 507899, "DRV_INTERNAL_ERROR.*while starting a graph"),
    ],
)
def test_a_failed_capture_or_first_replay_costs_only_a_warning(function, status, message, capfd):
    training = Training().run()
    emulator.fail_next(function, status)
    with jax_aclnn.trace() as trace:
        training.run(4).check()
    assert captures() == 1 and not any(call.replayed for call in trace)
    warning = capfd.readouterr().err
    assert warning.count("runs without replay") == 1 and re.search(message, warning, re.DOTALL)
    emulator.clear_records()
    Training().run(2).check()
    assert replays() == 1


def test_a_graph_whose_queues_were_taken_back_is_launched_one_by_one(capfd):
    training = Training().run(3)
    emulator.fail_next("aclmdlRIExecuteAsync", 207009)
    training.run(2).check()
    assert "NO_NOTIFY_RESOURCE" in capfd.readouterr().err


def test_a_program_whose_slots_do_not_fit_is_captured_later():
    function, x = fresh(mix), jax.device_put(numbers(0))
    emulator.release()
    function(x, x).delete()
    emulator.exhaust_memory()
    assert_same(np.asarray(function(x, x)), mix(numbers(0), numbers(0)))
    assert captures() == emulator.cancel_failures() == 0
    function(x, x)
    assert replays() == 1


@pytest.mark.parametrize(("steps", "expected"), [(20_000, 1), (20_001, 0)])
def test_a_loop_of_too_many_steps_is_not_captured(steps, expected):
    def step(i, x):
        return lax.cond(i % 2000 == 0, lambda x: x + x, lambda x: x, x)

    function, x = fresh(lambda x: lax.fori_loop(0, steps, step, x)), numbers(0)
    for _ in range(2):
        assert_same(np.asarray(function(x)), x << len(range(0, steps, 2000)))
    assert captures() == expected


def test_a_failed_replay_and_a_fault_in_one_spoil_only_that_call():
    function, x = fresh(mix), jax.device_put(numbers(0))
    for _ in range(2):
        function(x, x).block_until_ready()
    for call, status in [("aclmdlRIExecuteAsync", 507899), ("aclrtSynchronizeStream", 507015)]:
        settle()
        emulator.fail_next(call, status)
        with pytest.raises(FAILURES, match=f"{call}.*{status}"):
            np.asarray(function(x, x))
        assert_same(np.asarray(function(x, x)), mix(numbers(0), numbers(0)))
    assert (captures(), replays()) == (1, 5)


def test_graphs_go_with_their_program_and_with_a_release():
    def graphs():
        settle()
        jax.device_put(np.int32(0)).block_until_ready()  # a turn on the stream, to tidy up
        return emulator.live_resources().get("graphs", 0)

    emulator.release()
    kept, dropped = Training().run(3), Training().run(3)
    assert graphs() == 2
    dropped.step.clear_cache()
    del dropped
    assert graphs() == 1
    emulator.release()
    assert graphs() == 0
    kept.run(3).check()
    assert graphs() == 1


def test_nothing_is_captured_if_no_idle_memory_may_be_kept(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAX_ACLNN_POOL_MB", "0")
        emulator.release()
        Training().run(5).check()
    emulator.release()
    assert captures() == 0


def test_threads_capture_while_others_wait_and_copy():
    def work(thread):
        training = Training(leaves=1 + thread, device=jax.devices()[thread % 2])
        with jax_aclnn.deterministic(thread == 3):
            for _ in range(8):
                training.run().check()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert replays() >= 6 * 4


@pytest.mark.long
def test_a_cann_that_cannot_capture_still_loads_and_runs(run_python, tmp_path):
    root, older = emulator.install(tmp_path / "cann"), tmp_path / "older.so"
    older.write_bytes(library.path("emulator").read_bytes().replace(b"aclmdlRI", b"noSuchFn"))
    for link in (root / "lib64").iterdir():
        link.unlink()
        link.symlink_to(older)
    program = """
import jax, jax.numpy as jnp, jax_aclnn
jax_aclnn.use_npu()
power = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda i, y: y @ x, x))
with jax_aclnn.trace() as calls:
    print([int(power(jnp.array([[1.0, i], [0, 1]]))[0, 1]) for i in range(4)])
print({(call.library, call.replayed) for call in calls})
"""
    output = run_python(program, ASCEND_HOME_PATH=str(root), JAX_ACLNN_BACKEND="auto")
    assert output.splitlines() == ["[0, 9, 18, 27]", "{('cann', False)}"]


def test_the_manuals_example_prints_what_it_shows(capsys, monkeypatch):
    monkeypatch.delenv("JAX_ACLNN_GENERATED_KERNELS")
    test_docs.test_page("docs/replay.md", capsys)


@pytest.mark.usefixtures("x64")
def test_the_probe_replays_kernels_of_the_ai_cpu():
    probe = ASSUMPTIONS["replays are faithful"]
    assert find_breach(probe, jax.devices()[0]) is None
    assert replays() == 3
    function, arguments, *_ = next(probe())
    launches = jax_aclnn.explain(function, *arguments).launches
    assert len({each.kernel for each in launches if each.on_ai_cpu}) >= 3
