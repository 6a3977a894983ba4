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
