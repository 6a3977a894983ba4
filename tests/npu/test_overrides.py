"""Our lowerings of JAX's primitives take the parameters of every supported JAX."""

import jax
import pytest
from against_cpu import array, check

import jax_aclnn


@pytest.mark.usefixtures("aclnn_only")
def test_an_exact_gelu_reaches_the_erfc_kernel():
    def gelu(x):
        return jax.nn.gelu(x, approximate=False)

    check(gelu, array((20,)), roundings=2)
    assert "aclnnErfc" in [each.kernel for each in jax_aclnn.explain(gelu, array((20,))).launches]


def test_strict_promotion_is_not_for_our_lowerings():
    def function(x):
        *_, permutation = jax.lax.linalg.lu(x)
        swaps = jax.lax.linalg.lu_pivots_to_permutation(permutation[None, :2], 4)
        return swaps, jax.lax.approx_min_k(x, 2), jax.random.bits(jax.random.key(0), (2, 3))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check(function, array((4, 4), "float32"))
