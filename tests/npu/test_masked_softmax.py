"""`jax.nn.softmax` with a `where=` mask."""

import itertools

import jax
import numpy as np
import pytest
from against_cpu import BOOL, FLOATS, array, check, kernels_of

# A generated kernel does it all in one launch.
pytestmark = pytest.mark.usefixtures("aclnn_only")

FUSED = ["SWhere", "Softmax", "SWhere"]


def softmax(x, mask, axis=-1):
    return jax.nn.softmax(x, axis, where=mask)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_row_of_special_values_under_every_mask(dtype):
    rows = np.array(list(itertools.product([0.5, -2, 6e4, np.inf, -np.inf, np.nan], repeat=3)))
    masks = np.array(list(itertools.product([False, True], repeat=3)))
    x = np.repeat(rows[:, None], len(masks), 1).astype(dtype)
    assert kernels_of(softmax, x, masks) == FUSED
    check(softmax, x, masks, roundings=1)


@pytest.mark.parametrize(
    ("axis", "mask_shape"), [(0, (4, 1, 4)), (1, (4, 1)), (1, (4,)), (2, (4, 4, 4)), (2, ())]
)
def test_any_axis_and_broadcast_masks(axis, mask_shape):
    def function(x, mask):
        return softmax(x, mask, axis)

    x, mask = array((4, 4, 4)), array(mask_shape, BOOL)
    assert kernels_of(function, x, mask) == FUSED
    check(function, x, mask, roundings=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_custom_jvp", [False, True])
def test_the_gradient_is_right_and_no_dearer(dtype, has_custom_jvp, monkeypatch):
    def step(x, mask, cotangent):
        y, pull_back = jax.vjp(lambda x: softmax(x.astype("float32"), mask).astype(dtype), x)
        return y, pull_back(cotangent)

    mask = array((6, 5), BOOL) & (np.arange(6) > 0)[:, None]
    arguments = np.where(mask, array((6, 5)), np.nan).astype(dtype), mask, array((6, 5), dtype, 1)
    with jax.softmax_custom_jvp(has_custom_jvp):
        check(step, *arguments, roundings=1, atol=1e-6)
        fused = kernels_of(step, *arguments)
        monkeypatch.setenv("JAX_ACLNN_DISABLE_PASSES", "fuse_masked_softmax")
        assert len(fused) <= len(kernels_of(step, *arguments))
    assert "Softmax" in fused or not has_custom_jvp
