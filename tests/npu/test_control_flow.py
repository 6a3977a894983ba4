"""Loops and branches, and when they make the host wait."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, dtypes, on_cpu, on_npu, shapes
from hypothesis import given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn.testing import emulator


def waits(function, *args):
    return [wait.in_loop for wait in jax_aclnn.explain(function, *args).synchronisations]


def rnn(weights, xs):
    def step(state, x):
        return (new := jnp.tanh(state @ weights + x)), new.sum()

    return lax.scan(step, jnp.zeros(3), xs)[1].sum()


@pytest.mark.usefixtures("x64")
@given(shapes(), dtypes, st.sampled_from([3, 0, 1]), st.booleans())
def test_scan(shape, dtype, length, reverse):
    def step(carry, x):
        # The carries change places, one is the input itself, and one is a constant.
        first, second, _, _ = carry
        return (second, jnp.maximum(first, x), x, jnp.ones_like(x)), (first, x.T)

    def function(xs, a, b):
        return lax.scan(step, (a, b, a, a), xs, reverse=reverse)

    check(function, array((length, *shape), dtype), array(shape, dtype, 1), array(shape, dtype, 2))


def test_a_scan_and_its_gradient_never_wait():
    function, args = jax.jit(jax.value_and_grad(rnn, (0, 1))), (array((3, 3)), array((20, 3)))
    check(function, *args, roundings=30, atol=1e-5)
    assert waits(function, *args) == []
    args = jax.device_put(args)
    jax.block_until_ready(function(*args))
    with jax_aclnn.trace() as calls:
        jax.block_until_ready(function(*args))
    assert len(calls) > 100 and calls.bytes_to_host == calls.bytes_to_device == 0


def test_nested_loops_whose_bounds_follow_the_outer_counter():
    def function(x):
        def outer(i, x):
            inner = lax.fori_loop(0, i, lambda j, x: x.at[i, j].add(x[j, i] + i * j), x)
            return lax.cond(i % 2 == 0, jnp.transpose, jnp.negative, inner)

        return lax.fori_loop(0, 5, outer, x)

    check(function, array((5, 5)))
    assert waits(function, array((5, 5))) == []


@pytest.mark.parametrize("bounds", [(1, 6), (4, 4), (3, -1)], ids=str)
def test_bounds_on_the_device_are_fetched_once(bounds):
    def function(low, high, x):
        return lax.fori_loop(low, high, lambda i, x: x * 2 + i, x)

    check(function, *bounds, array((3,)))
    assert waits(function, *bounds, array((3,))) == [False, False]


def test_a_condition_on_the_data_waits_at_each_step():
    def function(x):
        return lax.while_loop(lambda s: s[1].sum() < 1000, lambda s: (s[0] + 1, s[1] * 3), (0, x))

    check(function, np.float32([1, 2]))
    check(jax.vmap(function), np.float32([[1, 2], [500, 600], [40, 1]]))
    assert waits(function, np.float32([1, 2])) == [True]


def test_counters_that_change_places():
    def fibonacci(limit):
        return lax.while_loop(lambda s: s[1] < limit, lambda s: (s[1], s[0] + s[1]), (0, 1))

    check(fibonacci, 1000)


@pytest.mark.parametrize("index", [-1, 0, 1, 2, 7])
def test_switch(index):
    def function(index, x, y):
        branches = [lambda: (x, 1), lambda: (x.at[0].set(y[1]), 2), lambda: (jnp.zeros(3), 3)]
        return lax.switch(index, branches), x

    check(function, index, array((3,)), array((3,), seed=1))


@pytest.mark.parametrize("flag", [False, True])
def test_work_inside_a_branch_is_not_reused_outside(flag):
    def function(flag, x):
        return lax.cond(flag, lambda: x * x, lambda: x) + x * x

    check(function, flag, array((3,)))
    check(jax.grad(lambda x, flag: function(flag, x).sum()), array((3,)), flag)


def test_a_loop_updates_its_carry_in_place():
    def shift(x):
        def step(i, state):
            x, total = state
            old = x[i]  # which is read after the update
            return x.at[i].set(x[i - 1] + 1), total + old

        return lax.fori_loop(1, 200, step, (x, x[0]))

    x = jax.device_put(array((200, 100)))
    check(shift, np.asarray(x))
    emulator.clear_records()
    jax.block_until_ready(jax.jit(lambda x: shift(x))(x))  # a first run, which is not replayed
    assert emulator.call_counts()["aclrtMemcpyAsync"] == 1  # of the argument, which is not donated


def test_checkpoint_computes_again_and_saves_memory():
    def deep(wrap):
        def loss(x):
            for _ in range(4):
                x = wrap(lambda x: jnp.sin(jnp.sin(jnp.sin(jnp.sin(x)))))(x)
            return x.sum()

        return jax.value_and_grad(loss)

    x = array((1000,))
    check(deep(jax.checkpoint), x, roundings=10)
    plain, saving = (jax_aclnn.explain(deep(wrap), x) for wrap in (lambda f: f, jax.checkpoint))
    assert len(saving.launches) > len(plain.launches) and saving.peak_bytes < plain.peak_bytes


def test_shard_map_over_one_device():
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])

    def body(x):
        sent = lax.ppermute(x, "i", [(0, 0)]) + lax.ppermute(x, "i", [])
        return lax.psum(sent + lax.axis_index("i"), "i")

    mapped = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()))
    assert mapped(np.float32([1, 2])).tolist() == [1, 2]


def test_a_long_loop_holds_no_more_memory_than_a_short_one():
    device = jax.devices()[0]

    def pool_after(steps):
        on_npu(lambda x: lax.fori_loop(0, steps, lambda i, x: jnp.sin(x) + i, x), array((5000,)))
        return device.memory_stats()["pool_bytes"]

    assert pool_after(3) >= pool_after(300) - 1024


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize("steps", [0, 4])
def test_what_no_step_changes_is_computed_once(steps):
    def function(x, steps):
        def inner(j, total):
            return total + jnp.abs(x).T.reshape(-1)[j] + x.max(0)[j]

        def outer(i, carry):
            # This array is the same for every step, and each step updates it.
            return lax.fori_loop(0, 3, inner, carry[0]), (2 * x).at[i].set(carry[1][0] + 1)

        return lax.fori_loop(0, steps, outer, (np.float32(0), x))

    arguments = array((4, 3)), np.int32(steps)
    check(function, *arguments)
    launches = jax_aclnn.explain(function, *arguments).launches
    once = {launch.kernel for launch in launches if not launch.in_loop}
    repeated = {launch.kernel for launch in launches if launch.in_loop}
    assert {"aclnnAbs", "aclnnAmax", "aclnnMul"} <= once - repeated


@pytest.mark.parametrize("row", [(8,), (3,), (2, 5)])
@pytest.mark.parametrize("dtype", [np.int32, np.int8])
def test_a_longer_loop_over_rows_takes_no_more_of_canns_cache_of_plans(row, dtype):
    def function(xs):
        return lax.scan(lambda c, x: (c + x[..., 1:], c * x[..., :-1]), xs[0, ..., 1:], xs)

    counts = []
    for steps in (70, 140):
        xs = array((steps, *row), dtype)
        emulator.clear_records()
        actual = on_npu(function, xs)
        counts.append(emulator.plan_count())
        assert_same(actual, on_cpu(function, xs))
    assert 0 < counts[0] == counts[1]
