"""Sharded input is never gathered, on four host devices."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from table import assert_close, representatives

import jax_aclnn
from jax_aclnn._core.samples import Draw
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("backend")
both_kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name
)


def mesh_of(kind, **sizes):
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu")
    )


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def collectives(compiled):
    """Each collective's name, and the number of elements in its largest result."""
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf" = (.*?) ({names})(?:-start)?\(", compiled.as_text())
    return [
        (
            name,
            max(
                math.prod(map(int, filter(None, s.split(","))))
                for s in re.findall(r"\[([\d,]*)\]", types)
            ),
        )
        for types, name in found
    ]


def shard_by_size(mesh, tree, axis_of_size):
    return jax.tree.map(lambda x: put(mesh, x, *map(axis_of_size.get, x.shape)), tree)


@both_kinds
@table.of_any_shape
def test_values_and_gradients_gather_nothing(sample, kind):
    args, mesh = sample.arrays(Draw((4, 6))), mesh_of(kind, rows=2, columns=2)
    # The softmax kernels need their whole axis.
    axes = {4: "rows"} if sample.operator == "softmax" else {4: "rows", 6: "columns"}
    function, reference = table.function_of(sample), table.reference_of(sample)
    with jax.set_mesh(mesh):
        sharded = shard_by_size(mesh, args, axes)
        run = jax.jit(lambda *args: table.value_and_gradients(function, args))
        compiled = run.lower(*sharded).compile()
        result, gradients = compiled(*sharded)
    assert_close(
        (result, gradients), (reference(*args), table.numerical_gradients(reference, args))
    )
    # Only the gradient of a shared weight and the result of `mse_loss_out` are longer than 1.
    longest = 3 if "weight" in str(sample) or sample.operator == "mse_loss_out" else 1
    assert all(name == "all-reduce" and n <= longest for name, n in collectives(compiled))
    if kind == AxisType.Auto and sample.operator == "foreach_add":
        return  # its gradient is a constant, which XLA may put anywhere
    for x, gradient in zip(jax.tree.leaves(sharded[0]), jax.tree.leaves(gradients[0]), strict=True):
        assert gradient.sharding.is_equivalent_to(x.sharding, x.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, table.long(AxisType.Explicit)], ids=str)
@pytest.mark.parametrize("name", table.LAYERS)
def test_a_layer_shards_over_its_batch(name, kind):
    sample, mesh = table.BY_NAME[name], mesh_of(kind, batch=4)
    args, function = sample.arrays(Draw((8, 6))), table.function_of(sample)
    run = jax.jit(lambda *args: table.value_and_gradients(function, args))
    with jax.set_mesh(mesh):
        sharded = shard_by_size(mesh, args, {8: "batch"})
        compiled = run.lower(*sharded).compile()
        result, gradients = compiled(*sharded)
    assert_close((result, gradients), run(*args), atol=1e-5)
    assert {name for name, _ in collectives(compiled)} <= {"all-reduce"}
    assert result.sharding.is_equivalent_to(sharded[0].sharding, result.ndim)


@both_kinds
@pytest.mark.parametrize("name", ["mse_loss()", "cross_entropy()", "foreach_add(alpha=0.3)"])
def test_per_example_gradients_need_no_collective(name, kind):
    sample, mesh = table.BY_NAME[name], mesh_of(kind, batch=4)
    batch = jax.tree.map(lambda *xs: np.stack(xs), *(sample.arrays(Draw(seed=i)) for i in range(8)))
    run = jax.jit(jax.vmap(lambda *a: table.value_and_gradients(table.function_of(sample), a)))
    with jax.set_mesh(mesh):
        sharded = shard_by_size(mesh, batch, {8: "batch"})
        compiled = run.lower(*sharded).compile()
        actual = compiled(*sharded)
    assert collectives(compiled) == []
    assert_close(actual, run(*batch))


def test_per_example_gradients_of_a_shared_operand_stay_sharded():
    mesh, shared = mesh_of(AxisType.Explicit, batch=4), np.float32([1, 2])
    x = put(mesh, np.zeros((4, 2), np.float32), "batch")
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.vmap(jax.grad(jax_aclnn.mse_loss), (None, 0)))(shared, x)
    assert_close(gradients, np.tile(shared, (4, 1)))
    assert jax.typeof(gradients) == jax.typeof(x)


@representatives
def test_shard_map_with_only_one_argument_sharded(sample):
    examples = [sample.arrays(Draw((3, 2), seed=seed)) for seed in range(4)]
    firsts = jax.tree.map(lambda *xs: np.stack(xs), *(args[0] for args in examples))
    args = (firsts, *examples[0][1:])

    def example(function, i, firsts, *shared):
        return table.weighted_sum(function(jax.tree.map(lambda x: x[i], firsts), *shared))

    ours = jax.shard_map(
        lambda *args: lax.psum(example(table.function_of(sample), 0, *args), "batch"),
        mesh=mesh_of(AxisType.Auto, batch=4),
        in_specs=(P("batch"), *[P()] * (len(args) - 1)),
        out_specs=P(),
    )

    def reference(*args):
        return np.array(sum(example(table.reference_of(sample), i, *args) for i in range(4)))

    actual = jax.jit(lambda *args: table.value_and_gradients(ours, args))(*args)
    assert_close(actual, (reference(*args), table.numerical_gradients(reference, args)))


@both_kinds
def test_a_mean_costs_one_all_reduce(kind):
    x = put(mesh_of(kind, batch=4), np.arange(1, 9, dtype=np.float32), "batch")
    assert jax_aclnn.mse_loss(x, 0) == 25.5
    compiled = jax.jit(lambda x: jax_aclnn.mse_loss(x, 0)).lower(x).compile()
    assert collectives(compiled) == [("all-reduce", 1)]


def test_shard_map_knows_that_a_loss_varies():
    def loss(combine):
        return jax.shard_map(
            lambda w, target: combine(jax_aclnn.mse_loss(w, target, "sum")),
            mesh=mesh_of(AxisType.Auto, batch=4),
            in_specs=(P(), P("batch")),
            out_specs=P(),
        )

    target = np.float32([1, 2, 3, 4])
    assert jax.value_and_grad(loss(lambda y: lax.psum(y, "batch")))(0.0, target) == (30, -20)
    with pytest.raises(ValueError, match="replicat"):
        loss(lambda y: y)(0.0, target)


@both_kinds
def test_a_weighted_mean_is_not_a_mean_of_means(kind):
    mesh = mesh_of(kind, batch=2, unused=2)
    x = put(mesh, -np.float32([[1, 9], [4, 4]]).reshape(2, 1, 1, 2), "batch")
    assert jax_aclnn.nll_loss2d(x, put(mesh, np.int32([[[0, -100]], [[0, 0]]]), "batch")) == 3


def test_a_replicated_member_stays_replicated():
    specs, members = [P("batch"), P()], [np.float32([0, 1, 2, 3]), np.float32([4])]
    mesh = mesh_of(AxisType.Auto, batch=4)
    sines = jax.shard_map(jax_aclnn.foreach_sin, mesh=mesh, in_specs=(specs,), out_specs=specs)
    assert_close(jax.jit(sines)(members), [np.sin(x) for x in members])


def test_partly_manual_meshes():
    mesh, x = mesh_of(AxisType.Auto, rows=2, columns=2), Draw().floats()
    loss = jax.shard_map(
        lambda x: lax.psum(jax_aclnn.mse_loss(jax_aclnn.hardshrink(x), 0.0, "sum"), "rows"),
        mesh=mesh,
        in_specs=P("rows"),
        out_specs=P(),
        axis_names={"rows"},
    )
    sharded = put(mesh, x, "rows", "columns")
    compiled = jax.jit(jax.value_and_grad(loss)).lower(sharded).compile()
    kept = np.where(abs(x) > 0.5, x, 0)
    assert_close(compiled(sharded), ((kept**2).sum(), 2 * kept))
    assert set(collectives(compiled)) == {("all-reduce", 1)}


@pytest.mark.parametrize(
    "name", ["mse_loss()", "nll_loss(weight, ignore_index=1)", "foreach_mul()"]
)
@pytest.mark.parametrize("position", [0, 1])
def test_explicit_operands_may_be_sharded_differently(name, position):
    sample, mesh = table.BY_NAME[name], mesh_of(AxisType.Explicit, batch=4)
    args, reference = sample.arrays(Draw()), table.reference_of(sample)
    mixed = [
        shard_by_size(mesh, x, {4: "batch"} if i == position else {}) for i, x in enumerate(args)
    ]
    with jax.set_mesh(mesh):
        result, gradients = jax.jit(
            lambda *args: table.value_and_gradients(table.function_of(sample), args)
        )(*mixed)
    assert_close(
        (result, gradients), (reference(*args), table.numerical_gradients(reference, args))
    )
    assert jax.tree.map(jax.typeof, gradients[0]) == jax.tree.map(jax.typeof, mixed[0])


def test_second_derivatives_under_explicit_sharding():
    mesh = mesh_of(AxisType.Explicit, batch=4)
    x = put(mesh, np.zeros(8, np.float32), "batch")
    slope = jax.grad(lambda x: jax_aclnn.mse_loss(jax_aclnn.log_sigmoid(x), 0.0, "sum"))
    with jax.set_mesh(mesh):
        curvature = jax.jit(lambda x: jax.jvp(slope, [x], [jnp.ones_like(x)])[1])(x)
    assert_close(curvature, np.full(8, 0.5 + 0.5 * math.log(2)))


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
def test_shards_go_to_different_npus():
    x = put(mesh_of(AxisType.Auto, batch=4), np.zeros(8, np.float32), "batch")
    with emulator.configured(devices=4), jax_aclnn.trace() as calls:
        jax_aclnn.log_sigmoid(x).block_until_ready()
    assert sorted((call.device, call.inputs[0].shape) for call in calls) == [
        (npu, (2,)) for npu in range(4)
    ]
