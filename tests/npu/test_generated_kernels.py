"""The emulator interprets generated kernels. `vendor/` gives the real compiler the same cases."""

import itertools
import re

import generated_cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import test_fused_layers
import test_fused_leaves
from against_cpu import array, assert_same, edge_values, kernels_of, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.passes.fusion import fuse, fusible, indexing, layers, roots
from jax_aclnn.testing import emulator

FAILURES = (jax.errors.JaxRuntimeError, ValueError)
MIB = 2**20


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def planned(function, *args):
    """The aclnn kernels by name, and "fused" for each generated one."""
    return [name.partition("_")[0] for name in kernels_of(function, *args)]


def checked(function, *args, roundings=0, atol=0):
    assert_same(on_npu(function, *args), on_cpu(function, *args), roundings, atol)
    return planned(function, *args)


@pytest.mark.parametrize("name", generated_cases.CASES)
def test_the_answers_and_the_launches(name):
    generated_cases.CASES[name].check_answers()
    generated_cases.CASES[name].check_cost()


@pytest.mark.parametrize(
    ("function", "dtype", "kernel"),
    [
        (lambda x, y: x + y, "float32", "Add"),
        (lambda x, y: jnp.sin(x * y + 1) * 2 - y, "float32", "Sin"),
        (lambda x, y: (abs(x) + 1) ** y * 2 + x, "float32", "Pow"),
        (lambda x, y: 2.0 ** (x * 4) * 2 + x, "float32", "Pow"),
        (lambda x, y: lax.shift_left(x + 1, y & 7) * 2 + x, "int32", "Mul"),
        (lambda x, y: lax.div(x + 1, y | 1) * 2 + x, "int32", "Div"),
        (lambda x, y: (x * y + 1).prod(0) * 2 + x, "int32", "Prod"),
    ],
    ids=["alone", "sine", "power", "exact power", "shift by an array", "division", "product"],
)
def test_what_keeps_its_aclnn_kernel(function, dtype, kernel):
    found = checked(function, array((3, 9), dtype), array((3, 9), dtype, 1), roundings=2, atol=1e-6)
    assert any(kernel in each for each in found), found


@pytest.mark.parametrize(
    ("dtype", "divisor", "is_generated"),
    [
        ("int32", 2, True), ("int32", -2, True), ("uint32", 2**31, True), ("int32", 1, False),
        ("int32", -1, False), ("int32", 0, False), ("uint8", 0, False), ("int64", 64, False),
        ("uint64", 7, False), ("int16", [3, 4], False),
    ],
)  # fmt: skip
@pytest.mark.usefixtures("x64")
def test_which_divisors_a_kernel_takes(dtype, divisor, is_generated):
    x = np.stack([edge_values(np.dtype(dtype))] * 2, 1)
    divisors = np.broadcast_to(np.array(divisor, dtype), (1, 2))
    found = checked(lambda x: (lax.div(x, divisors), lax.rem(x, divisors)), x)
    assert (found == ["fused"]) == is_generated


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32)])
@pytest.mark.long
def test_divisors_around_powers_of_two(dtype):
    sizes = {2**n + i for n in (2, 6, 7, 15, 16, 17, 30, 31) for i in (-1, 0, 1)} | {10, 641}
    divisors = [d for n in sorted(sizes) for d in (n, -n) if abs(d) <= np.iinfo(dtype).max]
    divisors = [d for d in divisors if d >= np.iinfo(dtype).min]
    [x] = generated_cases.dividends(dtype, divisors)
    assert {*checked(lambda x: [divmod(x, x.dtype.type(d)) for d in divisors], x)} == {"fused"}


def test_a_loops_counter_is_still_divided_on_the_host():
    def function(x):
        return lax.fori_loop(0, 7, lambda i, y: y + x[i // 2] * x[i % 4], x[0])

    checked(function, array((4, 9)))
    assert not any(
        "quotient" in name or "remainder" in name for name in kernels_of(function, array((4, 9)))
    )


@pytest.mark.usefixtures("x64")
def test_64_bits_stay_outside():
    def function(x):
        return ((x * x + 3).astype("int32") * 5 + 1).astype("int64") * x

    assert checked(function, array((40,), "int64")).count("fused") == 1


def test_a_reduction_that_starts_from_another_number_keeps_it():
    def function(x):
        return lax.reduce(x * 2 + 1, np.float32(3), lax.max, (1,)) * 2 - 1

    checked(function, array((20, 2)))


def test_each_step_in_half_precision_is_rounded():
    x, y = np.random.default_rng(0).normal(size=(2, 999)).astype("bfloat16")
    assert checked(lambda x, y: (x * y + x) * y, x, y) == ["fused"]


@pytest.mark.parametrize("extra", [0, 1])
def test_a_join_of_many_pieces_keeps_its_kernel(extra):
    pieces = [array((4, 3), seed=i) for i in range(fusible.MOST_PIECES + extra)]
    found = checked(lambda xs: jnp.concatenate([x * 2 + 1 for x in xs], 1), pieces)
    assert found == ["fused"] + ["Cat"] * extra


@pytest.mark.parametrize("extra", [0, 1])
def test_a_small_array_is_updated_by_a_selection(extra):
    def function(x, row, i):
        return lax.dynamic_update_index_in_dim(x, row * 2, i, 0)

    x = array((indexing.MOST_REWRITTEN // 4 + extra, 4))
    for i in (-3, 5, 10**6):
        assert (checked(function, x, x[0], np.int32(i)) == ["fused"]) == (not extra)


@pytest.mark.parametrize("extra", [0, 1])
def test_a_norm_with_long_rows_keeps_its_kernel(extra):
    def function(x, y):
        return test_fused_layers.rms_by_hand(x + y, y[0], None)

    x = array((3, layers.LONGEST_NORM + extra))
    assert ("RmsNorm" in checked(function, x, x[::-1], roundings=4)) == bool(extra)


@pytest.mark.long
def test_a_kernel_has_a_bounded_size():
    def long(x):
        for i in range(roots.MOST_COST):
            x = x * 3 + i
        return x

    def wide(xs):
        return sum(x * x for x in xs)

    assert checked(long, array((50,), "int32")) == ["fused"] * 3
    xs = [array((50,), seed=i) for i in range(2 * roots.MOST_ARRAYS)]
    assert checked(wide, xs) == ["fused"] * 3


def test_a_cheap_value_is_computed_again_and_a_dear_one_is_stored():
    def moved(make):
        def function(x, w):
            return ((y := make(x)).astype("bfloat16") @ w).astype("float32") * y

        report = jax_aclnn.explain(function, *[shaped(512, 512, dtype="bfloat16")] * 2)
        return [each.device_bytes // 512**2 for each in report.launches if each.ir]

    assert moved(lambda x: x.astype("float32") * 3 + 1) == [2 + 2, 2 + 2 + 4]
    assert moved(lambda x: lax.erf_inv(x.astype("float32"))) == [2 + 2 + 4, 2 + 4 + 4]


def test_work_on_both_sides_of_a_product_stays_apart():
    def function(x):
        y = x * 2 + 1
        return (y @ y) * 2 - y

    assert checked(function, array((6, 6))) == ["fused", "Mm", "fused"]


@pytest.mark.parametrize(
    ("function", "is_in_place"),
    [
        (lambda x: abs(x + 1) * x, True),
        (lambda x: x - (x * x).max(1, keepdims=True), True),
        (lambda x: x * 2 + x[0], False),
        (lambda x: x * 2 + jnp.roll(x, 1, 1), False),
    ],
    ids=["elementwise", "after a sweep", "a row", "neighbours"],
)
@pytest.mark.parametrize("shape", [(512, 512), (26, 10_000)], ids=["short rows", "long rows"])
def test_a_result_takes_the_memory_of_a_donated_operand(function, is_in_place, shape):
    jitted, x = jax.jit(function, donate_argnums=0), array(shape)
    assert round(jax_aclnn.explain(jitted, x).peak_bytes / MIB) == 2 - is_in_place
    assert_same(np.asarray(jitted(jax.device_put(x))), on_cpu(function, x))


def test_a_result_does_not_overtake_a_sweep_that_it_does_not_need():
    def function(x):
        return x * 2 + 1, (x * x).sum(1)

    x = array((3, 10_000))
    results = jax.jit(function, donate_argnums=0)(jax.device_put(x))
    assert_same(jax.device_get(results), on_cpu(function, x))


def recurrence(state, batch):
    for _ in range(4):
        state = jnp.clip((state - state.max(0) + batch) @ batch[:8].T, -4, 4)
    return state


@pytest.mark.parametrize("devices", [1, 4])
def test_a_replayed_step_takes_new_arguments(devices):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], ("i",)), jax.P("i"))
    step, expected = jax.jit(lambda *x: recurrence(*x), donate_argnums=0), array((400, 8))
    state = jax.device_put(expected, rows)
    for seed in range(4):
        batch = np.round(array((400, 8), seed=seed))
        with jax_aclnn.trace() as calls:
            state = step(state, jax.device_put(batch, rows))
            assert_same(np.asarray(state), expected := on_cpu(recurrence, expected, batch))
    generated = [call for call in calls if call.kernel.startswith("fused_")]
    assert generated and all(call.replayed for call in generated)
    assert len({call.device for call in generated}) == devices


def scaled(x, y):
    return abs(x - y) * 3


def test_explain_trace_and_the_profiler_name_the_same_kernel(tmp_path):
    x, jitted = jax.device_put(array((5, 7))), jax.jit(scaled)
    [launch] = (report := jax_aclnn.explain(jitted, x, x)).launches
    assert re.fullmatch("fused_subtract_abs_multiply_[0-9a-f]{12}", launch.kernel)
    assert launch.ir.startswith(f"func.func @{launch.kernel}(") and "generated" in str(report)
    assert launch.device_bytes == 3 * x.nbytes and not launch.on_ai_cpu
    assert launch.source.endswith(f"{__file__}:{scaled.__code__.co_firstlineno + 1}")
    assert jax_aclnn.explain(jnp.add, x, x).launches[0].ir is None
    with jax.profiler.trace(tmp_path), jax_aclnn.trace() as calls:
        jitted(x, x).block_until_ready()
    assert [call.kernel for call in calls] == [launch.kernel] and launch.kernel in calls.summary()
    profile = jax.profiler.ProfileData.from_file(str(*tmp_path.rglob("*.xplane.pb")))
    names = [x.name for plane in profile.planes for line in plane.lines for x in line.events]
    assert names.count(launch.kernel) == 1


@pytest.mark.parametrize("function", ["rtGetC2cCtrlAddr", "rtKernelLaunch"])
def test_a_failed_launch_names_the_kernel_and_the_line(function):
    x, jitted = array((5, 7)), jax.jit(scaled)
    emulator.fail_next(function, 507899)
    with pytest.raises(FAILURES, match=rf"(?s)fused_subtract.*{function}.*from: {__file__}"):
        jitted(x, x)
    assert not np.asarray(jitted(x, x)).any()


def test_layers_and_lengths_share_their_kernels():
    def kernels(depth, width):
        def function(x, w):
            for i in range(depth):
                x = jnp.tanh(x @ w + i / 7 + 1) * 2
            return x

        return set(kernels_of(function, shaped(600, width), shaped(width, width)))

    assert kernels(1, 64) == kernels(5, 64) == kernels(5, 1000)


@pytest.mark.parametrize(("count", "launches"), [(40, 1), (fuse.MOST_INSTANCES + 1, 2)])
def test_small_leaves_share_a_launch(count, launches):
    leaves = [array((2 + i, 3), seed=i) for i in range(count)]
    assert checked(lambda xs: [x * x - 3 for x in xs], leaves) == ["fused"] * launches


@pytest.mark.parametrize("extra", [0, 1])
def test_large_leaves_do_not(extra):
    leaves = [shaped(fuse.MOST_BATCHED_BYTES // 8 + extra)] * 2
    assert planned(lambda xs: [x * x - 3 for x in xs], leaves) == ["fused"] * (1 + extra)


OPTIMISERS = test_fused_leaves.OPTIMISERS | {
    "lamb": optax.lamb(0.1),
    "if finite": optax.apply_if_finite(test_fused_leaves.ADAMW, 3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (x != "if finite")) for x in OPTIMISERS]
)
def test_optimisers(name):
    update = test_fused_leaves.updating(OPTIMISERS[name])
    arguments = test_fused_leaves.arguments(OPTIMISERS[name], 10)
    assert len(checked(update, *arguments, roundings=4, atol=1e-6)) <= 20


@pytest.mark.long
@pytest.mark.parametrize("setting", test_fused_layers.SETTINGS)
@pytest.mark.parametrize("name", test_fused_layers.COMMON)
def test_a_layer_among_other_operations(name, setting):
    layer = test_fused_layers.SETTINGS[setting](test_fused_layers.LAYERS[name][0])
    function = test_fused_layers.with_gradients(layer)
    checked(function, *test_fused_layers.inputs(), roundings=10, atol=2e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_masked_softmax_of_special_values(dtype):
    rows = np.array(list(itertools.product([0.5, -2, 6e4, np.inf, -np.inf, np.nan], repeat=3)))
    masks = np.array(list(itertools.product([False, True], repeat=3)))
    x = np.repeat(rows[:, None], len(masks), 1).astype(dtype)
    found = checked(lambda x, mask: jax.nn.softmax(x, where=mask), x, masks, roundings=1)
    assert found == ["fused"]
