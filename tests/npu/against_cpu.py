"""The oracle of the compiler's tests is JAX's CPU backend."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_aclnn

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = list(map(jnp.dtype, ("float32", "float16", "bfloat16")))
BOOL = np.dtype(bool)
DTYPES = [*FLOATS, *INTEGERS, BOOL]

# A few roundings. The CPU's own elementary functions are a few units off.
TOLERANCES = {"float32": 2e-6, "float16": 2e-3, "bfloat16": 1.6e-2}

dtypes = st.sampled_from(DTYPES)


def shapes(min_rank=0, min_side=0):
    """Mostly small ones, and some with more axes than a kernel takes."""
    small = st.lists(st.sampled_from([3, 2, 5, 1, 4, min_side]), min_size=min_rank, max_size=4)
    deep = st.lists(st.sampled_from([2, 2, 2, 2, 1]), min_size=9, max_size=11)
    return st.one_of(small, small, deep).map(tuple)


def edge_values(dtype):
    """No subnormal is among them, because the CPU flushes those to zero."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 100, 1921, 2**24 + 1, 2**53 + 1]
        values = [*near, *(-x for x in near), limits.max // 2 + 1, limits.max // 3]
        values += [limits.min, limits.min + 1, limits.max - 1, limits.max]
        return np.array(sorted({x for x in values if limits.min <= x <= limits.max}), dtype)
    sizes = [
        0,
        0.01,
        0.3,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        10,
        127.5,
        256,
        6e4,
        jnp.finfo(dtype).max,
        np.inf,
    ]
    sizes = np.array(sizes, np.float32)
    return np.concatenate([sizes, -sizes, np.float32([np.nan])]).astype(dtype)


def array(shape, dtype=np.float32, seed=0):
    """Any integers, or floats that are small multiples of 1/4, so that short sums are exact."""
    dtype, random = jnp.dtype(dtype), np.random.default_rng(seed)
    if dtype in INTEGERS:
        data = random.bytes(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)
    if dtype == BOOL:
        return np.asarray(random.random(shape) < 0.5)
    return np.asarray(random.integers(-8, 9, shape) / 4).astype(dtype)


def with_edges(shape, dtype, seed=0):
    return np.asarray(np.random.default_rng(seed).choice(edge_values(jnp.dtype(dtype)), shape))


def on_cpu(function, *args):
    quick = {"xla_backend_optimization_level": 0, "xla_allow_excess_precision": False}
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function, compiler_options=quick)(*args))


def on_npu(function, *args):
    results = jax.jit(function)(*args)
    assert all(result.device.platform == "npu" for result in jax.tree.leaves(results))
    return jax.device_get(results)


def kernels_of(function, *args):
    launches = jax_aclnn.explain(function, *args).launches
    return [launch.kernel.removeprefix("aclnn") for launch in launches]


def assert_same(actual, expected, roundings=0, atol=0):
    """With no ``roundings`` floats must be equal, though a NaN's bits and 0's sign may differ."""

    def compare(path, a, b):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if a.dtype.kind == "c":
            rtol = roundings * TOLERANCES["float32"] * (1 if a.dtype == np.complex64 else 2**-29)
            return np.testing.assert_allclose(a, b, rtol, atol, err_msg=name)
        if a.dtype == np.float64:
            return np.testing.assert_allclose(
                a, b, roundings * 2**-29 * TOLERANCES["float32"], atol, err_msg=name
            )
        if a.dtype.itemsize == 1:
            a, b = a.astype(np.float32), b.astype(np.float32)
            return np.testing.assert_array_equal(a, b, name)
        if a.dtype not in FLOATS:
            return np.testing.assert_array_equal(a, b, name)
        tiny = float(jnp.finfo(a.dtype).tiny)
        rtol = roundings * TOLERANCES[a.dtype.name]
        a, b = a.astype(np.float32), b.astype(np.float32)
        np.testing.assert_allclose(a, b, rtol, max(atol, tiny), err_msg=name)

    jax.tree.map_with_path(compare, actual, expected)


def check(function, *args, roundings=0, atol=0):
    """With the arguments on the device, and again as constants, which the compiler folds."""
    expected = on_cpu(function, *args)
    assert_same(on_npu(function, *args), expected, roundings, atol)
    assert_same(
        on_npu(lambda: function(*jax.tree.map(jnp.asarray, args))), expected, roundings, atol
    )
