"""Our operators, `define`d and stored ones, and other people's handlers, as launches."""

import ctypes
import itertools
import subprocess
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from core.test_define import rms_norm, rms_norm_arguments, rms_norm_reference
from kernels.test_export import STORED, STORED_SAMPLES, stored_arguments
from table import assert_close

import jax_aclnn
from jax_aclnn._core.registry import FUNCTIONS
from jax_aclnn._core.samples import Draw
from jax_aclnn._kernels import encoding
from jax_aclnn._native import library
from jax_aclnn._settings import Settings
from jax_aclnn.testing import emulator

CORE = [
    "mse_loss()",
    "mse_loss_out()",
    "nll_loss2d()",
    "log_sigmoid()",
    "hardshrink()",
    "foreach_acos()",
]


@pytest.mark.parametrize("name", CORE)
def test_the_core_operators_under_jit_vmap_and_grad(name):
    sample = table.BY_NAME[name]
    function, reference = table.function_of(sample), table.reference_of(sample)
    examples = [sample.arrays(Draw(seed=seed)) for seed in range(2)]
    expected = [(reference(*args), table.numerical_gradients(reference, args)) for args in examples]

    def both(*args):
        return table.value_and_gradients(function, args)

    with jax_aclnn.trace() as calls:
        assert_close(both(*examples[0]), expected[0])
        assert_close(jax.jit(both)(*examples[0]), expected[0])
    assert {k.name for k in FUNCTIONS[sample.operator][0].kernels} <= {c.kernel for c in calls}
    batch, expected = (
        jax.tree.map(lambda *xs: np.stack(xs), *each) for each in (examples, expected)
    )
    assert_close(jax.jit(jax.vmap(both))(*batch), expected)


def test_an_operator_works_on_the_arrays_where_they_are():
    function, x = jax.jit(jax_aclnn.log_sigmoid), jnp.arange(6.0)
    function(x)
    with jax_aclnn.trace() as calls:
        y = function(x)
    assert calls.summary() == (
        "1 launches, 0 bytes to the device, 0 bytes to the host\n  aclnnLogSigmoid  1"
    )
    assert_close(y, -np.log1p(np.exp(-np.arange(6.0))))


def test_a_defined_operator():
    args = rms_norm_arguments()
    with jax_aclnn.trace() as calls:
        actual = table.value_and_gradients(lambda *args: rms_norm(*args)[0], args)
    assert {"aclnnRmsNorm", "aclnnRmsNormGrad"} <= {call.kernel for call in calls}
    with jax.default_device(jax.devices("cpu")[0]):
        expected = table.value_and_gradients(lambda *args: rms_norm_reference(*args)[0], args)
    assert_close(actual, expected)


def test_the_ascend_backend_is_refused_on_an_emulated_platform():
    with jax_aclnn.backend("ascend"), pytest.raises(RuntimeError, match="npu platform is emulated"):
        jax_aclnn.silu(jnp.ones(2))


@pytest.fixture
def allow_expired_containers():
    """See docs/stored-format.md. Only newer versions of JAX let theirs expire."""
    name = "jax_export_deserialize_expired_versions"
    if name in jax.config.values:
        jax.config.update(name, True)


def load_stored(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return jax.export.deserialize(bytearray((STORED / f"{name}.jaxexport").read_bytes()))


@pytest.mark.usefixtures("allow_expired_containers")
def test_a_stored_program_with_our_lowerings_of_jaxs_primitives():
    """Release 096e3a9 exported this function for npu, under JAX 0.8.1."""

    def function(x, sizes):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        grouped = jax.lax.ragged_dot(x, jnp.stack([x, -x]), sizes)
        solved = jnp.linalg.solve(x + 4 * jnp.eye(4), x)
        return noise, jax.lax.erfc(x), jax.nn.sigmoid(x), solved, grouped

    args = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32), np.int32([1, 3])
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(function)(*args))
    assert_close(load_stored("v1_npu_overrides").call(*args), expected, atol=1e-6)


@pytest.mark.usefixtures("allow_expired_containers")
def test_a_program_of_stored_format_1():
    """Release 4d0334c exported it for npu, under JAX 0.8.1."""
    with jax_aclnn.trace() as calls:
        results = load_stored("v1_npu").call(*stored_arguments())
    assert "aclnnNLLLoss2dBackward" in {call.kernel for call in calls}
    for name, args, actual in zip(STORED_SAMPLES, stored_arguments(), results, strict=True):
        reference = table.reference_of(table.BY_NAME[name])
        assert_close(actual, (reference(*args), table.numerical_gradients(reference, args)))


@pytest.mark.parametrize(
    ("values", "changes", "complaint"),
    [
        ({}, {"checksum": 1}, "checksum does not match"),
        ({}, {"version": 2}, "stored format 2.*Upgrade"),
        ({}, {"colour": 2}, "colour is missing or unknown"),
        ({"x": "in1"}, {}, "no buffer 1"),
        ({"x": "in0(0;2)"}, {}, r"does not fit the shape \[2\]"),
        ({"x": "on0"}, {}, "'on0' is not a buffer"),
        ({"y": "in0"}, {}, "each result once"),
    ],
)
def test_a_damaged_call_is_refused(values, changes, complaint):
    kernel = jax_aclnn.Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y")
    buffers = {k: encoding.Buffer(v) for k, v in ({"x": "in0", "y": "out0"} | values).items()}
    attributes = encoding.attributes(kernel, buffers, Settings()) | changes
    call = jax.ffi.ffi_call("jax_aclnn.v1.aclnnSilu", jax.ShapeDtypeStruct((2,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT.*{complaint}"):
        call(np.float32([1, 2]), **attributes)


@pytest.fixture(scope="module")
def pick(tmp_path_factory):
    built, here = tmp_path_factory.mktemp("foreign") / "handler.so", Path(__file__).parent
    includes = [f"-I{jax.ffi.include_dir()}", f"-I{here.parents[1] / 'lowering'}"]
    sources = [here / "foreign_handler.cc", library.path("emulator")]
    command = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", *includes, "-o", built, *sources]
    subprocess.run(command, check=True)
    handler = jax.ffi.pycapsule(ctypes.CDLL(built).PickHandler)
    jax.ffi.register_ffi_target("pick", handler, platform="npu")

    def call(x, order, complaint="", **options):
        attributes = {"complaint": complaint, "options": {"level": np.uint8(200)}}
        result = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.ffi.ffi_call("pick", result, **options)(x, order=np.int32(order), **attributes)

    return call


def blocks(values):
    return np.repeat(np.float32(values)[..., None], 16, -1)


def test_another_handler_runs_in_order_on_our_stream(pick):
    result = jax.jit(lambda x: pick(x * 2, [2, 0, 1]) + x)(blocks([1, 2, 3]))
    assert_close(result, blocks([7, 4, 7]))


def test_another_handler_gets_its_layouts_and_aliases(pick):
    x = jnp.asarray(blocks([[0, 1, 2], [3, 4, 5]]))
    by_columns = pick(x, range(6), input_layouts=[(1, 0, 2)])
    assert_close(by_columns, blocks([[0, 3, 1], [4, 2, 5]]))
    assert_close(pick(by_columns, range(6), output_layouts=(1, 0, 2)), x)
    assert_close(pick(x, [5] * 6, input_output_aliases={0: 0}), blocks([[5] * 3] * 2))
    assert x[0, 0, 0] == 0


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_donated_state_survives_when_another_handler_finds_no_scratch_memory(pick, is_warm, kind):
    def update(state, x):
        early = jax.device_put(state[0], jax.memory.Space.Device) + 1
        early, x = jax.lax.optimization_barrier((jax.device_put(early, places[0]), x + early))
        return early, state[1] + pick(x, [2, 0, 1])

    x = jnp.asarray(blocks([1, 2, 3]))
    places, failures = (x.sharding.with_memory_kind(kind), x.sharding), ""
    for n in itertools.count(1):
        state, spare = jax.device_put([(blocks([4, 5, 6]),) * 2] * 2, [places] * 2)
        step = jax.jit(lambda *args: update(*args), donate_argnums=0, out_shardings=places)
        step = step.lower(state, x).compile()
        jax.block_until_ready([step(spare, x) if is_warm else spare, state])
        emulator.release()
        emulator.exhaust_memory(n)
        try:
            state, expected = step(state, x), blocks([[5, 6, 7], [14, 11, 14]])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            failures, expected = failures + str(error), blocks([[4, 5, 6]] * 2)
        is_done = emulator.cancel_failures()
        assert_close(np.stack(state), expected)
        if is_done:
            break
    assert ("workspace" if is_warm else "pick: no scratch memory") in failures


@pytest.mark.parametrize(("steps", "backed_up"), [(1, 0), (3, 192)])
def test_only_a_first_run_backs_up_what_is_written_before_a_handler(pick, steps, backed_up):
    """In a loop, one step's write comes before the next one's handler."""

    def update(state, x):
        for_each = lambda _, state: state + pick(x, [2, 0, 1])  # noqa: E731
        return jax.lax.fori_loop(0, steps, for_each, state) if steps > 1 else for_each(0, state)

    step, x = jax.jit(update, donate_argnums=0), jnp.asarray(blocks([1, 2, 3]))
    state = jnp.zeros_like(x)
    step = step.lower(state, x).compile()
    for expected in (backed_up, 0):
        with jax_aclnn.trace() as calls:
            state = step(state, x)
        assert calls.bytes_to_host == expected
    assert_close(state, 2 * steps * blocks([3, 1, 2]))


def test_the_error_of_another_handler_reaches_python(pick):
    message = r"(?s)pick: no such luck at level 200.*test_custom_calls.py"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        pick(jnp.ones(1), [0], "no such luck")
