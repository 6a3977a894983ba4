"""Attention against JAX's own: masks, windows, biases, long inputs, limits and refusals."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from jax.sharding import AxisType, PartitionSpec as P
from table import REFERENCES, assert_close, long, value_and_gradients
from test_transformer import compare, inputs, kernels, normal

import jax_aclnn as ja
from jax_aclnn._families import attention_arguments
from jax_aclnn._families.attention_arguments import LIMITS
from jax_aclnn._numerics.attention import MOST_SCORES, WINDOWED_BLOCK


def jaxs_attention(*args, mask=np.True_, **options):
    """JAX 0.8 ignores a window unless there is a mask too."""
    return jax.nn.dot_product_attention(*args, mask=mask, **options)


BOTH = ja.dot_product_attention, jaxs_attention


@pytest.fixture(params=["own mask", "triangle"])
def either_mask(request, monkeypatch):
    """Only long inputs get the kernels' fixed triangle."""
    if request.param == "triangle":
        monkeypatch.setattr(attention_arguments, "_LONGEST_WITH_OWN_MASK", 0)
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)


def compare_with_jax(*args, **options):
    compare(*(functools.partial(f, **options) for f in BOTH), *args)


@pytest.mark.parametrize(
    ("mask_shape", "is_causal"),
    [(None, True), ((5, 7), False), ((2, 1, 1, 7), True), ((4, 5, 1), False), ((2, 4, 5, 7), True)],
)
def test_attention_is_jaxs_even_for_a_query_that_sees_nothing(mask_shape, is_causal, backend):
    options = {"mask": mask_shape and normal(*mask_shape) > 0.5, "is_causal": is_causal}
    compare_with_jax(*inputs(), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "window", "is_causal"),
    [
        (6, 6, 1, False),
        (5, 7, (2, 3), True),
        (7, 5, (2, 0), False),
        (7, 5, (1, 0), False),  # The last query sees nothing.
        (5, 7, (3, -1), False),  # So does the first.
        long(5, 7, (-2, 3), False),
        long(5, 7, (-2, 1), False),
        long(3, 7, (0, 2), False),
        (3, 7, (0, 1), False),  # The kernels refuse this one as a band from the end.
        long(5, 7, (99, 2), False),
    ],
)
def test_a_window(queries, keys, window, is_causal, backend):
    arrays = inputs((2,), queries, keys)
    compare_with_jax(*arrays, local_window_size=window, is_causal=is_causal)


@pytest.mark.parametrize("window", [None, (2, 0)])
@pytest.mark.parametrize("length", [1024, 1025])
def test_on_both_sides_of_the_length_that_takes_the_triangle(length, window, on_emulator):
    with ja.trace() as launches:
        compare_with_jax(
            *inputs((), length, length, 1, 1, 4), is_causal=True, local_window_size=window
        )
    assert ("2048" in str(launches)) == (length == 1025)


@pytest.mark.long
@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (2, 5), (3, 3), (4, 2), (4, 1)])
def test_every_window_on_the_kernels(queries, keys, on_emulator, either_mask):
    arrays = inputs((), queries, keys, 1, 1, 4)
    for window in itertools.product([-2, -1, 0, 1, 3, 2**40], repeat=2):
        ours = functools.partial(ja.dot_product_attention, local_window_size=window)
        limited = np.minimum(window, 9)
        reference = functools.partial(
            REFERENCES["dot_product_attention"], local_window_size=limited
        )
        actual = jax.jit(value_and_gradients, static_argnums=0)(ours, arrays)
        expected = reference(*arrays), table.numerical_gradients(reference, arrays)
        assert_close(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("options", "mode", "inner_precise"),
    [
        ({}, 0, 0),
        ({"is_causal": True}, 2, 0),
        ({"local_window_size": (5, 0), "bias": np.float32(1)}, 4, 0),
        ({"local_window_size": (5, -1)}, 0, 2),
        ({"mask": np.True_}, 0, 2),
    ],
)
def test_only_where_a_row_can_be_empty_does_the_kernel_pay_for_it(options, mode, inner_precise):
    x = jax.ShapeDtypeStruct((1, 1025, 2, 16), jnp.float32)
    report = ja.explain(lambda x: ja.dot_product_attention(x, x, x, **options), x)
    [given] = (launch.arguments for launch in report.launches if "Attention" in launch.kernel)
    assert (given["sparseMode"], given["innerPrecise"]) == (mode, inner_precise)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 4, 5, 7), {"mask": normal(2, 1, 5, 7) > 0.5, "local_window_size": 2}),
        ((4, 1, 7), {"is_causal": True, "scale": 0.0}),
        ((5, 7), {}),
        long((2, 1, 1, 7), {}),
        long((2, 4, 5, 1), {}),
        long((), {}),
    ],
)
def test_a_bias_and_its_gradient(shape, options, backend):
    compare_with_jax(*inputs(), normal(*shape, seed=9), **options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, long(np.float16)])
def test_a_float32_bias_beside_half_precision_is_not_rounded(dtype, backend):
    arrays, bias = [x.astype(dtype) for x in inputs()], 1000 + normal(4, 5, 7)
    result, gradients = value_and_gradients(ja.dot_product_attention, (*arrays, bias))
    assert [x.dtype for x in (result, *gradients)] == [dtype] * 4 + [np.float32]
    expected = value_and_gradients(jax.nn.dot_product_attention, (*map(np.float32, arrays), bias))
    assert_close((result, gradients), expected, 2**-7, 2e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, long(jnp.bfloat16)])
def test_an_additive_mask(dtype, backend):
    arrays, is_seen = [x.astype(dtype) for x in inputs()], np.arange(7) > 1
    run = jax.jit(value_and_gradients, static_argnums=0)
    causal = functools.partial(ja.dot_product_attention, is_causal=True)
    expected = REFERENCES["dot_product_attention"](*map(np.float64, arrays), 0, is_seen, True)
    for hidden in -np.inf, jnp.finfo(dtype).min:
        result, gradients = run(causal, (*arrays, np.where(is_seen, 0, hidden).astype(dtype)))
        assert_close(result[:, 2:], expected[:, 2:], 0, 4 * table.TOLERANCES[result.dtype.name])
        # These are padding. The first query still sees no later key.
        assert_close(result[:, 0], arrays[2][:, 0].repeat(2, 1))
        assert all(np.isfinite(x).all() for x in (result, *gradients))


@pytest.mark.parametrize("in_axes", [(0, 0, 0, None), (None, None, None, 0), long((0, None, 0, 0))])
def test_per_example_gradients_of_a_bias(in_axes, backend):
    arrays = [*inputs((3, 2)), normal(3, 4, 5, 7)]
    arrays = [x if axis == 0 else x[0] for x, axis in zip(arrays, in_axes, strict=True)]

    def mapped(attend):
        attend = functools.partial(attend, local_window_size=(2, 1))
        return jax.jit(jax.vmap(lambda *args: value_and_gradients(attend, args), in_axes))(*arrays)

    assert_close(*map(mapped, BOTH), 2e-5, 2e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, long(AxisType.Explicit)], ids=str)
@pytest.mark.parametrize("examples", [1, 4])
def test_a_sharded_batch_with_a_bias_gathers_nothing(examples, kind, backend):
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    arrays = *inputs((4,)), normal(examples, 4, 5, 7)
    ours, theirs = (functools.partial(f, local_window_size=(2, 1)) for f in BOTH)
    expected = jax.jit(value_and_gradients, static_argnums=0)(theirs, arrays)
    with jax.set_mesh(mesh):
        sharded = [jax.device_put(x, P("batch") if len(x) == 4 else P()) for x in arrays]
        run = jax.jit(lambda *args: value_and_gradients(ours, args)).lower(*sharded).compile()
        assert_close(run(*sharded), expected, 2e-5, 2e-5)
    assert "all-gather" not in run.as_text()


@pytest.mark.parametrize("lengths", ["n, n", "n, m"])
def test_a_window_and_a_bias_of_symbolic_lengths(lengths, backend):
    queries, keys = jax.export.symbolic_shape(lengths)
    shapes = (2, queries, 4, 3), (2, keys, 2, 3), (2, keys, 2, 3), (4, queries, keys)
    attend = functools.partial(ja.dot_product_attention, local_window_size=(1, 2))
    export = jax.export.export(jax.jit(attend), disabled_checks=ja.export_safety_checks())
    exported = export(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    count = 7 if lengths == "n, n" else 4
    arrays = *inputs((2,), 7, count), normal(4, 7, count)
    expected = REFERENCES["dot_product_attention"](*arrays, local_window_size=(1, 2))
    assert_close(exported.call(*arrays), expected, 2e-5, 2e-5)


@pytest.mark.parametrize("size", [1, 4, 33, 767])
def test_the_kernels_get_only_float32_heads_that_torch_npu_trusts(size, on_emulator):
    arrays = inputs((1,), 2, 3, size=size)
    compare_with_jax(*arrays)
    assert kernels() == ["FlashAttentionScoreV2", "FlashAttentionScoreGradV2"]


@pytest.mark.parametrize("queries", [1024, 1025])
def test_long_attention_goes_block_by_block(queries):
    assert MOST_SCORES == 1024**2
    options = {"mask": normal(queries, 1024) < 1, "is_causal": True}
    compare_with_jax(*inputs((), queries, 1024, 2, 1), **options)


@pytest.mark.parametrize(
    ("window", "size", "bias_shape"),
    [
        ((40, 9), 1, (1100, 1100)),
        long((-3, 50), 1, (1, 1200)),
        long((1100 - WINDOWED_BLOCK - 1, 0), 1, (1, 1100)),
        long((1100 - WINDOWED_BLOCK, 0), 1, (1100, 1100)),
        long((40, -1), 1, (1100, 1100)),
        long((40, 9), 32, (1100, 1200)),  # These go band by band.
        long((150, 0), 32, (1100, 1000)),
    ],
)
def test_a_long_window_reads_only_the_keys_near_it(window, size, bias_shape):
    arrays = inputs((), 1100, bias_shape[1], 1, 1, size)
    compare_with_jax(*arrays, normal(*bias_shape), local_window_size=window)


def test_a_window_takes_work_linear_in_the_length():
    def flops(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 16), jnp.float32)
        with ja.backend("xla"):
            report = ja.explain(lambda x: ja.dot_product_attention(x, x, x, local_window_size=9), x)
        return sum(sum(launch.flops.values()) * launch.repeats for launch in report.launches)

    assert flops(8192) == 2 * flops(4096) > 0


def test_causal_attention_needs_memory_linear_in_the_length():
    gradient = jax.jit(jax.grad(lambda x: ja.dot_product_attention(x, x, x, is_causal=True).sum()))
    x = jax.ShapeDtypeStruct((1, 16384, 1, 16), jnp.float32)
    assert ja.explain(gradient, x).peak_bytes < 16384**2 / 8
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < 16384**2 / 4


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("limit", ["heads", "size"])
def test_attention_past_the_kernels_limits_uses_the_formula(limit, excess, on_emulator):
    most = LIMITS[1 if limit == "heads" else 2]
    arrays = inputs((1,), 2, 2, **{"key_heads": 1, limit: most + excess})
    # Their products add up exactly, so the order of a sum of 769 terms makes no difference.
    arrays = [np.round(x * 8) / 8 for x in arrays]
    assert_close(ja.dot_product_attention(*arrays), REFERENCES["dot_product_attention"](*arrays))
    assert kernels() == ["FlashAttentionScoreV2"] * (1 - excess)


X = normal(2, 3, 4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ja.dot_product_attention(X, X[:, :, :3], X[:, :, :3]), "a multiple of the 3"),
        (lambda: ja.dot_product_attention(X, X, X[:, :2]), "must have one shape"),
        (lambda: ja.dot_product_attention(X, X, X, mask=np.ones((3, 3))), "mask != 0"),
        (lambda: ja.dot_product_attention(X, X, X, mask=X > 0), r"broadcast to \(2, 4, 3, 3\)"),
        (lambda: ja.dot_product_attention(X, X, X, X), r"bias has shape .* to \(2, 4, 3, 3\)"),
        (lambda: ja.dot_product_attention(X, X, X, np.ones((3, 3), bool)), "bias has dtype bool"),
        (lambda: ja.dot_product_attention(X, X, X, local_window_size=1.5), "must be an integer"),
        (lambda: ja.dot_product_attention(X, X, X, local_window_size=[1]), r"\(left, right\)"),
        (lambda: jax.jit(ja.dot_product_attention)(X, X, X, local_window_size=1), "is traced"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ja.AclnnError, match=message):
        call()
