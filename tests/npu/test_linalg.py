"""LU and Cholesky factors and triangular solves run on the device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import assert_same, check, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.select.rules import lu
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


@pytest.mark.parametrize("panel", [2, lu.WIDEST_PANEL])
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 7, 7), (2, 1, 9, 5), (5, 9), (1, 4), (4, 1)])
def test_lu_has_lapacks_pivots(shape, panel, monkeypatch):
    monkeypatch.setattr(lu, "WIDEST_PANEL", panel)

    def function(a):
        factors, pivots, order = lax.linalg.lu(a)
        return factors, pivots, order, lax.linalg.lu_pivots_to_permutation(pivots, a.shape[-2])

    check(function, normal(*shape), roundings=8, atol=1e-5)


def test_lu_with_ties_and_singular_matrices():
    a = np.float32(
        [[[1, 2, 0], [-1, 0, 4], [1, 4, 4]], np.ones((3, 3)), np.zeros((3, 3)), np.eye(3)[::-1]]
    )
    check(lambda a: (lax.linalg.lu(a), jnp.linalg.slogdet(a)), a, roundings=2)
    a[0, 1, 1] = np.nan
    assert np.isnan(on_npu(lax.linalg.lu, a)[0]).any((1, 2)).tolist() == [True, False, False, False]


def test_a_sharded_batch_of_solves():
    a, b = normal(4, 5, 5), normal(4, 5, 1)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    placed = jax.device_put((a, b), jax.NamedSharding(mesh, jax.P("i")))
    np.testing.assert_allclose(jax.jit(jnp.linalg.solve)(*placed), np.linalg.solve(a, b), 1e-4)
    report = jax_aclnn.explain(jnp.linalg.solve, *placed)
    assert report.collectives == [] and sum(each.repeats for each in report.launches) < 100


def lu_then_solve(a, b):
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), b)


@pytest.mark.parametrize(("size", "most"), [(2, 60), (256, 12 * 256)])
@pytest.mark.parametrize(
    "function", [jnp.linalg.solve, lu_then_solve, lambda a, b: jnp.linalg.cholesky(a)]
)
def test_the_launches_for_each_column(function, size, most):
    report = jax_aclnn.explain(function, normal(size, size), normal(size))
    assert sum(launch.repeats for launch in report.launches) <= most
    assert report.synchronisations == [] and not any(each.on_ai_cpu for each in report.launches)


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
