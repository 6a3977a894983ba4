"""Each collective against NumPy, on subgroups and in every dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import BOOL, DTYPES, FLOATS, array, assert_same, with_edges
from jax import P, lax
from jax.sharding import Mesh

import jax_aclnn
from jax_aclnn._npu.passes import all_reduces

# Not in the devices' order, so that a position is never mistaken for a device.
MESH = Mesh(np.array(jax.devices())[[5, 2, 7, 0, 3, 6, 1, 4]].reshape(2, 4), ("a", "b"))
QUICK = "float32", "bfloat16", "uint8", "bool"
every_dtype = pytest.mark.parametrize(
    "dtype",
    [pytest.param(d, id=d.name, marks=[] if d.name in QUICK else pytest.mark.long) for d in DTYPES],
)


def on_each_device(function):
    """Its arguments and results have the mesh's two axes first."""

    def on_one(*shards):
        results = function(*(x[0, 0] for x in shards))
        return jax.tree.map(lambda y: jnp.asarray(y)[None, None], results)

    spec = P("a", "b")
    return jax.jit(jax.shard_map(on_one, mesh=MESH, in_specs=spec, out_specs=spec, check_vma=False))


def run(function, *args):
    return jax.device_get(on_each_device(function)(*args))


def spread(x):
    return np.broadcast_to(x, (2, 4, *x.shape[2:]))


@every_dtype
def test_reductions(dtype, x64):
    terms, edges = array((2, 4, 4, 8), dtype), with_edges((2, 4, 50), dtype)

    def function(x, edges):
        extremes = lax.pmax(edges, "b"), lax.pmin(edges, "a")
        if dtype == BOOL:
            return extremes
        return (
            *extremes,
            lax.psum(x.T, ("a", "b")),
            lax.psum_scatter(x, "b", scatter_dimension=1, tiled=True),
        )

    wide = np.float32 if dtype in FLOATS else dtype
    expected = [
        spread(edges.astype(wide).max(1, keepdims=True)),
        spread(edges.astype(wide).min(0, keepdims=True)),
    ]
    if dtype != BOOL:
        shares = terms.sum(1, wide).reshape(2, 4, 4, 2).transpose(0, 2, 1, 3)
        expected += [spread(terms.sum((0, 1), wide, keepdims=True).mT), shares]
    assert_same(list(run(function, terms, edges)), [x.astype(dtype) for x in expected])


@every_dtype
def test_transfers(dtype, x64):
    x = with_edges((2, 4, 3, 8), dtype)

    def function(x):
        return [
            lax.all_gather(x, "b", axis=1, tiled=True),
            lax.all_gather(x, "a"),
            lax.all_to_all(x, "b", 1, 0, tiled=True),
            lax.ppermute(x, "b", [(i, (i + 1) % 4) for i in range(4)]),
            lax.ppermute(x, "b", [(0, 2), (1, 1)]),
        ]

    partial = np.zeros_like(x)
    partial[:, 2], partial[:, 1] = x[:, 0], x[:, 1]
    expected = [
        spread(x.transpose(0, 2, 1, 3).reshape(2, 1, 3, 32)),
        spread(x.transpose(1, 0, 2, 3)[None]),
        x.reshape(2, 4, 3, 4, 2).transpose(0, 3, 1, 2, 4).reshape(2, 4, 12, 2),
        np.roll(x, 1, 1),
        partial,
    ]
    assert_same(run(function, x), expected)


def test_groups_of_unequal_size_and_in_any_order():
    x = array((2, 4, 3))

    def function(x):
        total = lax.psum(x, "b", axis_index_groups=[[3, 0, 1], [2]])
        return total, lax.all_gather(x, "b", axis_index_groups=[[3, 0], [2, 1]])

    total = x.copy()
    total[:, [0, 1, 3]] = x[:, [0, 1, 3]].sum(1, keepdims=True)
    assert_same(run(function, x), (total, x[:, [[3, 0], [2, 1], [2, 1], [3, 0]]]))


def test_a_device_knows_its_position_and_may_branch_on_it():
    def function(x):
        in_row = lambda x: lax.psum(x, "b")  # noqa: E731
        y = lax.cond(lax.axis_index("a") == 1, in_row, lambda x: x, x)
        return lax.fori_loop(0, lax.axis_index("b"), lambda _, y: y * 2, y)

    x = array((2, 4, 3))
    expected = np.stack([x[0], np.broadcast_to(x[1].sum(0), (4, 3))]) * np.float32(
        [[1], [2], [4], [8]]
    )
    assert_same(run(function, x), expected)
    assert jax_aclnn.explain(on_each_device(function), x).synchronisations == []


@pytest.mark.parametrize("name", ["prod", "any", "argmax", "xor"])
def test_other_reductions_of_a_sharded_axis(name):
    x = array((8, 3), "int32") | 1
    function = {"xor": lambda x, axis: lax.reduce(x, 0, lax.bitwise_xor, (axis,))}.get(name)
    actual = jax.jit(function or getattr(jnp, name), static_argnums=1)(
        jax.device_put(x, jax.NamedSharding(MESH, P("b"))), 0
    )
    expected = np.bitwise_xor.reduce(x, 0) if function else getattr(np, name)(x, 0)
    assert_same(np.asarray(actual), expected.astype(actual.dtype))


def collectives_of(function, *sizes):
    args = [jax.ShapeDtypeStruct((2, 4, size), np.float32) for size in sizes]
    report = jax_aclnn.explain(on_each_device(function), *args)
    return [(each.name, each.nbytes // 4) for each in report.collectives]


def test_small_all_reduces_are_merged_unless_one_needs_the_other():
    def function(x, y):
        first, second, third = lax.psum(x, "b"), lax.psum(y, "b"), lax.psum(y, "a")
        return first, second, third, lax.psum(first * x, "b")

    x, y = array((2, 4, 3)), array((2, 4, 5), seed=1)
    rows = [a.sum(axis, keepdims=True) for a, axis in ((x, 1), (y, 1), (y, 0))]
    assert_same(run(function, x, y), tuple(map(spread, [*rows, rows[0] ** 2])))
    assert sorted(size for _, size in collectives_of(function, 3, 5)) == [3, 5, 8]


@pytest.mark.parametrize(("extra", "count", "calls"), [(1, 3, 3), (0, 32, 1), (0, 33, 2)])
def test_large_all_reduces_stay_apart_and_buckets_are_bounded(extra, count, calls):
    sizes = [all_reduces.MOST_SMALL_BYTES // 4 + extra] * count
    assert len(collectives_of(lambda *xs: [lax.psum(x, "b") for x in xs], *sizes)) == calls


@pytest.mark.parametrize(("extra", "name"), [(4, "HcclReduceScatter"), (0, "HcclAllReduce")])
def test_a_large_sum_of_which_each_keeps_its_share_is_scattered(extra, name):
    x = array((4, all_reduces.MOST_SMALL_BYTES // 4 + extra))
    rows = jax.NamedSharding(MESH, P("b"))
    function, placed = jax.jit(lambda x: x.sum(0), out_shardings=rows), jax.device_put(x, rows)
    assert_same(np.asarray(function(placed)), x.sum(0))
    assert [each.name for each in jax_aclnn.explain(function, placed).collectives] == [name]
