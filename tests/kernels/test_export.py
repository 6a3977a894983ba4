"""Lowering for `npu`, and `jax.export`."""

import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import table
from table import SAMPLES, assert_close

import jax_aclnn
from jax_aclnn._core.samples import Draw
from jax_aclnn._kernels.targets import FORMAT_VERSION
from jax_aclnn.testing import emulator

STORED = Path(__file__).parent / "stored"


def with_gradients(sample):
    return jax.jit(lambda *args: table.value_and_gradients(table.function_of(sample), args))


def kernels_in(text):
    return set(re.findall(r"custom_call @jax_aclnn\.v1\.(\w+)", text))


def round_trip(function, *args, platforms=("cpu",), vjp_order=0):
    checks = jax_aclnn.export_safety_checks()
    exported = jax.export.export(function, platforms=platforms, disabled_checks=checks)(*args)
    return jax.export.deserialize(exported.serialize(vjp_order))


# For the others, test_lowerings.py counts each kernel.
@pytest.mark.parametrize("sample", [s for s in SAMPLES if "foreach" in s.operator], ids=str)
def test_every_foreach_operator_lowers_to_forward_kernels_for_npu(sample):
    traced = with_gradients(sample).trace(*sample.arrays(Draw()))
    kernels = kernels_in(traced.lower(lowering_platforms=("npu",)).as_text())
    assert kernels and kernels <= set(emulator.kernels())
    assert all(name.startswith("aclnnForeach") for name in kernels)


@pytest.mark.parametrize(
    ("name", "platform", "has_kernel"),
    [
        ("auto", "cpu", False),
        ("auto", "cuda", False),
        ("xla", "npu", False),
        ("ascend", "cpu", True),
    ],
)
def test_which_backend_calls_kernels_where(name, platform, has_kernel):
    with jax_aclnn.backend(name):
        lowered = jax.jit(jax_aclnn.log_sigmoid).trace(1.0).lower(lowering_platforms=(platform,))
    assert bool(kernels_in(lowered.as_text())) == has_kernel


def test_a_traced_scalar_never_goes_to_the_host_on_npu():
    traced = jax.jit(jax_aclnn.hardshrink).trace(np.ones(3, np.float32), 0.3)
    assert not kernels_in(traced.lower(lowering_platforms=("npu",)).as_text())


@table.of_any_shape
def test_symbolic_shapes(sample, backend):
    rows, columns = jax.export.symbolic_shape("rows, columns")
    sizes = {4: rows, 6: columns}
    specs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([sizes.get(n, n) for n in x.shape], x.dtype),
        sample.arrays(Draw((4, 6))),
    )
    platforms = ("cpu", "npu") if backend == "xla" else ("cpu",)
    with jax_aclnn.backend("auto" if backend == "xla" else backend):
        function = jax.jit(table.function_of(sample))
        loaded = round_trip(function, *specs, platforms=platforms, vjp_order=1)
    assert kernels_in(loaded.mlir_module())
    args, reference = sample.arrays(Draw((2, 5))), table.reference_of(sample)
    actual = jax.jit(lambda *args: table.value_and_gradients(loaded.call, args))(*args)
    assert_close(actual, (reference(*args), table.numerical_gradients(reference, args)))


@pytest.mark.parametrize("name", table.LAYERS)
def test_a_layer_with_a_symbolic_batch(name, on_emulator):
    sample, [batch] = table.BY_NAME[name], jax.export.symbolic_shape("batch")
    specs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([batch if n == 8 else n for n in x.shape], x.dtype),
        sample.arrays(Draw((8, 6))),
    )
    loaded = round_trip(jax.jit(table.function_of(sample)), *specs, platforms=("cpu",))
    args = sample.arrays(Draw((2, 6)))
    assert kernels_in(loaded.mlir_module())
    assert_close(loaded.call(*args), table.reference_of(sample)(*args))


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
def test_a_symbolic_number_of_classes(name):
    function, labels = jax.jit(getattr(jax_aclnn, name)), np.int32([2, 0])
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, classes"), np.float32)
    with jax_aclnn.backend("xla"):
        loaded = round_trip(function, spec, labels, platforms=("cpu",))
    x = np.log(np.float32([[0.25, 0.25, 0.5], [0.125, 0.375, 0.5]]))
    assert_close(loaded.call(x, labels), np.log(4))


def test_an_export_for_npu_alone():
    sample = table.BY_NAME["nll_loss2d()"]
    loaded = round_trip(with_gradients(sample), *sample.arrays(Draw()), platforms=("npu",))
    assert kernels_in(loaded.mlir_module()) == {"aclnnNLLLoss2d", "aclnnNLLLoss2dBackward"}


def test_export_refuses_our_targets_without_the_safety_checks():
    with pytest.raises(ValueError, match="aclnnLogSigmoid"):
        jax.export.export(jax.jit(jax_aclnn.log_sigmoid), platforms=["npu"])(1.0)


# With the migration of docs/stored-format.md, for when JAX's own container has expired.
LOAD = """
import pathlib, pickle, sys, warnings, jax, jax_aclnn
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Exported being deserialized seems to be older")
    renewed = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes())).serialize()
loaded = jax.export.deserialize(renewed)
args = pickle.loads(pathlib.Path(sys.argv[2]).read_bytes())
pathlib.Path(sys.argv[2]).write_bytes(pickle.dumps(jax.device_get(loaded.call(*args))))
"""

# Written by running this file under JAX 0.8.1. Never write a stored version again.
STORED_SAMPLES = [
    "mse_loss()",
    "smooth_l1_loss()",
    "nll_loss2d(weight, ignore_index=1)",
    "binary_cross_entropy_with_logits()",
    "hardshrink(lambd=1.25)",
    "gelu(approximate=tanh)",
    "leaky_relu()",
    "foreach_add(alpha=0.3)",
]


# Release 096e3a9 wrote this one in the same way. It has the first versions of the kernels.
STORED_ATTENTION = ["dot_product_attention(is_causal=True, scale=0.3)"]


def stored_arguments(names=STORED_SAMPLES):
    return [table.BY_NAME[name].arrays(Draw()) for name in names]


@pytest.mark.parametrize(
    ("file", "names"), [("v1", STORED_SAMPLES), ("v1_attention", STORED_ATTENTION)]
)
def test_a_stored_program_of_version_1_runs_in_a_new_process(file, names, tmp_path, run_python):
    exchange, path = tmp_path / "arrays.pickle", STORED / f"{file}.jaxexport"
    exchange.write_bytes(pickle.dumps(stored_arguments(names)))
    run_python(LOAD, path, exchange, JAX_EXPORT_DESERIALIZE_EXPIRED_VERSIONS="1")
    results = pickle.loads(exchange.read_bytes())
    for name, args, actual in zip(names, stored_arguments(names), results, strict=True):
        reference = table.reference_of(table.BY_NAME[name])
        assert_close(actual, (reference(*args), table.numerical_gradients(reference, args)))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)

    def program(*calls):
        pairs = zip(STORED_SAMPLES, calls, strict=True)
        return [with_gradients(table.BY_NAME[name])(*args) for name, args in pairs]

    with jax_aclnn.backend("emulator"):
        stored = round_trip(jax.jit(program), *stored_arguments())
    with (STORED / f"v{FORMAT_VERSION}.jaxexport").open("xb") as file:
        file.write(stored.serialize())
