"""Small random draws that do not depend on each other, such as each layer's key, run as one."""

from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.passes.joining import concatenated, independent_groups, replace_by_slices
from jax_aclnn._npu.passes.rewriter import Rewriter

# Below this a draw costs its launches, and next to nothing for its bytes.
MOST_NUMBERS = 2**14


def _is_small_draw(op: Operation) -> bool:
    return op.name == "threefry2x32" and 0 < op.type.size <= MOST_NUMBERS


def merge_small_draws(graph: Rewriter) -> None:
    if sum(map(_is_small_draw, graph.function.body)) < 2:
        return
    for draws in independent_groups(graph, _is_small_draw):
        if len(draws := [op for op in draws if op in graph.positions]) > 1:
            graph.work_on(draws[0])
            operands = zip(*(op.operands for op in draws), strict=True)
            results = list(zip(*(op.results for op in draws), strict=True))
            inputs = [concatenated(graph, pieces) for pieces in operands]
            outputs = graph.add("threefry2x32", inputs, [inputs[0].type] * 2)
            for pieces, output in zip(results, outputs, strict=True):
                replace_by_slices(graph, pieces, output)
