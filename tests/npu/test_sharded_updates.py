"""An update's start is clamped on a sharded axis too, where XLA's partitioner would drop it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_aclnn

X = np.arange(4 * 200, dtype=np.float32).reshape(4, 200)


def sharded(*spec):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    return jax.device_put(X, jax.NamedSharding(mesh, jax.P(*spec)))


def update(x, start, width):
    zeros = jnp.zeros((len(x), width))
    return lax.dynamic_update_slice_in_dim(x, zeros, start, 1, allow_negative_indices=False)


def expected(start, width):
    y, start = X.copy(), np.clip(int(start), 0, X.shape[1] - width)
    y[:, start : start + width] = 0
    return y


@pytest.mark.parametrize("spec", [("i", None), (None, "i")])
@pytest.mark.parametrize("width", [1, 3, 200])
@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint32])
def test_a_computed_start(spec, width, dtype):
    function = jax.jit(update, static_argnums=2)
    for start in np.array([-5, 0, 99, 127, 200 - width, 201 - width, 999]).astype(dtype):
        np.testing.assert_array_equal(
            function(sharded(*spec), start, width), expected(start, width)
        )


@pytest.mark.parametrize("start", [99, 197, 198, 200, 999])
@pytest.mark.parametrize("called", [update, jax.jit(update, static_argnums=2)])
def test_a_constant_start(start, called):
    actual = jax.jit(lambda x: called(x, start, 3))(sharded(None, "i"))
    np.testing.assert_array_equal(actual, expected(start, 3))


def test_an_axis_that_is_not_split_costs_what_it_does_on_one_device():
    def kernels(x):
        report = jax_aclnn.explain(lambda x, start: update(x, start, 3), x, np.int32(5))
        return [launch.kernel for launch in report.launches]

    assert kernels(sharded("i", None)) == kernels(X[:2])
