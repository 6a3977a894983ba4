"""What `fuse_masked_softmax` takes, and its near misses."""

import jax
import jax.numpy as jnp
import pytest
from graphs import after, like, names

FUSED = ["select", "custom_call", "select"]


def steps(function, shape=(4, 4, 4), dtype="float32"):
    arrays = like(*shape, dtype=dtype), like(*shape[-2:], dtype="bool")
    return names(after("fold_constants fuse_masked_softmax", function, *arrays))


def library(x, mask, axis=-1):
    return jax.nn.softmax(x, axis, where=mask)


def written(x, mask, fill=-jnp.inf, summed=None, addend=0, shown=None, blank=0, axis=-1):
    scores = jnp.where(mask, x, fill)
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = jnp.where(mask if summed is None else summed, powers, addend).sum(axis, keepdims=True)
    return jnp.where(mask if shown is None else shown, powers / total, blank), powers


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        library,
        lambda x, mask: library(x, mask.T, 0),
        lambda x, mask: library(x.astype("float32"), mask).astype(x.dtype),
        lambda x, mask: written(x, mask)[0],
    ],
)
def test_it_is_fused_with_no_casts(function, dtype):
    assert steps(function, dtype=dtype) == FUSED


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, mask: library(x.astype("float32"), mask), ["convert", *FUSED]),
        (lambda x, mask: library(x, mask).astype("float32"), [*FUSED, "convert"]),
        (
            lambda x, mask: library(x.astype("float32"), mask).astype("float16").astype("float32"),
            ["convert", *FUSED, "convert", "convert"],
        ),
        (
            lambda x, mask: library(x.astype("float32"), mask).astype("float16"),
            ["convert", *FUSED, "convert"],
        ),
        (
            lambda x, mask: [y := library(x.astype("float32"), mask), y.astype(x.dtype)],
            ["convert", *FUSED, "convert"],
        ),
    ],
)
def test_the_kernel_has_the_programs_precision(function, expected):
    assert steps(function, dtype="bfloat16") == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: written(x, mask, fill=-1e30)[0],
        lambda x, mask: written(x, mask, summed=mask.T)[0],
        lambda x, mask: written(x, mask, addend=1e-9)[0],
        lambda x, mask: written(x, mask, shown=~mask)[0],
        lambda x, mask: written(x, mask, blank=1)[0],
        lambda x, mask: written(x, mask, axis=-2)[0],
        lambda x, mask: library(x, mask, (1, 2)),
        written,
    ],
)
def test_near_misses_stay(function):
    assert "custom_call" not in steps(function)


@pytest.mark.parametrize("rank", [8, 9])
def test_the_kernel_takes_eight_axes(rank):
    assert (steps(library, (2,) * rank) == FUSED) == (rank == 8)
