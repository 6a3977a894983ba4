"""`lax.ragged_all_to_all`, against NumPy, since JAX's CPU backend lacks it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same
from jax import P, lax

import jax_aclnn
from jax_aclnn.testing import emulator

FAILURES = jax.errors.JaxRuntimeError, ValueError
MOST = 3  # rows in a slice


def draw_slices(groups, each, seed=0):
    """By device: input offsets, sizes, output offsets, and the sizes that it receives."""
    random, count = np.random.default_rng(seed), len(groups[0]) * each
    sizes = random.integers(0, MOST + 1, (sum(map(len, groups)), count))
    sources, targets, received = random.integers(0, 5, sizes.shape), 0 * sizes, 0 * sizes
    for group in groups:
        for rank, receiver in enumerate(group):
            for i, place in enumerate(random.permutation(count)):
                sent = group[i // each], rank * each + i % each
                targets[sent], received[receiver, i] = place * MOST, sizes[sent]
    return [x.astype(np.int32) for x in (sources, sizes, targets, received)]


def expected_of(groups, x, output, sources, sizes, targets, _):
    result, each = output.copy(), sizes.shape[1] // len(groups[0])
    for group in groups:
        for sender in group:
            for i, size in enumerate(sizes[sender]):
                rows = x[sender, sources[sender, i] :][:size]
                result[group[i // each], targets[sender, i] :][:size] = rows
    return result


def mapped(function, devices):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("i",))

    def on_one(*arrays):
        return function(*(x[0] for x in arrays))[None]

    return jax.jit(jax.shard_map(on_one, mesh=mesh, in_specs=P("i"), out_specs=P("i")))


def exchange(groups):
    named = groups if len(groups) > 1 else None
    function = functools.partial(lax.ragged_all_to_all, axis_name="i", axis_index_groups=named)
    return mapped(function, sum(map(len, groups)))


def arguments(groups, each=1, row=(2,), dtype=np.float32, seed=0):
    slices = draw_slices(groups, each, seed)
    devices, count = slices[0].shape
    output = array((devices, count * MOST, *row), dtype, seed=9)
    return [array((devices, 8, *row), dtype), output, *slices]


@pytest.mark.parametrize(
    ("groups", "each", "row", "dtype"),
    [
        ([[0, 1, 2, 3]], 1, (2, 3), "bfloat16"),
        ([[0, 1, 2]], 3, (), "int8"),
        ([[3, 0], [1, 2]], 2, (5,), "bool"),
        ([[0, 1]], 1, (2,), "complex64"),
        ([[0, 1]], 1, (0,), "float32"),
        ([[0], [1]], 3, (2,), "float32"),
        ([[0]], 2, (), "uint32"),
    ],
)
def test_the_slices_arrive_and_the_rest_of_the_output_stays(groups, each, row, dtype):
    function = exchange(groups)
    for seed in range(3):
        given = arguments(groups, each, row, dtype, seed)
        assert_same(np.asarray(function(*given)), expected_of(groups, *given))


def test_only_the_slices_are_sent_after_one_wait():
    groups = [[0, 1, 2, 3]]
    given = arguments(groups, 2)
    exchange(groups)(*given).block_until_ready()
    calls = [each for each in emulator.collectives() if each.function == "HcclAlltoAllV"]
    assert sum(call.sent_bytes for call in calls) == given[3].sum() * 8
    report = jax_aclnn.explain(exchange(groups), *given)
    assert [wait.name for wait in report.synchronisations] == ["sizes"]
    assert report.host_operations == []


def test_the_gradient_goes_back_the_same_way():
    groups = [[0, 1, 2]]
    x, output, sources, *rest = arguments(groups)
    x, sources = array((3, 3 * MOST, 2)), 0 * sources + np.int32([0, MOST, 2 * MOST])
    weights = array(output.shape, seed=3)
    gradient = jax.grad(lambda x: (exchange(groups)(x, output, sources, *rest) * weights).sum())(x)
    places = np.arange(x.size, dtype=np.float32).reshape(x.shape)
    landed = expected_of(groups, places, np.full_like(output, -1), sources, *rest).astype(int)
    expected = np.zeros(x.size, np.float32)
    expected[landed[landed >= 0]] = weights[landed >= 0]
    assert_same(np.asarray(gradient), expected.reshape(x.shape))


def test_tokens_go_to_their_experts_and_back_in_a_loop():
    def layer(x, scale, experts):
        order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=4)
        swap = functools.partial(lax.all_to_all, axis_name="i", split_axis=0, concat_axis=0)
        starts, received = sizes.cumsum() - sizes, swap(sizes)
        places = received.cumsum() - received
        send = functools.partial(lax.ragged_all_to_all, axis_name="i")
        room = jnp.tile(0 * x, (4, 1))
        ours = send(x[order], room, starts, sizes, swap(places), received) * scale
        return send(ours, 0 * x, places, received, swap(starts), sizes)[jnp.argsort(order)]

    def model(x, scale, choices):
        return lax.scan(lambda x, experts: (layer(x, scale, experts), None), x, choices)[0]

    x, scales = array((4, 6, 2)), np.float32([1, 2, -1, 0.5])
    choices = np.random.default_rng(0).integers(0, 4, (4, 5, 6), np.int32)
    choices[:, 0] = 2
    expected = x * scales[choices].prod(1)[..., None]
    assert_same(np.asarray(mapped(model, 4)(x, scales, choices)), expected)


@pytest.mark.parametrize(
    ("which", "value", "message"),
    [
        (0, 6, ""),
        (0, 7, "2 rows from row 7 does not lie within the operand, which has 8"),
        (0, -1, "2 rows from row -1 does not lie within the operand"),
        (1, -2, "a slice of -2 rows|its sender sends -2 rows"),
        (2, 4, ""),
        (2, 5, "2 rows from row 5 does not lie within the output, which has 6"),
        (2, 1, "2 rows from row 1 overlap another slice"),
        (3, 1, r"recv_sizes\[0\] is 1, but its sender sends 2 rows"),
    ],
)
def test_bad_slices_are_refused_and_the_devices_go_on(which, value, message):
    groups = [[0, 1]]
    function, (x, output, *_) = exchange(groups), arguments(groups)
    good = np.int32([[[0, 2]] * 2, [[2, 2]] * 2, [[0, 0], [2, 2]], [[2, 2]] * 2])
    changed = good.copy()
    changed[which, 1, 0] = value
    if message:
        with pytest.raises(FAILURES, match=message):
            np.asarray(function(x, output, *changed))
    slices = good if message else changed
    assert_same(np.asarray(function(x, output, *slices)), expected_of(groups, x, output, *slices))


def test_slices_that_the_devices_cannot_share_are_refused():
    x, output, *slices = arguments([[0, 1, 2]])
    with pytest.raises(FAILURES, match="2 slices, which 3 devices cannot share"):
        exchange([[0, 1, 2]])(x, output, *(each[:, :2] for each in slices))
