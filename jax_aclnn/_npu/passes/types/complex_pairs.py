"""Splits complex arrays into their real and imaginary parts.

Each operation is replaced by a `complex` of two real results, which the next one looks through.
So an array stays whole only where it enters or leaves the program or a host operation. Arithmetic
on complex128 is such an operation.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jax_aclnn._npu.ir.constants import number_of, value_of
from jax_aclnn._npu.ir.dtypes import BOOL, COMPLEX64, FLOAT32
from jax_aclnn._npu.ir.graph import Function, Operation, Var, combiner_name, overwrites
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.passes.types import complex_math, fourier

_LINEAR = "add", "subtract", "negate"
_PRODUCTS = "dot_general", "convolution"
_KEPT_WHOLE = "complex", "constant", "custom_call", "to_host", "load_from_host", "store_on_host"


def _is_complex(var: Var) -> bool:
    return var.type.dtype.kind == "c"


def _part_type(var: Var) -> ArrayType:
    return var.type._replace(dtype=np.finfo(var.type.dtype).dtype)


def _parts(graph: Rewriter, var: Var) -> list[Var]:
    if not _is_complex(var := graph.current(var)):
        return [var]
    if op := var.made_by("complex"):
        return list(op.operands)
    if (value := value_of(var)) is not None:
        return [graph.constant(value.real), graph.constant(value.imag)]
    return [graph.add(name, [var], [_part_type(var)])[0] for name in ("real", "imag")]


def _all_parts(graph: Rewriter, variables: Sequence[Var]) -> list[Var]:
    return [part for var in variables for part in _parts(graph, var)]


def _part_types(variables: Sequence[Var]) -> list[ArrayType]:
    return [
        each for x in variables for each in ([_part_type(x)] * 2 if _is_complex(x) else [x.type])
    ]


def _joined(graph: Rewriter, parts: Sequence[Var], like: Sequence[Var]) -> list[Var]:
    """The inverse of `_all_parts`."""
    rest = iter(parts)
    return [
        graph.add("complex", [next(rest), next(rest)], [x.type])[0]
        if _is_complex(x)
        else next(rest)
        for x in like
    ]


def split_complex(graph: Rewriter) -> None:
    for op in graph.operations():
        if any(map(_is_complex, (*op.operands, *op.results))) and (parts := _split(graph, op)):
            graph.replace_operation(op, _joined(graph, parts, op.results))


def _split(graph: Rewriter, op: Operation) -> list[Var] | None:
    """The parts of its results, or None if it stays."""
    if op.name in _KEPT_WHOLE:
        return None
    if op.name in ("real", "imag"):
        [x] = op.operands
        is_known = x.made_by("complex") or value_of(x) is not None
        return [_parts(graph, x)[op.name == "imag"]] if is_known else None
    if op.name in ("convert", "iota"):
        return _convert(graph, op)
    if op.traits.is_control_flow or op.name == "optimization_barrier":
        regions = [_split_signature(graph, region) for region in op.regions]
        return graph.add(op.name, _all_parts(graph, op.operands), _part_types(op.results), regions)
    if _is_linear(op):
        return _for_each_part(graph, op)
    if any(var.type.dtype.itemsize > COMPLEX64.itemsize for var in (*op.operands, *op.results)):
        return None
    if not all(var.type.size for var in (*op.operands, *op.results)) and op.traits.is_pure:
        return None if op.regions else [graph.full(each, 0) for each in _part_types(op.results)]
    if op.name in _PRODUCTS:
        return _product(graph, op)
    parts = _all_parts(graph, op.operands)
    if op.name == "fft":
        return graph.call(fourier.fft, *parts, kind=op["fft_type"], lengths=tuple(op["fft_length"]))
    if op.name == "cholesky":
        return graph.call(complex_math.cholesky, *parts, lower=op.attributes.get("lower", False))
    if op.name == "triangular_solve":
        names = "left_side", "lower", "unit_diagonal", "transpose_a"
        return graph.call(complex_math.triangular_solve, *parts, **{x: op[x] for x in names})
    name = op.attributes.get("comparison_direction", op.name)
    if name not in complex_math.FUNCTIONS:
        return None
    return graph.call(complex_math.apply, *parts, name=name)


def _is_linear(op: Operation) -> bool:
    """Whether it only moves, adds or subtracts elements, so that the parts never meet."""
    if not op.regions:
        return op.name in _LINEAR or op.traits.passes_operands_on
    body = op.regions[-1]
    only_sets = op.name == "scatter" and overwrites(body)
    return len(op.regions) == 1 and (only_sets or combiner_name(body) in _LINEAR)


def _for_each_part(graph: Rewriter, op: Operation) -> list[Var]:
    operands, results = [_parts(graph, var) for var in op.operands], []
    types = [_part_type(var) if _is_complex(var) else var.type for var in op.results]
    for i in (0, -1):
        regions = list(map(_as_real, op.regions))
        results.append(
            graph.add(op.name, [x[i] for x in operands], types, regions, **op.attributes)
        )
    return [
        x
        for var, *pair in zip(op.results, *results, strict=True)
        for x in pair[: 1 + _is_complex(var)]
    ]


def _as_real(body: Function) -> Function:
    real = {var: Var(_part_type(var)) for var in body.parameters}
    steps = []
    for op in body.body:
        result = real[op.results[0]] = Var(_part_type(op.results[0]))
        steps.append(
            Operation(op.name, [real[x] for x in op.operands], [result], {}, [], op.source)
        )
    return Function([real[x] for x in body.parameters], steps, [real[x] for x in body.results])


def _split_signature(graph: Rewriter, region: Function) -> Function:
    """It takes and returns parts. Its own turn in this pass then removes the whole arrays."""
    parameters = list(map(Var, _part_types(region.parameters)))
    editor = Rewriter(Function([], [], []), graph.module)
    results = editor.inline(region, _joined(editor, parameters, region.parameters))
    results = _all_parts(editor, results)
    return Function(parameters, list(editor.positions), results)


def _convert(graph: Rewriter, op: Operation) -> list[Var]:
    [result] = op.results
    if op.name == "iota":
        parts = graph.add(op.name, [], [_part_type(result)], **op.attributes)
    else:
        parts = _parts(graph, *op.operands)
    if result.type.dtype == BOOL:
        return graph.add("or", [graph.convert(part, BOOL) for part in parts], [result.type])
    if not _is_complex(result):
        return [graph.convert(parts[0], result.type.dtype)]
    parts = [graph.convert(part, _part_type(result).dtype) for part in parts]
    return parts if len(parts) == 2 else [*parts, graph.full(_part_type(result), 0)]


def _product(graph: Rewriter, op: Operation) -> list[Var]:
    """Up to four real ones. A real factor has no imaginary part to multiply."""
    real = op.type._replace(dtype=FLOAT32)
    totals: list[Var | None] = [None, None]
    sides = (enumerate(_parts(graph, var)) for var in op.operands)
    for (i, x), (j, y) in itertools.product(*sides):
        if (i and number_of(x) == 0) or (j and number_of(y) == 0):
            continue
        factors = [graph.convert(var, FLOAT32) for var in (x, y)]
        term = graph.add(op.name, factors, [real], **op.attributes)
        if total := totals[(i + j) % 2]:
            term = graph.add("subtract" if i and j else "add", [total, *term], [real])
        [totals[(i + j) % 2]] = term
    return [total or graph.full(real, 0) for total in totals]
