"""Reductions, products and sorting."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import (
    BOOL,
    DTYPES,
    FLOATS,
    INTEGERS,
    array,
    check,
    dtypes,
    on_npu,
    shapes,
    with_edges,
)
from hypothesis import given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("x64")


def draw_axes(data, shape):
    return tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))


@given(shapes(), st.sampled_from([*INTEGERS, BOOL]), st.data())
def test_reducing_integers(shape, dtype, data):
    axes = draw_axes(data, shape)
    names = ["max", "min", "and", "or", "xor"] + ["sum", "prod"] * (dtype != BOOL)

    def reductions(x, first):
        results = {name: getattr(lax, f"reduce_{name}")(x, axes) for name in names[2:]}
        return results, lax.reduce(x, first, lax.max, axes), lax.reduce(x, first, lax.min, axes)

    # Over one element the CPU leaves out the first value, so there it is that element.
    x = array(shape, dtype)
    if x.size and all(shape[axis] == 1 for axis in axes):
        x = np.full_like(x, array((), dtype, 1))
    check(reductions, x, array((), dtype, 1))


@given(shapes(), st.sampled_from(FLOATS), st.data())
def test_reducing_floats(shape, dtype, data):
    axes = draw_axes(data, shape)
    x, edges = array(shape, dtype), with_edges(shape, dtype)

    def reductions(x, edges):
        extremes = [jnp.max(edges, axes, initial=-np.inf), jnp.min(edges, axes, initial=2)]
        return jnp.sum(x, axes), jnp.prod(jnp.where(x > 1.8, 2, -1).astype(dtype), axes), extremes

    check(reductions, x, edges)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_half_precision_is_summed_in_float32(dtype):
    total, running = on_npu(
        lambda x: (lax.reduce_sum(x, (0,)), lax.cumsum(x)), np.ones(8192, dtype)
    )
    assert total == running[-1] == 8192


@given(shapes(min_rank=1, min_side=1), dtypes, st.data())
def test_argmax_with_ties_and_nan(shape, dtype, data):
    axis = data.draw(st.integers(0, len(shape) - 1))

    def both(*arrays):
        return [(lax.argmax(x, axis, np.int32), lax.argmin(x, axis, np.int64)) for x in arrays]

    edges = with_edges(shape, dtype)
    check(both, edges, array(shape, BOOL).astype(dtype), np.full_like(edges, edges.min()))


def test_argmax_is_recognised():
    assert len(jax_aclnn.explain(jnp.argmax, array((100_000,))).launches) <= 8


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64, 1001])
def test_a_body_of_several_operations_and_operands(length):
    def larger_with_count(a, b):
        count = jnp.where(a[0] == b[0], a[1] + b[1], jnp.where(a[0] > b[0], a[1], b[1]))
        return jnp.maximum(a[0], b[0]), count

    def function(x):
        first = np.float32(-np.inf), np.int32(0)
        return lax.reduce((x, jnp.ones(x.shape, np.int32)), first, larger_with_count, (1,))

    check(function, array((3, length, 2)))


@given(shapes(min_rank=1), st.sampled_from(DTYPES[:1] + INTEGERS), st.data())
def test_cumulative_sums(shape, dtype, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    check(lambda x: (lax.cumsum(x, axis), lax.cumsum(x, axis, reverse=True)), array(shape, dtype))


@given(st.data(), dtypes)
def test_dot_general(data, dtype):
    sides = st.lists(st.sampled_from([2, 3, 1, 2, 3, 0]), max_size=2)
    batch, contracted, rows, columns = (data.draw(sides) for _ in range(4))

    def operand(free, seed):
        sizes = batch + contracted + free
        order = data.draw(st.permutations(range(len(sizes))))
        axes = [order.index(i) for i in range(len(batch + contracted))]
        return array([sizes[i] for i in order], dtype, seed), axes[len(batch) :], axes[: len(batch)]

    (lhs, *lhs_axes), (rhs, *rhs_axes) = operand(rows, 0), operand(columns, 1)
    numbers = tuple(zip(lhs_axes, rhs_axes, strict=True))
    check(lambda x, y: lax.dot_general(x, y, numbers), lhs, rhs, roundings=dtype in FLOATS[1:])


@pytest.mark.parametrize(
    ("precision", "math_type"), [(None, 0), ("highest", 0), ("float32", 0), ("tensorfloat32", 3)]
)
def test_the_precision_follows_jax(precision, math_type):
    x = np.full((2, 2), 1 + 2.0**-15, np.float32)
    with jax.default_matmul_precision(precision):
        [launch] = jax_aclnn.explain(jnp.matmul, x, x).launches
        product = on_npu(jnp.matmul, x, np.eye(2, dtype=np.float32))
    assert launch.arguments["cubeMathType"] == math_type
    assert (product == (1 if math_type else x)).all()


@given(shapes(min_rank=1), dtypes, dtypes, st.data())
def test_sort(shape, dtype, second_dtype, data):
    axis = data.draw(st.integers(0, len(shape) - 1))

    def function(x, y):
        positions = lax.broadcasted_iota(np.int32, shape, axis)
        return [lax.sort((x, y, positions), axis, num_keys=n) for n in (1, 2)]

    check(function, with_edges(shape, dtype), array(shape, second_dtype))


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_top_k_and_descending_order(dtype):
    x = with_edges((3, 40), dtype)
    check(lambda x: (lax.top_k(x, 25), lax.top_k(x, 0), jnp.argsort(x, descending=True)), x)


def test_what_builds_on_sorting():
    x = array((50,), np.int8) % 7
    unique = functools.partial(jnp.unique, size=9, return_counts=True)
    check(lambda x: (unique(x), jnp.searchsorted(jnp.sort(x), x), jnp.nonzero(x, size=50)), x)


@pytest.mark.usefixtures("x64")
def test_cann_8_5_shifts_one_value_by_many_counts():
    with emulator.configured(cann="8.5.0"):
        check(lax.shift_right_logical, np.uint64(2**40), np.uint64([1, 33, 64]))


def test_a_body_with_a_branch_and_a_table():
    def larger_square(a, b):
        squares = jnp.arange(9) ** 2 % 7
        return lax.cond(squares[a] * 9 + a > squares[b] * 9 + b, lambda: a, lambda: b)

    x = np.arange(21, dtype=np.int32).reshape(3, 7) * 5 % 9
    check(lambda x: lax.reduce(x, np.int32(0), larger_square, (1,)), x)


def test_approximate_top_k_is_exact():
    x = np.random.default_rng(0).permutation(42).reshape(6, 7).astype(np.float32)
    check(lambda x: (lax.approx_max_k(x, 2), lax.approx_min_k(x, 3, 0)), x)
