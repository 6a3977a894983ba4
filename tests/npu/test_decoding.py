"""One query against a cache reads the cache once, and gives the CPU's answers."""

import attention_spellings as spellings
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_attention import assert_fused, name_of, with_gradients

import jax_aclnn
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach
from jax_aclnn._npu.passes.attention.decoding import KEY_BLOCK

DECODING, FLASH = "aclnnFusedInferAttentionScoreV2", "aclnnFlashAttentionScoreV2"
BATCH, LENGTH = 3, 10


def inputs(dtype="bfloat16", heads=4, key_heads=2, size=32, queries=1, length=LENGTH):
    random = np.random.default_rng(0)
    shapes = (queries, heads, size), *[(length, key_heads, size)] * 2
    return [random.normal(size=(BATCH, *shape)).astype(jnp.dtype(dtype)) for shape in shapes]


# The second example sees no key.
FILLED = np.arange(LENGTH) < np.array([4, 0, LENGTH])[:, None, None, None]


def kernel_of(function, *args):
    [launch] = assert_fused(function, *args, launches=1)
    return launch.kernel


@pytest.mark.parametrize("attend", spellings.SPELLINGS, ids=name_of)
@pytest.mark.long
def test_each_spelling_with_an_example_that_sees_no_key(attend):
    assert kernel_of(attend, *inputs(), FILLED) == DECODING


@pytest.mark.parametrize(
    "changes, mask, kernel",
    [
        ({"dtype": "float16"}, None, DECODING),
        ({"heads": 2}, FILLED, DECODING),
        ({"heads": 64, "key_heads": 1, "size": 16}, FILLED, DECODING),
        ({"heads": 65, "key_heads": 1, "size": 16}, FILLED, FLASH),
        ({"size": 512}, FILLED, DECODING),
        ({"size": 528}, FILLED, FLASH),
        ({"size": 24}, FILLED, FLASH),
        ({"dtype": "float32"}, FILLED, FLASH),
        ({"queries": 2}, FILLED, DECODING),
        ({"queries": 2}, np.tri(2, LENGTH, 3, bool)[None, None], FLASH),
        ({}, np.tri(4, LENGTH, 3, bool)[None, :, None], FLASH),
    ],
)
def test_both_sides_of_each_limit(changes, mask, kernel):
    assert kernel_of(spellings.jax_nn, *inputs(**changes), mask) == kernel


@pytest.mark.parametrize("length", [KEY_BLOCK, KEY_BLOCK + 1])
@pytest.mark.parametrize(
    "attend", [spellings.jax_nn, spellings.masked_softmax, spellings.with_matmul], ids=name_of
)
def test_hidden_keys_count_for_nothing_but_hidden_values_are_multiplied(attend, length):
    """The three give an example that sees no key the mean of the values, zeros and NaN."""
    query, keys, values = inputs(length=length)
    keys[:2, 5, :, 3], keys[:2, 6, :, 0] = np.nan, np.inf
    values += 3
    values[:2, 7, 0, 1], values[:2, 8, 1, 2] = np.nan, np.inf
    mask = np.arange(length) < np.array([4, 0, length])[:, None, None, None]
    assert kernel_of(attend, query, keys, values, mask) == DECODING


@pytest.mark.parametrize(("length", "caches"), [(64 * KEY_BLOCK, 2), (64 * KEY_BLOCK + 1, 3)])
def test_only_whole_blocks_of_keys_spare_a_pass_over_the_values(length, caches):
    query, keys, values = inputs(length=length)
    report = jax_aclnn.explain(spellings.jax_nn, query, keys, values, np.ones(length, bool))
    assert report.device_bytes == pytest.approx(caches * keys.nbytes, 0.05)


def test_the_probe_of_hidden_rows_reaches_the_kernel():
    with jax_aclnn.trace() as calls:
        assert find_breach(ASSUMPTIONS["hidden rows are even"], jax.devices()[0]) is None
    assert [call.kernel for call in calls].count(DECODING) == 2


def test_a_gradient_takes_the_training_kernels():
    query, key, value = inputs()
    launches = assert_fused(with_gradients(spellings.jax_nn), query, query, key, value, FILLED)
    assert launches[0].kernel == FLASH


@pytest.mark.parametrize(
    "scale_shape, size, dtype",
    [
        ((BATCH, LENGTH, 2, 1), 32, "int8"),
        ((1, 1, 2, 1), 32, "int8"),
        ((BATCH, LENGTH, 2, 1), 16, "bfloat16"),
        ((1, 1, 2, 32), 32, "bfloat16"),
    ],
)
def test_an_int8_cache_reaches_the_kernel_if_a_head_has_one_scale(scale_shape, size, dtype):
    def attend(query, keys, values, key_scale, value_scale, mask):
        keys, values = keys.astype(query.dtype), values.astype(query.dtype)
        return spellings.jax_nn(query, keys * key_scale, value_scale * values, mask)

    random, (query, *caches) = np.random.default_rng(1), inputs(size=size)
    caches = [random.integers(-128, 128, x.shape).astype(np.int8) for x in caches]
    scales = random.uniform(0.002, 0.02, (2, *scale_shape)).astype(query.dtype)
    [launch] = assert_fused(attend, query, *caches, *scales, FILLED, launches=1)
    assert (launch.kernel, launch.arguments["key"][0].dtype) == (DECODING, dtype)


@pytest.mark.parametrize("attend", spellings.SPELLINGS, ids=name_of)
@pytest.mark.parametrize("length_axis", [1, 2], ids=["length first", "heads first"])
def test_a_token_moves_little_more_than_the_cache(attend, length_axis):
    def step(caches, new, query, position):
        new = new.swapaxes(1, length_axis)
        caches = [
            jax.lax.dynamic_update_slice_in_dim(x, new, position, length_axis) for x in caches
        ]
        mask = (jnp.arange(4096) <= position)[None, None, None]
        return caches, attend(query, *(x.swapaxes(1, length_axis) for x in caches), mask)

    def array(*shape):
        return jax.ShapeDtypeStruct((32, *shape, 128), jnp.bfloat16)

    cache = array(4096, 8) if length_axis == 1 else array(8, 4096)
    arguments = [cache, cache], array(1, 8), array(1, 32), np.int32(0)
    report = jax_aclnn.explain(jax.jit(step, donate_argnums=0), *arguments)
    assert report.device_bytes < 1.05 * 2 * 2 * cache.size
