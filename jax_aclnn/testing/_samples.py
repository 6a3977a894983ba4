"""Arguments for every operator, for `selftest` and for the test suite."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

FINITE_EDGES = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 1e-4, -1e-4, 10.0, -10.0)
EDGES = (*FINITE_EDGES, 20.0, -20.0, 300.0, -300.0, 6e4, -6e4, math.inf, -math.inf, math.nan)


@dataclasses.dataclass
class Draw:
    """Seeded NumPy arrays. The first array of a sample starts with the ``edges``."""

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
        return [self.floats(low, high), self.floats(low, high, self.shape[:1])]

    def labelled(self, classes: int, rank: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Scores, and labels of ``shape``, which is folded to ``rank`` axes if that is given."""
        shape = self.shape
        if rank is not None:
            padded = shape + (1,) * rank
            shape = (*padded[: rank - 1], math.prod(padded[rank - 1 :]))
        scores = self.floats(shape=(*shape[:1], classes, *shape[1:]))
        labels = np.arange(math.prod(shape), dtype=np.int32) % classes
        return scores, self._random.permutation(labels).reshape(shape)


Arrays = Callable[[Draw], tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Sample:
    """``getattr(jax_aclnn, operator)(*arrays(draw), **options)`` is a valid call."""

    operator: str
    arrays: Arrays
    options: Mapping[str, Any]
    note: str = ""

    def __str__(self) -> str:
        details = [self.note, *(f"{name}={value}" for name, value in self.options.items())]
        return f"{self.operator}({', '.join(filter(None, details))})"


def _samples(operator: str, arrays: Arrays, *options: Any, note: str = "") -> list[Sample]:
    options = options or ({},)
    return [Sample(operator, arrays, each, note) for each in options]


def _one(draw: Draw) -> tuple[Any, ...]:
    return (draw.floats(),)


def _pair(low: float = -4, high: float = 4) -> Arrays:
    return lambda draw: (draw.floats(), draw.floats(low, high))


def _classes(rank: int | None = None, weighted: bool = False) -> Arrays:
    def arrays(draw: Draw) -> tuple[Any, ...]:
        return *draw.labelled(3, rank), *([draw.floats(0.5, 2, (3,))] if weighted else [])

    return arrays


def _weighted_labels(draw: Draw) -> tuple[Any, ...]:
    return draw.floats(-6, 6), draw.floats(0, 1), draw.floats(0.5, 2, draw.shape[-1:])


def _lists(*ranges: tuple[float, float]) -> Arrays:
    return lambda draw: tuple(draw.members(*bounds) for bounds in ranges)


_ANY, _POSITIVE, _UNIT = (-4, 4), (0.25, 4), (-0.9, 0.9)
_NONE, _SUM = {"reduction": "none"}, {"reduction": "sum"}
_IGNORING = {"ignore_index": 1}
_BCE = "binary_cross_entropy_with_logits"

_DOMAINS = {
    _ANY: "abs atan cos cosh erf erfc exp expm1 neg sigmoid sign sin sinh tanh",
    _POSITIVE: "log log10 log1p log2 reciprocal sqrt",
    _UNIT: "acos asin tan",
}

_GROUPS = [
    _samples("mse_loss", _pair(), {}, _NONE, _SUM),
    _samples("mse_loss", lambda d: (d.floats(shape=d.shape[-1:]), d.floats()), note="x grows"),
    _samples("mse_loss_out", _pair(), {}, _NONE, _SUM),
    _samples("l1_loss", _pair(), {}, _NONE),
    _samples("smooth_l1_loss", _pair(), {}, {**_NONE, "beta": 2.5}, {**_SUM, "beta": 0.0}),
    _samples(_BCE, _pair(0, 1), {}),
    _samples(_BCE, _weighted_labels, {**_NONE, "pos_weight": 2.5}, note="weight"),
    _samples("kl_div", _pair(0.1, 1), _NONE, {"reduction": "batchmean"}),
    _samples("kl_div", _pair(-3, 0), {"log_target": True}),
    _samples("nll_loss2d", _classes(3), {}),
    _samples("nll_loss2d", _classes(3, True), _IGNORING, _NONE | _IGNORING, _SUM, note="weight"),
    _samples("nll_loss", _classes(), {}),
    _samples("nll_loss", _classes(None, True), _IGNORING, _NONE, note="weight"),
    _samples("cross_entropy", _classes(), {}, _NONE),
    _samples(
        "cross_entropy", _classes(None, True), {**_IGNORING, "label_smoothing": 0.25}, note="weight"
    ),
    _samples("hardshrink", _one, {}, {"lambd": 1.25}),
    _samples("softshrink", _one, {}, {"lambd": 1.25}),
    _samples("softplus", _one, {}, {"beta": 2.5, "threshold": 6.0}),
    _samples("leaky_relu", _one, {}, {"negative_slope": 0.3}),
    _samples("gelu", _one, {}, {"approximate": "tanh"}),
    *(_samples(name, _one) for name in ("log_sigmoid", "sigmoid", "silu", "mish", "hardswish")),
    *(_samples(name, _one, {}, {"axis": 0}) for name in ("softmax", "log_softmax")),
    *(
        _samples(f"foreach_{name}", _lists(bounds))
        for bounds, names in _DOMAINS.items()
        for name in names.split()
    ),
    *(_samples(f"foreach_{name}", _lists(_ANY, _ANY), {"alpha": 0.3}) for name in ("add", "sub")),
    *(_samples(f"foreach_{name}", _lists(_ANY, _POSITIVE)) for name in ("mul", "div")),
    *(_samples(f"foreach_{n}", _lists(_ANY), {"other": 0.3}) for n in ("add", "sub", "mul", "div")),
    _samples("foreach_lerp", _lists(_ANY, _ANY), {"weight": 0.3}),
    _samples("foreach_lerp", _lists(_ANY, _ANY, (0, 1))),
    _samples("foreach_addcmul", _lists(_ANY, _ANY, _ANY), {"value": 0.3}),
    _samples("foreach_addcdiv", _lists(_ANY, _ANY, _POSITIVE), {"value": -0.3}),
    _samples("foreach_norm", _lists(_ANY), {}, {"ord": 1}, {"ord": 3}, {"ord": math.inf}),
]

SAMPLES = tuple(sample for group in _GROUPS for sample in group)
