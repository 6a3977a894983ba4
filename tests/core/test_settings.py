"""Choosing the backend for a process."""

import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn


@pytest.fixture
def restores_backend():
    before = jax_aclnn.get_backend()
    yield
    jax_aclnn.set_backend(before)


@pytest.mark.usefixtures("restores_backend")
def test_set_backend_reaches_new_threads_and_cached_functions():
    function, x = jax.jit(jax_aclnn.silu), jnp.ones(2)

    def launches():
        with jax_aclnn.trace() as calls:
            function(x).block_until_ready()
        return jax_aclnn.get_backend(), len(calls)

    assert launches() == ("auto", 0)
    jax_aclnn.set_backend("emulator")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert launches() == pool.submit(launches).result() == ("emulator", 1)
    with jax_aclnn.backend("xla"):
        assert launches() == ("xla", 0)
    with pytest.raises(ValueError, match="unknown backend 'npu'"):
        jax_aclnn.set_backend("npu")
    assert jax_aclnn.get_backend() == "emulator"


def test_backend_without_with_warns():
    with pytest.warns(UserWarning, match="set_backend"):
        jax_aclnn.backend("emulator")


def test_backend_as_a_decorator():
    decorated = jax_aclnn.backend("xla")(jax_aclnn.get_backend)
    assert [decorated(), decorated(), jax_aclnn.get_backend()] == ["xla", "xla", "auto"]
