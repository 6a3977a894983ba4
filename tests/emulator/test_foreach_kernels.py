"""The emulator's foreach kernels with a list of scalars, and its extremes, powers and norms."""

import jax.numpy as jnp
import numpy as np
import pytest
from calling import ASCEND_950, Out, f16, f32, fails_with, run, unwritten


def like(*arrays):
    return [Out(array.shape, array.dtype.name) for array in arrays]


def i32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize(("name", "term"), [("Addcmul", np.multiply), ("Addcdiv", np.divide)])
def test_each_member_has_a_scalar_of_its_own_dtype(name, term, dtype):
    a, b, c, scalars = (np.array(v, dtype) for v in ([1, 2], [4, 8], [2, 4], [3, -1]))
    kernel, lists = f"Foreach{name}ScalarList", ([a, b], [b, b], [c, c])
    actual = run(kernel, *lists, scalars, like(a, a))
    np.testing.assert_equal(np.float32(actual), np.float32([a + 3 * term(b, c), b - term(b, c)]))
    with fails_with(161002):
        run(kernel, *lists, f16(1, 2) if dtype is np.float32 else f32(1, 2), like(a, a))
    with fails_with(561002):
        run(kernel, *lists, scalars[:1], like(a, a))


def test_members_past_the_fiftieth():
    x = [f32(1)] * 51
    assert unwritten(run("ForeachMaximumList", x, x, like(*x))[50])
    with fails_with(561002):
        run("ForeachAddcmulScalarList", x, x, x, np.concatenate(x), like(*x))


def test_narrow_intermediates():
    lists, out = ([f16(0)], [f16(1000)], [f16(2**-10)]), like(f16(0))
    assert run("ForeachAddcdivScalarList", *lists, f16(2**-10), out) == np.inf
    one = [i32(1)]
    assert run("ForeachAddcmulScalarList", one, one, one, i32(2**24 + 1), like(*one)) == 2**24 + 1
    assert run("ForeachPowScalarAndTensor", 0.9999, [f16(1000)], out) == 1


@pytest.mark.parametrize(("name", "oracle"), [("Maximum", np.maximum), ("Minimum", np.minimum)])
def test_extremes(name, oracle):
    for a, b in [(f32(1, np.nan, 3, 4), f32(2, 2, np.nan, 0)), (i32(2**31 - 1, 1), i32(-5, 2))]:
        np.testing.assert_equal(run(f"Foreach{name}List", [a], [b], like(a)), oracle(a, b))
        np.testing.assert_equal(run(f"Foreach{name}Scalar", [a], b[:1], like(a)), oracle(a, b[0]))
    x = np.ones(1, jnp.bfloat16)
    assert run(f"Foreach{name}Scalar", [x], f32(2), like(x)) == oracle(1, 2)
    with fails_with(161002):
        run(f"Foreach{name}Scalar", [x], x, like(x))
    with fails_with(r"561\d+"):
        run(f"Foreach{name}Scalar", [x], f32(2), like(x), soc=ASCEND_950)


def test_powers_keep_the_special_cases_of_c():
    values = f32(0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan)
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(x) ** np.float64(y))
    actual = run("ForeachPowList", [x], [y], like(x))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert np.array_equal(np.signbit(actual)[expected == 0], np.signbit(expected)[expected == 0])


def test_powers_go_through_a_logarithm():
    x = np.arange(1, 100, dtype=np.float32)
    actual = run("ForeachPowScalar", [x], f32(2), like(x))
    np.testing.assert_allclose(actual, x * x, rtol=2e-6)
    assert (actual != x * x).any()
    assert np.isnan(run("ForeachPowScalar", [f32(0.5)], f32(3e9), like(f32(0))))


def test_integer_powers():
    y = i32(0, 19, -1)
    actual = run("ForeachPowScalarAndTensor", np.int64(-3), [y], like(y))
    assert actual.tolist() == [1, (-3) ** 19, 0]
    for base, x in [(2.0, y), (np.int64(2), f32(1))]:
        with fails_with(161002):
            run("ForeachPowScalarAndTensor", base, [x], like(x))


def test_norms_keep_the_dtype_of_the_list():
    with fails_with(161002):
        run("ForeachNorm", [f16(3, 4)], 2, [Out()])
    with fails_with(561002):
        run("ForeachNorm", [f16(3, 4)] * 51, 2, [Out((), "float16")] * 50 + [Out()])
