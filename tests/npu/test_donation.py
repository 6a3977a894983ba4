"""Donated state survives every failure that can be seen coming, on every device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import NamedSharding, P, lax
from jax.sharding import Mesh

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn.testing import emulator

FAILURES = (jax.errors.JaxRuntimeError, ValueError)
PAIR = jax.devices()[2:4]
STATE, BATCH = [array((4, 4), seed=seed) for seed in range(2)], array((4, 4), seed=2)


def update(state, batch):
    """It overwrites the state at once. Temporaries, a workspace and a new result come later."""
    first, second = state[0] + 1, state[1].at[0].set(7)
    for _ in range(3):
        batch = jnp.abs(batch @ first - second) / 16
    return [first, second], jax_aclnn.mse_loss(batch, first, "sum")


def with_callback(state, batch):
    first = state[0] + 1
    return update([first, state[1]], jax.pure_callback(np.negative, batch, batch + first))


def with_host_operation(state, batch):
    first = state[0] + 1
    return update([first, state[1]], jnp.linalg.qr((batch + first)[..., None])[0][..., 0])


def with_loop(state, batch):
    first = lax.while_loop(lambda x: x.min() < 20, lambda x: x.T + jnp.abs(batch) + 5, state[0])
    return update([first / 16, state[1]], batch)


def with_branch(state, batch):
    state = [leaf * 2 for leaf in state]
    idle = lambda state, batch: (state, jnp.float32(0))  # noqa: E731
    return lax.cond(state[0].max() > -99, update, idle, state, batch)


def with_no_collective(state, batch):
    for _ in range(4):
        state = [jnp.abs(leaf - batch) * batch for leaf in state]
    return state, state[0] + batch * state[1]


def start_cold():
    """Leave no idle memory, graph or communicator, so that a run must take all that it needs."""
    library.load("handler").jax_aclnn_npu_drain()
    emulator.release()


def assert_whole(state, expected):
    for leaf, values in zip(state, expected, strict=True):
        assert not leaf.is_deleted()
        for shard in leaf.addressable_shards:
            assert_same(np.asarray(shard.data), values[shard.index])


def sweep(function, placement, device):
    """Fail each allocation of a first run in turn, and then each of a run that would capture.

    Returns the messages.
    """
    step, messages = jax.jit(lambda *args: function(*args), donate_argnums=0), ""
    step = step.lower(*jax.device_put((STATE, BATCH), placement)).compile()
    expected = on_cpu(function, STATE, BATCH)
    for is_warm in (False, True):
        for n in itertools.count(1):
            state, spare = jax.block_until_ready(jax.device_put([STATE] * 2, placement))
            start_cold()
            if is_warm:
                jax.block_until_ready(step(spare, BATCH))
            emulator.exhaust_memory(n, device.id)
            try:
                results = jax.device_get(step(state, BATCH))
            except FAILURES as error:
                assert "RESOURCE_EXHAUSTED" in str(error)
                assert_whole(state, STATE)
                messages += str(error)
            else:
                assert_same(results, expected, 4, 1e-5)
            if emulator.cancel_failures():
                break
    was_replayed = emulator.call_counts()["aclmdlRIExecuteAsync"] > 0
    # Without generated kernels, a step of that loop has enough launches for a graph.
    replays_steps = function is with_loop and placement.num_devices > 1
    assert was_replayed == (function in (update, with_no_collective) or replays_steps)
    return messages


@pytest.mark.filterwarnings("ignore:The npu platform has no kernel")
@pytest.mark.usefixtures("host_operations")
@pytest.mark.parametrize(
    "function", [update, with_callback, with_host_operation, with_loop, with_branch]
)
def test_whichever_allocation_fails_on_one_device(function):
    messages = sweep(function, jax.device_put(BATCH, PAIR[0]).sharding, PAIR[0])
    for need in ("copying to", "float32[]", "other temporaries", "workspace"):
        assert need in messages


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize(
    ("function", "position"),
    [(update, 0), (update, 1), (with_loop, 1), (with_callback, 0), (with_no_collective, 1)],
)
def test_whichever_allocation_fails_on_one_device_of_several(function, position):
    messages = sweep(function, NamedSharding(Mesh(PAIR, ("i",)), P("i")), PAIR[position])
    assert ("HCCL's buffers" in messages) == (function is not with_no_collective)
    assert f"on: npu:{PAIR[position].id}" in messages


@pytest.mark.parametrize(("mebibytes", "has_room"), [(590, False), (1024, True)])
def test_the_scratch_memory_of_an_algorithm_of_hccl(mebibytes, has_room):
    """A reduce-scatter of int64 takes 200 MiB, after the communicator's 401."""

    def step(state):
        state += 1
        return state, lax.psum_scatter(state, "i", tiled=True)

    mesh, values = Mesh(PAIR, ("i",)), np.arange(4)
    step = jax.shard_map(step, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    step = jax.jit(step, donate_argnums=0)
    with emulator.configured(memory=mebibytes * 2**20), jax.enable_x64():
        state = jax.device_put(values, NamedSharding(mesh, P("i")))
        if has_room:
            assert step(state)[1].tolist() == [4, 6]
        for _ in range(0 if has_room else 2):
            with pytest.raises(FAILURES, match=r"(?s)RESOURCE_EXHAUSTED.*HCCL's scratch memory"):
                step(state)
            assert_whole([state], [values])
        del state


def test_other_collectives_need_no_room_for_scratch_memory():
    def step(state):
        swapped = lax.ppermute(state, "i", [(0, 1), (1, 0)])
        return swapped + lax.psum(state, "i") + lax.all_gather(state, "i")[0]

    mesh = Mesh(PAIR, ("i",))
    step = jax.shard_map(step, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    with emulator.configured(memory=590 * 2**20):
        state = jax.device_put(np.float32([1, 2]), NamedSharding(mesh, P("i")))
        assert jax.jit(step, donate_argnums=0)(state).tolist() == [6, 5]
        assert state.is_deleted()


def test_a_state_that_another_array_shares_and_that_cannot_be_copied():
    state = jax.device_put(STATE)
    step = jax.jit(update, donate_argnums=0).lower(state, state[0]).compile()
    start_cold()
    emulator.exhaust_memory()
    with pytest.raises(FAILURES, match="a copy of a donated argument"):
        step(state, state[0])
    assert_whole(state, STATE)


@pytest.mark.parametrize("function", [update, with_loop, with_branch])
@pytest.mark.parametrize("devices", [PAIR[:1], PAIR], ids=["one", "two"])
def test_a_kernel_that_refuses_its_arguments_late_in_the_step(function, devices):
    placement = NamedSharding(Mesh(devices, ("i",)), P("i"))
    step = jax.jit(lambda *args: function(*args), donate_argnums=0)
    state, batch = jax.device_put((STATE, BATCH), placement)
    emulator.fail_next("aclnnMseLossGetWorkspaceSize", 161002)
    with pytest.raises(FAILURES, match="aclnnMseLoss: phase 1"):
        step(state, batch)
    assert_whole(state, STATE)
    assert_same(jax.device_get(step(state, batch)), on_cpu(function, STATE, BATCH), 4, 1e-5)


def test_a_failure_on_the_way_costs_only_what_was_written_by_then():
    def step(state):
        first = state[0] + 1
        return first, state[1] + jax.pure_callback(lambda x: {}["absent"], first, first)

    state = jax.device_put(STATE)
    with pytest.raises(FAILURES, match="absent"):
        jax.jit(step, donate_argnums=0)(state)
    assert state[0].is_deleted()
    assert_whole(state[1:], STATE[1:])


def test_a_callback_that_fills_the_device_leaves_the_step_its_memory():
    other = jax.jit(lambda x: (x[:, None] * x).sum(0))

    def callback(x):
        assert other(np.ones(99, np.float32))[0] == 99  # while the step's temporaries are live
        emulator.exhaust_memory()
        return x

    def step(state, batch, callback=callback):
        square = batch @ batch
        return update(state, jax.pure_callback(callback, batch, square @ batch) / 99 + square / 9)

    results = jax.device_get(jax.jit(step, donate_argnums=0)(jax.device_put(STATE), BATCH))
    expected = on_cpu(lambda *args: step(*args, callback=lambda x: x), STATE, BATCH)
    assert_same(results, expected, 4, 1e-5)
