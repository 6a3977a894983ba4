"""Sliding windows, pooling with its gradient, and cumulative operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import DTYPES, FLOATS, array, assert_same, check, on_cpu, on_npu, with_edges
from hypothesis import assume, given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn._npu.select.rules import pooling


def kernels_of(function, *args):
    launches = jax_aclnn.explain(function, *args).launches
    return [launch.kernel for launch in launches if "Copy" not in launch.kernel]


def max_pool(x, size=(3, 3), strides=(2, 2), padding="SAME"):
    lowest = np.array(-np.inf, x.dtype)
    return lax.reduce_window(x, lowest, lax.max, (1, *size, 1), (1, *strides, 1), padding)


def with_gradient(function):
    def run(x):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back((1 + jnp.arange(y.size) % 7).reshape(y.shape).astype(y.dtype))

    return run


@st.composite
def windows(draw, dilations=(1, 1, 1, 2)):
    """A shape, and the arguments of `reduce_window` that follow its body."""
    moves = draw(st.lists(st.booleans(), min_size=1, max_size=5))

    def each_axis(*choices):
        return [draw(st.sampled_from(choices)) if moving else choices[0] for moving in moves]

    shape, sizes, strides = (
        each_axis(2, 1, 5, 8, 9),
        each_axis(1, 2, 3, 4, 6),
        each_axis(1, 2, 3, 4),
    )
    padding = list(zip(each_axis(0, 1, 2, 5), each_axis(0, 1, 2, 5), strict=True))
    assume(all(n + sum(ends) >= k for n, ends, k in zip(shape, padding, sizes, strict=True)))
    return tuple(shape), (sizes, strides, padding, each_axis(*dilations), each_axis(*dilations))


@given(windows(), st.sampled_from([*FLOATS, *DTYPES]), st.data())
def test_any_window(window, dtype, data):
    shape, geometry = window
    bodies = [(lax.max, 0), (lax.min, 1)]
    if dtype in FLOATS:
        bodies += [(lax.max, -np.inf), (lax.min, np.inf)]
    else:
        bodies += [(lax.bitwise_xor, 0), (lax.bitwise_or, 0)]
    if dtype.name not in ("bool", "bfloat16", "float16"):  # the CPU rounds each partial sum
        bodies += [(lax.add, 0), (lax.add, 0), (lax.add, 2)]
    body, initial = data.draw(st.sampled_from(bodies))
    initial = np.array(initial, dtype)
    check(lambda x: lax.reduce_window(x, initial, body, *geometry), array(shape, dtype))


@given(windows(dilations=(1,)), st.sampled_from(FLOATS), st.sampled_from([lax.max, lax.min]))
def test_the_gradient_goes_to_the_first_extreme(window, dtype, body):
    shape, geometry = window
    initial, x = np.array(-np.inf if body is lax.max else np.inf, dtype), array(shape, dtype)

    def pool(x):
        return lax.reduce_window(x, initial.astype(x.dtype), body, *geometry)

    def run(x):
        # Forward mode may pick any of equal elements, so those have equal tangents.
        return with_gradient(pool)(x), jax.jvp(pool, (x,), (1 - x,))

    wide = on_cpu(run, x.astype(np.float32))
    assert_same(on_npu(run, x), jax.tree.map(lambda y: y.astype(dtype), wide), roundings=1)


@pytest.mark.parametrize("length", [7, 8])
def test_pooling_takes_the_vendors_kernels(length):
    def sum_pool(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    x = array((2, length, length, 3))
    for pool in (max_pool, sum_pool):
        check(with_gradient(pool), x)
        check(pool, with_edges(x.shape, np.float16).astype(np.float32), roundings=1, atol=0.1)
    assert kernels_of(sum_pool, x) == ["aclnnAvgPool2d"]
    assert kernels_of(with_gradient(max_pool), x) == [
        "aclnnMaxPool2dWithIndices",
        "aclnnMaxPool2dWithIndicesBackward",
    ]


@pytest.mark.parametrize("size", [pooling.MOST_OVERLAP, pooling.MOST_OVERLAP + 1, 1000])
def test_a_wide_window_takes_few_launches(size):
    def pool(x):
        return max_pool(x, (1, size), (1, 1), "VALID")

    x = np.random.default_rng(0).normal(size=(1, 2, 3000, 1)).astype(np.float32)
    check(with_gradient(pool), x)
    assert len(kernels_of(pool, x)) <= 2 * np.log2(size)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 8, 13])
def test_cumulative_operations(length, reverse):
    def run(x, n):
        floats = [f(x, 1, reverse) for f in (lax.cummax, lax.cumprod, lax.cumlogsumexp)]
        return floats, lax.cummin(n, 1, reverse), lax.cumprod(n, 1, reverse)

    shape = (2, length, 3)
    check(run, array(shape), array(shape, np.uint16), roundings=4, atol=1e-6)


def test_a_cumulative_operation_does_linear_work():
    x = np.random.default_rng(0).normal(size=1_000_003).astype(np.float32)
    np.testing.assert_array_equal(on_npu(lax.cummax, x), np.maximum.accumulate(x))
    launches = jax_aclnn.explain(lax.cummax, x).launches
    combined = [each.arguments["out"].shape[0] for each in launches if "Maximum" in each.kernel]
    assert x.size < sum(combined) < 2 * x.size
