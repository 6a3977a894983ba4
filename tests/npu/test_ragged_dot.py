"""`lax.ragged_dot` and its gradients are grouped products, with the CPU's answers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, on_cpu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.passes.ragged_dots import MOST_GROUPS

M, K, N, G = 16, 6, 8, 4


def with_gradients(product):
    def function(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return y, *pull_back(array(y.shape, y.dtype, 2))

    return function


BOTH = with_gradients(lax.ragged_dot)


def inputs(sizes=(3, 0, 8, 5), dtype="float32", batch=()):
    return array((*batch, M, K), dtype), array((*batch, G, K, N), dtype, 1), np.int32(sizes)


def assert_grouped(function, *args, count=3):
    report = jax_aclnn.explain(function, *args)
    assert report.missed == report.synchronisations == []
    assert [each.kernel for each in report.launches if each.flops] == [
        "aclnnGroupedMatmulV4"
    ] * count
    assert not any(each.on_ai_cpu for each in report.launches)
    return report


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_full_empty_short_and_long_groups(dtype):
    for sizes in [(3, 0, 8, 5), (0, 0, 0, 0), (1, 2, 0, 3), (0, 0, 0, 16), (9, 9, 9, 9)]:
        check(BOTH, *inputs(sizes, dtype))
    assert list(assert_grouped(BOTH, *inputs(dtype=dtype)).flops) == [dtype]


def test_rows_outside_all_groups_may_hold_anything():
    x, w, sizes = inputs((1, 2, 0, 3))
    x[6:] = np.nan
    check(BOTH, x, w, sizes)


@pytest.mark.parametrize("sizes", [(5, -3, 8, 2), (2**31 - 1, 2**31 - 1, 7, 1), (-9, 4, 4, 4)])
def test_sizes_that_make_no_sense_stay_inside_the_arrays(sizes):
    assert all(np.isfinite(x).all() for x in jax.jit(BOTH)(*inputs(sizes)))


def test_vmap():
    args = inputs([(3, 0, 8, 2), (0, 1, 1, 1), (4, 4, 4, 4)], batch=(3,))
    function = with_gradients(jax.vmap(lax.ragged_dot))
    check(function, *args)
    assert_grouped(function, *args)


@pytest.mark.parametrize(
    ("product", "dtype"),
    [
        (functools.partial(lax.ragged_dot, preferred_element_type="float32"), "float32"),
        (lambda x, w, sizes: lax.ragged_dot(x, w.astype("float32"), sizes), "float32"),
        (
            lambda *a: lax.ragged_dot(*a, preferred_element_type="float32").astype("bfloat16"),
            "bfloat16",
        ),
    ],
)
def test_a_float32_result_keeps_its_digits(product, dtype):
    check(product, *inputs(dtype="bfloat16"))
    assert list(assert_grouped(product, *inputs(dtype="bfloat16"), count=1).flops) == [dtype]


def test_rows_that_are_reshaped_from_other_rows():
    function = with_gradients(lambda x, w, sizes: lax.ragged_dot(x.reshape(K, M).T, w, sizes))
    check(function, *inputs())
    assert_grouped(function, *inputs())


def test_strided_operands_constant_sizes_and_a_scan():
    def product(x, w, sizes):
        def layer(x, w):
            return lax.ragged_dot(x[:, ::-1], w[..., :K].mT, np.int32([3, 0, 8, 4])), None

        return lax.scan(jax.checkpoint(layer), x, jnp.stack([w, w * w]))[0]

    check(with_gradients(product), *inputs())
    assert_grouped(with_gradients(product), *inputs())


@pytest.mark.parametrize(
    ("of_x", "of_w"),
    [(["i"], []), (["i"], [None, "i"]), ([], [None, None, "i"]), ([], ["i"]), (["i"], ["i"])],
    ids=["rows", "fully sharded", "columns", "experts", "rows and experts"],
)
def test_sharded(of_x, of_w):
    mesh, args = jax.sharding.Mesh(jax.devices()[:2], ("i",)), inputs((3, 2, 6, 4))
    placed = jax.device_put(
        args, tuple(jax.NamedSharding(mesh, jax.P(*s)) for s in (of_x, of_w, []))
    )
    for actual, expected in zip(jax.jit(BOTH)(*placed), on_cpu(BOTH, *args), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
    assert_grouped(BOTH, *placed)


@pytest.mark.parametrize("of_x", [["i"], [None, "i"]])
@pytest.mark.parametrize("of_result", [[], ["i"], [None, "i"]])
def test_sharded_otherwise_than_its_result(of_x, of_result):
    def placed(*spec):
        return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.P(*spec))

    args, specs = inputs((3, 2, 6, 4)), (placed(*of_x), placed(None, None, "i"), placed())
    function = jax.jit(BOTH, out_shardings=(placed(*of_result), *specs[:2]))
    actual = function(*jax.device_put(args, specs))
    assert_same(jax.device_get(actual), on_cpu(BOTH, *args))
    assert_grouped(function, *jax.device_put(args, specs))


def test_the_cost_of_128_experts():
    shapes = (32768, 2048), (128, 2048, 768), (32768, 768)
    x, w, y = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)

    def function(x, w, sizes, cotangent):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, pull_back(cotangent)

    report = assert_grouped(function, x, w, jax.ShapeDtypeStruct((128,), jnp.int32), y)
    assert report.flops == {"bfloat16": 3 * 2 * x.size * 768}
    assert report.device_bytes < 1.5 * 3 * 2 * (x.size + w.size + y.size)


@pytest.mark.parametrize(
    ("groups", "columns", "dtype", "reason"),
    [
        (MOST_GROUPS, 2, "float32", None),
        (MOST_GROUPS + 1, 2, "float32", "1,024 groups"),
        (1, 2, "float32", None),
        (3, 1, "float32", "vectors"),
        (3, 2, "int8", "only floats"),
    ],
)
def test_what_stays_dense_says_why(groups, columns, dtype, reason):
    args = array((8, 2), dtype), array((groups, 2, columns), dtype), np.ones(groups, np.int32)
    check(lax.ragged_dot, *args)
    reasons = [each.reason for each in jax_aclnn.explain(lax.ragged_dot, *args).missed]
    assert [reason in each for each in reasons] == ([True] if reason else [])


def test_a_product_with_windows_that_overlap_is_no_ragged_dot():
    def function(x, w, starts):
        rows = lax.broadcasted_iota("int32", (G, M, K), 1)
        starts = jnp.broadcast_to(starts[:, None, None], rows.shape)
        return jnp.einsum("gmk,gkn->mn", jnp.where((starts <= rows) & (rows < starts + 7), x, 0), w)

    check(function, *inputs())
