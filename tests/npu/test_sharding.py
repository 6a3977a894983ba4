"""JAX's own parallelism on several emulated NPUs: answers, memory, replay and failures."""

import concurrent.futures
import functools
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import NamedSharding, P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh

import jax_aclnn
from jax_aclnn._cli import collective_checks
from jax_aclnn.testing import emulator

FAILURES = jax.errors.JaxRuntimeError, ValueError
DEVICES = jax.devices()
MESH = Mesh(DEVICES[:4], ("i",))
X = array((8, 8))


def put(x, *spec, mesh=MESH):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


PROGRAMS = {
    "product": lambda x: x @ x.T,
    "roll and flip": lambda x: jnp.roll(x, 3, 0) + x[::-1],
    "sort": lambda x: jnp.sort(x, 0),
    "uneven slice": lambda x: jnp.pad(x[1:6], 1).cumsum(0),
    "gather": lambda x: x[np.int32([7, 0, 3, 3])].at[np.int32([1, 2])].add(1),
    "scan": lambda x: lax.scan(lambda c, row: (c / 2 + row, c.sum()), x[0], x),
    "loop on data": lambda x: lax.while_loop(lambda x: abs(x).sum() > 9, lambda x: x / 2, x),
    "random": lambda x: jnp.where(jax.random.bernoulli(jax.random.key(3), 0.5, x.shape), x, 0),
    "softmax": lambda x: jax.grad(lambda x: (jax.nn.softmax(x, 0) * x).sum())(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_over_an_automatic_mesh(name):
    mesh = Mesh(np.reshape(DEVICES[::-1], (4, 2)), ("a", "b"))
    actual = jax.jit(PROGRAMS[name])(put(X, "a", "b", mesh=mesh))
    assert_same(jax.device_get(actual), on_cpu(PROGRAMS[name], X), 4, 1e-6)


def test_an_explicit_mesh_eagerly_and_with_donation():
    with jax.set_mesh(
        jax.make_mesh((2, 3), ("a", "b"), (AxisType.Explicit,) * 2, devices=DEVICES[2:])
    ):
        x = jax.device_put(X[:, :6], P("a", "b"))
        total = (x * 2).sum(0)
        addresses = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
        y = jax.jit(lambda x, total: x + total, donate_argnums=0)(x, total)
    assert x.is_deleted() and y.sharding.spec == P("a", "b")
    assert [shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards] == addresses
    assert_same(np.asarray(y), X[:, :6] + 2 * X[:, :6].sum(0))


def test_pmap():
    function = jax.pmap(lambda x: x - lax.pmean(x, "i") + lax.axis_index("i"), "i")
    assert_same(np.asarray(function(X)), X - X.mean(0) + np.arange(8, dtype=np.float32)[:, None])


def test_our_operators_run_on_each_shard_with_no_gather():
    def loss(x, target):
        return jax_aclnn.mse_loss(jax_aclnn.log_sigmoid(jax_aclnn.layer_norm(x)), target)

    function, args = jax.jit(jax.value_and_grad(loss)), (put(X, "i"), put(X.T, "i"))
    with jax_aclnn.trace() as calls:
        actual = jax.device_get(function(*args))
    assert_same(actual, on_cpu(jax.value_and_grad(loss), X, X.T), 4, 1e-6)
    assert {call.device for call in calls if call.kernel == "aclnnLayerNormBackward"} == {
        0,
        1,
        2,
        3,
    }
    assert [(c.name, c.nbytes) for c in jax_aclnn.explain(function, *args).collectives] == [
        ("HcclAllReduce", 4)
    ]


def test_explain_needs_no_devices_and_tells_of_one():
    mesh = AbstractMesh((64,), ("i",), (AxisType.Auto,))
    x = jax.ShapeDtypeStruct((6400, 100), jnp.float32, sharding=NamedSharding(mesh, P("i")))
    report = jax_aclnn.explain(lambda x: x.T @ x, x)
    assert report.devices == 64 and report.peak_bytes < x.size * 4 / 16
    assert report.collectives[0].groups == (tuple(range(64)),)
    assert "on each of 64 npu devices" in repr(report)
    assert repr(report).split()[-7:-2] == ["HcclAllReduce", "64", "1", "40,000", "0%"]


@pytest.fixture(scope="module")
def gpt_task():
    """The example's module, its task, and the losses of one CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        gpt, sharded, training = map(importlib.import_module, ("gpt", "sharded_gpt", "training"))
    task = gpt.make_task("float32")
    task = task._replace(params=jax.device_get(task.params))
    with jax.default_device(jax.devices("cpu")[0]):
        return sharded, task, training.train(task, 4)[1]


@pytest.mark.parametrize("count", [4, pytest.param(8, marks=pytest.mark.long)])
@pytest.mark.parametrize("plan", ["data", "fully", "tensor"])
def test_the_gpt_has_the_losses_of_one_cpu(gpt_task, plan, count):
    sharded, task, expected = gpt_task
    step, state, batch = sharded.prepare(task, plan, DEVICES[:count])
    losses = []
    for _ in expected:
        with jax_aclnn.trace() as calls:
            state, loss = step(state, batch)
        losses.append(loss)
    np.testing.assert_allclose(losses, expected, 1e-3)
    assert all(call.replayed for call in calls)
    leaves = jax.tree.leaves(state)
    share = sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)
    if plan == "fully":
        assert share == pytest.approx(1 / count, rel=0.01)
    if plan == "data":
        assert sum(call.kernel == "HcclAllReduce" for call in calls) <= 2 * count


def chain(x):
    """Long enough to be replayed."""
    for _ in range(4):
        x = jnp.abs(x - x.sum(0) / 8) + 1
    return x


def is_right(function=chain, mesh=MESH):
    return np.allclose(jax.jit(function)(put(X, "i", mesh=mesh)), on_cpu(chain, X))


def test_communicators_are_made_once_and_only_when_needed():
    mesh = Mesh([DEVICES[6], DEVICES[1]], ("i",))
    (put(X, "i", mesh=mesh) * 2).block_until_ready()
    assert "HcclGetRootInfo" not in emulator.calls()
    assert is_right(mesh=mesh) and is_right(lambda x: chain(x), mesh)
    assert emulator.calls().count("HcclGetRootInfo") == 1


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize(
    "plan",
    [
        lambda: emulator.fail_next("aclnnAbs", 507015),
        lambda: emulator.fault_next("aclnnAbs", device=2),
    ],
    ids=["launch", "fault"],
)
def test_a_failure_outside_a_graph_raises_and_the_next_call_works(plan):
    function, x = jax.jit(lambda x: chain(x)), put(X, "i").block_until_ready()
    plan()
    with pytest.raises(FAILURES, match=r"(?s)507015.*aclnnAbs"):
        np.asarray(function(x).addressable_shards[0].data)
    assert all(is_right(function) for _ in range(3))


@pytest.mark.usefixtures("aclnn_only")
def test_what_is_computed_from_a_shard_raises_if_a_partner_faulted():
    double, x = jax.jit(lambda x: x + x), put(X, "i").block_until_ready()
    emulator.fault_next("aclnnAbs", device=2)
    shard = jax.jit(lambda x: chain(x))(x).addressable_shards[0].data
    for _ in range(2):  # before the fault is known, perhaps, and after
        with pytest.raises(FAILURES, match="507015"):
            np.asarray(double(double(shard)))


def train(steps, before_step):
    """Runs `chain` on a donated state, and returns whether each step was replayed."""
    step, replayed = jax.jit(lambda x: chain(x), donate_argnums=0), []
    x, expected = put(X, "i"), X
    for i in range(steps):
        before_step(i)
        with jax_aclnn.trace() as calls:
            x, expected = step(x), on_cpu(chain, expected)
        np.testing.assert_allclose(x, expected, 1e-5)
        replayed += {call.replayed for call in calls}
    return replayed


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize(
    ("failing", "status"),
    [
        ("aclmdlRICaptureBegin", 207008),
        ("aclnnAbs", 107030),
        ("HcclAllReduce", 15),
        ("aclmdlRICaptureEnd", 107025),
        ("aclmdlRIExecuteAsync", 207005),
    ],
)
def test_a_capture_or_first_replay_that_fails_on_one_device_costs_a_warning(failing, status, capfd):
    for _ in range(2):
        assert is_right()  # so that another graph holds the same communicators
    assert train(3, lambda i: i == 1 and emulator.fail_next(failing, status)) == [False] * 3
    warning = capfd.readouterr().err
    assert warning.count("runs without replay") == 1 and f"({status})" in warning
    assert is_right()


def test_a_device_that_cannot_start_a_graph_which_the_others_have_makes_room_and_tries_again():
    replayed = train(4, lambda i: i == 2 and emulator.fail_next("aclmdlRIExecuteAsync", 207005))
    assert replayed == [False, True, True, True]


@pytest.mark.parametrize(
    ("failing", "status", "words"),
    [
        ("HcclGetRootInfo", 7, "HCCL_E_UNAVAIL.*HCCL_IF_BASE_PORT"),
        ("HcclCommInitRootInfo", 11, "HCCL_E_TCP_CONNECT.*injected failure.*16666"),
        ("HcclAllReduce", 24, "HCCL_E_OOM.*HCCL_BUFFSIZE"),
    ],
)
def test_a_failure_to_connect_names_its_cause_and_costs_nothing(failing, status, words):
    step, x = jax.jit(chain, donate_argnums=0), put(X, "i")
    emulator.release()
    emulator.fail_next(failing, status)
    with pytest.raises(FAILURES, match=f"(?s){words}"):
        step(x)
    assert "communicators" not in emulator.live_resources()
    np.testing.assert_allclose(step(x), on_cpu(chain, X), 1e-6)


@pytest.mark.usefixtures("aclnn_only")
def test_idle_memory_makes_way_for_hccl():
    large = jax.jit(lambda x: (x[:, None] * x).sum(0))
    with emulator.configured(memory=2**30):
        x = jax.device_put(np.ones(14_000, np.float32), DEVICES[1])
        emulator.fail_next("aclnnMul")  # so that the arena, of 750 MiB, is taken but never filled
        with pytest.raises(FAILURES, match="injected"):
            large(x)
        assert is_right()


def test_collectives_are_not_captured_again_and_again():
    """CANN 8.5 keeps what each capture takes. Here an argument that cannot be copied moves."""

    def function(*xs):
        x = jnp.stack(xs).sum(0)
        for _ in range(4):
            x *= lax.psum(x, "i")
        return x

    mesh = Mesh(DEVICES[:2], ("i",))
    step = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    arguments = [[put(np.float32([0, 1]), "i", mesh=mesh) for _ in range(12)] for _ in range(6)]
    for i in range(20 * 20):
        step(*arguments[i // 20 % 6])
    assert 4 < emulator.call_counts()["aclmdlRICaptureBegin"] / 2 <= 4 + 8


def test_devices_that_disagree_on_their_collectives_raise():
    def function(x):
        return lax.cond(lax.axis_index("i") == 0, lambda x: x, lambda x: lax.psum(x, "i"), x)

    mapped = jax.shard_map(function, mesh=MESH, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    with pytest.raises(FAILURES, match="partners never reach"):
        jax.jit(mapped)(X)
    assert is_right()


def test_threads_run_sharded_programs_on_overlapping_meshes():
    meshes = [MESH, Mesh(DEVICES[5:1:-1], ("i",)), Mesh(DEVICES[3:4], ("i",))]
    expected, function = on_cpu(chain, X), jax.jit(chain)

    def work(mesh):
        return [np.asarray(function(put(X, "i", mesh=mesh))) for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for results in pool.map(work, meshes, timeout=200):
            np.testing.assert_allclose(results, [expected] * 20, 1e-6)


def test_callbacks_run_for_each_device_but_may_not_run_a_sharded_program():
    def mapped(callback):
        call = lambda x: jax.pure_callback(callback, x, x)  # noqa: E731
        return jax.jit(
            jax.shard_map(call, mesh=MESH, in_specs=P("i"), out_specs=P("i"), check_vma=False)
        )

    assert_same(np.asarray(mapped(np.negative)(X)), -X)
    with pytest.raises(FAILURES, match="cannot run another such program"):
        mapped(functools.partial(lambda y, x: np.asarray(y * 2)[:2], put(X, "i")))(X)


def test_the_manuals_example_prints_what_it_shows(run_python):
    page = (Path(__file__).parents[2] / "docs/sharding.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL).groups()
    assert run_python(code) == printed


def test_an_inverse_inside_shard_map():
    x = array((4, 3, 3)) + 9 * np.eye(3, dtype=np.float32)
    mapped = jax.shard_map(jnp.linalg.inv, mesh=MESH, in_specs=P("i"), out_specs=P("i"))
    np.testing.assert_allclose(jax.jit(mapped)(x), np.linalg.inv(x), atol=1e-6)


def test_the_norm_of_sharded_leaves_is_one_sum_and_one_all_reduce():
    def norm(leaves):
        return jnp.sqrt(sum((x * x).sum() for x in leaves))

    leaves = [put(array((4 * n, 3), seed=n), "i") for n in range(1, 7)]
    assert_same(np.asarray(jax.jit(norm)(leaves)), on_cpu(norm, jax.device_get(leaves)), 1)
    report = jax_aclnn.explain(norm, leaves)
    assert (len(report.launches), [each.nbytes for each in report.collectives]) == (3, [4])


@pytest.mark.parametrize("name", collective_checks.CHECKS)
def test_selftest_passes_each_collective_and_would_see_a_wrong_one(name):
    check = collective_checks.CHECKS[name]
    assert collective_checks.find_breach(check, DEVICES[:3]) is None
    wrong = check._replace(on_device=lambda x: check.on_device(x[::-1]))
    assert "are wrong" in collective_checks.find_breach(wrong, DEVICES[:3])


def test_random_numbers_over_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,), devices=DEVICES[:4])):
        bits = jax.jit(lambda: jax.random.bits(jax.random.key(1), (8, 3), out_sharding=P("i")))()
    assert bits.addressable_shards[0].data.shape == (2, 3)
    assert_same(np.asarray(bits), on_cpu(lambda: jax.random.bits(jax.random.key(1), (8, 3))))


def test_deterministic_fixes_the_order_of_a_sum_over_devices():
    rows = jax.NamedSharding(jax.sharding.Mesh(DEVICES[:3], "i"), jax.P("i"))
    x = jax.device_put(np.float16([2048, 1, 1]), rows)
    total = jax.shard_map(
        lambda x: lax.psum(x, "i"), mesh=rows.mesh, in_specs=rows.spec, out_specs=jax.P()
    )
    total = jax.jit(total).lower(x).compile()

    def sums():
        return {total(x).item() for _ in range(6)}

    assert sums() == {2048, 2050}
    with jax_aclnn.deterministic():
        assert len(sums()) == 1
    assert sums() == {2048, 2050}
