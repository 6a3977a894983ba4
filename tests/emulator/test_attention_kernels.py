"""The emulator's fused attention and its gradient: values, refusals and traps."""

import numpy as np
import pytest
from calling import (
    A3,
    FAULT,
    INVALID,
    NULL,
    TILING,
    UNSUPPORTED,
    Out,
    View,
    copied_unseen,
    f16,
    fails_with,
    gapped,
    normal,
    run,
    unwritten,
)
from numpy.testing import assert_allclose, assert_array_equal

from jax_aclnn.testing import emulator

LARGEST = np.finfo(np.float32).max
TRIANGLE = np.triu(np.ones((2048, 2048), bool), 1)
OPTIONS = dict(
    scale=0.5, keep=1.0, before=2**31 - 1, after=2**31 - 1, heads=None, layout="BNSD", precise=0,
    mode=0,
)  # fmt: skip


def inputs(queries=3, keys=5, dtype="float32"):
    shapes = (2, 4, queries, 7), (2, 2, keys, 7), (2, 2, keys, 3)
    return [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


def laid_out(x, layout):
    """From [B, N, S, D]."""
    if layout not in ("BSND", "BSH", "SBH"):
        return x
    x = x.transpose((2, 0, 1, 3) if layout == "SBH" else (0, 2, 1, 3))
    return x if layout == "BSND" else x.reshape(*x.shape[:2], -1)


def launch(kernel, tensors, outputs, prefix=None, soc=A3, bias_type=None, view=None, **options):
    """A `bias_type` chooses the second version."""
    tensors = [view(x) if view and x is not None else x for x in tensors]
    values = (OPTIONS | options).values()
    if bias_type is not None:
        kernel, values = kernel + "V2", [None, None, *values, bias_type]
    return run(kernel, *tensors, prefix, *values, *outputs, soc=soc)


def forward(q, k, v, mask=None, bias=None, **options):
    """The arguments are [B, N, S, D], and the result has the layout."""
    options = dict(heads=q.shape[1]) | options
    saved, out = Out((*q.shape[:3], 8)), np.zeros(q.shape[:3] + v.shape[3:], q.dtype)
    q, k, v, out = (laid_out(x, options.get("layout")) for x in (q, k, v, out))
    outputs = saved, saved, None, Out(out.shape, out.dtype)
    return launch("FlashAttentionScore", (q, k, v, bias, None, None, mask), outputs, **options)


def backward(q, k, v, dy, saved, mask=None, bias=None, dbias=None, **options):
    options = dict(heads=q.shape[1]) | options
    q, k, v, dy = (laid_out(x, options.get("layout")) for x in (q, k, v, dy))
    tensors = q, k, v, dy, bias, None, None, mask, *saved[:2], None, saved[2]
    outputs = *(Out(x.shape, x.dtype) for x in (q, k, v)), dbias
    return launch("FlashAttentionScoreGrad", tensors, outputs, **options)


def reference(q, k, v, dy, mask, added):
    """The result and the three gradients, with zeros for a fully masked row."""
    q, k, v, dy = (x.astype(np.float64) for x in (q, k.repeat(2, 1), v.repeat(2, 1), dy))
    weights = np.where(mask, 0, np.exp(q @ k.swapaxes(2, 3) / 2 + added))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = weights @ v
    slopes = weights * (dy @ v.swapaxes(2, 3) - (dy * out).sum(-1, keepdims=True)) / 2
    shared = slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    return out, slopes @ k, *(x[:, ::2] + x[:, 1::2] for x in shared)


def check(q, k, v, excluded, mask=None, tolerance=1e-5, added=0, **options):
    dy = normal(*q.shape[:3], 3, dtype=q.dtype)
    saved = forward(q, k, v, mask, **options)
    results = saved[2], *backward(q, k, v, dy, saved, mask, **options)
    for result, expected in zip(results, reference(q, k, v, dy, excluded, added), strict=True):
        expected = laid_out(expected, options.get("layout"))
        assert_allclose(result.astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "BSH", "SBH"])
@pytest.mark.parametrize(
    "dtype, tolerance", [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)]
)
def test_grouped_queries_with_a_narrower_value(layout, dtype, tolerance):
    check(*inputs(dtype=dtype), False, tolerance=tolerance, layout=layout)


def test_the_saved_maximum_is_scaled_and_both_come_eight_times():
    q, k, v = inputs()
    maxima, sums, out = forward(q, k, v)
    scores = q @ k.repeat(2, 1).swapaxes(2, 3) / 2
    largest = scores.max(-1, keepdims=True)
    assert_allclose(maxima, largest.repeat(8, -1), atol=1e-6)
    assert_allclose(sums, np.exp(scores - largest).sum(-1, keepdims=True).repeat(8, -1), 1e-5)
    sums = np.where(np.arange(8) == 3, np.float32("nan"), sums)
    assert np.isnan(backward(q, k, v, out, (maxima, sums, out))[0]).all()


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, 4)])
@pytest.mark.parametrize("dtype, mode", [(bool, 0), (np.uint8, 1)])
def test_masks(leading, dtype, mode):
    mask = normal(*leading, 3, 5) > 0
    check(*inputs(), mask, mask.astype(dtype), mode=mode, precise=2, layout="BSND")


@pytest.mark.parametrize("shape", [(5,), (1, 3, 5), (1, 4, 3, 5), (2, 1, 1, 5), (2, 2, 3, 5), (0,)])
def test_masks_do_not_broadcast(shape):
    q, k, v = inputs()
    saved = forward(q, k, v)
    with fails_with(TILING):
        forward(q, k, v, np.zeros(shape, bool))
    with fails_with(NULL):
        backward(q, k, v, saved[2], saved, np.zeros(shape, bool))


@pytest.mark.parametrize("queries, keys", [(3, 5), (5, 3)])
@pytest.mark.parametrize("mode", [2, 3])
def test_mode_2_aligns_the_starts_and_mode_3_the_ends(queries, keys, mode):
    excluded = ~np.tri(queries, keys, 0 if mode == 2 else keys - queries, bool)
    check(*inputs(queries, keys), excluded, TRIANGLE, mode=mode, before=0, after=0)


@pytest.mark.parametrize("queries, keys", [(5, 5), (4, 6), (6, 4)])
@pytest.mark.parametrize("before, after", [(0, 0), (2, 0), (1, 2), (-1, 2), (3, -1), (99, 0)])
def test_mode_4_is_a_band_around_the_diagonal_that_aligns_the_ends(queries, keys, before, after):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    excluded = (ahead > after) | (-ahead > before)
    # A band that leaves a row empty has it cleared, whatever innerPrecise says.
    check(*inputs(queries, keys), excluded, TRIANGLE, mode=4, before=before, after=after)


def test_the_bands_that_mode_4_refuses():
    q, k, v = inputs()
    for before, after in (-1, 0), (0, -1), (-5, 9), (9, -3):
        with fails_with(TILING):
            forward(q, k, v, TRIANGLE, mode=4, before=before, after=after)
    with fails_with(TILING):
        forward(q, k, v, np.zeros((3, 5), bool), mode=4)
    # The gradient counts from the start, where this band's end no longer fits in 32 bits.
    saved = forward(q, k, v, TRIANGLE, mode=4)
    with fails_with(NULL):
        backward(q, k, v, saved[2], saved, TRIANGLE, mode=4)


@pytest.mark.parametrize("shape", [(2, 4, 3, 5), (1, 4, 3, 5), (2, 4, 1, 5)])
@pytest.mark.parametrize("bias_type, factor", [(None, 0.5), (1, 0.5), (0, 1)])
def test_only_pse_type_0_adds_the_bias_after_scaling(shape, bias_type, factor):
    bias, excluded = normal(*shape), ~np.tri(3, 5, dtype=bool)
    options = dict(bias=bias, bias_type=bias_type, added=factor * bias, mode=2, layout="BSND")
    check(*inputs(), excluded, TRIANGLE, **options)


@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 3, 5), (2, 2, 3, 5), (2, 4, 3, 1), (4, 3, 5)])
def test_a_bias_has_every_head_and_every_key(shape):
    with fails_with(TILING):
        forward(*inputs(), bias=normal(*shape))


def test_the_gradient_takes_fewer_biases_and_never_writes_theirs():
    q, k, v = inputs(dtype="float16")
    row, whole = normal(1, 4, 1, 5, dtype="float16"), normal(2, 4, 3, 5, dtype="float16")
    saved = forward(q, k, v, bias=row)
    with fails_with(NULL):
        backward(q, k, v, saved[2], saved, bias=row)
    dbias = Out(whole.shape, "float16")
    assert unwritten(backward(q, k, v, saved[2], saved, bias=whole, dbias=dbias)[3])


def test_a_row_must_not_start_with_a_bias_of_minus_infinity():
    def bias(key):
        return np.tile(np.where(np.arange(5) == key, -np.inf, 0).astype(np.float32), (2, 4, 1, 1))

    assert np.isnan(forward(*inputs(), bias=bias(0))[2]).all()
    check(*inputs(), np.arange(5) == 1, bias=bias(1))


def test_a_mode_or_band_without_a_mask_is_ignored():
    check(*inputs(), False, mode=2)
    check(*inputs(), False, before=0, after=0)


def test_the_mask_must_agree_with_the_mode_and_band():
    band = ~np.tri(3, 5, 1, bool) | np.tri(3, 5, -1, bool)
    check(*inputs(), band, band, before=0, after=1)
    for mask, options in [
        (band, dict(after=0)),
        (~TRIANGLE, dict(mode=2)),
        (band * np.uint8(2), {}),
    ]:
        with fails_with(FAULT):
            forward(*inputs(), mask, **options)
    for options in dict(mode=2), dict(before=1, after=-2), dict(before=-5), dict(after=-3):
        with fails_with(TILING):
            forward(*inputs(), band, **options)


@pytest.mark.parametrize("precise", [0, 1])
def test_a_fully_masked_row_leaks_unless_the_forward_kernel_clears_it(precise):
    q, k, v = inputs()
    mask, dy = np.ones((3, 5), bool), normal(2, 4, 3, 3)
    saved = forward(q, k, v, mask, precise=precise)
    assert_allclose(saved[2][:, ::2, 0], v.sum(2) / 64, atol=1e-7)
    assert all(x.all() for x in backward(q, k, v, dy, saved, mask, precise=2))
    saved = forward(q, k, v, mask, precise=2)
    assert [set(x.flat) for x in saved] == [{-LARGEST}, {LARGEST}, {0}]
    assert all(abs(x).max() < 1e-36 for x in backward(q, k, v, dy, saved, mask, precise=precise))


def test_the_mask_hides_nan_in_a_key_only_going_forward_and_never_in_a_value():
    q, k, v = inputs()
    mask = np.tile(np.arange(5) == 4, (3, 1))
    k[:, :, 4] = np.nan
    saved = forward(q, k, v, mask)
    assert np.isfinite(saved[2]).all()
    assert np.isnan(backward(q, k, v, saved[2], saved, mask)[0]).all()
    v[:, :, 4] = np.inf
    assert np.isnan(forward(q, k, v, mask)[2]).all()


def test_half_precision_rounding():
    def column(*values):
        return f16(*values).reshape(1, 1, -1, 1)

    # The weight exp(-18) becomes 0, and the tie at 1024.5 goes up.
    assert forward(column(1), column(0, -18), column(0, 6e4), scale=1)[2] == 0
    assert forward(column(0), column(0, 0), column(1024, 1025))[2] == 1025
    # The gradient of the scores overflows before it is scaled.
    q, k, v = column(0), column(1, 0), column(1000, -1000)
    saved = forward(q, k, v, scale=1e-3)
    assert not np.isfinite(backward(q, k, v, column(1000), saved, scale=1e-3)[0])


@pytest.mark.parametrize("queries, keys", [(0, 5), (3, 0)])
def test_empty_inputs_give_zeros(queries, keys):
    q, k, v = inputs(queries, keys)
    saved = forward(q, k, v)
    assert not any(x.any() for x in (*saved, *backward(q, k, v, saved[2], saved)))


@pytest.mark.parametrize("view", [gapped, lambda x: View(np.asfortranarray(x))])
@pytest.mark.parametrize("layout", ["BSND", "SBH"])
def test_every_view_is_copied_first(view, layout):
    arguments = *inputs(), normal(3, 5) > 1, normal(2, 4, 3, 5)
    expected = forward(*arguments, layout=layout)[2]
    assert not copied_unseen()
    assert_array_equal(forward(*arguments, layout=layout, view=view)[2], expected)
    assert copied_unseen()


@pytest.mark.parametrize(
    "status, q, k, v",
    [
        (INVALID, (1, 1, 1, 769), (1, 1, 1, 769), (1, 1, 1, 1)),
        (INVALID, (1, 257, 1, 1), (1, 1, 1, 1), (1, 1, 1, 1)),
        (INVALID, (1, 1, 1, 2), (1, 1, 1, 2), (1, 1, 1, 3)),
        (INVALID, (1, 1, 1, 2), (1, 1, 1, 3), (1, 1, 1, 2)),
        (INVALID, (1, 1, 1, 2), (1, 1, 1, 2), (1, 1, 2, 2)),
        (TILING, (1, 3, 1, 2), (1, 2, 1, 2), (1, 2, 1, 2)),
        (TILING, (2, 1, 1, 2), (1, 1, 1, 2), (1, 1, 1, 2)),
    ],
)
def test_refused_shapes(status, q, k, v):
    with fails_with(status):
        forward(normal(*q), normal(*k), normal(*v))


@pytest.mark.parametrize(
    "status, options",
    [
        (INVALID, dict(heads=0)),
        (INVALID, dict(layout="bsnd")),
        (NULL, dict(layout=None)),
        (TILING, dict(heads=2)),
        (TILING, dict(keep=0)),
        (TILING, dict(mask=normal(3, 5))),
        (UNSUPPORTED, dict(keep=0.5)),
        (UNSUPPORTED, dict(mode=5)),
        (UNSUPPORTED, dict(layout="TND")),
        (INVALID, dict(layout="BSH", heads=3)),
        (TILING, dict(bias_type=0)),
        (INVALID, dict(bias=normal(2, 4, 3, 5, dtype="float16"))),
        (UNSUPPORTED, dict(prefix=[1, 1])),
        (UNSUPPORTED, dict(bias=normal(4), bias_type=2)),
        (561103, dict(soc="Ascend310P3")),
    ],
)
def test_refused_options(status, options):
    with fails_with(status):
        forward(*inputs(), **options)


def test_what_the_gradient_demands():
    q, k, v = inputs()
    maxima, sums, out = saved = forward(q, k, v, prefix=[])
    for broken in (None, sums, out), (maxima, sums, None), (maxima, sums[..., :1], out):
        with fails_with(NULL):
            backward(q, k, v, out, broken)
    for options in dict(before=2**31), dict(before=-1, after=0):
        with fails_with(NULL):
            backward(q, k, v, out, saved, **options)
    with fails_with(INVALID):
        backward(q, k, v, out.astype(np.float16), saved)
    with fails_with(INVALID):
        backward(q, k, v, out, saved, dbias=Out((1,), "float16"))


@pytest.mark.parametrize(
    "dtype, size, value_size, count",
    [("float32", 8, 4, 0), ("float32", 6, 4, 1), ("float32", 8, 6, 1), ("float16", 7, 7, 0)],
)
def test_float32_heads_that_torch_npu_avoids_are_recorded(dtype, size, value_size, count):
    q, v = normal(1, 1, 2, size, dtype=dtype), normal(1, 1, 2, value_size, dtype=dtype)
    saved = forward(q, q, v)
    assert [violation.kind for violation in emulator.violations()] == ["distrusted_call"] * count
    emulator.clear_records()
    backward(q, q, v, v, saved)
    assert [violation.kind for violation in emulator.violations()] == ["distrusted_call"] * count
