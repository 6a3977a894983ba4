"""Layer norm and RMS norm over the last axes, and batch norm, with or without weight and bias."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.ir.constants import evaluate, number_of, plain_combiner
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var, without_ones
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.passes import layers
from jax_aclnn._npu.passes.algebra import Algebra, Formula, possible_inputs
from jax_aclnn._npu.passes.layers import COTANGENT, Layer, X
from jax_aclnn._npu.passes.polynomials import Polynomial, as_polynomial, atom
from jax_aclnn._npu.passes.products import varying_along
from jax_aclnn._npu.passes.rewriter import Rewriter, before_widening

# With fewer, the batch norm kernel's variance can cancel to below 0, and give NaN.
FEWEST_CHANNELS = 64
# From the input to the variance.
_MOST_STEPS = 12
# One over the standard deviation.
_FACTOR = atom("factor", varies=False)
# The derivative of a floor under the variance. It is 1 unless the deviations are all 0, so it does
# nothing in the one term of the gradient that they multiply. Anywhere else it is a real guard.
_FLOOR_SLOPE = atom("floor slope", varies=False)


class _Norm(NamedTuple):
    """``kind`` is "layer", "rms" or "batch". The weight and the bias lie along ``features``."""

    kind: str
    x: Var
    features: Shape

    def other_axes(self) -> Shape:
        return tuple(axis for axis in range(len(self.x.type.shape)) if axis not in self.features)


def fuse_norms(graph: Rewriter) -> None:
    for root in graph.operations("rsqrt", "sqrt", last_first=True):
        if root.operands[0].made_by("add") and layers.kernels_take(root.type):
            attempts = itertools.product(_candidates(root), (True, False))
            any(_fuse(graph, root, norm, has_weight) for norm, has_weight in attempts)


def _candidates(root: Operation) -> Iterator[_Norm]:
    """A layer norm is also an RMS norm of the deviations, so it comes first."""
    statistic = without_ones(root.type.shape)
    inputs = map(before_widening, possible_inputs(root.operands[0], _MOST_STEPS))
    wide = {x: None for x in inputs if x.type.size > root.type.size and layers.kernels_take(x.type)}
    for kind, x in itertools.product(("layer", "batch", "rms"), wide):
        shape = x.type.shape
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if kind == "batch":
            is_wide = len(statistic) == 1 and statistic[0] >= FEWEST_CHANNELS
            yield from (_Norm(kind, x, (i,)) for i in axes if is_wide and shape[i] == statistic[0])
        elif without_ones(shape)[: len(statistic)] == statistic:
            yield _Norm(kind, x, tuple(range(axes[len(statistic)], len(shape))))


def _fuse(graph: Rewriter, root: Operation, norm: _Norm, has_weight: bool) -> bool:
    is_batch, is_centred = norm.kind == "batch", norm.kind != "rms"
    reduced = norm.other_axes() if is_batch else norm.features
    algebra = Algebra(graph, root.type._replace(shape=norm.x.type.shape), reduced)
    algebra.divisors = _FACTOR.atoms
    algebra.define(norm.x, X)

    def mean(terms: Polynomial) -> Polynomial:
        return terms.sum_along(algebra.length) * (1 / algebra.length)

    deviation = X - mean(X) if is_centred else X
    [total], variance = root.operands, mean(deviation * deviation)
    floor_slope = _ignore_floor(algebra, total, variance)
    if not total.producer or (eps := _find_eps(algebra, total.producer, variance)) is None:
        return False
    # Batch norm's running averages read these too.
    statistics = [
        [var for var in possible_inputs(total, _MOST_STEPS) if algebra.holds(var, each)]
        for each in ((mean(X), variance) if is_batch else ())
    ]
    squares_mean = is_centred and _has_multiple(algebra, total, mean(X) * mean(X))
    algebra.define(total, _FACTOR**-2, algebra.across)
    algebra.define(root.results[0], _FACTOR ** (1 if root.name == "rsqrt" else -1), algebra.across)

    gain = atom("weight", varies=not is_batch) if has_weight else as_polynomial(1)
    normal, slope = deviation * _FACTOR, COTANGENT * gain
    level = mean(slope) if is_centred else 0
    formulas = {
        "result": normal * gain,
        "gradient": _FACTOR * (slope - level - floor_slope * normal * mean(slope * normal)),
    }
    if has_weight and is_batch:
        formulas["weight_gradient"] = (COTANGENT * normal).sum_along(algebra.length)
    elif has_weight:
        products = COTANGENT * normal
        formulas["weight_gradient"] = products.sum_across() if algebra.across else products
    weight = Formula(gain, algebra.across if is_batch else algebra.along) if has_weight else None
    layer = layers.find_layer(algebra, root.results[0], formulas, weight)
    if not layer or (has_weight and not layer.weight):
        return False
    _replace(graph, layer, norm, eps, statistics, squares_mean)
    return True


def _find_eps(algebra: Algebra, total: Operation, variance: Polynomial) -> float | None:
    """If ``total`` adds a constant to the variance."""
    for term, constant in itertools.permutations(total.operands):
        eps = number_of(constant)
        if eps is not None and eps >= 0 and algebra.holds(term, variance):
            return eps
    return None


def _has_multiple(algebra: Algebra, total: Var, statistic: Polynomial) -> bool:
    """Whether some step on the way to ``total`` is this, times a number."""
    formulas = filter(None, map(algebra.formula, possible_inputs(total, _MOST_STEPS)))
    return any(each.polynomial.terms.keys() == statistic.terms.keys() for each in formulas)


def _ignore_floor(algebra: Algebra, total: Var, variance: Polynomial) -> Polynomial:
    """Flax keeps its variance from being rounded below 0, which the kernel's never is.

    Returns the factor that this puts on the gradient through the variance.
    """
    for var in possible_inputs(total, depth=3):
        floor = var.made_by("maximum")
        for zero, raw in itertools.permutations(floor.operands) if floor else ():
            if number_of(zero) == 0 and algebra.holds(raw, variance):
                algebra.define(var, variance, algebra.across)
                slopes = _slopes_of_floor(algebra.graph, raw, var)
                for slope in slopes:
                    algebra.define(slope, _FLOOR_SLOPE, algebra.across)
                return _FLOOR_SLOPE if slopes else as_polynomial(1)
    return as_polynomial(1)


def _slopes_of_floor(graph: Rewriter, raw: Var, floored: Var) -> list[Var]:
    """The floats that follow from the sign of ``raw``: 1 if it is positive, and else finite."""
    positive, *others = (
        _given_signs(graph, {raw: sign, floored: max(sign, 0)}) for sign in (1, 0, -1)
    )
    return [
        var
        for var, value in positive.items()
        if var.type.dtype in FLOATS and value == 1 and all(np.isfinite(x[var]) for x in others)
    ]


def _given_signs(graph: Rewriter, signs: Mapping[Var, int]) -> dict[Var, np.ndarray]:
    """The values of all that follows from comparing these with 0 or with each other."""
    known: dict[Var, np.ndarray] = {}

    def value_in(op: Operation, var: Var) -> np.ndarray | None:
        number = number_of(var)
        if op.name == "compare" and not signs.keys().isdisjoint(op.operands):
            number = 0 if number == 0 else signs.get(var)
        return known.get(var) if number is None else np.array(number, var.type.dtype)

    pending = [op for var in signs for op in graph.users[var]]
    while pending:
        op = pending.pop()
        values = [x for var in op.operands if (x := value_in(op, var)) is not None]
        is_ready = op.is_elementwise and len(values) == len(op.operands)
        if is_ready and op.results[0] not in known and (x := evaluate(op, values)) is not None:
            known[op.results[0]] = np.asarray(x.flat[0])
            pending += graph.users[op.results[0]]
    return known


def _replace(
    graph: Rewriter,
    layer: Layer,
    norm: _Norm,
    eps: float,
    statistics: list[list[Var]],
    squares_mean: bool,
) -> None:
    bias = None if norm.kind == "rms" else _absorb_bias(graph, layer, norm.features)
    x = graph.convert(norm.x, layers.kernel_dtype(graph, layer, norm.x))
    # The kernels round their statistics to the weight's dtype.
    weight = [graph.convert(layer.weight, FLOAT32)] if layer.weight else []
    affine = [*weight, *([graph.convert(bias, FLOAT32)] if bias else [])]
    shape, count = x.type.shape, 1 if norm.kind == "rms" else 2
    parameter = ArrayType(tuple(shape[axis] for axis in norm.features), FLOAT32)
    rows = ArrayType(tuple(1 if i in norm.features else n for i, n in enumerate(shape)), FLOAT32)
    name = "batch_norm" if norm.kind == "batch" else "norm"
    options: dict[str, Any] = {"features": norm.features, "has_weight": bool(weight), "eps": eps}
    types = [x.type, *[parameter if norm.kind == "batch" else rows] * count]
    y, *saved = graph.add(name, [x, *affine], types, **options)
    if squares_mean:
        y, saved[1] = _spoil_overflows(graph, norm, y, *saved)

    # What comes before an operand of the forward kernel may be needed to compute it.
    ready = max(graph.position_of(var) for var in (norm.x, layer.weight, bias) if var)

    def replace(var: Var | None, new: Var) -> None:
        if var and graph.position_of(var) > ready:
            graph.replace(var, new)

    if layer.result:
        graph.replace(layer.result, y)
    if cotangent := layers.work_on_gradient(graph, layer):
        operands = [graph.convert(cotangent, x.type.dtype), x, *weight, *saved]
        types = [x.type, *[parameter] * count]
        dx, *totals = graph.add(f"{name}_gradient", operands, types, **options)
        if layer.weight_gradient:
            graph.replace(layer.weight_gradient, totals[0])
        if bias:
            replace(_find_total(graph, cotangent, norm.other_axes()), totals[1])
        if layer.gradient:
            layers.replace_gradient(graph, layer, dx)
    for variables, new in zip(statistics, saved, strict=False):
        for var in variables:
            replace(var, new)


def _spoil_overflows(graph: Rewriter, norm: _Norm, y: Var, mean: Var, spread: Var) -> list[Var]:
    """``mean(x**2) - mean(x)**2`` is NaN if both overflow, where the kernel would give zeros.

    ``spread`` is the kernel's second statistic, through which the NaN reaches the gradients.
    """
    square = graph.elementwise("multiply", mean, mean)
    axes = norm.features if norm.kind == "batch" else range(len(y.type.shape))

    def spoilt(x: Var, square: Var) -> Var:
        fits = graph.compare("LT", square, graph.full(square.type, math.inf))
        return graph.elementwise("select", fits, x, graph.full(x.type, math.nan))

    # Each has its own comparison, which then needs no launch and no memory.
    return [spoilt(y, graph.broadcast(square, y.type.shape, axes)), spoilt(spread, square)]


def _absorb_bias(graph: Rewriter, layer: Layer, axes: Shape) -> Var | None:
    """Moves the layer's result past the addition of a bias, and returns that."""
    if not layer.result or not (addition := graph.only_user(layer.result, "add")):
        return None
    bias = varying_along(addition.operands[addition.operands[0] is layer.result], axes)
    gradients = filter(None, (layer.gradient, layer.weight_gradient))
    if not bias or any(graph.position_of(var) <= graph.position_of(bias) for var in gradients):
        return None
    layer.result = addition.results[0]
    return bias


def _find_total(graph: Rewriter, cotangent: Var, axes: Shape) -> Var | None:
    """The sum of the cotangent along these axes, which is the bias's gradient."""
    converted = (op.results[0] for op in graph.users[cotangent] if op.name == "convert")
    copies = (var for var in (cotangent, *converted) if before_widening(var) is cotangent)
    sums = (op for var in copies for op in graph.users[var] if plain_combiner(op) == "add")
    return next((op.results[0] for op in sums if op["dimensions"] == axes), None)
