"""Finds a layer's result and gradients, starting from one operation inside it, such as a tanh.

A kernel does not give the values inside a layer. So a layer is fused only if they lead nowhere but
to the result and the gradients. Forward mode and higher derivatives stay as JAX wrote them.
"""

import dataclasses
import heapq
from collections.abc import Mapping, Sequence

import numpy as np

from jax_aclnn._kernels.kernel import MAX_RANK
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var, without_ones
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.algebra import Algebra, Formula
from jax_aclnn._npu.passes.polynomials import Polynomial, atom
from jax_aclnn._npu.passes.rewriter import Rewriter, before_widening

X, COTANGENT = atom("x"), atom("cotangent")
_MOST_OPERATIONS = 128


@dataclasses.dataclass
class Layer:
    """What was found. A program may lack any of these.

    Attributes:
        dtypes: Those in which the program computes it, apart from sums.
        addends: The gradients from other uses of the input, which JAX has mixed into the sum that
            is ``gradient``.
    """

    result: Var | None = None
    weight: Var | None = None
    cotangent: Var | None = None
    gradient: Var | None = None
    weight_gradient: Var | None = None
    addends: list[Var] = dataclasses.field(default_factory=list)
    dtypes: set[np.dtype] = dataclasses.field(default_factory=set)


def kernels_take(array: ArrayType) -> bool:
    return array.dtype in FLOATS and array.size > 0 and len(array.shape) <= MAX_RANK


def find_layer(
    algebra: Algebra,
    start: Var,
    formulas: Mapping[str, Polynomial],
    weight: Formula | None = None,
    cotangent: Var | None = None,
) -> Layer | None:
    """Follow ``start`` to all that it is used for.

    Args:
        algebra: It knows the input and ``start``.
        start: A value inside the layer.
        formulas: By the names of `Layer`'s fields.
        weight: What stands for the weight, if the layer has one.
        cotangent: If the algebra knows it already.
    """
    graph, layer = algebra.graph, Layer(cotangent=cotangent, dtypes={start.type.dtype})
    pending: list[tuple[int, int, Operation]] = []
    seen: set[Operation] = set()

    def follow(var: Var) -> bool:
        for op in graph.users[var].keys() - seen:
            seen.add(op)
            heapq.heappush(pending, (graph.positions[op], id(op), op))
        return var not in graph.results and len(seen) <= _MOST_OPERATIONS

    if not follow(start):
        return None
    while pending:
        op = heapq.heappop(pending)[2]
        if len(op.results) != 1:
            return None
        if op.name in ("multiply", "divide", "subtract"):
            layer.dtypes.add(op.type.dtype)
        if op.name in ("multiply", "divide"):
            for var in op.operands:
                if not algebra.formula(var):
                    _name_unknown(algebra, layer, var, weight)
        [var] = op.results
        if _record(algebra, layer, var, formulas, weight):
            # The backward pass may read the result, but a gradient is the end of the layer.
            if var is not layer.result:
                algebra.define(var, None)
        elif not (algebra.formula(var) or _adds_or_converts(op)) or not follow(var):
            return None
    return layer if layer.result or layer.gradient else None


def _adds_or_converts(op: Operation) -> bool:
    return op.name in ("add", "convert") and op.type.dtype in FLOATS


def _name_unknown(algebra: Algebra, layer: Layer, var: Var, weight: Formula | None) -> None:
    """The first one is the weight, if there is one, and the next the cotangent."""
    if weight and weight.span is not None and not layer.weight:
        # If it is broadcast along the wrong axes, the algebra will not read it.
        sizes = tuple(algebra.shape[axis] for axis in weight.span)
        while op := var.made_by("broadcast_in_dim", "reshape"):
            if op.name == "reshape" and without_ones(op.operands[0].type.shape) != sizes:
                break
            var = op.operands[0]
        if without_ones(var.type.shape) == sizes:
            layer.weight = before_widening(var)
            algebra.define(layer.weight, *weight)
    elif not layer.cotangent and (var := _before_sum(algebra, var)).type.shape == algebra.shape:
        layer.cotangent = before_widening(var)
        algebra.define(layer.cotangent, COTANGENT)


def _before_sum(algebra: Algebra, var: Var) -> Var:
    """The cotangent may be scaled and summed before it meets the value that we follow."""
    if var.type.shape == algebra.shape:
        return var
    while op := var.made_by("reshape", "reduce", "convert"):
        var = op.operands[0]
    if op := var.made_by("negate", "multiply"):
        return next((each for each in op.operands if not algebra.formula(each)), var)
    return var


def _record(
    algebra: Algebra,
    layer: Layer,
    var: Var,
    formulas: Mapping[str, Polynomial],
    weight: Formula | None,
) -> bool:
    """Whether ``var`` is the layer's result or one of its gradients."""
    spans = {"result": algebra.everywhere, "weight_gradient": weight.span if weight else None}
    for name in filter(formulas.__contains__, spans):
        is_new = getattr(layer, name) is None
        if is_new and algebra.equals(algebra.formula(var), formulas[name], spans[name]):
            setattr(layer, name, var)
            return True
    if layer.gradient or not layer.cotangent or var.type.shape != algebra.shape:
        return False
    sums = _sums(algebra.graph, var, layer.cotangent)
    terms = _terms(var, sums)
    known = {term: formula for term in terms if (formula := algebra.formula(term))}
    # A path around the layer adds the cotangent itself.
    for own in (known.keys(), known.keys() - {layer.cotangent}):
        total = algebra.sum([known[term] for term in terms if term in own])
        if algebra.equals(total, formulas["gradient"], algebra.everywhere):
            # A sum of other terms alone stays whole, since those may cancel.
            mixed = set(own)
            for each in sorted(sums, key=algebra.graph.position_of):
                mixed |= set() if mixed.isdisjoint(sums[each]) else {each}
            parts = _terms(var, {each: sums[each] for each in sums if each in mixed})
            layer.gradient, layer.addends = var, [part for part in parts if part not in own]
            return True
    return False


def _sums(graph: Rewriter, var: Var, cotangent: Var) -> dict[Var, Sequence[Var]]:
    """The additions that end in ``var``, as far back as the backward pass of this layer goes."""
    sums: dict[Var, Sequence[Var]] = {}
    pending, start = [var], graph.position_of(cotangent)
    while pending and len(sums) < _MOST_OPERATIONS:
        op = (var := pending.pop()).made_by("add", "convert")
        is_later = graph.position_of(var) > start
        if op and is_later and all(x.type.dtype in FLOATS for x in op.operands):
            # A sum that is added twice would double the terms at each level.
            if var in sums and op.name == "add":
                return {}
            sums[var] = op.operands
            pending += op.operands
    return sums


def _terms(var: Var, sums: Mapping[Var, Sequence[Var]]) -> list[Var]:
    return [term for x in sums[var] for term in _terms(x, sums)] if var in sums else [var]


def kernel_dtype(graph: Rewriter, layer: Layer, x: Var) -> np.dtype:
    """Half precision only if the program rounds to it all that enters and leaves the kernels."""
    dtype = x.type.dtype
    inputs = map(before_widening, filter(None, (layer.cotangent, *layer.addends)))
    outputs = filter(None, (layer.result, layer.gradient))
    is_same = all(var.type.dtype == dtype for var in inputs)
    are_rounded = all(is_rounded_to(graph, var, dtype) for var in outputs)
    return dtype if is_same and are_rounded else FLOAT32


def is_rounded_to(graph: Rewriter, var: Var, dtype: np.dtype) -> bool:
    """Whether it has this dtype, or is converted to it before any other use."""
    are_rounded = all(op.name == "convert" and op.type.dtype == dtype for op in graph.users[var])
    return var.type.dtype == dtype or (are_rounded and var not in graph.results)


def replace_gradient(graph: Rewriter, layer: Layer, gradient: Var) -> None:
    assert layer.gradient
    for addend in layer.addends:
        operands = [graph.convert(var, layer.gradient.type.dtype) for var in (addend, gradient)]
        gradient = graph.elementwise("add", *operands)
    graph.replace(layer.gradient, gradient)


def work_on_gradient(graph: Rewriter, layer: Layer) -> Var | None:
    """The cotangent, if a backward kernel is needed. New operations then go into that pass."""
    if not (last := layer.gradient or layer.weight_gradient):
        return None
    assert last.producer
    graph.work_on(last.producer)
    return layer.cotangent
