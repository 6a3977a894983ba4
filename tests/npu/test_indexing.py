"""Dynamic slices, gathers and scatters, with indices in and out of range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import (
    BOOL,
    DTYPES,
    INTEGERS,
    array,
    assert_same,
    check,
    dtypes,
    edge_values,
    on_npu,
    shapes,
)
from hypothesis import given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn._npu.select.rules.scatter import FEW_UPDATES

pytestmark = pytest.mark.usefixtures("x64")


def indices(shape, limit, dtype=np.int32, seed=0):
    """About a quarter of them are out of range."""
    values = np.random.default_rng(seed).integers(-1 - limit // 8, limit + 1 + limit // 8, shape)
    return np.asarray(values).astype(dtype)


@given(shapes(), dtypes, st.sampled_from(INTEGERS), st.data())
def test_dynamic_slices(shape, dtype, index_dtype, data):
    window = [data.draw(st.sampled_from([max(n - 1, min(n, 1)), n, n // 2 or n])) for n in shape]
    choices = st.sampled_from([0, 1, 2, *edge_values(index_dtype)[[0, -1]].tolist()])
    starts = [np.array(data.draw(choices), index_dtype) for _ in shape]
    is_known = [data.draw(st.booleans()) for _ in shape]

    def function(x, update, traced):
        at = [s if known else t for s, t, known in zip(starts, traced, is_known, strict=True)]
        transposed = lax.dynamic_slice(x.T, at[::-1], window[::-1])
        return (
            lax.dynamic_slice(x, at, window),
            transposed,
            lax.dynamic_update_slice(x, update, at),
            x,
        )

    check(function, array(shape, dtype), array(window, dtype, 1), starts)


def draw_windows(data, shape):
    """General dimension numbers, in the words of a gather."""
    draw, axes = data.draw, range(len(shape))
    roles = [draw(st.sampled_from(["collapsed", "indexed", "whole", "batching"])) for _ in axes]
    roles[draw(st.sampled_from(axes))] = draw(st.sampled_from(["collapsed", "indexed"]))
    collapsed, batching = ([a for a in axes if roles[a] == r] for r in ("collapsed", "batching"))
    indexed = draw(st.permutations([a for a in axes if roles[a] in ("collapsed", "indexed")]))
    window = [1 if a in collapsed + batching else draw(st.integers(1, shape[a])) for a in axes]
    extra = draw(st.lists(st.sampled_from([3, 2, 1, 0]), max_size=2))
    batch = extra + [shape[a] for a in batching]
    rank = len(batch) + len(shape) - len(collapsed + batching)
    offsets = sorted(draw(st.permutations(range(rank)))[len(batch) :])
    fields = offsets, collapsed, indexed, batching, range(len(extra), len(batch))
    index_dtype = draw(st.sampled_from(INTEGERS))
    columns = [indices(batch, shape[a] - window[a] + 1, index_dtype, a) for a in indexed]
    return tuple(map(tuple, fields)), window, np.stack(columns, -1)


@given(shapes(min_rank=1, min_side=1), dtypes, st.data())
def test_any_gather(shape, dtype, data):
    fields, window, starts = draw_windows(data, shape)
    numbers = lax.GatherDimensionNumbers(*fields)

    def function(x, starts):
        modes = ("clip", "fill", "promise_in_bounds")
        return [lax.gather(x.T, starts, numbers, window, mode=mode) for mode in modes]

    check(function, array(shape[::-1], dtype), starts)


@pytest.mark.parametrize("name", ["scatter_add", "scatter_max", "scatter"])
@given(shapes(min_rank=1, min_side=1), st.sampled_from(DTYPES[:1] + INTEGERS), st.data())
def test_any_scatter(name, shape, dtype, data):
    fields, window, starts = draw_windows(data, shape)

    def function(x, source, starts):
        # Equal updates for equal places, so that their order cannot matter.
        updates = lax.gather(
            source, starts, lax.GatherDimensionNumbers(*fields), window, mode="clip"
        )
        return getattr(lax, name)(x, starts, updates, lax.ScatterDimensionNumbers(*fields)), x

    check(function, array(shape, dtype), array(shape, dtype, 1), starts)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_updates_with_duplicates(dtype):
    names = ["min", "max"] + ["add", "subtract", "multiply"] * (dtype != BOOL)

    def function(x, at, rows):
        return {name: getattr(x.at[at], name)(rows, wrap_negative_indices=False) for name in names}

    rows = array((12, 3), dtype, 1)
    check(
        function,
        array((5, 3), dtype),
        indices(12, 5),
        rows if dtype in INTEGERS else np.sign(rows.astype(int)).astype(dtype),
    )


@pytest.mark.parametrize("at", [[9, 4, 7], [4, 9, -9], [9, -9, 7], [-9, 0, 1], [0, -9, 1]], ids=str)
def test_an_update_out_of_range_disturbs_no_other(at):
    def function(x, at, rows):
        odd = x.at[at].add(jnp.where((abs(at) > 4)[:, None], np.nan, rows))
        return (
            x.at[at].set(rows),
            x.at[at[0]].set(rows[0]),
            odd,
            x.at[at].apply(jnp.negative, unique_indices=True),
        )

    check(function, array((5, 2)), np.int32(at), array((3, 2), seed=1))


def test_embeddings_and_take_along_axis_with_their_gradients():
    def loss(table, logits, tokens):
        picked = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")
        return (table[tokens] ** 2).sum() + (picked**2).sum() + table[:, tokens[0] % 4].sum()

    arguments = array((70, 4)), array((3, 30, 70), seed=1), indices((3, 30), 70)
    check(jax.value_and_grad(loss, (0, 1)), *arguments)


def test_rows_are_gathered_whole_and_from_where_they_lie():
    table = jax.ShapeDtypeStruct((50_000, 768), np.float32)
    report = jax_aclnn.explain(lambda x, i: x[i], table, jax.ShapeDtypeStruct((8, 64), np.int32))
    assert str(report.launches[-1]) == (
        "aclnnIndexSelect(self: float32[50000, 768], dim=0, index: int32[512], "
        "out: float32[512, 768])"
    )
    assert report.peak_bytes < 1.02 * 4 * 50_000 * 768


@pytest.mark.parametrize(("rows", "dtype"), [(2**31 - 1, "int32"), (2**31, "int64")])
def test_row_numbers_are_as_wide_as_they_need_be(rows, dtype):
    x, at = jax.ShapeDtypeStruct((rows,), np.int8), jax.ShapeDtypeStruct((3,), np.int64)
    assert (
        jax_aclnn.explain(lambda x, at: x[at], x, at).launches[-1].arguments["index"].dtype == dtype
    )


def test_a_donated_cache_is_updated_in_place():
    def write(cache, row, position):
        return lax.dynamic_update_slice_in_dim(cache, row, position, 1)

    cache, row = jnp.zeros((2, 1000, 8), np.float32), array((2, 1, 8))
    address, step = cache.unsafe_buffer_pointer(), jax.jit(write, donate_argnums=0)
    assert jax_aclnn.explain(step, cache, row, 3).peak_bytes < 1.1 * cache.nbytes
    assert jax_aclnn.explain(write, cache, row, 3).peak_bytes >= 2 * cache.nbytes
    cache = step(cache, row, 3)
    assert cache.unsafe_buffer_pointer() == address
    expected = np.zeros((2, 1000, 8), np.float32)
    expected[:, 3:4] = row
    assert_same(np.asarray(cache), expected)


def test_donation_never_changes_another_array_that_shares_the_memory():
    x = jnp.arange(4)
    same = jax.jit(lambda x: x.reshape(2, 2))(x)
    assert jax.jit(lambda x: x.at[0].set(9), donate_argnums=0)(x).tolist() == [9, 1, 2, 3]
    assert same.tolist() == [[0, 1], [2, 3]]


def test_a_constant_is_never_updated_in_place():
    function = jax.jit(lambda i: jnp.asarray([1, 2, 3]).at[i].add(10))
    assert [on_npu(function, i).tolist() for i in (0, 2)] == [[11, 2, 3], [1, 2, 13]]


@pytest.mark.parametrize("name", ["add", "subtract"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("rows", [5 * FEW_UPDATES, 5 * FEW_UPDATES + 1])
def test_sums_into_narrow_integers(rows, dtype, name):
    indices = np.int32([3, 0, 3, rows, 3])
    arguments = array((rows, 4), dtype), indices, array((5, 4), dtype, 1)
    check(lambda x, i, update: getattr(x.at[i], name)(update), *arguments)


def test_a_few_sums_into_narrow_integers_copy_nothing():
    x = jax.ShapeDtypeStruct((4096, 4096), np.uint8)
    count = jax.jit(lambda x, i: x.at[i].add(1), donate_argnums=0)
    assert jax_aclnn.explain(count, x, np.int32([1, 2, 2])).peak_bytes < 1.1 * x.size


@pytest.mark.parametrize("indices", [[0, 0, 2, 9, 0, 2], [3, 1], [7, 8]])
def test_a_scatter_whose_order_matters(indices):
    def run(x, indices):
        return x.at[indices].apply(jax.jit(lambda y: jnp.where(y > 0, y * 2 - 1, 3)))

    check(run, array((4, 3)), np.int32(indices))
