"""Arguments for the cases, as float32 and int32 NumPy arrays, the same on every run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jax_aclnn._core.samples import Draw, Sample

Arguments = tuple[Any, ...]
Inputs = Callable[[int], Arguments]  # from the number of elements in the first argument

IGNORE_INDEX = -100
ROW = 1024


def _uniform(shape: tuple[int, ...], low: float, high: float, seed: int = 0) -> np.ndarray:
    return low + (high - low) * np.random.default_rng(seed).random(shape, np.float32)


def _matrix(size: int, low: float = -6, high: float = 6, seed: int = 0) -> np.ndarray:
    return _uniform((max(size // ROW, 1), min(size, ROW)), low, high, seed)


def _labels(shape: tuple[int, ...], classes: int) -> np.ndarray:
    return np.random.default_rng(1).integers(classes, size=shape, dtype=np.int32)


def activations(size: int) -> Arguments:
    return (_matrix(size),)


def _logits(*shape: int) -> np.ndarray:
    """As in a trained model, some rows have one class that takes nearly all the probability."""
    return 3 * np.random.default_rng(0).standard_normal(shape, np.float32)


def long_rows(size: int) -> Arguments:
    return (_logits(max(size // ROW, 1), min(size, ROW)),)


def short_rows(size: int) -> Arguments:
    return (_logits(max(size // 10, 1), 10),)


def of_sample(sample: Sample) -> Inputs:
    return lambda size: sample.arrays(Draw((max(size // ROW, 1), min(size, ROW))))


def regression(size: int) -> Arguments:
    return _matrix(size), _matrix(size, seed=1)


def logits_and_probabilities(size: int) -> Arguments:
    return _matrix(size), _matrix(size, 0, 1, seed=1)


def distributions(size: int) -> Arguments:
    x, target = _matrix(size, -2, 2), _matrix(size, -2, 2, seed=1)
    return special.log_softmax(x, axis=1), special.softmax(target, axis=1)


def rows(classes: int) -> Inputs:
    """Scores of shape ``(N, classes)`` and their labels."""

    def make(size: int) -> Arguments:
        count = max(size // classes, 1)
        return _logits(count, classes), _labels((count,), classes)

    return make


def images(classes: int) -> Inputs:
    """Four square images of scores, labels of which a tenth are ignored, and class weights."""

    def make(size: int) -> Arguments:
        side = max(round(math.sqrt(size / (4 * classes))), 1)
        labels = _labels((4, side, side), classes)
        labels[_uniform(labels.shape, 0, 1, seed=2) < 0.1] = IGNORE_INDEX
        scores = _uniform((4, classes, side, side), -6, 0)
        return scores, labels, _uniform((classes,), 0.5, 1.5, seed=3)

    return make


def lists(count: int, low: float, high: float, members: int = 4) -> Inputs:
    """``count`` lists of ``members`` equal arrays."""

    def make(size: int) -> Arguments:
        shape = (members, max(size // members, 1))
        return tuple(list(_uniform(shape, low, high, seed)) for seed in range(count))

    return make


def ragged_list(members: int) -> Inputs:
    """One list of vectors in (-1, 1), of 16 different lengths."""

    def make(size: int) -> Arguments:
        lengths = [max(size * (i % 16 + 1) * 2 // (17 * members), 1) for i in range(members)]
        return ([_uniform((n,), -0.99, 0.99, seed) for seed, n in enumerate(lengths)],)

    return make


def classifier(size: int) -> Arguments:
    """A 32-256-21 perceptron, Adam's two moments and a batch with ``size`` hidden activations."""
    shapes = [(32, 256), (256,), (256, 21), (21,)]
    parameters, first, second = (
        [_uniform(shape, low, 0.1, seed) for shape in shapes]
        for seed, low in enumerate([-0.1, -0.1, 0.01])
    )
    batch = max(size // 256, 1)
    return parameters, first, second, _uniform((batch, 32), -2, 2), _labels((batch,), 21)


def rows_and_vectors(count: int) -> Inputs:
    return lambda size: (x := _matrix(size), *_uniform((count, x.shape[1]), 0.5, 1.5, seed=1))


def _heads(size: int, seed: int = 0) -> np.ndarray:
    """Sequences of up to 256 positions, with four heads of 64."""
    length = min(max(size // 256, 1), 256)
    return _uniform((max(size // (256 * length), 1), length, 4, 64), -1, 1, seed)


def heads_and_angles(size: int) -> Arguments:
    x = _heads(size)
    angles = _uniform((1, x.shape[1], 1, 64), -3, 3, seed=1)
    return x, np.cos(angles), np.sin(angles)


def attention(size: int) -> Arguments:
    return tuple(_heads(size, seed) for seed in range(3))
