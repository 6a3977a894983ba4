"""Results in place, donated memory and the arena."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import lax

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.ir.program import (
    Allocate,
    Argument,
    ArrayType,
    Compute,
    Launch,
    Place,
    Program,
    Register,
    Tensor,
    While,
)
from jax_aclnn._npu.memory import arena, buffer_assignment as layout, unroll
from jax_aclnn._npu.memory.liveness import plan_memory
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
    """The same, as a program that has no layout."""
    return lambda x: function(lax.cond(x.ravel()[0] < 99, lambda: x, lambda: x))


@pytest.mark.parametrize("wrap", [lambda f: f, behind_a_branch], ids=["planned", "unplanned"])
@pytest.mark.parametrize(
    ("function", "donating", "keeping"),
    [
        (lambda x: jnp.abs(2 - x * 3) + 1, 1, 2),
        (lambda x: jnp.maximum(x * x, 1) * 2, 1, 2),
        (lambda x: (x + 1) * x, 2, 2),  # x is still needed after the sum
        (lambda x: x + x.T, 2, 2),
        (lambda x: x - x[0], 2, 2),
        (lambda x: lax.optimization_barrier(x) * 2 + x, 2, 2),  # two slots with one allocation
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


def test_the_pieces_of_a_flat_update_land_in_their_parameters():
    """The leaves are joined, updated as one array, and split by one launch."""
    count, leaf, flat = 200, ArrayType((3,), FLOAT), 400
    leaves = tuple(Tensor(i, FLOAT, leaf.shape) for i in range(count))
    pieces = tuple(Tensor(count + i, FLOAT, leaf.shape) for i in range(count))
    whole = Tensor(flat, FLOAT, (3 * count,))

    def launch(kernel, source, target):
        kinds = ["tensors" if isinstance(x, tuple) else "tensor" for x in (source, target)]
        arguments = Argument("self", kinds[0], source), Argument("out", kinds[1], target, True)
        return Launch(kernel, arguments, "")

    body = [
        Allocate(flat, count * leaf.nbytes, ""),
        launch("aclnnCat", leaves, whole),
        *(Allocate(piece.slot, leaf.nbytes, "") for piece in pieces),
        launch("aclnnSplitWithSize", whole, pieces),
    ]
    results = [(piece.slot, leaf) for piece in pieces]
    planned = plan_memory(Program("", [leaf] * count, range(count), {}, body, results, 401, 0))
    assert planned.layout.places[1:] == [Place(i, 0) for i in range(count)]
    assert planned.layout.copies == planned.layout.new_results == []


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
        for _ in range(layout.FEWEST_REPLAYED):
            padding = padding * batch
        extra = choose.choice([*values, jnp.ones_like(batch)])
        return choose.sample([*values[:5], *values[-4:], jnp.zeros_like(batch)], 5), extra, padding

    return step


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


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_lie_apart(seed):
    choose = random.Random(seed)
    sizes = [1, 479, 480, 481, 512, 992, 993, 5000, 70_000]
    births = [choose.randrange(99) for _ in range(150)]
    lifetimes = [arena.Lifetime(choose.choice(sizes), t, t + choose.randrange(30)) for t in births]
    offsets, total = arena.pack(lifetimes)
    placed = sorted(zip(offsets, lifetimes, strict=True))
    for (start, first), (later_start, second) in itertools.combinations(placed, 2):
        if first.born <= second.dies and second.born <= first.dies:
            assert start + -(-first.nbytes // 32) * 32 + 32 <= later_start
    assert all(start % 64 == 0 and start + x.nbytes + 32 <= total for start, x in placed)
    needed = max(sum(x.nbytes + 512 for x in lifetimes if x.born <= t <= x.dies) for t in births)
    assert total < 1.25 * needed


@pytest.mark.parametrize(("launches", "steps"), [(0, 100), (1, 100), (4, 25)])
def test_a_loop_that_is_too_long_gets_no_layout(launches, steps, monkeypatch):
    monkeypatch.setattr(unroll, "MOST_REPEATED", 100)
    counter, is_less = Register(0), Register(1)

    def unrolled(steps):
        test = [Compute(is_less, "less", (counter, steps), np.dtype(bool))]
        body = [Compute(counter, "add", (counter, 1), INT), *[Launch("", (), "")] * launches]
        return unroll.unroll(Program("", [], [], {}, [While(test, is_less, body)], [], 0, 2))

    assert len(unrolled(steps)) == launches * steps
    assert unrolled(steps + 1) is None


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_the_plan_follows_the_hosts_arithmetic(dtype):
    """A wrong guess at a branch would leave the plan with too few or too many places."""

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


def outer_sum(size):
    """Its arena has ``4 * size**2`` bytes."""
    return jax.jit(lambda x: (x[:, None] * x).sum(0), donate_argnums=0), np.ones(size, np.float32)


def device_bytes():
    library.load("handler").jax_aclnn_npu_drain()
    return emulator.live_resources().get("device_bytes", 0)


def test_all_programs_share_one_arena_which_is_idle_between_runs():
    device = jax.devices()[0]
    emulator.release()
    before, stats = device_bytes(), device.memory_stats()
    for size in (512, 500, 400, 300):
        function, x = outer_sum(size)
        assert function(x)[0] == size
    assert MIB < device_bytes() - before < 1.2 * MIB
    after = device.memory_stats()
    assert after["bytes_in_use"] - stats["bytes_in_use"] < 512  # the last program's constants
    assert after["pool_bytes"] - after["bytes_in_use"] > MIB


def test_the_arena_makes_way_when_the_device_is_full():
    function, x = outer_sum(768)
    function(x)
    emulator.release()
    with emulator.configured(memory=device_bytes() + 3 * MIB):
        for _ in range(2):
            assert function(x)[0] == 768
            large = jax.device_put(np.zeros(MIB // 2, np.float32))
            state = jax.device_put(x)
            with pytest.raises(FAILURES, match=r"(?s)RESOURCE_EXHAUSTED.*float32\[768, 768\] at"):
                function(state)
            large.delete()
            assert function(state)[0] == 768  # the call that failed did not use it up
