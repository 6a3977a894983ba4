"""Cheaper forms of matrix products and convolutions, which may take over a neighbour's work."""

import itertools
import math
import re
from collections.abc import Container

from jax_aclnn._npu.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.matcher import look_through, whole_view
from jax_aclnn._npu.passes.rewriter import Rewriter

_OTHER_SIDE = {"lhs": "rhs", "rhs": "lhs"}
# By the type in which an algorithm multiplies once: the factors' dtype, and the precision.
_ALGORITHMS = {"bf16": (BFLOAT16, "DEFAULT"), "f16": (FLOAT16, "DEFAULT"), "tf32": (None, "HIGH")}


def apply_dot_algorithms(graph: Rewriter) -> None:
    """An algorithm becomes casts of the factors, or the precision that serves it."""
    for op in graph.operations("dot_general"):
        if "algorithm" not in op.attributes or any(x.type.dtype not in FLOATS for x in op.operands):
            continue
        fields = dict(re.findall(r"(\w+) = (\w+)", op["algorithm"].text))
        types = {fields["lhs_precision_type"], fields["rhs_precision_type"]}
        kind = types.pop() if len(types) == 1 and fields["num_primitive_operations"] == "1" else ""
        dtype, precision = _ALGORITHMS.get(kind, (None, "HIGHEST"))
        factors = [graph.convert(var, dtype) if dtype else var for var in op.operands]
        attributes = {name: x for name, x in op.attributes.items() if name != "algorithm"}
        attributes["precision_config"] = precision, precision
        graph.replace_operation(op, graph.add(op.name, factors, [op.type], **attributes))


def multiply_thin_products(graph: Rewriter) -> None:
    """``einsum("...k,k->...k")`` and ``einsum("bk,bk->b")`` have no matrix to multiply.

    As plain arithmetic they fuse with their neighbours, and the matrix unit would only pad them.
    """
    for op in graph.operations("dot_general"):
        if not all(x.type.dtype in FLOATS and x.type.size for x in (*op.operands, *op.results)):
            continue
        *factor_axes, result_axes = _named_axes(op)
        sizes = {
            name: size
            for var, axes in zip(op.operands, factor_axes, strict=True)
            for name, size in zip(axes, var.type.shape, strict=True)
        }
        summed = [name for name, size in sizes.items() if name not in result_axes and size > 1]
        are_rows_paired = all(x.type.size == math.prod(sizes.values()) for x in op.operands)
        # Only a generated kernel sums the products without storing them.
        if summed and not (are_rows_paired and op.type.size > 1 and graph.module.vector_cores):
            continue
        # The larger factor keeps its order, so that the transpose which einsum adds cancels.
        is_left_larger = op.operands[0].type.size >= op.operands[1].type.size
        order = list(dict.fromkeys(itertools.chain(*factor_axes[:: 1 if is_left_larger else -1])))
        is_mixed = any(x.type.dtype != op.type.dtype for x in op.operands)
        dtype = FLOAT32 if summed or is_mixed else op.type.dtype
        shape = tuple(sizes[name] for name in order)
        factors = [
            graph.broadcast(graph.convert(var, dtype), shape, list(map(order.index, axes)))
            for var, axes in zip(op.operands, factor_axes, strict=True)
        ]
        [product] = graph.add("multiply", factors, [factors[0].type])
        if summed:
            product = graph.reduce(product, "add", sorted(map(order.index, summed)))
        kept = [name for name in order if name in result_axes]
        product = graph.reshape(product, tuple(sizes[name] for name in kept))
        product = graph.convert(product, op.type.dtype)
        permutation = tuple(map(kept.index, result_axes))
        graph.replace_operation(
            op, graph.add("transpose", [product], [op.type], permutation=permutation)
        )


def _named_axes(dot: Operation) -> tuple[list[int], list[int], list[int]]:
    """Those of both factors and of the result. Axes that the product lines up share a name."""
    numbers, (left, right) = dot["dot_dimension_numbers"], (len(x.type.shape) for x in dot.operands)
    lhs_batch, rhs_batch, lhs_summed, rhs_summed = (
        list(numbers[f"{side}_{kind}_dimensions"])
        for kind in ("batching", "contracting")
        for side in ("lhs", "rhs")
    )
    shared = dict(zip(rhs_batch + rhs_summed, lhs_batch + lhs_summed, strict=True))
    lhs, rhs = list(range(left)), [shared.get(axis, left + axis) for axis in range(right)]
    return lhs, rhs, lhs_batch + [name for name in lhs + rhs if name not in shared.values()]


def absorb_reversals(graph: Rewriter) -> None:
    """An input's gradient flips the weight, and the transposed kernel would flip it back."""
    for op in graph.operations("convolution"):
        flip = op.operands[1].made_by("reverse")
        space = op["dimension_numbers"]["kernel_spatial_dimensions"]
        is_plain = not any(op.attributes.get("window_reversal", ()))
        if is_plain and flip and set(flip["dimensions"]) <= set(space):
            flags = tuple(axis in flip["dimensions"] for axis in space)
            operands = op.operands[0], flip.operands[0]
            unflipped = graph.add_like(op, operands, op.type.shape, window_reversal=flags)
            graph.replace(op.results[0], unflipped)


def _axis_counts(dot: Operation) -> tuple[int, int]:
    """How many of the result's axes are the batch's, and how many the right factor's."""
    numbers = dot["dot_dimension_numbers"]
    batch, contracted = (
        len(numbers[f"rhs_{kind}_dimensions"]) for kind in ("batching", "contracting")
    )
    return batch, len(dot.operands[1].type.shape) - batch - contracted


def swap_factors(graph: Rewriter) -> None:
    """JAX writes a weight's gradient as the transpose of a product."""
    for op in graph.operations("transpose"):
        if not (dot := graph.single_use_producer(op.operands[0], "dot_general")):
            continue
        (batch, right), rank = _axis_counts(dot), len(dot.type.shape)
        swapped = (*range(batch), *range(rank - right, rank), *range(batch, rank - right))
        if op["permutation"] == swapped and op.type.dtype in FLOATS:
            numbers = dot["dot_dimension_numbers"]
            numbers = {_OTHER_SIDE[name[:3]] + name[3:]: axes for name, axes in numbers.items()}
            factors, shape = dot.operands[::-1], op.type.shape
            product = graph.add_like(dot, factors, shape, dot_dimension_numbers=numbers)
            graph.replace(op.results[0], product)


def absorb_biases(graph: Rewriter) -> None:
    for addition in graph.operations("add"):
        for result, addend in itertools.permutations(addition.operands):
            op = graph.single_use_producer(result, "dot_general", "convolution")
            if not op or not all(x.type.dtype in FLOATS and x.type.size for x in op.operands):
                continue
            if op.type.dtype in FLOATS and (bias := _as_bias(op, addend)):
                name = "biased_dot" if op.name == "dot_general" else "biased_convolution"
                graph.work_on(op)
                biased = graph.add(name, [*op.operands, bias], [op.type], **op.attributes)
                graph.replace_operation(addition, biased)
                break


def _as_bias(op: Operation, addend: Var) -> Var | None:
    if op.name == "convolution":
        return varying_along(addend, [op["dimension_numbers"]["output_feature_dimension"]])
    (batch, right), rank = _axis_counts(op), len(op.type.shape)
    return None if batch else varying_along(addend, range(rank - right, rank))


def varying_along(var: Var, axes: Container[int]) -> Var | None:
    """The array that ``var`` repeats, if it varies along these axes, in order, and no other."""
    whole = whole_view(var)
    source = look_through(whole)
    return source.var if source.span == tuple(i for i in whole.span if i in axes) else None
