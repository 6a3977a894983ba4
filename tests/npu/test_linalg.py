"""Cholesky factors and triangular solves run on the device."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import assert_same, check, on_cpu, on_npu
from jax import lax

from jax_aclnn._npu.rules.linalg import LARGEST_BLOCK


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
