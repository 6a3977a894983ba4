"""Collectives run on a second stream. The emulator records any race that this brings."""

import dataclasses
import functools
import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import P, lax

import jax_aclnn
from jax_aclnn._npu import compiler
from jax_aclnn._npu.ir.program import Done
from jax_aclnn._npu.memory import overlap
from jax_aclnn.testing import emulator

FAILURES = jax.errors.JaxRuntimeError, ValueError
MESH = jax.sharding.Mesh(jax.devices()[:2], ("i",))
X, WEIGHTS = array((4, 4)), [np.sign(array((4, 4), seed=i)) for i in range(1, 5)]


def mapped(function, **options):
    specs = {"in_specs": P("i"), "out_specs": P("i"), "check_vma": False}
    return jax.jit(jax.shard_map(function, mesh=MESH, **specs), **options)


def gather(w):
    return lax.all_gather(w, "i", tiled=True)


def layers(x, weights, gather=gather):
    for w in weights:
        x = x @ gather(-w)
    return x


def sharded_step(x, weights):
    return jax.grad(lambda weights: layers(x, weights).sum())(weights)


def plain_step(x, weights):
    return jax.grad(lambda weights: layers(x, weights, lambda w: w).sum())(weights)


def overlaps(function, *args):
    return [each.overlapped_flops for each in jax_aclnn.explain(function, *args).collectives]


def waits_for_events():
    return emulator.call_counts()["aclrtStreamWaitEvent"]


@pytest.mark.usefixtures("aclnn_only")
def test_a_fully_sharded_step_overlaps_when_launched_and_when_replayed():
    step = mapped(sharded_step, donate_argnums=1)
    for shift in range(4):
        x = np.roll(X, shift)
        assert_same(jax.device_get(step(x, WEIGHTS)), on_cpu(plain_step, x, WEIGHTS))
    assert waits_for_events() and emulator.call_counts()["aclmdlRIExecuteAsync"] >= 2 * 2
    assert jax_aclnn.explain(step, X, WEIGHTS).overlapped_share >= 0.7


@pytest.mark.parametrize(
    ("room", "products"), [(1, [0, 1, 1, 1]), (2, [0, 1, 2, 2]), (9, [0, 1, 2, 3])]
)
def test_a_start_moves_up_as_far_as_the_bound_allows(room, products, monkeypatch):
    monkeypatch.setattr(overlap, "SHARE_OF_ARGUMENTS", room * 64 / (5 * 32) + 0.01)
    monkeypatch.setattr(overlap, "ALWAYS_ALLOWED", 0)
    function = mapped(lambda x, ws: functools.reduce(lambda x, w: x @ gather(w), ws, x))
    assert overlaps(function, X, WEIGHTS) == [2 * 2 * 4 * 4 * count for count in products]


def test_a_gather_overtakes_none_that_is_needed_sooner():
    def function(x, weights):
        early, late = gather(weights[0]), gather(weights[1])  # asked for in the wrong order
        return x @ gather(x @ late) @ weights[2].T @ weights[3] @ early

    report = jax_aclnn.explain(mapped(function), X, WEIGHTS)
    assert [each.overlapped_flops for each in report.collectives] == [0, 0, 64 + 32 + 32]


def test_a_collective_that_the_next_product_needs_stays_on_the_kernels_stream():
    function = mapped(lambda x, w: lax.psum(x @ w.T, "i") @ w)
    expected = np.tile(X[:2] @ WEIGHTS[0][:2].T + X[2:] @ WEIGHTS[0][2:].T, (2, 1))
    expected = np.concatenate([expected[:2] @ WEIGHTS[0][:2], expected[2:] @ WEIGHTS[0][2:]])
    assert_same(np.asarray(function(X, WEIGHTS[0])), expected)
    assert overlaps(function, X, WEIGHTS[0]) == [0] and waits_for_events() == 0


def updates_what_it_sends(x, w, send):
    sent = send(x := x * 2)
    x = x.at[0].set((w @ w.T @ w)[0])
    return sent[:2] + x


def sends_across_a_loop_with_another(x, w, send):
    sent = send(x)
    return lax.fori_loop(0, 3, lambda i, w: w + send(w)[2:] + w @ w.T @ x, w) + sent[:2]


def sends_a_carry(x, w, send):
    def step(i, state):
        x, total = state
        return x + x @ w.T @ w, total + send(x)[:2]

    return sum(lax.fori_loop(0, 2, step, (x, x)))


def sends_across_a_callback(x, w, send):
    sent = send(x)
    return jax.pure_callback(np.negative, w, w @ w.T @ w, vmap_method="broadcast_all") + sent[:2]


def sends_across_a_branch(x, w, send):
    sent = send(x)
    return lax.cond(w.sum() > 0, lambda: w @ w.T @ w, lambda: x @ x.T @ w) + sent[2:]


@pytest.mark.parametrize(
    "function",
    [
        updates_what_it_sends,
        sends_across_a_loop_with_another,
        sends_a_carry,
        sends_across_a_callback,
        sends_across_a_branch,
    ],
)
def test_near_misses(function):
    x, w = np.int32(4 * X), np.int32(WEIGHTS[0])
    on_one = jax.vmap(lambda x, w: function(x, w, gather), axis_name="i")
    expected = on_cpu(on_one, x.reshape(2, 2, 4), w.reshape(2, 2, 4)).reshape(4, 4)
    jitted = mapped(lambda x, w: function(x, w, gather))
    for _ in range(3):
        assert_same(np.asarray(jitted(x, w)), expected)
    assert waits_for_events()


def test_the_switch(monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_DISABLE_PASSES", "overlap_transfers")
    step = mapped(lambda *args: sharded_step(*args))
    assert_same(jax.device_get(step(X, WEIGHTS)), on_cpu(plain_step, X, WEIGHTS))
    assert waits_for_events() == jax_aclnn.explain(step, X, WEIGHTS).overlapped_share == 0


def test_the_emulator_catches_a_compiler_that_forgets_to_wait(monkeypatch):
    def overlap_transfers(program):
        program = overlap.overlap_transfers(program)
        body = [each for each in program.body if not isinstance(each, Done)]
        return dataclasses.replace(program, body=body)

    monkeypatch.setattr(compiler, "overlap_transfers", overlap_transfers)
    jax.block_until_ready(mapped(lambda *args: layers(*args))(X, WEIGHTS))
    assert {violation.kind for violation in emulator.violations()} == {"race"}
    emulator.clear_records()


def test_a_launch_that_fails_under_a_collective_leaves_nothing_running():
    step = mapped(lambda *args: layers(*args))
    expected = on_cpu(lambda *args: layers(*args, lambda w: w), X, WEIGHTS)
    emulator.fail_next("aclnnMm", 561000)
    with pytest.raises(FAILURES, match="aclnnMm"):
        jax.device_get(step(X, WEIGHTS))
    assert_same(np.asarray(step(X, WEIGHTS)), expected)
    emulator.release()
    assert not emulator.live_resources().get("events")


@pytest.mark.long
def test_a_fully_sharded_llama_overlaps_most_of_its_bytes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    model = importlib.import_module("benchmarks.steps.large").MODELS["llama_8b_4096"]
    step, _ = model.build(**model.options)
    assert jax_aclnn.explain(step.function, step.static, *step.arguments).overlapped_share >= 0.8
