"""`explain` tells what running would do."""

import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array
from project import test_docs

import jax_aclnn
from jax_aclnn._kernels import catalogue
from jax_aclnn.testing import emulator


def layer(x, weights):
    product = x @ weights
    product = jnp.where(product > 0, product, 0)
    return jax_aclnn.softmax(jnp.where(product > 1, product, 1))


def test_the_launches_are_those_that_run():
    args = array((3, 4)), array((4, 5))
    report = jax_aclnn.explain(layer, *args)
    # A process asks once what its chip is.
    assert [name for name in emulator.calls() if not name.startswith("aclrtGet")] == []
    with jax_aclnn.trace() as calls:
        jax.jit(layer)(*args).block_until_ready()
    assert [launch.kernel for launch in report.launches] == [call.kernel for call in calls]
    assert report.launches[0].arguments["mat2"].shape == (4, 5)
    assert report.host_operations == report.synchronisations == []


@pytest.mark.usefixtures("aclnn_only")
def test_each_launch_has_the_users_line():
    first = layer.__code__.co_firstlineno
    launches = jax_aclnn.explain(layer, array((3, 4)), array((4, 5))).launches
    assert {Path(launch.source).name.partition(":")[0] for launch in launches} == {
        Path(__file__).name
    }
    lines = [(each.kernel, int(each.source.rpartition(":")[2]) - first) for each in launches]
    assert [line for kernel, line in lines if kernel == "aclnnSWhere"] == [2, 3]
    assert lines[0] == ("aclnnMm", 1) and lines[-1] == ("aclnnSoftmax", 3)


def test_repeats_are_merged_and_dead_code_is_dropped():
    def function(x):
        jnp.linalg.qr(x[None])
        return jnp.sin(x) + jnp.sin(x), jax_aclnn.sigmoid(x) * jax_aclnn.sigmoid(x)

    kernels = [launch.kernel for launch in jax_aclnn.explain(function, array((4,))).launches]
    assert kernels == ["aclnnSin", "aclnnAdd", "aclnnSigmoid", "aclnnMul"]


def test_a_temporary_is_freed_after_its_last_use():
    def chain(x):
        for _ in range(50):
            x = x @ x
        return x

    terabyte = jax.ShapeDtypeStruct((2**19, 2**19), np.float32)
    donating, spare = jax.jit(chain, donate_argnums=0), 512
    assert jax_aclnn.explain(chain, terabyte).peak_bytes == 3 * 2**40 + spare
    assert jax_aclnn.explain(donating, terabyte).peak_bytes == 2 * 2**40 + spare


def test_the_peak_is_what_the_device_reaches(run_python):
    """A device never forgets its peak, so this needs a process of its own."""
    program = """
import jax, jax.numpy as jnp, numpy as np, jax_aclnn
def function(x):
    def step(carry, row):
        return carry.at[0].add(row), jnp.tanh(carry).sum(0)
    return jax.lax.scan(step, jnp.outer(x[0], x[1]), x)
x = np.ones((3, 3000), np.float32)
jax.block_until_ready(jax.jit(function)(jax.device_put(x)))
print(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
print(jax_aclnn.explain(function, x).peak_bytes)
"""
    output = run_python(program, JAX_PLATFORMS="npu,cpu", JAX_ACLNN_BACKEND="emulator")
    reached, explained = map(int, output.split())
    assert explained == reached > 4 * 3000**2


@pytest.mark.usefixtures("aclnn_only")
def test_static_and_keyword_arguments_and_the_table():
    function = jax.jit(lambda x, *, times: jnp.linalg.svdvals(x**times), static_argnames="times")
    report = jax_aclnn.explain(function, array((4, 4)), times=4)
    assert "svd" in [operation.name for operation in report.host_operations]
    assert report.synchronisations == report.host_operations
    rows = r"launches +4\n.*aclnnMul +\d+% +2 .*test_explain.py:\d+ +100% .*svd +1 "
    assert re.search(rows, str(report), re.S)


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def repeated(step, times):
    return lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=times)[0]


def test_the_totals_count_every_step_of_nested_loops():
    function = repeated(lambda x: repeated(lambda x: x @ x, 5)(jnp.sin(x)), 3)
    x = np.eye(16, dtype=np.float32)
    report = jax_aclnn.explain(function, x)
    with jax_aclnn.trace() as calls:
        jax.jit(function)(x).block_until_ready()
    assert sum(launch.repeats for launch in report.launches) == len(calls)
    assert [each.repeats for each in report.launches if each.flops] == [15]
    assert report.flops == {"float32": 15 * 2 * 16**3}
    assert report.device_bytes == sum(x.repeats * x.device_bytes for x in report.launches)
    assert report.device_bytes >= (15 * 3 + 3 * 2) * x.nbytes and report.notes == []


def test_waits_and_collectives_have_repeats():
    def step(x):
        jax.debug.callback(lambda x: None, x)
        return x + jax.lax.psum(x, "i")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    function = jax.shard_map(
        repeated(step, 7), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    report = jax_aclnn.explain(
        function, jax.device_put(array((4,)), jax.NamedSharding(mesh, jax.P("i")))
    )
    assert [each.repeats for each in (*report.collectives, *report.synchronisations)] == [7, 7]


def test_a_loop_that_the_device_ends_counts_once_and_says_so():
    def function(x):
        return jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x)

    report = jax_aclnn.explain(function, shaped(16, 16))
    assert report.flops == {"bfloat16": 2 * 16**3} and "counts once" in str(report)


def convolve(x, weight):
    return jax.lax.conv(x, weight, (2, 2), "SAME")


@pytest.mark.parametrize(
    ("function", "shapes", "multiplications"),
    [
        (jnp.matmul, [(3, 32, 48), (3, 48, 64)], 3 * 32 * 48 * 64),
        (lambda x, w, bias: x @ w + bias, [(32, 48), (48, 64), (64,)], 32 * 48 * 64),
        (convolve, [(2, 16, 8, 8), (32, 16, 3, 3)], 2 * 32 * 4 * 4 * 16 * 9),
        (
            jax.grad(lambda *arrays: jnp.sin(convolve(*arrays)).sum(), (0, 1)),
            [(2, 16, 9, 9), (32, 16, 3, 3)],
            3 * 2 * 32 * 5 * 5 * 16 * 9,
        ),
    ],
)
def test_the_matrix_work(function, shapes, multiplications):
    report = jax_aclnn.explain(function, *(shaped(*shape) for shape in shapes))
    assert report.flops == {"bfloat16": 2 * multiplications}


def test_the_roofline_takes_the_longer_of_bytes_and_matrix_work():
    def seconds(function, dtype):
        return jax_aclnn.explain(function, shaped(8192, 8192, dtype=dtype)).estimated_seconds

    assert seconds(lambda x: x @ x, "bfloat16") == pytest.approx(2 * 8192**3 / 300e12)
    assert seconds(lambda x: x @ x, "float32") == pytest.approx(2 * 8192**3 / 75e12)
    assert seconds(jnp.sin, "float32") == pytest.approx(8 * 8192**2 / 1.6e12)


class TwoLayers(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4096, name="wide")(nn.Dense(16, name="narrow")(x))


def test_launches_have_their_layer_and_the_line_in_the_library():
    x = shaped(4096, 16, dtype="float32")
    params = jax.eval_shape(TwoLayers().init, jax.random.key(0), x)
    report = jax_aclnn.explain(jax.grad(lambda *a: (TwoLayers().apply(*a) ** 2).sum()), params, x)
    products = [launch for launch in report.launches if launch.flops]
    layers = ["narrow", "wide", "wide", "wide", "narrow"]
    assert [re.search("narrow|wide", each.scope)[0] for each in products] == layers
    assert all(re.search(r"flax/linen/linear.py:\d+$", each.source) for each in products)
    assert re.search(r"\n  TwoLayers +\d+%.*\n    wide +\d\d%", str(report))
    assert "\n  flax/linen/linear.py" in str(report)


def test_jaxs_own_names_are_no_layers():
    def total(x):
        step = jax.checkpoint(lambda x, _: (jax.named_call(jnp.matmul, name="block")(x, x), None))
        return jax.lax.scan(step, x, length=3)[0].sum()

    report = jax_aclnn.explain(jax.grad(total), shaped(4096, 4096, dtype="float32"))
    assert re.search(r"\n  layer .*\n  block +\d+%", str(report))


def test_a_generated_kernel_belongs_to_the_layer_that_does_most_of_its_work():
    def step(w, gradient):
        with jax.named_scope("layer"):
            wide = gradient.astype("float32")
        with jax.named_scope("optimiser"):
            return w - wide * jax.lax.rsqrt(wide * wide + 1), wide

    [launch] = jax_aclnn.explain(step, array((64,), "float32"), array((64,), "bfloat16")).launches
    assert launch.scope.endswith("optimiser")


def test_what_the_real_compiler_refuses_is_refused():
    def function(x):
        return jax.ffi.ffi_call("nobody_registered_this", x)(x)

    for run in (jax_aclnn.explain, lambda function, x: jax.jit(function)(x)):
        with pytest.raises(Exception, match="nobody_registered_this"):
            run(function, array((4,)))


def test_the_xla_backend_explains_the_formula():
    with jax_aclnn.backend("xla"):
        launches = jax_aclnn.explain(jax_aclnn.silu, 1.0).launches
    kernels = {launch.kernel for launch in launches if not launch.ir}
    assert launches and kernels <= {kernel.name for kernel in catalogue.COMPILER_KERNELS}


def test_the_manuals_examples_print_what_it_shows(capsys):
    test_docs.test_page("docs/npu.md", capsys)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: x % 3, {"aclnnCast", "aclnnFmodTensor"}),
        (lambda x: (x > 0)[::-1], {"aclnnFlip"}),
        (lambda x: jax.lax.pad(x, 0.0, [(0, 0, 1)] * 2), {"aclnnInplaceCopy"}),
        (lambda x: jnp.pad(x, 1) + jax.random.normal(jax.random.key(0), (10, 10)), set()),
    ],
)
def test_launches_on_the_ai_cpu_are_marked(function, kernels):
    report = jax_aclnn.explain(function, jnp.ones((8, 8)))
    slow = [launch for launch in report.launches if launch.on_ai_cpu]
    assert {launch.kernel for launch in slow} == kernels
    assert all(str(launch).endswith("on the AI CPU") for launch in slow)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (jax.lax.erfc, "aclnnErfc"),
        (jax.lax.erf_inv, "aclnnErfinv"),
        (jax.nn.sigmoid, "aclnnSigmoid"),
    ],
)
def test_a_special_function_is_the_vendors_kernel(function, kernel):
    assert [each.kernel for each in jax_aclnn.explain(function, 0.5).launches] == [kernel]


def test_a_scatter_past_the_kernels_offsets_is_refused():
    def add(x, i):
        return x.at[i].add(1)

    assert jax_aclnn.explain(add, jax.ShapeDtypeStruct((2**16 - 1, 2**16), "float32"), 0).launches
    with pytest.raises(NotImplementedError, match="4,294,967,296 elements"):
        jax_aclnn.explain(add, jax.ShapeDtypeStruct((2**16, 2**16), "float32"), 0)


@pytest.mark.parametrize(("rows", "shape"), [(250_000, (250_000, 2, 2)), (250_001, (1_000_004,))])
def test_a_long_logarithm_with_short_last_axes_is_flattened(rows, shape):
    [launch] = jax_aclnn.explain(jnp.log, jax.ShapeDtypeStruct((rows, 2, 2), "float32")).launches
    assert launch.arguments["self"].shape == shape
