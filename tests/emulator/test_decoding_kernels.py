"""The emulator's attention of one position to a cache: values, refusals and traps."""

import numpy as np
import pytest
from calling import (
    A2,
    ASCEND_950,
    FAULT,
    INVALID,
    TILING,
    UNSUPPORTED,
    Out,
    copied_unseen,
    f16,
    fails_with,
    gapped,
    integers,
    normal,
    run,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from jax_aclnn.testing import emulator

KERNEL = "FusedInferAttentionScoreV2"
# [B, N, S, D]
Q, K, V = (
    normal(2, n, s, 8, dtype="float16", seed=i) for i, (n, s) in enumerate([(6, 1), (3, 5), (3, 5)])
)
K8, V8 = integers(*K.shape, seed=1), integers(*V.shape, seed=2)


def laid_out(x, layout):
    x = x if layout == "BNSD" else x.swapaxes(1, 2)
    return x.reshape(*x.shape[:2], -1) if layout == "BSH" else x


def attend(q=Q, k=K, v=V, layout="BNSD", view=np.asarray, soc=A2, **given):
    """Other arguments go by their names, and are otherwise NULL or 0."""
    given = dict(numHeads=q.shape[1], numKeyValueHeads=k.shape[1], scaleValue=0.5) | given
    q, k, v = (laid_out(x, layout) for x in (q, k, v))
    given |= dict(query=q, key=[view(k)], value=[view(v)], inputLayout=layout)
    given |= dict(attentionOut=Out(q.shape, q.dtype))
    if "lengths" in given:
        given["actualSeqLengthsKv"] = given.pop("lengths")
    values = [
        given.pop(name.removesuffix("Optional"), None if "*" in c_type else 0)
        for c_type, name in emulator.kernels()[f"aclnn{KERNEL}"]
    ]
    assert not given
    return run(KERNEL, *values, soc=soc)


def scores(q, k):
    return q.astype(float) @ k.astype(float).repeat(2, 1).swapaxes(2, 3) / 2


def reference(q=Q, k=K, v=V, hidden=False, bias=0):
    weights = special.softmax(np.where(hidden, -np.inf, scores(q, k) + bias), -1)
    return weights @ v.astype(float).repeat(2, 1)


def assert_close(result, expected, error=2e-3):
    assert_allclose(result.astype(float), expected, atol=error * abs(expected).max())


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
@pytest.mark.parametrize("dtype, error", [("float16", 2e-3), ("bfloat16", 1e-2)])
def test_grouped_heads_with_a_mask_and_a_bias_after_scaling(layout, dtype, error):
    q, k, v, bias = (x.astype(dtype) for x in (Q, K, V, normal(1, 6, 1, 7)))
    mask = np.arange(6) % 3 == np.arange(2)[:, None, None, None]
    result = attend(q, k, v, layout, attenMask=mask, pseShift=bias)
    expected = reference(q, k, v, mask[..., :5], bias[..., :5].astype(float))
    assert_close(result, laid_out(expected, layout), error)


def test_no_count_of_key_heads_means_that_of_the_query():
    assert_array_equal(attend(k=K.repeat(2, 1), v=V.repeat(2, 1), numKeyValueHeads=0), attend())


def test_the_logarithm_of_each_sum():
    _, log_sums = attend(softmaxLseFlag=True, softmaxLse=Out((2, 6, 1, 1)))
    assert_allclose(log_sums, special.logsumexp(scores(Q, K), -1, keepdims=True), 1e-5)


def test_a_length_hides_nan_in_a_value_and_a_mask_does_not():
    hidden = np.arange(5) >= np.array([4, 2])[:, None, None, None]
    k, v = (np.where(hidden.swapaxes(2, 3), np.float16("nan"), x) for x in (K, V))
    expected = reference(hidden=hidden)
    assert_close(attend(k=k, v=v, lengths=[4, 2]), expected)
    assert_close(attend(k=k, attenMask=hidden), expected)
    assert np.isnan(attend(v=v, attenMask=hidden)).all()


def test_an_example_with_no_key():
    assert not attend(lengths=[0]).any() and not attend(k=K[:, :, :0], v=V[:, :, :0]).any()
    leaked = V.astype(float).sum(2, keepdims=True).repeat(2, 1) / 64
    assert_close(attend(attenMask=np.ones((2, 5), bool)), leaked)


def test_a_mask_with_heads_is_misread():
    mask = normal(2, 6, 1, 5) > 0.5
    assert_array_equal(attend(attenMask=mask), attend(attenMask=mask[0, :2]))


def test_a_masked_key_outweighs_one_with_a_huge_negative_bias():
    q, k, v, bias = (x.astype("bfloat16") for x in (Q, K, V, np.full((1, 6, 1, 5), -1e30)))
    mask = np.tile(np.arange(5) == 3, (2, 1))
    assert_close(
        attend(q, k, v, pseShift=bias, attenMask=mask) * 64.0,
        v[:, :, 3:4].repeat(2, 1).astype(float),
    )


def test_a_view_of_the_cache_is_copied():
    expected = attend()
    assert not copied_unseen()
    assert_array_equal(attend(view=gapped), expected)
    assert copied_unseen()


def table(shape, dtype, seed=0):
    return (1 + normal(*shape, seed=seed) / 4).astype(dtype) / 64


@pytest.mark.parametrize(
    "mode, shape, spread",
    [
        (0, (2,), (1, 1, 1, 1)),
        (0, (2, 3, 1, 8), (1, 3, 1, 8)),
        (0, (2, 1, 3, 8), (1, 3, 1, 8)),
        (0, (2, 24), (1, 3, 1, 8)),
        (1, (2, 2, 5), (2, 1, 5, 1)),
    ],
)
def test_an_int8_cache_with_stacked_scales(mode, shape, spread):
    scales = table(shape, "float32" if mode else "float16")
    offsets = integers(*shape, dtype=scales.dtype, limit=9)
    k, v = (np.float64([K8, V8]) + offsets.reshape(2, *spread)) * scales.reshape(2, *spread)
    given = dict(antiquantScale=scales, antiquantOffset=offsets) | (
        dict(antiquantMode=1) if mode else {}
    )
    assert_close(attend(Q, K8, V8, "BSND", **given).swapaxes(1, 2), reference(Q, k, v))


BY_MODE = [
    ((1, 3, 8), (1, 3, 1, 8)),
    ((2, 5), (2, 1, 5, 1)),
    ((3,), (1, 3, 1, 1)),
    ((2, 3, 5), (2, 3, 5, 1)),
]


def separately_scaled(modes):
    arguments, caches = dict(k=K8, v=V8), []
    for name, mode, cache in zip(("key", "value"), modes, (K8, V8), strict=True):
        shape, spread = BY_MODE[mode]
        scale = table(shape, "float32" if mode % 2 else "float16", seed=len(name))
        arguments |= {f"{name}AntiquantScale": scale, f"{name}AntiquantMode": mode}
        caches.append(np.float64(cache) * scale.reshape(spread))
    return arguments, caches


@pytest.mark.parametrize("modes", [(0, 0), (1, 1), (2, 2), (3, 3), (0, 1)])
def test_an_int8_cache_with_separate_scales(modes):
    arguments, caches = separately_scaled(modes)
    assert_close(attend(**arguments), reference(Q, *caches))


def test_beside_an_int8_cache_the_query_keeps_two_or_three_bytes_of_its_largest_element():
    q, k = f16(6e4, 0.5).reshape(1, 1, 1, 2), np.int8([[0, 0], [0, 100]]).reshape(1, 1, 2, 2)
    results = [attend(q, k, k, antiquantScale=f16(1, 1), innerPrecise=n) for n in (0, 1)]
    assert [result.flat[1] for result in results] == [100, 50]


@pytest.mark.parametrize(
    "status, options",
    [
        (INVALID, dict(q=np.float32(Q), k=np.float32(K), v=np.float32(V))),
        (INVALID, dict(v=V8)),
        (INVALID, dict(pseShift=normal(2, 6, 1, 5))),
        (TILING, dict(v=V[..., :4])),
        (TILING, dict(k=K[:1], v=V[:1])),
        (TILING, dict(q=Q[:, :5])),
        (TILING, dict(q=Q.repeat(33, 1))),
        (TILING, dict(q=Q.repeat(65, 3), k=K.repeat(65, 3), v=V.repeat(65, 3))),
        (TILING, dict(layout="SBH")),
        (TILING, dict(innerPrecise=2)),
        (TILING, dict(lengths=[6])),
        (TILING, dict(attenMask=np.zeros((1, 5), bool))),
        (TILING, dict(attenMask=np.zeros((2, 4), bool))),
        (TILING, dict(pseShift=normal(2, 1, 1, 5, dtype="float16"))),
        (TILING, dict(k=K8, v=V8)),
        (TILING, dict(antiquantScale=f16(1, 1))),
        (TILING, dict(k=K8, v=V8, antiquantScale=normal(2))),
        (TILING, dict(k=K8, v=V8, antiquantScale=f16(1))),
        (FAULT, dict(attenMask=np.full((2, 5), 2, np.int8))),
        (561003, dict(soc=ASCEND_950)),
    ],
)
def test_refusals(status, options):
    with fails_with(status):
        attend(**options)


@pytest.mark.parametrize(
    "status, options",
    [
        (UNSUPPORTED, dict(blockTable=np.int32([[0], [1]]))),
        (UNSUPPORTED, dict(q=Q.repeat(2, 2))),
        (TILING, separately_scaled((1, 0))[0]),
        (TILING, separately_scaled((0, 1))[0] | dict(q=Q.astype("bfloat16"))),
        (TILING, separately_scaled((3, 3))[0] | dict(valueAntiquantScale=None)),
    ],
)
def test_refusals_of_scales_and_of_what_is_not_emulated(status, options):
    with fails_with(status):
        attend(**options)
