"""Valid calls of an operator, which `selftest` and the generic tests run."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

FINITE_EDGES = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 1e-4, -1e-4, 10.0, -10.0)
EDGES = (*FINITE_EDGES, 20.0, -20.0, 300.0, -300.0, 6e4, -6e4, math.inf, -math.inf, math.nan)

# Ranges for random values.
Range = tuple[float, float]
ANY, POSITIVE, INSIDE_UNIT = (-4, 4), (0.25, 4), (-0.9, 0.9)


@dataclasses.dataclass
class Draw:
    """A source of seeded NumPy arrays. The first array that it gives starts with the ``edges``."""

    shape: tuple[int, ...] = (4, 6)
    dtype: Any = np.float32
    seed: int = 0
    edges: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self._unused_edges = self.edges

    def floats(self, low: float = -4, high: float = 4, shape: Any = None) -> np.ndarray:
        values = np.array(self._random.uniform(low, high, self.shape if shape is None else shape))
        edges, self._unused_edges = self._unused_edges[: values.size], ()
        values.flat[: len(edges)] = edges
        return values.astype(self.dtype)

    def members(self, low: float = -4, high: float = 4) -> list[np.ndarray]:
        """A list for a foreach operator."""
        return [self.floats(low, high), self.floats(low, high, self.shape[:1])]

    def labelled(self, classes: int, rank: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Scores, and labels of ``shape``, which is reshaped to ``rank`` axes if that is given."""
        shape = self.shape
        if rank is not None:
            padded = shape + (1,) * rank
            shape = (*padded[: rank - 1], math.prod(padded[rank - 1 :]))
        scores = self.floats(shape=(*shape[:1], classes, *shape[1:]))
        labels = np.arange(math.prod(shape), dtype=np.int32) % classes
        return scores, self._random.permutation(labels).reshape(shape)


Arrays = Callable[[Draw], tuple[Any, ...]]


def uniform(*ranges: Range) -> Arrays:
    """One array for each range."""
    return lambda draw: tuple(draw.floats(*bounds) for bounds in ranges)


def lists(*ranges: Range) -> Arrays:
    """One list of arrays for each range."""
    return lambda draw: tuple(draw.members(*bounds) for bounds in ranges)


def labelled(rank: int | None = None, weighted: bool = False) -> Arrays:
    """Scores of three classes, their labels, and perhaps class weights."""
    return lambda draw: (
        *draw.labelled(3, rank),
        *([draw.floats(0.5, 2, (3,))] if weighted else []),
    )


class Sample:
    """``getattr(jax_aclnn, operator)(*arrays(draw), **options)`` is a valid call.

    A declaration gives the options. Its family fills in the ``operator``, and the ``arrays`` unless
    the sample has its own. The ``note`` tells apart samples that differ only in their arrays.
    """

    operator: str
    arrays: Arrays

    def __init__(self, arrays: Arrays | None = None, note: str = "", **options: Any) -> None:
        self.own_arrays, self.note, self.options = arrays, note, options

    def __str__(self) -> str:
        details = [self.note, *(f"{name}={value}" for name, value in self.options.items())]
        return f"{self.operator}({', '.join(filter(None, details))})"


def complete(samples: Iterable[Sample] | None, operator: str, arrays: Arrays) -> list[Sample]:
    """Fill in a declaration's samples. With none, there is one with the default options."""
    completed = list(samples or [Sample()])
    for sample in completed:
        sample.operator, sample.arrays = operator, sample.own_arrays or arrays
    return completed
