"""The operations that rearrange elements."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import DTYPES, array, assert_same, check, dtypes, on_npu, shapes
from hypothesis import given, strategies as st
from jax import lax

import jax_aclnn
from jax_aclnn._npu.ir.constants import MOST_FOLDED

pytestmark = pytest.mark.usefixtures("x64")


def draw_step(data, shape):
    """A function of an array of this shape, and the shape of its result."""
    rank, draw = len(shape), data.draw
    kind = draw(
        st.sampled_from(["transpose", "slice", "reshape", "broadcast", "reverse", "pad", "join"])
    )
    if kind == "transpose":
        order = draw(st.permutations(range(rank)))
        return lambda x: lax.transpose(x, order), tuple(shape[i] for i in order)
    if kind == "slice":
        starts = [draw(st.integers(0, n // 3)) for n in shape]
        steps = [draw(st.integers(1, 2 if n > 2 else 1)) for n in shape]
        sizes = tuple(len(range(*each)) for each in zip(starts, shape, steps, strict=True))
        return lambda x: lax.slice(x, starts, shape, steps), sizes
    if kind == "reshape":
        cut, sizes = draw(st.integers(0, rank)), tuple(draw(st.permutations(shape)))
        sizes = (math.prod(sizes[:cut]), *sizes[cut:])
        return lambda x: lax.reshape(x, sizes), sizes
    if kind == "broadcast":
        new = draw(st.integers(0, rank))
        sizes = (*shape[:new], 2, *shape[new:])
        axes = [axis + (axis >= new) for axis in range(rank)]
        return lambda x: lax.broadcast_in_dim(x, sizes, axes), sizes
    if kind == "reverse" or rank == 0:
        axes = [axis for axis in range(rank) if draw(st.booleans())]
        return lambda x: lax.rev(x, axes), shape
    axis = draw(st.integers(0, rank - 1))
    if kind == "join":
        sizes = (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
        return lambda x: lax.concatenate(
            [x, lax.slice_in_dim(x, 0, 0, axis=axis), jnp.flip(x)], axis
        ), sizes
    gap = draw(st.integers(0, 2))
    length = max(0, shape[axis] * (gap + 1) - gap)
    low = draw(st.integers(-length, 3))
    high = draw(st.integers(-min(length, length + low), 3))
    widths = [(low, high, gap) if i == axis else (0, 0, 0) for i in range(rank)]
    sizes = (*shape[:axis], low + length + high, *shape[axis + 1 :])
    return lambda x: lax.pad(x, np.ones((), x.dtype), widths), sizes


@pytest.mark.parametrize("steps", [2, 6])
@given(shapes(), dtypes, st.data())
def test_chains_of_rearrangements(steps, shape, dtype, data):
    functions, sizes = [], shape
    for _ in range(steps):
        function, sizes = draw_step(data, sizes)
        functions.append(function)

    def chain(x):
        return [x := function(x) for function in functions]

    check(chain, array(shape, dtype))


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_moves_keep_every_bit(dtype):
    """Integers travel under a float's label, and a NaN must come out as it went in."""
    bits = np.dtype(f"u{dtype.itemsize}")
    x = array((64, 64), bits)

    def moves(x):
        x = lax.bitcast_convert_type(x, dtype)
        moved = [x.T, x[::-1], jnp.concatenate([x, x]), x[np.arange(64)[::-1]], jnp.pad(x, 1)]
        moved += [jnp.where(np.eye(64, dtype=bool), x, x.T), x.at[np.array([1, 0])].set(x[:2])]
        return [lax.bitcast_convert_type(y, bits) for y in moved]

    expected = [x.T, x[::-1], np.concatenate([x, x]), x[::-1], np.pad(x, 1), x.T]
    assert_same(on_npu(moves, x), [*expected, x[[1, 0, *range(2, 64)]]])


def test_a_permutation_of_many_axes_takes_few_launches():
    x = array((2,) * 16)
    assert len(jax_aclnn.explain(jnp.transpose, x).launches) < 40
    assert_same(on_npu(jnp.transpose, x), x.T)


def test_padding_into_many_axes():
    check(lambda x, value: lax.pad(x, value, [(1, 0, 0)] * 9), array((2,) * 9), np.float32(7))


@pytest.mark.parametrize("size", [0, 1, 300, MOST_FOLDED, MOST_FOLDED + 1, 70_000])
def test_iota(size):
    wide = DTYPES[:1] + DTYPES[3:-1]
    check(lambda: [lax.broadcasted_iota(dtype, (2, size), 1) for dtype in wide])
    check(lambda: [lax.broadcasted_iota(dtype, (min(size, 200), 2), 0) for dtype in DTYPES[1:3]])


@pytest.mark.parametrize("size", [1, 7, 8, 100, 101, 5000])
def test_constants_in_each_of_their_printed_forms(size):
    constants = [array((size,), dtype) for dtype in DTYPES]
    constants += [np.full(size, np.nan, jnp.bfloat16), np.full(size, -1e-8, np.float32)]
    assert_same(on_npu(lambda: list(map(jnp.asarray, constants))), constants)


def test_views_launch_nothing():
    def function(x, row):
        return x.reshape(6, 4).T[1:] * jnp.broadcast_to(row, (3, 6))

    report = jax_aclnn.explain(function, array((2, 3, 4)), array((6,)))
    assert [str(launch) for launch in report.launches] == [
        "aclnnMul(self: float32[3, 6], other: float32[1, 6], out: float32[3, 6])"
    ]
