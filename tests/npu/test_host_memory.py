"""Arrays in pinned host memory: arguments, results, and what `jax.checkpoint` offloads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jax_aclnn
from jax_aclnn._npu.select.rules import host_memory
from jax_aclnn.testing import emulator

FAILURES = jax.errors.JaxRuntimeError, ValueError
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
MIB = 2**20


@functools.cache
def sharding(kind="pinned_host", device=0):
    return jax.device_put(np.zeros(0), jax.devices()[device]).sharding.with_memory_kind(kind)


def kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree)}


def to_host(x):
    return jax.device_put(x, HOST)


def to_device(x):
    return jax.device_put(x, DEVICE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int4", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 5)])
def test_an_array_goes_every_way_between_the_memories(shape, dtype):
    x = placed = np.asarray(array(shape).astype(np.int8).astype(jnp.dtype(dtype)))
    for kind, device in zip("hdhhdhd", (0, 0, 0, 1, 0, 1, 1), strict=True):
        target = sharding("pinned_host" if kind == "h" else "device", device)
        placed = jax.device_put(placed, target)
        assert placed.sharding == target
    assert_same(np.asarray(jax.device_put(placed, sharding(device=1))), x)
    copy = jax.jit(lambda x: to_host(to_device(x).T), out_shardings=sharding())
    assert_same(np.asarray(copy(jax.device_put(x, sharding()))), x.T)


def test_it_takes_none_of_the_devices_memory_and_is_given_back():
    device = jax.devices()[0]
    emulator.release()
    before, blocks = device.memory_stats()["bytes_in_use"], emulator.live_resources()
    x = jax.device_put(np.ones(MIB, np.float32), sharding())
    assert device.memory_stats()["bytes_in_use"] <= before
    del x
    emulator.release()
    assert emulator.live_resources().get("host_allocations") == blocks.get("host_allocations")


def test_a_block_that_a_queued_copy_reads_is_not_written_by_the_host():
    first = jax.device_put(jax.device_put(np.int32([1, 2]), sharding()), sharding("device"))
    second = jax.device_put(np.int32([3, 4]), sharding())
    assert (first.tolist(), second.tolist()) == ([1, 2], [3, 4])


OPTIMISER = optax.adam(0.5)


def loss(params, x):
    return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x).sum()


def train(params, state, x, move=(to_device, to_host)):
    state = move[0](state)
    updates, state = OPTIMISER.update(jax.grad(loss)(params, x), state)
    return optax.apply_updates(params, updates), move[1](state)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("donated", [(0, 1), ()])
def test_an_optimisers_state_stays_on_the_host(devices, donated):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    params, x = [array((4, 4), seed=i) for i in range(2)], array((2, 4))
    expected = params, on_cpu(OPTIMISER.init, params)
    places = tuple(
        jax.tree.map(
            lambda x, kind=kind: jax.NamedSharding(mesh, P(*"i"[: x.ndim]), memory_kind=kind), tree
        )
        for tree, kind in zip(expected, ("device", "pinned_host"), strict=True)
    )
    step = jax.jit(lambda *args: train(*args), donate_argnums=donated, out_shardings=places)
    state = jax.device_put(expected, places)
    for _ in range(7):
        emulator.clear_records()
        with jax_aclnn.trace() as calls:
            state = jax.block_until_ready(step(*state, x))
        expected = on_cpu(functools.partial(train, move=[lambda x: x] * 2), *expected, x)
    assert (kinds(state[0]), kinds(state[1])) == ({"device"}, {"pinned_host"})
    assert all(call.replayed for call in calls) and not emulator.call_counts()["aclrtMallocHost"]
    assert calls.bytes_to_host == 4 * 64 + 4 * devices
    assert_same(jax.device_get(state), expected, 50, 1e-4)


def test_explain_and_jax_count_the_two_memories_apart():
    def report(kind):
        params = [jax.ShapeDtypeStruct((1024, 1024), np.float32)] * 8
        state = jax.eval_shape(OPTIMISER.init, params)
        state = jax.tree.map(lambda x: x.update(sharding=sharding(kind)), state)
        move = (to_device, to_host) if kind == "pinned_host" else [lambda x: x] * 2
        places = sharding("device"), sharding(kind)
        step = jax.jit(
            functools.partial(train, move=move), donate_argnums=(0, 1), out_shardings=places
        )
        arguments = params, state, jax.ShapeDtypeStruct((16384, 1024), np.float32)
        return jax_aclnn.explain(step, *arguments), step.lower(
            *arguments
        ).compile().memory_analysis()

    (plain, _), (offloaded, analysis) = report("device"), report("pinned_host")
    assert (plain.peak_host_bytes, offloaded.peak_host_bytes) == (0, 64 * MIB + 4)
    assert offloaded.peak_bytes <= plain.peak_bytes - 48 * MIB
    assert analysis.host_argument_size_in_bytes == analysis.host_alias_size_in_bytes == 64 * MIB + 4
    assert sum(each.nbytes for each in offloaded.transfers) == 2 * (64 * MIB + 4)
    assert "peak bytes of the host" in str(offloaded) and "of the host" not in str(plain)


NAMED = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["product"],
    offload_src="device",
    offload_dst="pinned_host",
)
DOTS = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")


def gradient(policy, form):
    def layer(x, w):
        return jnp.sin(checkpoint_name(x @ w, "product")), None

    layer = jax.checkpoint(layer, policy=policy)

    def model(weights, x):
        if form == "unrolled":
            return functools.reduce(lambda x, w: layer(x, w)[0], weights, x).sum()
        if form == "nested":
            blocks = weights.reshape(2, -1, *weights.shape[1:])
            return lax.scan(lambda x, block: lax.scan(layer, x, block), x, blocks)[0].sum()
        return lax.scan(layer, x, weights)[0].sum()

    return jax.grad(model)


@pytest.mark.parametrize(
    ("policy", "form", "shape"),
    [
        (NAMED, "scan", (4, 4)),
        (DOTS, "scan", (3, 5)),
        (DOTS, "unrolled", (3, 5)),
        (NAMED, "nested", (3, 5)),
    ],
)
def test_offloaded_activations_give_the_same_gradient(policy, form, shape):
    step, weights = jax.jit(gradient(policy, form)), array((4, shape[1], shape[1])) / 2
    for seed in range(3):
        x = array(shape, seed=seed)
        with jax_aclnn.trace() as calls:
            actual = step(weights, x)
        assert_same(np.asarray(actual), on_cpu(gradient(None, form), weights, x), 50, 1e-5)
        assert calls.bytes_to_host >= 4 * x.nbytes
    assert all(call.replayed for call in calls)


def test_offloaded_activations_on_several_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    weights, x = array((3, 4, 4)) / 2, array((8, 4))
    placed = jax.device_put(
        (weights, x), tuple(jax.NamedSharding(mesh, s) for s in (P(None, "i"), P("i")))
    )
    step = jax.jit(gradient(NAMED, "scan"))
    assert_same(np.asarray(step(*placed)), on_cpu(gradient(None, "scan"), weights, x), 50, 1e-5)
    assert jax_aclnn.explain(step, *placed).peak_host_bytes > 0


@pytest.mark.parametrize("form", ["scan", "unrolled"])
def test_offloading_moves_each_activation_once_each_way_and_frees_the_device(form):
    weights, x = (jax.ShapeDtypeStruct(s, np.float32) for s in [(16, 64, 64), (4096, 64)])
    saved = jax.checkpoint_policies.save_only_these_names("product")
    kept, offloaded = (jax_aclnn.explain(gradient(p, form), weights, x) for p in (saved, NAMED))
    assert offloaded.peak_bytes <= kept.peak_bytes - 9 * MIB
    assert 16 * MIB <= offloaded.peak_host_bytes < 17 * MIB and not offloaded.synchronisations
    assert sum(each.repeats * each.nbytes for each in offloaded.transfers) == 32 * MIB


@pytest.mark.long
def test_attention_under_a_policy_that_offloads_each_projection():
    def gradient(policy):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(x, w):
            heads = ((x @ w[i]).reshape(1, -1, 2, 16) for i in range(3))
            return x + jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape), None

        return jax.grad(lambda weights, x: (lax.scan(layer, x, weights)[0] ** 2).mean())

    weights, x = array((2, 3, 32, 32)) / 8, array((16, 32))
    actual = jax.jit(gradient(DOTS))(weights, x)
    assert_same(np.asarray(actual), on_cpu(gradient(None), weights, x), 200, 1e-4)
    report = jax_aclnn.explain(gradient(DOTS), weights, x)
    assert report.peak_host_bytes >= 6 * x.nbytes and not report.missed


def half_written(x, i, host, device):
    def step(j, rows):
        return lax.dynamic_update_index_in_dim(rows, host(x[j] * 2), j, 0)

    return device(lax.fori_loop(0, 3, step, host(jnp.full_like(x, 7))))


def still_needed(x, i, host, device):
    old = host(x)
    return device(lax.dynamic_update_slice(old, host(x[:2] + 1), (i, 0))) + device(old)


def read_while_written(x, i, host, device):
    def step(j, rows):
        first = device(lax.slice_in_dim(rows, 0, 1))
        return lax.dynamic_update_slice(rows, host(first + 1), (j, 0))

    return device(lax.fori_loop(0, len(x), step, host(x)))


PROGRAMS = {
    "a loop that leaves rows as they were": half_written,
    "an update of what is still needed": still_needed,
    "a loop that reads what it writes": read_while_written,
    "rows at an index of the device": lambda x, i, host, device: device(
        lax.dynamic_slice_in_dim(host(x), i, 2)
    ),
    "a slice of a slice": lambda x, i, host, device: device(
        lax.slice(lax.slice_in_dim(host(x), 1, 4).reshape(-1), (3,), (9,))
    ),
    "columns": lambda x, i, host, device: device(lax.slice_in_dim(host(x), 1, 3, axis=1)),
    "every other row": lambda x, i, host, device: device(lax.slice_in_dim(host(x), 0, 4, 2)),
    "a branch": lambda x, i, host, device: device(
        lax.cond(i > 0, lambda x: lax.slice_in_dim(x, 1, 3), lambda _: host(x[:2] * 3), host(x))
    ),
    "rows that a scan reads": lambda x, i, host, device: lax.scan(
        lambda total, row: (total * 2 + device(row), None), x[0], host(x), reverse=True
    )[0],
}


@pytest.mark.parametrize("width", [5, 32])
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_is_done_to_an_array_on_the_host(name, width, monkeypatch):
    monkeypatch.setattr(host_memory, "FILLED_AT_ONCE", 64)
    x, function = array((5, width), np.int16), PROGRAMS[name]
    jitted = jax.jit(functools.partial(function, host=to_host, device=to_device))
    plain = functools.partial(function, host=lambda x: x, device=lambda x: x)
    for i in np.int32([2, 9, 0]):
        assert_same(np.asarray(jitted(x, i)), on_cpu(plain, x, i))


@pytest.mark.parametrize("is_donated", [False, True])
def test_an_update_does_not_reach_an_array_that_shares_the_memory(is_donated):
    def update(rows, new):
        return lax.dynamic_update_slice(rows, to_host(new), (1, 0))

    x = array((3, 16))
    rows = jax.device_put(x, sharding())
    shared = jax.device_put(rows, sharding(), may_alias=False)
    jitted = jax.jit(update, donate_argnums=[0] * is_donated, out_shardings=sharding())
    assert_same(np.asarray(jitted(rows, x[:1])), x[[0, 0, 2]])
    assert_same(np.asarray(shared), x)


def test_donated_arguments_survive_a_host_that_is_full():
    def function(x):
        return x + 1, to_host(jnp.tile(x, 12345))

    jitted = jax.jit(function, donate_argnums=0, out_shardings=(sharding("device"), sharding()))
    x = jax.device_put(np.int32([1, 2]))
    compiled = jitted.lower(x).compile()
    emulator.release()
    emulator.fail_next("aclrtMallocHost", 207001)
    with pytest.raises(
        FAILURES, match=r"(?s)RESOURCE_EXHAUSTED.*aclrtMallocHost.*pinned int32\[24690"
    ):
        compiled(x)
    assert compiled(x)[0].tolist() == [2, 3]
