"""A loop that waits, or is too long for one graph, replays its steps."""

import collections
import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.memory import replayable
from jax_aclnn._npu.select.rules import control_flow
from jax_aclnn.testing import emulator

STEPS = 30
X, ROWS = array((4, 4), np.int32), array((STEPS, 4, 4), np.int32, seed=1)


pytestmark = pytest.mark.usefixtures("aclnn_only")


def mix(x, y, launches=12):
    for i in range(launches):
        x = x * y if i % 2 else x + y
    return x


def until(step):
    """A loop whose condition waits. The step gets the counter, a matrix and all the rows."""

    def function(x, rows, limit):
        def body(state):
            return state[0] + 1, *step(*state)

        def goes_on(state):
            return (state[0] < limit[0]) & (state[1].max() != limit[1])

        return lax.while_loop(goes_on, body, (0, x, rows))

    return function


def up_to(step):
    """A loop that waits once, for its bound."""
    return lambda x, rows, limit: lax.fori_loop(0, limit[0], lambda i, s: step(i, *s), (x, rows))


def read_and_write_a_row(i, x, rows):
    return mix(x, rows[i]) + i, rows.at[i].set(x)


def scan_over_layers(i, x, rows):
    return lax.scan(lambda x, row: (mix(x, row, 4) + i, None), x, rows[:3])[0], rows


def rotate(i, x, rows):
    return mix(x.T + x, rows[0]), jnp.roll(rows, 1, 0)


def keep_the_old_array(i, x, rows):
    changed = rows.at[i].set(mix(x, x))
    return changed.sum(0), rows + changed


def branch_on_the_counter(i, x, rows):
    return lax.cond(i % 3 == 0, mix, lambda x, y: mix(y, x) - 1, x, rows[0]), rows


def run(function, limit=STEPS, jitted=None, place=jax.device_put):
    """The share of the launches that were replayed."""
    arguments = X, ROWS, np.int32([limit, 1])
    placed = place(arguments)
    with jax_aclnn.trace() as trace:
        actual = jax.device_get((jitted or jax.jit(function))(*placed))
    assert_same(actual, on_cpu(function, *arguments))
    return sum(launch.replayed for launch in trace) / max(len(trace), 1)


def calls(function):
    return emulator.call_counts()[function]


@pytest.mark.parametrize("loop", [until, up_to])
@pytest.mark.parametrize(
    "step", [read_and_write_a_row, scan_over_layers, rotate, keep_the_old_array]
)
def test_a_step_is_one_replay_even_in_the_first_run(loop, step):
    assert run(loop(step)) > 0.75
    assert calls("aclmdlRICaptureBegin") <= 2
    assert STEPS - 4 <= calls("aclmdlRIExecuteAsync") <= STEPS


def test_generated_kernels_are_replayed_too(monkeypatch):
    monkeypatch.delenv("JAX_ACLNN_GENERATED_KERNELS")

    def step(i, x, rows):
        x = functools.reduce(lambda x, _: mix(x @ x, rows[i]), range(4), x)
        return x, rows.at[i].set(x + i)

    assert run(until(step)) > 0.75


def test_a_further_step_of_a_warm_loop_costs_three_calls():
    jitted, counts = jax.jit(until(read_and_write_a_row)), []
    for limit in (10, 20):
        arguments = jax.device_put((X, ROWS, np.int32([limit, 1])))
        for _ in range(2):
            emulator.clear_records()
            for result in jax.block_until_ready(jitted(*arguments)):
                result.delete()  # so that the next ones lie where these did
        counts.append(collections.Counter(emulator.call_counts()))
    calls_of_a_step = "aclmdlRIExecuteAsync", "aclrtSynchronizeStream", "aclrtMemcpy"
    more = counts[1] - counts[0]
    assert [more[name] for name in calls_of_a_step] == [10] * 3 and more.total() < 40


@pytest.mark.parametrize("limit", [0, 1, 2, 3])
def test_a_warm_loop_may_end_early(limit):
    function = until(read_and_write_a_row)
    run(function, jitted=(jitted := jax.jit(function)))
    run(function, limit, jitted)


def test_results_that_are_held_keep_their_values_and_old_graphs_go():
    emulator.release()
    function = until(read_and_write_a_row)
    jitted, cases = jax.jit(function), [(X + i, ROWS, np.int32([9, 1])) for i in range(12)]
    results = [jitted(*arguments) for arguments in cases]
    assert_same(jax.device_get(results), [on_cpu(function, *each) for each in cases])
    assert calls("aclmdlRIExecuteAsync") >= 12 * 6 and emulator.live_resources()["graphs"] <= 10


def test_a_branch_on_the_counter_adds_no_wait_and_each_side_is_replayed():
    function = up_to(branch_on_the_counter)
    waits = jax_aclnn.explain(function, X, ROWS, np.int32([1, 1])).synchronisations
    assert [wait.in_loop for wait in waits] == [False]
    assert run(function) > 0.7


@pytest.mark.parametrize(("spare", "is_copied"), [(1024, True), (-1024, False)])
def test_a_large_slice_stays_a_view(spare, is_copied):
    def function(x, rows, count):
        return lax.fori_loop(0, count, lambda i, x: mix(x, rows[i]), x)

    x = jax.ShapeDtypeStruct((control_flow.MOST_COPIED_BYTES // 4 - spare,), np.int32)
    report = jax_aclnn.explain(function, x, x.update(shape=(3, *x.shape)), 3)
    assert ("aclnnIndexSelect" in {each.kernel for each in report.launches}) == is_copied


def test_the_launches_around_a_view_at_the_counter_are_replayed(monkeypatch):
    monkeypatch.setattr(control_flow, "MOST_COPIED_BYTES", 0)
    assert run(up_to(lambda i, x, rows: (mix(mix(x, x) + rows[i], X), rows))) > 0.75


@pytest.mark.parametrize(("launches", "is_replayed"), [(7, False), (8, True)])
def test_a_short_step_is_not_captured(launches, is_replayed):
    assert (run(up_to(lambda i, x, rows: (mix(x, X, launches), rows))) > 0) == is_replayed


@pytest.mark.parametrize("launches", [10, 11])
def test_a_loop_too_long_for_one_graph(launches, monkeypatch):
    monkeypatch.setattr(replayable, "MOST_REPLAYED", 10 * STEPS)

    def function(x, rows, limit):
        return lax.scan(lambda x, row: (mix(x, row, launches), None), x, rows)[0]

    # One that fits is captured whole, but only in its second run.
    assert (run(function) > 0.75) == (launches == 11)


def test_a_callback_sees_each_step_before_the_next_is_replayed():
    seen = []

    def step(i, x, rows):
        jax.debug.callback(lambda x: seen.append(np.array(x)), x := mix(x, rows[i]), ordered=True)
        return mix(x, X), rows

    assert run(until(step)) > 0.7
    np.testing.assert_array_equal(seen[:STEPS], seen[STEPS:])


def test_a_loop_that_waits_within_another():
    def step(i, x, rows):
        _, x, rows = until(read_and_write_a_row)(
            mix(x, X), rows, jnp.stack([i % 5, x[0, 0] * 0 + 1])
        )
        return mix(x, X), rows

    assert run(up_to(step)) > 0.5


def test_devices_replay_what_lies_between_their_collectives():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))

    def place(arguments):
        specs = jax.P("i"), jax.P(None, "i"), jax.P()
        return jax.device_put(arguments, tuple(jax.NamedSharding(mesh, spec) for spec in specs))

    def step(i, x, rows):
        return mix(mix(x, rows[i]).sum(0) + x, x), rows

    assert run(until(step), place=place) > 0.7
    assert calls("HcclAllReduce") >= 2 * STEPS


def test_each_mode_has_its_graphs():
    function = until(read_and_write_a_row)
    jitted, arguments = jax.jit(function), jax.device_put((X, ROWS, np.int32([9, 1])))
    for enabled in (False, False, True):
        emulator.clear_records()
        with jax_aclnn.deterministic(enabled):
            jax.block_until_ready(jitted(*arguments))
        assert {launch.deterministic for launch in emulator.launches()} == {enabled}


def test_the_switch(monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_REPLAY", "0")
    assert run(until(read_and_write_a_row)) == calls("aclmdlRICaptureBegin") == 0


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("aclmdlRICaptureBegin", 207008),
        ("aclmdlRICaptureEnd", 107025),
        ("aclmdlRIExecuteAsync", 507899),
    ],
)
def test_a_failed_capture_in_the_middle_of_a_loop_costs_only_a_warning(function, status, capfd):
    emulator.fail_next(function, status)
    assert run(until(read_and_write_a_row)) == 0
    assert capfd.readouterr().err.count("runs without replay") == 1


def test_graphs_do_not_outlive_the_arena_that_they_froze():
    function = until(read_and_write_a_row)
    again = functools.partial(run, function, jitted=jax.jit(function))
    again()
    emulator.release()
    assert again() > 0.75


@pytest.mark.long
@pytest.mark.parametrize("name", ["generate", "long_scan"])
def test_the_benchmarks_loops_are_mostly_replayed(name, monkeypatch):
    monkeypatch.delenv("JAX_ACLNN_GENERATED_KERNELS")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    loops = importlib.import_module("benchmarks.steps.loops")
    assert loops.count(loops.LOOPS[name])["% replayed"] > 0.8
