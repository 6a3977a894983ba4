"""What `selftest` computes: the calls of each operator, and the data that they are given."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

import jax_aclnn
from jax_aclnn._core.samples import EDGES, FINITE_EDGES, Draw, Sample
from jax_aclnn.testing._checker import pull_back

# Odd sizes leave a kernel's last block partly filled.
_SHAPES = {"matrix": (37, 53), "vmap": (4, 6), "scalar": (), "empty": (0, 3), "long list": (3,)}
# The foreach kernels read 50 members and no more, and each sample has two.
_REPEATS = {"vmap": 3, "long list": 26}


@dataclasses.dataclass(frozen=True)
class Data:
    """Values for a call. Other values need no new compilation, so there can be many."""

    name: str
    edges: tuple[float, ...] = ()
    labels: tuple[int, ...] = ()
    label_count: int | None = None


RANDOM = Data("random values")
_LABELS = [
    Data("labels out of range", labels=(-1, 3, 2**31 - 1), label_count=3),
    Data("every label -100", labels=(-100,)),
]


def data_for(samples: list[Sample], saturates: bool) -> list[Data]:
    # One at a time, because a NaN in a reduction hides the rest.
    extremes = [x for x in EDGES if x not in FINITE_EDGES and (math.isfinite(x) or not saturates)]
    arrays = jax.tree.leaves(samples[0].arrays(Draw()))
    has_labels = any(x.dtype.kind == "i" for x in arrays)
    return [
        RANDOM,
        Data("edge values", FINITE_EDGES),
        *(Data(f"the value {x}", (x,)) for x in extremes),
        *(_LABELS if has_labels else []),
    ]


@dataclasses.dataclass(frozen=True)
class Case:
    sample: Sample
    form: str

    def __str__(self) -> str:
        return f"{self.sample}, {self.form}"

    @property
    def is_plain(self) -> bool:
        return self.form == "matrix"

    def arguments(self, data: Data, dtype: Any) -> Any:
        """NumPy arrays; those of a repeated form are stacked."""

        def relabel(x: np.ndarray) -> np.ndarray:
            if x.dtype.kind == "i" and data.labels:
                x.flat[: data.label_count] = data.labels
            return x

        def draw(seed: int) -> Any:
            # Only one example gets the edges, so that they cannot spoil the others unnoticed.
            edges = () if seed else data.edges
            arrays = self.sample.arrays(Draw(_SHAPES[self.form], dtype, seed, edges))
            return arrays if seed else jax.tree.map(relabel, arrays)

        if self.form not in _REPEATS:
            return draw(0)
        return jax.tree.map(lambda *xs: np.stack(xs), *map(draw, range(_REPEATS[self.form])))

    def call(self, *arguments: Any) -> Any:
        return getattr(jax_aclnn, self.sample.operator)(*arguments, **self.sample.options)

    def forward(self, *arguments: Any) -> Any:
        return (jax.vmap(self.call) if self.form in _REPEATS else self.call)(*arguments)

    def backward(self, first: Any, *others: Any) -> Any:
        return pull_back(lambda x: self.forward(x, *others), first)


def cases_for(samples: list[Sample]) -> list[Case]:
    return [
        *(Case(sample, "matrix") for sample in samples),
        Case(samples[-1], "vmap"),
        Case(samples[0], "scalar"),
        Case(samples[0], "empty"),
    ]


def long_list_for(samples: list[Sample]) -> Case | None:
    """From a sample that has only lists. The base of a power may be a scalar."""
    if not samples[0].operator.startswith("foreach_"):
        return None
    of_lists = (s for s in samples if all(isinstance(x, list) for x in s.arrays(Draw())))
    return Case(next(of_lists), "long list")
