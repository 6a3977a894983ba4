"""The emulator's table lookup and its gradient."""

import numpy as np
import pytest
from calling import (
    Out,
    StatusError,
    f16,
    f32,
    fails_with,
    run,
    unwritten,
)
from jax.numpy import bfloat16
from numpy.testing import assert_array_equal


def backward(grad, indices, rows, padding=-1, scale=False):
    out = Out((rows, grad.shape[-1]), grad.dtype.name)
    return run("EmbeddingDenseBackward", grad, indices, rows, padding, scale, out)


@pytest.mark.parametrize("dtype", ["bfloat16", "int64", "complex128"])
def test_lookup(dtype):
    table, indices = np.arange(12).reshape(4, 3).astype(dtype), np.int32([[3, 0], [1, 3]])
    assert_array_equal(run("Embedding", table, indices, Out((2, 2, 3), dtype)), table[indices])


def test_an_empty_table_writes_nothing():
    assert unwritten(run("Embedding", f32().reshape(0, 2), np.int32([0]), Out((1, 2))))


def test_gradient():
    grad, indices = f32(1, 2, 4, 8).reshape(2, 2, 1), np.int32([[2, 0], [2, 1]])
    assert backward(grad, indices, 4).ravel().tolist() == [2, 8, 5, 0]
    assert backward(grad, indices, 4, padding=1, scale=True).ravel().tolist() == [2, 0, 2.5, 0]
    assert backward(f32().reshape(0, 1), np.int32([]), 2).tolist() == [[0], [0]]


def test_halves_are_summed_in_float32():
    assert backward(np.ones((600, 1), bfloat16), np.zeros(600, np.int32), 1).item() == 600
    arguments = f16(2048, 1)[:, None], np.int32([0, 0]), 1, -1, False, Out((1, 1))
    assert run("EmbeddingDenseBackward", *arguments) == 2049


def test_int64_indices_are_narrowed():
    assert backward(f32(5)[None], np.int64([2**32 + 1]), 2).tolist() == [[0], [5]]


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_out_of_range_is_a_fault(index):
    with pytest.raises(StatusError, match=r"^507\d+:"):
        run("Embedding", f32(1, 2)[:, None], np.int32([index]), Out((1, 1)))
    with pytest.raises(StatusError, match=r"^507\d+:"):
        backward(f32(1)[None], np.int32([index]), 2, padding=index)


@pytest.mark.parametrize(
    "call",
    [
        ("Embedding", np.uint32([[1]]), np.int32([0]), Out((1, 1), "uint32")),
        ("Embedding", f32(1)[None], np.int16([0]), Out((1, 1))),
        ("Embedding", f32(1)[None], np.int32([0]), Out((1, 2))),
        (
            "EmbeddingDenseBackward",
            np.int32([[1]]),
            np.int32([0]),
            1,
            -1,
            False,
            Out((1, 1), "int32"),
        ),
        ("EmbeddingDenseBackward", f32(1)[None], np.int32([0, 0]), 1, -1, False, Out((1, 1))),
    ],
)
def test_refusals(call):
    with fails_with(161002):
        run(*call)
