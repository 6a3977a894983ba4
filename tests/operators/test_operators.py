"""Every operator against float64 NumPy, over dtypes, options, shapes, chips and backends."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays
from table import SAMPLES, TOLERANCES, assert_close, every_sample, slack

import jax_aclnn
from jax_aclnn._core.registry import FUNCTIONS
from jax_aclnn._core.samples import EDGES, Draw
from jax_aclnn.testing import emulator

CHIPS = ("Ascend910B1", "Ascend950PR_9599")
NOT_ON_950 = "foreach_maximum(other", "foreach_minimum(other", "foreach_pow(exponent"


@functools.cache
def in_every_dtype(name):
    """One program for several dtypes, which four tests share: compiling is what takes time."""
    function = table.function_of(table.BY_NAME[name])
    return jax.jit(lambda calls: [table.value_and_gradients(function, args) for args in calls])


def run(sample, dtypes=TOLERANCES, **draw):
    calls = [sample.arrays(Draw(dtype=jnp.dtype(dtype), **draw)) for dtype in dtypes]
    results = jax.block_until_ready(in_every_dtype(str(sample))(calls))
    return zip(dtypes, calls, results, strict=True)


@functools.cache
def in_float64(sample, dtype):
    """The reference's value and gradients, which both backends are compared with."""
    args, reference = sample.arrays(Draw(dtype=jnp.dtype(dtype))), table.reference_of(sample)
    return reference(*args), table.numerical_gradients(reference, args)


def on_each_chip(sample, backend):
    is_on_950 = backend == "emulator" and not str(sample).startswith(NOT_ON_950)
    for soc in CHIPS if is_on_950 else CHIPS[:1]:
        with emulator.configured(soc=soc):
            yield
            emulator.assert_clean()


def with_overflow(expected, dtype):
    limit = float(jnp.finfo(dtype).max)
    return jax.tree.map(lambda y: np.where(abs(y) > limit, np.copysign(np.inf, y), y), expected)


def test_the_table_covers_every_operator():
    primitives = {name[:-2] for name in vars(jax_aclnn.primitives) if name.endswith("_p")}
    operators = {name.partition("_scalar")[0] for name in primitives}
    assert operators == set(table.REFERENCES) == {sample.operator for sample in SAMPLES}
    assert operators < set(jax_aclnn.__all__)


@pytest.mark.parametrize("dtypes", [["float32", "bfloat16"], table.long(["float16"])], ids="-".join)
@every_sample
class TestEverySample:
    def test_values_and_gradients(self, sample, dtypes, backend):
        for dtype, _, (result, gradients) in run(sample, dtypes):
            assert {y.dtype.name for y in jax.tree.leaves((result, gradients))} == {dtype}
            tolerance, more = TOLERANCES[dtype], slack(sample, backend, dtype)
            value, expected = in_float64(sample, dtype)
            assert_close(result, value, tolerance, 1e-6 + more)
            pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(expected), strict=True)
            for actual, slope in pairs:
                smooth = ~np.isnan(slope)
                assert smooth.mean() > 0.6
                assert_close(np.asarray(actual)[smooth], slope[smooth], tolerance, 2e-6 + more)

    def test_values_at_the_edges(self, sample, dtypes, backend):
        for _ in on_each_chip(sample, backend):
            for dtype, args, (result, _) in run(sample, dtypes, edges=EDGES):
                expected = with_overflow(table.reference_of(sample)(*args), dtype)
                assert_close(
                    result, expected, TOLERANCES[dtype], 1e-6 + slack(sample, backend, dtype)
                )

    def test_backends_agree_on_gradients_at_the_edges(self, sample, dtypes, on_emulator):
        with jax_aclnn.backend("xla"):
            expected = [gradients for *_, (_, gradients) in run(sample, dtypes, edges=EDGES)]
        for _ in on_each_chip(sample, "emulator"):
            for (dtype, _, (_, actual)), wanted in zip(
                run(sample, dtypes, edges=EDGES), expected, strict=True
            ):
                more = slack(sample, "emulator", dtype)
                assert_close(actual, wanted, 2 * TOLERANCES[dtype], 1e-6 + more)

    def test_launches_its_kernels(self, sample, dtypes, on_emulator):
        list(run(sample, dtypes))
        launched = {launch.kernel for launch in emulator.launches()}
        name = sample.operator
        [operator] = (each for each in FUNCTIONS[name] if sample in each.samples)
        declared = {kernel.name for kernel in operator.forward_kernels + operator.backward_kernels}
        if name == "foreach_norm":
            declared = {
                "aclnnForeachNorm" if sample.options.get("ord", 2) < 3 else "aclnnForeachAbs"
            }
        assert launched == declared


@table.of_any_shape
def test_scalar_empty_and_rank_eight_shapes(sample, backend):
    function, reference = table.function_of(sample), table.reference_of(sample)
    largest = (2, 1, 2, 1, 1, 3, 1, 2)[: 7 if sample.operator == "cross_entropy" else 8]
    calls = [sample.arrays(Draw(shape)) for shape in [(), (0,), (0, 3), (3, 0), largest]]
    if sample.operator == "nll_loss2d":
        calls = calls[-1:] + [sample.arrays(Draw(s)) for s in [(0, 2, 2), (2, 0, 2), (1, 1, 1)]]
    results = jax.jit(lambda cs: [table.value_and_gradients(function, a) for a in cs])(calls)
    for args, (result, gradients) in zip(calls, results, strict=True):
        assert_close(result, reference(*args))
        if not np.isnan(table.weighted_sum(reference(*args))):
            assert_close(gradients, table.numerical_gradients(reference, args))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    arrays.mutually_broadcastable_shapes(num_shapes=2, min_dims=3, max_dims=3, max_side=3),
    st.sampled_from(["mse_loss", "mse_loss_out", "l1_loss", "smooth_l1_loss", "kl_div"]),
    st.sampled_from(["none", "mean", "sum"]),
    st.sampled_from(["xla", "emulator"]),
)
def test_pairwise_losses_broadcast(shapes, name, reduction, backend_name):
    draw = Draw()
    args = tuple(draw.floats(0.5, 3, shape) for shape in shapes.input_shapes)
    ours, reference = (
        functools.partial(function, reduction=reduction)
        for function in (getattr(jax_aclnn, name), table.REFERENCES[name])
    )
    with jax_aclnn.backend(backend_name):
        result, gradients = jax.jit(lambda *a: table.value_and_gradients(ours, a))(*args)
    assert_close(result, reference(*table.widened(args)))
    assert_close(gradients, table.numerical_gradients(reference, args))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_with_and_without_jit(self):
        for name in table.REPRESENTATIVES:
            sample = table.BY_NAME[name]
            args = sample.arrays(Draw())
            result = self.variant(table.function_of(sample))(*args)
            assert_close(result, table.reference_of(sample)(*args))
