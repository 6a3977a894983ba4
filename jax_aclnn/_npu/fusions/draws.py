"""Small random draws that do not depend on each other, such as each layer's key, run as one."""

import collections

from jax_aclnn._npu.fusions.leaves import concatenated
from jax_aclnn._npu.fusions.rewriter import Rewriter
from jax_aclnn._npu.graph import Operation, Var

# Below this a draw costs its launches, and next to nothing for its bytes.
MOST_NUMBERS = 2**14


def merge_small_draws(graph: Rewriter) -> None:
    if sum(op.name == "threefry2x32" for op in graph.function.body) < 2:
        return
    # Draws that have equally long chains of draws behind them cannot depend on each other.
    depths: dict[Var, int] = {}
    groups: dict[int, list[Operation]] = collections.defaultdict(list)
    for op in graph.function.body:
        reads = *op.operands, *op.read_in_regions()
        depth = max((depths.get(var, 0) for var in reads), default=0) + (op.name == "threefry2x32")
        depths |= dict.fromkeys(op.results, depth)
        if op.name == "threefry2x32" and 0 < op.type.size <= MOST_NUMBERS:
            groups[depth].append(op)
    for draws in groups.values():
        if len(draws) > 1:
            _merge(graph, draws)


def _merge(graph: Rewriter, draws: list[Operation]) -> None:
    graph.work_on(draws[0])
    inputs = [
        concatenated(graph, pieces) for pieces in zip(*(op.operands for op in draws), strict=True)
    ]
    outputs = graph.add("threefry2x32", inputs, [inputs[0].type] * 2)
    start = 0
    for op in draws:
        size, piece = op.type.size, op.type._replace(shape=(op.type.size,))
        bounds = {"start_indices": (start,), "limit_indices": (start + size,), "strides": (1,)}
        for result, output in zip(list(op.results), outputs, strict=True):
            if op in graph.positions:
                graph.replace(result, *graph.add("slice", [output], [piece], **bounds))
        start += size
