"""Results in place, donated memory and the arena."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import lax

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.memory.replayable import FEWEST_REPLAYED
from jax_aclnn.testing import emulator

FAILURES = (jax.errors.JaxRuntimeError, ValueError)
MIB = 2**20
FLOAT, INT = np.dtype("float32"), np.dtype("int32")
SQUARE = jax.ShapeDtypeStruct((512, 512), FLOAT)  # 1 MiB


def mebibytes(function, *args, **options):
    return round(jax_aclnn.explain(jax.jit(function, **options), *args).peak_bytes / MIB)


def addresses(tree):
    return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)]


def behind_a_branch(function):
    """The same, as a program that waits for the device."""
    return lambda x: function(lax.cond(x.ravel()[0] < 99, lambda: x, lambda: x))


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize("wrap", [lambda f: f, behind_a_branch], ids=["straight", "waiting"])
@pytest.mark.parametrize(
    ("function", "donating", "keeping"),
    [
        (lambda x: jnp.abs(2 - x * 3) + 1, 1, 2),
        (lambda x: jnp.maximum(x * x, 1) * 2, 1, 2),
        (lambda x: (x + 1) * x, 2, 2),  # x is still needed after the sum
        (lambda x: x + x.T, 2, 2),
        (lambda x: x - x[0], 2, 2),
        (lambda x: lax.optimization_barrier(x) * x, 1, 2),  # two slots, one buffer, one launch
        (lambda x: jnp.abs(lax.optimization_barrier(x)) + x, 2, 2),
        (lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, INT) ^ 1, FLOAT), 1, 2),
    ],
)
def test_a_result_is_written_over_an_input_that_dies(function, donating, keeping, wrap):
    function = wrap(function)
    assert mebibytes(function, SQUARE, donate_argnums=0) == donating
    assert mebibytes(function, SQUARE) == keeping
    x = array((6, 6))
    kept, expected = jax.device_put(x), on_cpu(function, x)
    assert_same(np.asarray(jax.jit(function)(kept)), expected)
    assert_same(np.asarray(kept), x)
    assert_same(np.asarray(jax.jit(function, donate_argnums=0)(kept)), expected)


def test_a_sum_goes_into_the_parameter_that_it_replaces():
    def step(weight, moment, gradient):
        moment = gradient * 0.5 + moment * 0.25
        return moment * -2 + weight, moment

    jitted = jax.jit(step, donate_argnums=(0, 1))
    values = [array((4, 4), seed=seed) for seed in range(3)]
    placed = jax.device_put(values)
    before = addresses(placed[:2])
    emulator.clear_records()
    results = jitted(*placed)
    assert addresses(results) == before and emulator.call_counts()["aclrtMemcpyAsync"] == 0
    assert_same(jax.device_get(results), step(*values))


def random_step(seed):
    """Five square matrices to five, by arithmetic, products, updates, swaps and repeats."""

    def step(state, batch):
        choose, values = random.Random(seed), [*state, batch]
        for _ in range(choose.randint(8, 16)):
            a, b = choose.choices(values, k=2)
            operations = [
                lambda a, b: a + b,
                lambda a, b: a * b + 1,
                lambda a, b: a.T - b,
                lambda a, b: jnp.maximum(a, b),
                lambda a, b: a.at[1].set(b[0]),
                lambda a, b: lax.fori_loop(0, 3, lambda i, x: x.T + b[i], a),
            ]
            values.append(choose.choice(operations)(a, b))
        padding = batch
        for _ in range(FEWEST_REPLAYED):
            padding = padding * batch
        extra = choose.choice([*values, jnp.ones_like(batch)])
        return choose.sample([*values[:5], *values[-4:], jnp.zeros_like(batch)], 5), extra, padding

    return step


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 3)) for seed in range(10)]
)
def test_a_state_that_is_fed_back_is_right_whatever_becomes_of_its_leaves(seed):
    step = random_step(seed)
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True)
    expected = [array((3, 3), INT, leaf) for leaf in range(5)]
    state, held = jax.device_put(expected), []
    for i in range(5):
        batch, before = array((3, 3), INT, 9 + i), addresses(state)
        state, *others = jitted(state, batch)
        expected, *expected_others = on_cpu(step, expected, batch)
        held.append((jax.device_get(others), expected_others, others))
        # A leaf moves only if another result shared its memory.
        shared = set(addresses([others for *_, others in held[:-1]]))
        assert all(a == b or a in shared for a, b in zip(before, addresses(state), strict=True))
    assert_same(jax.device_get(state), expected)
    for early, wanted, others in held:
        assert_same(early, wanted)
        assert_same(jax.device_get(others), wanted)
    assert emulator.call_counts()["aclmdlRIExecuteAsync"] >= 2


@pytest.mark.parametrize(("launches", "stays"), [(7, False), (8, True)])
def test_only_a_program_that_is_replayed_copies_a_result_back(launches, stays):
    def step(x):
        y = x
        for _ in range(launches):
            y = y @ x
        return y

    x = jax.device_put(np.float32([[1, 1], [0, 1]]))
    before = addresses(x)
    x = jax.jit(step, donate_argnums=0)(x)
    assert x.tolist() == [[1, launches + 1], [0, 1]] and (addresses(x) == before) == stays


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_branches_on_the_hosts_arithmetic_do_not_wait(dtype):
    def function(x):
        def step(_, state):
            k, x = state
            k = k * np.array(77, dtype) + np.array(101, dtype)
            which = lax.rem(lax.div(k, lax.rem(k, np.array(5, dtype))), np.array(3, dtype))
            branches = [lambda x: x, lambda x: x + 1, lambda x: x * 3 - 1]
            return k, lax.switch(which.astype(INT) + (k < 9), branches, x)

        return lax.fori_loop(0, 40, step, (np.array(3, dtype), x))[1]

    x = array((3,), INT)
    assert jax_aclnn.explain(function, x).synchronisations == []
    assert_same(np.asarray(jax.jit(function)(x)), on_cpu(function, x))


def best_so_far(state, x):
    x = x @ x
    return lax.cond(x[0, 0] > state[0, 0], lambda: x, lambda: state), x


CARRIES = {
    "product": (lambda c, w: [c[0] @ w, c[1]], 1),
    "swap": (lambda c, w: c[::-1], 0),
    "recurrence": (lambda c, w: [c[1], c[0] + c[1]], 0),
    "product and update": (lambda c, w: [(c[0] @ w).at[0].set(1), c[0]], 0),
    "update in a branch": (
        lambda c, w: [lax.cond(c[1][0, 0] > 0, lambda: c[0].at[0].add(1), lambda: c[0]), c[1]],
        0,
    ),
    "best so far": (lambda c, w: list(best_so_far(*c)), 1),
}


@pytest.mark.parametrize("name", CARRIES)
def test_no_step_of_a_loop_copies_a_carry(name):
    body, spare = CARRIES[name]

    def loop(carries, w, steps):
        return lax.fori_loop(0, steps, lambda _, carries: body(carries, w), carries)

    jitted, w = jax.jit(loop, donate_argnums=0), np.eye(3, k=1, dtype=np.float32) + np.eye(3)
    values = [np.float32(np.eye(3)), np.float32(np.eye(3)[::-1])]
    for steps in (0, 1, 4, 7):
        arguments = jax.block_until_ready(jax.device_put((values, np.float32(w), np.int32(steps))))
        emulator.clear_records()
        assert_same(jax.device_get(jitted(*arguments)), on_cpu(loop, values, np.float32(w), steps))
        assert emulator.call_counts()["aclrtMemcpyAsync"] == 0
    held = mebibytes(loop, [SQUARE] * 2, SQUARE, np.int32(1), donate_argnums=0, keep_unused=True)
    assert held == 3 + spare


def outer_sum(size):
    """Its arena has ``4 * size**2`` bytes."""
    return jax.jit(lambda x: (x[:, None] * x).sum(0), donate_argnums=0), np.ones(size, np.float32)


def device_bytes():
    library.load("handler").jax_aclnn_npu_drain()
    return emulator.live_resources().get("device_bytes", 0)


@pytest.mark.usefixtures("aclnn_only")
def test_all_programs_share_one_arena_which_is_idle_between_runs():
    device = jax.devices()[0]
    emulator.release()
    before, stats = device_bytes(), device.memory_stats()
    for size in (512, 500, 400, 300):
        function, x = outer_sum(size)
        assert function(x)[0] == size
    assert MIB < device_bytes() - before < 2.2 * MIB  # one page
    after = device.memory_stats()
    assert after["bytes_in_use"] - stats["bytes_in_use"] < 512  # the last program's constants
    assert after["pool_bytes"] - after["bytes_in_use"] > MIB


@pytest.mark.usefixtures("aclnn_only")
def test_the_arena_makes_way_when_the_device_is_full():
    function, x = outer_sum(768)
    function(x)
    emulator.release()
    with emulator.configured(memory=device_bytes() + 5 * MIB):
        for _ in range(2):
            assert function(x)[0] == 768
            large = jax.device_put(np.zeros(MIB // 2, np.float32))
            state = jax.device_put(x)
            with pytest.raises(FAILURES, match=r"(?s)RESOURCE_EXHAUSTED.*float32\[768, 768\] at"):
                function(state)
            large.delete()
            assert function(state)[0] == 768  # the call that failed did not use it up


@pytest.mark.parametrize("nbytes", [MIB - 16, MIB, 2 * MIB, 3 * MIB, 8 * MIB, 16 * MIB, 33 * MIB])
def test_arrays_take_little_more_than_their_size(nbytes):
    device, x = jax.devices()[5], np.zeros(nbytes, np.int8)
    count = max(2, 60 * MIB // nbytes)
    with emulator.configured(memory=(before := device_bytes()) + int(1.25 * count * nbytes)):
        held = [jax.device_put(x, device) for _ in range(count)]
        stats = device.memory_stats()
        assert count * nbytes <= stats["bytes_in_use"] <= stats["pool_bytes"]
        assert device_bytes() - before <= stats["pool_bytes"]
        for each in held:
            each.delete()
    assert device_bytes() <= before


def test_arrays_that_share_a_segment_keep_their_values_and_give_it_back_whole():
    choose, device, held = random.Random(0), jax.devices()[5], []
    emulator.release()
    for i in range(40):
        size = choose.choice([MIB, MIB + 1, 3 * MIB - 63, 5 * MIB])
        held.append((jax.device_put(np.full(size, i, np.int8), device), i))
        if len(held) > 6:
            x, value = held.pop(choose.randrange(len(held)))
            assert (np.asarray(x) == value).all()
            x.delete()
    assert (segments := emulator.call_counts()["aclrtMalloc"]) <= 3
    for x, _ in held:
        x.delete()
    large = jax.device_put(np.zeros(16 * MIB, np.int8), device)
    assert emulator.call_counts()["aclrtMalloc"] == segments and large.nbytes


def test_uploads_that_nobody_waits_for_reuse_their_pinned_memory():
    emulator.release()
    held = [jax.device_put(np.full(100, i, np.int32)) for i in range(200)]
    counts = emulator.call_counts()
    assert counts["aclrtMallocHost"] <= 5 and counts["aclrtSynchronizeStream"] <= 8
    assert [int(np.asarray(x)[-1]) for x in held] == list(range(200))
