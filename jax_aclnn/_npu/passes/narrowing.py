"""Products and sums read their operands as they are stored, and not from a wider copy."""

from typing import Any

import numpy as np

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import plain_combiner
from jax_aclnn._npu.ir.dtypes import BFLOAT16, FLOAT32, HALVES, INT8
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.factors import (
    VIEWS,
    Axes,
    MismatchError,
    Placed,
    factors_of,
    look_back,
    new_axes,
    product_axes,
    rearrange,
    size_of,
    varying_factors,
)
from jax_aclnn._npu.passes.layers import is_rounded_to
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.matrices import LONGEST_ROW

# Weights that share a scale along the contracted axis must come in multiples of this.
GROUP_MULTIPLE = 32


def _is_exact(convert: Operation) -> bool:
    before, after = convert.operands[0].type.dtype, convert.type.dtype
    if dtypes.is_float(before) or dtypes.is_float(after):
        return before in HALVES and after == FLOAT32
    return before in dtypes.SUPPORTED and np.can_cast(before, after)


def _narrow_dtype(var: Var) -> np.dtype:
    while (op := var.made_by("convert", *VIEWS)) and (op.name != "convert" or _is_exact(op)):
        [var] = op.operands
    return var.type.dtype


def _narrowed(graph: Rewriter, var: Var) -> Var:
    """The same view, of the array that it was widened from."""
    dtype, views = _narrow_dtype(var), []
    while var.type.dtype != dtype and var.producer:
        views += [var.producer] if var.producer.name in VIEWS else []
        [var] = var.producer.operands
    for op in reversed(views):
        [var] = graph.add(op.name, [var], [op.type._replace(dtype=dtype)], **op.attributes)
    return var


def narrow_products(graph: Rewriter) -> None:
    """The matrix unit multiplies half precision exactly, and adds in float32."""
    for op in graph.operations("dot_general"):
        (left, right), dtype = map(_narrow_dtype, op.operands), op.type.dtype
        if left == right and left in HALVES and dtype in (left, FLOAT32):
            dtype = left if is_rounded_to(graph, op.results[0], left) else dtype
        elif dtype.kind not in "iu" or left.kind not in "biu" or right.kind not in "biu":
            continue
        if [left, right, dtype] != [var.type.dtype for var in (*op.operands, *op.results)]:
            factors = [_narrowed(graph, var) for var in op.operands]
            types = [op.type._replace(dtype=dtype)]
            graph.replace(op.results[0], *graph.add(op.name, factors, types, **op.attributes))


def narrow_sums(graph: Rewriter) -> None:
    """`jnp.sum` widens bfloat16 and rounds the total, which is what the kernel does by itself."""
    for op in graph.operations("reduce"):
        if plain_combiner(op) != "add":
            continue
        is_widened = op.type.dtype == FLOAT32 and _narrow_dtype(op.operands[0]) == BFLOAT16
        if is_widened and is_rounded_to(graph, op.results[0], BFLOAT16):
            x = _narrowed(graph, op.operands[0])
            graph.replace(op.results[0], graph.reduce(x, "add", op["dimensions"]))


def gather_before_widening(graph: Rewriter) -> None:
    """Sharded int8 weights travel as they are, and so reach their product."""
    for op in graph.operations("all_gather"):
        convert = len(op.operands) == 1 and op.operands[0].made_by("convert")
        if convert and convert.operands[0].type.dtype == INT8:
            types = [op.type._replace(dtype=INT8)]
            [gathered] = graph.add(op.name, convert.operands, types, **op.attributes)
            graph.replace(op.results[0], gathered)


def read_int8_weights(graph: Rewriter) -> None:
    """For ``x @ w.astype(x.dtype)`` and ``x @ (w.astype(x.dtype) * scale)``."""
    for op in graph.operations("dot_general"):
        if not all(var.type.size for var in op.operands):
            continue
        sides = [Placed(var, new_axes(var.type.shape)) for var in op.operands]
        for x, weights in (sides, sides[::-1]):
            try:
                axes, _ = product_axes(op, sides[0].axes, sides[1].axes)
                if found := quantised(look_back(weights)):
                    _dequantise_in_product(graph, op, axes, x, weights, *found)
                    break
            except MismatchError as reason:
                graph.miss("product with int8 weights", f"they are widened first, since {reason}")
                break


def quantised(weights: Placed) -> tuple[Placed, Placed | None] | None:
    """The int8 array that this is widened from, and the scale if it has one."""
    op = weights.var.made_by("multiply")
    operands = [look_back(Placed(var, weights.axes)) for var in op.operands] if op else []
    choices: list[Any] = [(weights, None), *([operands, operands[::-1]] if op else [])]
    for widened, scale in choices:
        convert = widened.var.made_by("convert")
        if convert and convert.operands[0].type.dtype == INT8:
            return look_back(Placed(convert.operands[0], widened.axes)), scale
    return None


def _dequantise_in_product(
    graph: Rewriter,
    op: Operation,
    axes: Axes,
    x: Placed,
    weights: Placed,
    integers: Placed,
    scale: Placed | None,
) -> None:
    varying = varying_factors(scale) if scale else set()
    dtype, own, result = op.type.dtype, factors_of(weights.axes), factors_of(axes)
    if dtype not in HALVES or {each.var.type.dtype for each in (x, weights, scale or x)} != {dtype}:
        raise MismatchError("the kernel takes and gives only half precision")
    depth, columns = [f for f in own if f not in result], [f for f in own if f in result]
    rows = [factor for factor in factors_of(x.axes) if factor not in depth]
    if set(rows) & set(columns):
        raise MismatchError("the kernel takes no batch of matrices")
    if size_of(depth) > LONGEST_ROW:
        raise MismatchError(f"the kernel sums at most {LONGEST_ROW:,} terms")
    scales = scale or Placed(graph.constant(np.ones((), dtype)), [])
    groups = depth[: max((i + 1 for i, factor in enumerate(depth) if factor in varying), default=0)]
    if groups and size_of(depth[len(groups) :]) % GROUP_MULTIPLE:
        raise MismatchError(f"its scale is not the same for each {GROUP_MULTIPLE} terms of a sum")
    operands = [
        rearrange(graph, *x, [rows, depth]),
        rearrange(graph, *integers, [depth, columns]),
        rearrange(graph, *scales, [groups, columns if varying else []]),
    ]
    types = [ArrayType((size_of(rows), size_of(columns)), dtype)]
    [product] = graph.add("dequantising_dot", operands, types)
    graph.replace(op.results[0], rearrange(graph, product, [rows, columns], axes))
