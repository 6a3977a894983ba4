"""Cholesky factors and triangular solves run on the device."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import assert_same, check, on_cpu, on_npu
from jax import lax

from jax_aclnn._npu.select.rules.linalg import LARGEST_BLOCK


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def positive_definite(*batch, size):
    a = normal(*batch, size, size)
    return a @ a.mT / size + np.eye(size, dtype=np.float32)


@pytest.mark.parametrize("size", [1, 5, LARGEST_BLOCK, LARGEST_BLOCK + 1, 150])
def test_cholesky_reads_one_triangle(size):
    a = positive_definite(2, size=size)
    spoiled = np.where(np.tri(size, dtype=bool), a, np.nan)
    factor = on_npu(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), spoiled)
    np.testing.assert_allclose(factor, np.linalg.cholesky(a.astype(np.float64)), atol=2e-6)


def test_only_the_matrix_that_is_not_positive_definite_gives_nan():
    a = positive_definite(3, size=4)
    a[1, 3, 3], a[2] = -1, 0
    check(jnp.linalg.cholesky, a, roundings=2)


@pytest.mark.parametrize("size", [1, 7, LARGEST_BLOCK + 3])
def test_every_form_of_triangular_solve(size):
    def solve_all(a, b):
        solutions = []
        for left, lower, transposed, unit in itertools.product([False, True], repeat=4):
            is_read = jnp.tri(size, k=-unit, dtype=bool)
            triangle = jnp.where(is_read if lower else is_read.T, a, np.nan)
            options = dict(left_side=left, lower=lower, transpose_a=transposed, unit_diagonal=unit)
            solutions.append(lax.linalg.triangular_solve(triangle, b if left else b.mT, **options))
        return solutions

    operands = positive_definite(2, size=size), normal(2, size, 3)
    assert_same(on_npu(solve_all, *operands), on_cpu(solve_all, *operands), 4, atol=1e-5)


def test_what_jax_builds_from_them():
    def run(a, b):
        return jnp.linalg.solve(a, b), jnp.linalg.inv(a), jnp.linalg.slogdet(a)

    check(run, positive_definite(size=6)[::-1], normal(6, 2), roundings=4, atol=1e-5)


def solve(a, b, lower):
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("size", [LARGEST_BLOCK, LARGEST_BLOCK + 1])
class TestSubstitution:
    def test_what_is_not_finite_spoils_only_the_rows_after_it(self, size, lower):
        a, b = positive_definite(3, size=size), normal(3, size, 2)
        b[0, 20, 0], b[1, 20, 0], a[2, 20, 20] = np.nan, np.inf, 0
        actual, expected = (run(lambda a, b: solve(a, b, lower), a, b) for run in (on_npu, on_cpu))
        assert np.isfinite(actual[:, :20] if lower else actual[:, 21:]).all()
        assert_same(actual, expected, 4, atol=1e-5)

    def test_a_matrix_whose_inverse_overflows(self, size, lower):
        a = np.float32(np.eye(size) - 5 * np.eye(size, k=-1 if lower else 1))
        x = np.ones((size, 1), np.float32)
        assert_same(on_npu(lambda a, b: solve(a, b, lower), a, a @ x), x)

    def test_the_residual_is_a_few_roundings_however_ill_conditioned(self, size, lower):
        a = (np.tril if lower else np.triu)(normal(size, size))
        b = a @ normal(size, 8)
        x = np.float64(on_npu(lambda a, b: solve(a, b, lower), a, b))
        assert (abs(a @ x - b) <= 4 * np.finfo(np.float32).eps * (abs(a) @ abs(x))).all()
