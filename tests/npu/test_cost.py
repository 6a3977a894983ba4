"""The counts that docs/cost.md promises. They are exact, so they do not depend on the machine."""

import importlib
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn
from jax_aclnn._npu.explain.records import estimate_seconds
from jax_aclnn.testing import emulator

# PyTorch eager's, which tests/project/test_benchmark.py counts afresh.
TORCH_LAUNCHES, TORCH_BYTES = 121, 66e9


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.steps.{name}")


@pytest.fixture
def explain(load):
    def explain(name):
        step = load("workloads").WORKLOADS[name].build()
        return jax_aclnn.explain(step.function, step.static, *step.arguments)

    return explain


@pytest.mark.parametrize(("name", "ratio"), [("gpt", 0.85), ("gpt_fused", 1)])
def test_the_launches_of_a_gpt_step(explain, name, ratio):
    report = explain(name)
    assert len(report.launches) <= ratio * TORCH_LAUNCHES
    assert report.synchronisations == [] and not any(each.on_ai_cpu for each in report.launches)


@pytest.mark.long
def test_the_bytes_and_the_memory_of_gpt2_small(explain):
    assert (
        sum(each.device_bytes for each in explain("gpt2_small_fused").launches) <= 1.5 * TORCH_BYTES
    )
    assert explain("gpt2_small").peak_bytes <= 16 * 2**30


@pytest.mark.long
def test_the_benchmark_counts_a_warm_steps_calls_and_can_time_it(load):
    workload = load("workloads").WORKLOADS["decode"]
    step = workload.build()
    assert 0 < load("runner").count_calls(step)["CANN calls"] <= 50
    assert load("runner").time_beside_torch(workload, step, rounds=1).keys() == {"ms"}


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda x: x + x[0], 100 + 10 + 100),
        (lambda x: x @ x.T, 300),
        (lambda x: x[:, :5] * 2, 3 * 50 + 1 + 50),
        (lambda x: x[np.int32([7, 3])], 20 + 2 + 20),
    ],
    ids=["broadcast", "transposed matrix", "strided view", "rows"],
)
def test_bytes_are_counted_as_the_manual_says(function, elements):
    [launch] = jax_aclnn.explain(function, np.ones((10, 10), np.float32)).launches
    assert launch.device_bytes == 4 * elements


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def bytes_over_tensors(kernel, function, *args):
    """What one launch moves, over the size of its arguments."""
    [launch] = (
        each for each in jax_aclnn.explain(function, *args).launches if each.kernel == kernel
    )
    tensors = (x for x in launch.arguments.values() if hasattr(x, "dtype"))
    return launch.device_bytes / sum(
        math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in tensors
    )


@pytest.mark.parametrize(
    ("columns", "dtype", "is_repacked"),
    [
        (65_535, "bfloat16", False),
        (65_536, "bfloat16", True),
        (65_536, "float32", False),
        (112, "bfloat16", False),
        (120, "bfloat16", True),
        (136, "bfloat16", False),
    ],
)
def test_cann_repacks_a_factor_whose_rows_are_very_long_or_short(columns, dtype, is_repacked):
    factors = shaped(1024, 1024, dtype=dtype), shaped(1024, columns, dtype=dtype)
    with emulator.configured(cann="9.0.0"):
        ratio = bytes_over_tensors("aclnnMm", jnp.matmul, *factors)
    assert ratio == pytest.approx(3 if is_repacked else 1, 0.02)


@pytest.mark.parametrize(("cann", "is_slow"), [("8.5.0", True), ("9.0.0", False)])
def test_only_an_old_cann_divides_integers_on_the_ai_cpu(cann, is_slow):
    with emulator.configured(cann=cann):
        report = jax_aclnn.explain(jax.lax.div, *[shaped(8, dtype="int32")] * 2)
    assert any(each.on_ai_cpu for each in report.launches) == is_slow


def test_the_other_copies_that_cann_hides():
    def pool(x):
        return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 1, 3, 3), (1, 1, 2, 2), "VALID")

    def convolve(x, weight):
        return jax.lax.conv(x, weight, (1, 1), "SAME")

    images = shaped(8, 64, 32, 32, dtype="float32")
    weight = shaped(64, 64, 3, 3, dtype="float32")
    assert bytes_over_tensors("aclnnConvolution", convolve, images, weight) == 3
    assert bytes_over_tensors("aclnnAvgPool2d", pool, images) == 3
    halves = shaped(4096, 4096, dtype="float16")
    assert bytes_over_tensors(
        "aclnnReduceSum", lambda x: jax.lax.reduce_sum(x, (0, 1)), halves
    ) == pytest.approx(5)


@pytest.mark.parametrize("cann", ["8.5.0", "9.1.0"])
@pytest.mark.parametrize(("size", "is_copied_twice"), [(2**14, True), (2**14 + 1, False)])
def test_many_large_leaves_are_split_and_joined_in_one_pass(
    size, is_copied_twice, cann, monkeypatch
):
    def function(leaves):
        return [jnp.sin(jnp.cos(jnp.sin(x * 3 + 1))) for x in leaves]

    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "0")
    leaves = [np.full(size, i, np.float32) for i in range(64)]
    with emulator.configured(cann=cann):
        launches = jax_aclnn.explain(function, leaves).launches
        np.testing.assert_allclose(
            jax.jit(function)(leaves), np.sin(np.cos(np.sin(np.array(leaves) * 3 + 1))), 1e-5
        )
    moved = sum(x.device_bytes for x in launches if x.kernel in ("aclnnCat", "aclnnSplitWithSize"))
    passes = 4 + is_copied_twice * (4 if cann == "8.5.0" else 2)
    assert moved == passes * 64 * size * 4


@pytest.mark.parametrize(
    ("name", "most"),
    {
        "adamw": 1.01, "lion": 1.01, "swiglu": 1.01, "rotary": 1.01, "dropout": 1.01,
        "categorical": 1.01, "cross_entropy": 2.01, "foreach_acos": 1.26,
        "binary_cross_entropy": 3.26,
    }.items(),
)  # fmt: skip
def test_generated_kernels_move_little_more_than_the_limit(load, name, most):
    piece = load("pieces").PIECES[name]
    assert piece.explain().device_bytes <= most * piece.limit()


def test_the_launches_of_decoding_a_token(explain):
    assert len(explain("decode").launches) <= 70


@pytest.mark.long
def test_a_llama_step_is_mostly_matrix_work_and_has_few_kernels(load):
    def report_on(name):
        model = load("large").MODELS[name]
        step, work = model.build(**model.options)
        return jax_aclnn.explain(step.function, step.static, *step.arguments), work

    report, work = report_on("llama_4_layers")
    assert report.estimated_seconds <= 1.25 * estimate_seconds(0, {"bfloat16": work})
    for each in (report, report_on("llama_8b_8192")[0]):
        assert len({launch.kernel for launch in each.launches if launch.ir}) <= 60
