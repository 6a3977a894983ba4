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
    assert repr(report).split()[-4:] == ["HcclAllReduce", "64", "1", "40,000"]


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
    assert "HcclCommInitAll" not in emulator.calls()
    assert is_right(mesh=mesh) and is_right(lambda x: chain(x), mesh)
    assert emulator.calls().count("HcclCommInitAll") == 1


@pytest.mark.parametrize("warm_runs", [0, 1, 3])
@pytest.mark.parametrize("failing", ["aclnnAbs", "HcclAllReduce", "aclrtSynchronizeStream"])
def test_a_failure_on_one_device_raises_and_the_next_call_works(failing, warm_runs):
    """After one run the failure hits a capture, and after three a replay."""
    function, x = jax.jit(lambda x: chain(x)), put(X, "i")
    for _ in range(warm_runs):
        function(x).block_until_ready()
    if warm_runs == 3 and not failing.startswith("aclrt"):
        failing = "aclmdlRIExecuteAsync"
    x.block_until_ready()
    emulator.fail_next(failing, 4 if failing.startswith("Hccl") else 507015)
    with pytest.raises(FAILURES, match=failing):
        function(x).block_until_ready()
    assert all(is_right(function) for _ in range(3))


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


def test_several_hosts_are_refused(run_python):
    program = """
import jax, jax_aclnn
from jax._src import distributed
distributed.global_state.num_processes = 2
jax_aclnn.use_npu(emulate=True)
try:
    jax.devices()
except RuntimeError as error:
    print(error)
"""
    assert "runs in one process, but jax.distributed has 2" in run_python(program)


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
    assert (len(report.launches), [each.nbytes for each in report.collectives]) == (4, [4])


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
