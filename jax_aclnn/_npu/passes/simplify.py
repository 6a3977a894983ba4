"""Small rewrites that save a launch, or that bring the patterns of later passes into view."""

from collections.abc import Hashable

from jax_aclnn._npu.ir import constants
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.structure import structure_of
from jax_aclnn._npu.passes.rewriter import Rewriter, is_widening


def remove_dead_code(graph: Rewriter) -> None:
    graph.remove_dead_code()


def fold_constants(graph: Rewriter) -> None:
    for op in graph.operations():
        # A view of a constant is as good as one, and a bias is known by its broadcast.
        if not op.operands or op.traits.is_view or len(op.results) != 1:
            continue
        values = []
        for var in op.operands:
            if (value := constants.value_of(var)) is None:
                break
            values.append(value)
        else:
            if (folded := constants.evaluate(op, values)) is not None:
                folded = constants.as_one_number_if_it_is(folded)
                graph.replace(op.results[0], graph.constant(folded))


def remove_identities(graph: Rewriter) -> None:
    for op in graph.operations(
        "reshape", "transpose", "broadcast_in_dim", "slice", "convert", "select", "reduce"
    ):
        if same := _same_elements(op):
            graph.replace(op.results[0], same)


def _same_elements(op: Operation) -> Var | None:
    """An earlier variable that equals the result, once it is reshaped."""
    x = op.operands[0]
    inner = x.made_by(op.name)
    if op.name == "reduce":
        # The transpose of a broadcast sums along axes of size 1 too.
        return x if constants.plain_combiner(op) == "add" and x.type.size == op.type.size else None
    if op.name == "slice":
        return x if x.type == op.type else None
    if op.name == "select":
        chosen = constants.number_of(x)
        return None if chosen is None else op.operands[1 if chosen else 2]
    if op.name in ("transpose", "broadcast_in_dim"):
        order = list(op.attributes.get("permutation", op.attributes.get("broadcast_dimensions")))
        if inner and op.name == "transpose":
            x, order = inner.operands[0], [inner["permutation"][axis] for axis in order]
        return x if x.type == op.type and order == sorted(order) else None
    if x.type != op.type and inner and (op.name == "reshape" or is_widening(inner)):
        [x] = inner.operands
    return x if x.type == op.type else None


def multiply_out_powers(graph: Rewriter) -> None:
    """``x ** 2.0`` and ``x ** 3.0``, as XLA does. No generated kernel has a general power."""
    for op in graph.operations("power"):
        x, exponent = op.operands[0], constants.number_of(op.operands[1])
        if op.type.dtype in FLOATS and exponent in (2, 3):
            product = wide = graph.convert(x, FLOAT32)
            for _ in range(int(exponent) - 1):
                product = graph.elementwise("multiply", product, wide)
            graph.replace(op.results[0], graph.convert(product, op.type.dtype))


def merge_repeats(graph: Rewriter) -> None:
    """Of the operations that compute the same from the same operands, only the first stays."""
    firsts: dict[Hashable, Operation] = {}
    for op in graph.operations():
        if op.traits.is_pure or _is_our_kernel(op):
            first = firsts.setdefault(structure_of(op), op)
            if first is not op:
                graph.replace_operation(op, first.results)


def _is_our_kernel(op: Operation) -> bool:
    return op.name == "custom_call" and op["call_target_name"].startswith("jax_aclnn.")
