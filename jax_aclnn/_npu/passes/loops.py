"""Takes out of a loop what no step changes."""

from jax_aclnn._npu.ir.constants import MOST_FOLDED, number_of
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter


def trip_count(loop: Operation) -> int | None:
    """For a loop that counts up to a constant, as `scan` does."""
    condition, body = loop.regions
    test = condition.results[0].made_by("compare")
    if not test or test["comparison_direction"] != "LT":
        return None
    if test.operands[0] not in condition.parameters or test.operands[0].type.dtype.kind != "i":
        return None
    position = condition.parameters.index(test.operands[0])
    step = body.results[position].made_by("add")
    if not step or step.operands[0] is not body.parameters[position]:
        return None
    start, stop = number_of(loop.operands[position]), number_of(test.operands[1])
    is_counted = number_of(step.operands[1]) == 1 and None not in (start, stop)
    return max(0, stop - start) if is_counted else None


def capture_constant_carries(graph: Rewriter) -> None:
    """JAX carries all that a body reads. Once it reads the outer variable, passes see through."""
    for loop in graph.operations("while"):
        condition, body = loop.regions
        changing = [i for i, var in enumerate(body.parameters) if body.results[i] is not var]
        constant = sorted(set(range(len(loop.operands))) - set(changing))
        if not constant or not changing:
            continue
        body = Function(body.parameters, body.body, [body.results[i] for i in changing])
        regions = [
            region.copy({region.parameters[i]: loop.operands[i] for i in constant})
            for region in (condition, body)
        ]
        initial = [loop.operands[i] for i in changing]
        carried = graph.add("while", initial, [var.type for var in initial], regions)
        results = dict(enumerate(loop.operands)) | dict(zip(changing, carried, strict=True))
        graph.replace_operation(loop, list(results.values()))


def hoist_loop_invariants(graph: Rewriter) -> None:
    for loop in graph.operations("while"):
        # The condition runs at least once.
        splits = _split(loop.regions[0], True), _split(loop.regions[1], bool(trip_count(loop)))
        if not any(op.operands for invariants, _ in splits for op in invariants):
            continue
        regions = []
        for invariants, rest in splits:
            made = [var for op in invariants for var in op.results]
            hoisted = graph.inline(Function([], invariants, made), [])
            regions.append(rest.copy(dict(zip(made, hoisted, strict=True))))
        types = [var.type for var in loop.results]
        graph.replace_operation(loop, graph.add("while", loop.operands, types, regions))


def _split(region: Function, surely_runs: bool) -> tuple[list[Operation], Function]:
    """The operations that can leave, and the region without them."""
    inside: set[Var] = set(region.parameters)
    invariants, kept = [], []
    for op in region.body:
        is_movable = op.traits.is_pure and (surely_runs or not _inflates(op))
        if is_movable and inside.isdisjoint([*op.operands, *op.captures()]):
            invariants.append(op)
        else:
            inside.update(op.results)
            kept.append(op)
    return invariants, Function(region.parameters, kept, region.results)


def _inflates(op: Operation) -> bool:
    """Whether it needs more memory than its operands, which a loop of no steps must not cost."""
    if op.traits.is_view or op.name in ("constant", "iota"):
        return False
    stored = max(map(_stored_size, op.operands), default=0)
    return any(var.type.size > max(stored, MOST_FOLDED) for var in (*op.operands, *op.results))


def _stored_size(var: Var) -> int:
    size = var.type.size
    while var.producer and var.producer.traits.is_view:
        [var] = var.producer.operands
        size = min(size, var.type.size)
    iota = var.made_by("iota")
    return min(size, iota.type.shape[iota["iota_dimension"]]) if iota else size
