"""What has no kernel runs on the CPU, and says so."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, on_cpu, on_npu
from jax import lax
from jax.experimental import pallas
from jax.experimental.sparse.linalg import spsolve

import jax_aclnn
from jax_aclnn._npu.plugin import bridge

quietly = pytest.mark.filterwarnings("ignore:The npu platform has no kernel")


def spectrum(x):
    return jnp.linalg.eigvalsh(x.sum() * np.diag(np.arange(x.size, dtype="f4"))) + 1


LINE = f"test_host_operations.py:{spectrum.__code__.co_firstlineno + 1}"


def test_error_refuses_to_compile():
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s)UNIMPLEMENTED.* this eigh.*{LINE}"):
        jax.jit(spectrum)(array((8,)))


@pytest.mark.usefixtures("host_operations")
def test_warn_runs_it_and_warns_once():
    x = array((16,))
    with pytest.warns(RuntimeWarning) as warnings:
        assert_same(on_npu(spectrum, x), on_cpu(spectrum, x), roundings=2, atol=1e-5)
    [message] = (str(each.message) for each in warnings)
    assert "this eigh" in message and LINE in message
    assert f"{warnings[0].filename}:{warnings[0].lineno}".endswith(LINE)
    on_device = jax.device_put(array((32,)))
    with jax_aclnn.trace() as traffic:  # a warning would now be an error
        jax.jit(spectrum)(on_device)
    assert traffic.bytes_to_host >= on_device.nbytes and traffic.bytes_to_device > 0


def test_a_misspelt_policy(monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_HOST_OPERATIONS", "never")
    with pytest.raises(jax.errors.JaxRuntimeError, match="is 'never', but must be 'warn' or"):
        jax.jit(lambda x: x + 12345)(1)


PROGRAMS = {
    "qr": jnp.linalg.qr,
    "eigh": lambda x: lax.scan(lambda c, row: (c + spectrum(row), c), jnp.zeros(4), x),
    "svd": jax.vmap(lambda x: jnp.linalg.svd(x.reshape(2, 2))),
    "eig": lambda x: jnp.linalg.eigvals(x) * 1j,
    "spsolve": lambda x: spsolve(
        x[0] + 9, np.int32([0, 1, 0, 2]), np.int32([0, 1, 2, 4]), x[1, :3]
    ),
}


@quietly
@pytest.mark.usefixtures("host_operations")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_answers_are_the_cpus(name):
    x = array((4, 4))
    assert name in [each.name for each in jax_aclnn.explain(PROGRAMS[name], x).host_operations]
    check(PROGRAMS[name], x, roundings=4, atol=1e-5)


@quietly
@pytest.mark.usefixtures("host_operations")
def test_a_dropped_program_takes_its_host_operations_along():
    def count_after(programs):
        for n in range(programs):
            jax.jit(lambda x, n=n: spectrum(x + n))(array((4,)))
        jax.clear_caches()
        gc.collect()
        jax.jit(lambda x: x + programs)(1)
        return len(bridge._host_operations)

    assert count_after(1) == count_after(3)


@pytest.mark.usefixtures("host_operations")
def test_a_custom_call_that_nobody_registered():
    call = jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((1,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no FFI handler for no_such_target"):
        jax.jit(call)(np.float32([1]))


@quietly
@pytest.mark.usefixtures("host_operations")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_a_mesh_of_one_device(kind):
    mesh, x = jax.make_mesh((1,), ("i",), (kind,), devices=jax.devices()[:1]), array((6,))
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    np.testing.assert_allclose(jax.jit(spectrum)(placed), on_cpu(spectrum, x), 1e-6)


@quietly
@pytest.mark.usefixtures("host_operations")
def test_an_orthogonal_initialiser():
    initialise = jax.nn.initializers.orthogonal()
    check(lambda seed: initialise(jax.random.key(seed), (5, 3)), np.int32(0), atol=1e-5)


def square_root(x):
    values, vectors = jnp.linalg.eigh(x)
    return vectors * jnp.sqrt(abs(values)) @ vectors.T


@quietly
@pytest.mark.usefixtures("host_operations")
@pytest.mark.parametrize(
    ("function", "size", "trips"),
    [
        (lambda x: (jnp.linalg.qr(x), jnp.linalg.svdvals(x + 1), square_root(x)), 4, 1),
        (lambda x: square_root(square_root(x)), 256, 1),
        (lambda x: square_root(square_root(x)), 257, 2),
        (lambda x: square_root(jax_aclnn.softmax(square_root(x))), 4, 2),
        (lambda x: lax.fori_loop(0, 3, lambda i, x: square_root(x), x), 256, 1),
        (lambda x: lax.fori_loop(0, 3, lambda i, x: square_root(x), x), 257, 3),
    ],
    ids=[
        "side by side",
        "small product",
        "large product",
        "our kernel",
        "small loop",
        "large loop",
    ],
)
def test_neighbours_make_one_trip(function, size, trips):
    x = array((size, size)) / size + 8 * np.eye(size, dtype=np.float32)
    assert sum(each.repeats for each in jax_aclnn.explain(function, x).synchronisations) == trips
    assert_same(on_npu(function, x), on_cpu(function, x), roundings=16, atol=1e-4)


@pytest.mark.usefixtures("host_operations")
def test_a_program_warns_once_of_all_its_trips():
    with pytest.warns(RuntimeWarning) as warnings:
        on_npu(lambda x: jnp.linalg.qr(jax_aclnn.softmax(square_root(x))), array((3, 3)))
    assert ["this eigh, qr" in str(each.message) for each in warnings] == [True]


def test_pallas_is_interpreted_or_refused():
    def kernel(x, out):
        out[...] = x[...] + 1

    x = array((8,))
    assert_same(on_npu(pallas.pallas_call(kernel, x, interpret=True), x), x + 1)
    with pytest.raises(NotImplementedError, match="interpret=True"):
        on_npu(pallas.pallas_call(kernel, x), x)
