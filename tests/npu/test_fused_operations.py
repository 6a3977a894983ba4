"""The smaller fusions: each saves its launches and keeps the CPU's answers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, assert_same, check, kernels_of, on_cpu, on_npu
from jax import lax

import jax_aclnn
from jax_aclnn._npu.passes import branches, draws


def checked_kernels(function, *shapes, dtype="float32"):
    args = [array(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    check(function, *args, roundings=dtype != "float32")
    return kernels_of(function, *args)


def dense(x, w, b):
    return x @ w + b


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dense_layer_is_one_launch_and_its_gradients_three(dtype):
    shapes = (2, 3, 3), (3, 3), (3,)
    assert checked_kernels(dense, *shapes, dtype=dtype) == ["Addmm"]
    backward = checked_kernels(
        lambda g, *args: jax.vjp(dense, *args)[1](g), shapes[0], *shapes, dtype=dtype
    )
    assert [k for k in sorted(backward) if k != "Cast"] == ["Mm", "Mm", "ReduceSum"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (dense, [(3, 3), (3, 3), (3, 1)]),
        (dense, [(2, 3, 3), (2, 3, 3), (3,)]),
        (dense, [(3, 0), (0, 3), (3,)]),
        (lambda x, w, b: (dense(x, w, b), x @ w), [(3, 3), (3, 3), ()]),
    ],
    ids=["along rows", "batched", "no terms", "scalar"],
)
def test_what_is_no_bias_is_added_apart(function, shapes):
    assert "Addmm" not in checked_kernels(function, *shapes)


def convolve(x, w, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), [(1, 1)] * 2, dimension_numbers=layout, **options)


@pytest.mark.parametrize(
    ("options", "channels", "is_fused"),
    [({}, 4, True), ({"feature_group_count": 2}, 2, True), ({"lhs_dilation": (2, 2)}, 4, False)],
)
def test_a_convolution_takes_its_bias(options, channels, is_fused):
    shapes = (2, 4, 4, 4), (3, 3, channels, 4), (4,)
    found = checked_kernels(lambda x, w, b: convolve(x, w, **options) + b, *shapes)
    assert ("Add" not in found) == is_fused


def test_channels_stay_first_between_convolutions():
    def function(x, w, scale):
        y = jax.nn.relu(convolve(x, w) * scale)
        return convolve(jnp.concatenate([y, y - y.max((0, 1, 2))], -1), jnp.tile(w, (1, 1, 2, 1)))

    shapes = (2, 5, 6, 3), (3, 3, 3, 3), (3,)
    checked_kernels(function, *shapes)
    launches = jax_aclnn.explain(function, *map(array, shapes)).launches
    images = {
        x.shape
        for each in launches
        for x in each.arguments.values()
        if 5 in getattr(x, "shape", ())
    }
    assert images == {(2, 3, 5, 6), (2, 6, 5, 6), (2, 5, 6, 3)}  # the last is the result


def test_padding_is_one_kernel():
    def function(x):
        return jnp.pad(x, ((1, 0), (2, 1)), constant_values=7)

    assert checked_kernels(function, (2, 3)) == ["ConstantPadNd"]


IDS = np.int32([[0, 4, 4, -1], [5, -6, 2, 99]])


def test_an_embeddings_gradient_is_one_kernel_and_drops_bad_ids():
    function = jax.grad(lambda table, ids, g: (jnp.take(table, ids, 0, fill_value=0) * g).sum())
    args = array((5, 3)), IDS, array((2, 4, 3))
    check(function, *args)
    assert {"EmbeddingDenseBackward"} == {"EmbeddingDenseBackward", "IndexAdd"} & set(
        kernels_of(function, *args)
    )


@pytest.mark.parametrize(
    ("rows", "is_also_returned", "dtype"),
    [(9, False, "float32"), (8, False, "bfloat16"), (9, True, "bfloat16")],
)
def test_a_gradient_that_is_widened_is_summed_in_float32(rows, is_also_returned, dtype):
    def function(ids, g):
        table = jnp.zeros((rows, 3), "bfloat16").at[ids].add(g)
        return table.astype("float32"), table if is_also_returned else None

    args = IDS, array((2, 4, 3), "bfloat16")
    check(function, *args)
    launches = jax_aclnn.explain(function, *args).launches
    [table] = (each.arguments["out"] for each in launches if "Embedding" in each.kernel)
    assert table.dtype == dtype


def test_a_tied_embedding_adds_into_its_other_gradient():
    def loss(table, ids):
        embed = nn.Embed(5, 3).bind({"params": {"embedding": table}})
        return embed.attend(jnp.nan_to_num(embed(ids))).sum()

    check(jax.value_and_grad(loss), array((5, 3)), IDS)
    assert kernels_of(jax.grad(loss), array((5, 3)), IDS)[-1] == "IndexAdd"


KEY = np.uint32([7, 2**32 - 5])


def test_a_draw_takes_81_launches_and_none_on_the_ai_cpu():
    function = lambda key: jax.random.bits(key, (30, 7))  # noqa: E731
    check(function, KEY)
    launches = jax_aclnn.explain(function, KEY).launches
    assert len(launches) <= 81 and not any(each.on_ai_cpu for each in launches)


@pytest.mark.usefixtures("aclnn_only")
@pytest.mark.parametrize(("size", "rounds"), [(draws.MOST_NUMBERS, 2), (draws.MOST_NUMBERS + 1, 4)])
def test_small_draws_run_together(size, rounds):
    def function(key):
        return [jax.random.bits(jax.random.fold_in(key, i), (size,)) for i in range(3)]

    assert_same(on_npu(function, KEY), on_cpu(function, KEY))
    assert kernels_of(function, KEY).count("Mul") == 20 * rounds


def switch(count, index, x, slow=False):
    cases = [lambda x, i=i: (jnp.sqrt(x - i), (x @ x if slow else x).sum()) for i in range(count)]
    return lax.switch(index, cases, x)


@pytest.mark.parametrize(
    ("count", "slow", "waits"),
    [
        (2, False, 0),
        (branches.MOST_BRANCHES, False, 0),
        (branches.MOST_BRANCHES + 1, False, 1),
        (2, True, 1),
    ],
)
def test_cheap_branches_need_no_wait(count, slow, waits):
    function, x = jax.jit(lambda i, x: switch(count, i, x, slow)), array((3, 3))
    assert len(jax_aclnn.explain(function, 0, x).synchronisations) == waits
    for index in (-1, 0, 1, count - 1, count):
        assert_same(on_npu(function, index, x), on_cpu(function, index, x), 1)


def test_a_branch_that_the_host_decides_stays_a_branch():
    def function(x):
        return lax.fori_loop(0, 4, lambda i, x: lax.cond(i == 2, jnp.sin, lambda x: x, x), x)

    check(function, array((3,)), roundings=2)
    with jax_aclnn.trace() as calls:
        on_npu(function, array((3,)))
    assert [call.kernel for call in calls].count("aclnnSin") == 1
