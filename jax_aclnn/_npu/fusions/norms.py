"""Layer norm and RMS norm over the last axes, with or without a weight and a bias."""

import itertools

from jax_aclnn._kernels import tensor_kernels as kernels
from jax_aclnn._npu.bodies import combiner_name
from jax_aclnn._npu.builder import allocate, launch_into
from jax_aclnn._npu.copies import reshape, whole
from jax_aclnn._npu.dtypes import FLOAT32
from jax_aclnn._npu.evaluate import rule
from jax_aclnn._npu.fusions import layers
from jax_aclnn._npu.fusions.algebra import Algebra, possible_inputs
from jax_aclnn._npu.fusions.layers import COTANGENT, WEIGHT, Layer, X
from jax_aclnn._npu.fusions.polynomials import Polynomial, as_polynomial, atom
from jax_aclnn._npu.fusions.rewriter import Rewriter, without_ones
from jax_aclnn._npu.graph import Operation, Var
from jax_aclnn._npu.program import ArrayType
from jax_aclnn._npu.values import Value, full

# One over the standard deviation.
_FACTOR = atom("factor", varies=False)


def fuse_norms(graph: Rewriter) -> None:
    for root in graph.operations("rsqrt", "sqrt", last_first=True):
        if not graph.producer(root.operands[0], "add") or not layers.kernels_take(root.type):
            continue
        rows = without_ones(root.type.shape)
        inputs = [
            graph.before_widening(x)
            for x in possible_inputs(graph, root.operands[0], depth=10)
            if x.type.size > root.type.size
            and without_ones(x.type.shape)[: len(rows)] == rows
            and layers.kernels_take(x.type)
        ]
        # A layer norm is also an RMS norm of the deviations, so it is tried first.
        attempts = itertools.product((True, False), dict.fromkeys(inputs), (True, False))
        any(_fuse(graph, root, x, is_centred, has_weight) for is_centred, x, has_weight in attempts)


def _fuse(graph: Rewriter, root: Operation, x: Var, is_centred: bool, has_weight: bool) -> bool:
    shape = x.type.shape
    wide_axes = [axis for axis, size in enumerate(shape) if size != 1]
    first = wide_axes[len(without_ones(root.type.shape))]
    algebra = Algebra(graph, root.type._replace(shape=shape), tuple(range(first, len(shape))))
    algebra.define(x, X)

    def mean(terms: Polynomial) -> Polynomial:
        return terms.sum_along(algebra.length) * (1 / algebra.length)

    deviation = X - mean(X) if is_centred else X
    if (eps := _find_eps(algebra, root.operands[0], mean(deviation * deviation))) is None:
        return False
    algebra.define(root.operands[0], _FACTOR**-2, algebra.across)
    algebra.define(root.results[0], _FACTOR ** (1 if root.name == "rsqrt" else -1), algebra.across)
    normal, gain = deviation * _FACTOR, WEIGHT if has_weight else as_polynomial(1)
    slope = COTANGENT * gain
    level = mean(slope) if is_centred else 0
    formulas = {
        "result": normal * gain,
        "gradient": _FACTOR * (slope - level - normal * mean(slope * normal)),
    }
    if has_weight:
        products = COTANGENT * normal
        formulas["weight_gradient"] = products.sum_across() if algebra.across else products
    layer = layers.find_layer(algebra, root.results[0], formulas)
    if not layer or (has_weight and not layer.weight):
        return False
    _replace(graph, layer, x, first, eps, is_centred)
    return True


def _find_eps(algebra: Algebra, total: Var, variance: Polynomial) -> float | None:
    """If ``total`` is the variance plus a constant."""
    graph = algebra.graph
    for var in possible_inputs(graph, total, depth=3):
        # Flax keeps its variance from being rounded below 0, which the kernel's never is.
        if not (floor := graph.producer(var, "maximum")):
            continue
        for zero, raw in itertools.permutations(floor.operands):
            is_variance = algebra.equals(algebra.formula(raw), variance, algebra.across)
            if graph.number(zero) == 0 and is_variance:
                algebra.define(var, variance, algebra.across)
                for op in graph.users[var]:
                    if op.attributes.get("comparison_direction") == "EQ":
                        other = op.operands[op.operands[0] is var]
                        if other is raw or graph.number(other) == 0:
                            algebra.define(
                                op.results[0], as_polynomial(other is raw), algebra.across
                            )
    for term, constant in itertools.permutations(graph.producers[total].operands):
        eps = algebra.formula(constant)
        number = eps.polynomial.number if eps else None
        is_variance = algebra.equals(algebra.formula(term), variance, algebra.across)
        if number is not None and number >= 0 and is_variance:
            return number
    return None


def _replace(
    graph: Rewriter, layer: Layer, x: Var, first: int, eps: float, is_centred: bool
) -> None:
    shape = x.type.shape
    bias = _absorb_bias(graph, layer, range(first, len(shape))) if is_centred else None
    x = graph.convert(x, layers.kernel_dtype(graph, layer, x))
    # The kernels round their statistics to the weight's dtype.
    weight = [graph.convert(layer.weight, FLOAT32)] if layer.weight else []
    affine = [*weight, *([graph.convert(bias, FLOAT32)] if bias else [])]
    statistic = ArrayType((*shape[:first], *[1] * len(shape[first:])), FLOAT32)
    parameter = ArrayType(shape[first:], FLOAT32)
    options = {"row": shape[first:], "is_centred": is_centred, "has_weight": bool(weight)}
    types = [x.type, *[statistic] * (1 + is_centred)]
    y, *statistics = graph.add("norm", [x, *affine], types, eps=eps, **options)
    forward_position = graph.position_of(layer.result) if layer.result else 0
    if layer.result:
        graph.replace(layer.result, y)
    if not (cotangent := layers.work_on_gradient(graph, layer)):
        return
    operands = [graph.convert(cotangent, x.type.dtype), x, *weight, *statistics]
    types = [x.type, *[parameter] * (1 + is_centred)]
    dx, *totals = graph.add("norm_gradient", operands, types, **options)
    if layer.weight_gradient:
        graph.replace(layer.weight_gradient, totals[0])
    total = _find_bias_gradient(graph, cotangent, first) if bias else None
    if total and graph.position_of(total) > forward_position:  # or the bias might be made from it
        graph.replace(total, totals[1])
    if layer.gradient:
        layers.replace_gradient(graph, layer, dx)


def _absorb_bias(graph: Rewriter, layer: Layer, axes: range) -> Var | None:
    """Moves the layer's result past the addition of a bias, and returns that."""
    if not layer.result or not (addition := graph.only_user(layer.result, "add")):
        return None
    bias = graph.varying_along(addition.operands[addition.operands[0] is layer.result], axes)
    gradients = filter(None, (layer.gradient, layer.weight_gradient))
    if not bias or any(graph.position_of(var) <= graph.position_of(bias) for var in gradients):
        return None
    layer.result = addition.results[0]
    return bias


def _find_bias_gradient(graph: Rewriter, cotangent: Var, first: int) -> Var | None:
    widened = (op.results[0] for op in graph.users[cotangent] if op.name == "convert")
    for var in (cotangent, *widened):
        for op in graph.users[var] if graph.before_widening(var) is cotangent else ():
            is_sum = op.name == "reduce" and combiner_name(op.regions[0]) == "add"
            if (
                is_sum
                and op["dimensions"] == tuple(range(first))
                and graph.number(op.operands[1]) == 0
            ):
                return op.results[0]
    return None


def _split_weight(op: Operation, operands: tuple[Value, ...]) -> list[Value]:
    weight, *rest = operands if op["has_weight"] else (full(op["row"], 1, FLOAT32), *operands)
    return [whole(reshape(weight, op["row"])), *rest]


@rule("norm")
def _norm(op: Operation, x: Value, *affine: Value) -> list[Value]:
    weight, *biases = _split_weight(op, affine)
    x, bias = whole(x), whole(reshape(biases[0], op["row"])) if biases else None
    results = [allocate(var.type) for var in op.results]
    if op["is_centred"]:
        launch_into(kernels.LAYER_NORM, x, op["row"], weight, bias, op["eps"], *results)
    else:
        launch_into(kernels.RMS_NORM, x, weight, op["eps"], *results)
    return results


@rule("norm_gradient")
def _norm_gradient(op: Operation, cotangent: Value, x: Value, *rest: Value) -> list[Value]:
    weight, *statistics = _split_weight(op, rest)
    inputs = whole(cotangent), whole(x)
    results = [allocate(var.type) for var in op.results]
    if op["is_centred"]:
        # The bias is never read, but must be there if its gradient is wanted.
        others = op["row"], *statistics, weight, weight, (True, True, True)
        launch_into(kernels.LAYER_NORM_BACKWARD, *inputs, *others, *results)
    else:
        launch_into(kernels.RMS_NORM_BACKWARD, *inputs, *statistics, weight, *results)
    return results
