"""Takes out of a loop what no step changes."""

from collections.abc import Sequence

import numpy as np

from jax_aclnn._npu.ir.constants import MOST_FOLDED, elementwise_function, number_of
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter


def trip_count(loop: Operation) -> int | None:
    counter = _counter(loop)
    return None if counter is None else len(counter[1])


def values_by_step(loop: Operation, var: Var) -> np.ndarray | None:
    """What a scalar of the body is in each step, if that is a short formula of the counter."""
    if not (counter := _counter(loop)) or len(counter[1]) > MOST_FOLDED:
        return None

    def evaluate(var: Var, depth: int) -> np.ndarray | None:
        if var is counter[0]:
            return np.array(counter[1], var.type.dtype)
        if (number := number_of(var)) is not None:
            return np.full(len(counter[1]), number, var.type.dtype)
        if not depth or not var.producer or not (function := elementwise_function(var.producer)):
            return None
        operands = [evaluate(each, depth - 1) for each in var.producer.operands]
        return None if any(x is None for x in operands) else function(*operands)

    return evaluate(var, depth=6)


def _counter(loop: Operation) -> tuple[Var, range] | None:
    """The body's parameter and its values, if it counts up to a constant, as in `scan`."""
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
    return (body.parameters[position], range(start, stop)) if is_counted else None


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
        _keep_carries(graph, loop, changing, regions)


def remove_dead_carries(graph: Rewriter) -> None:
    for loop in graph.operations("while", last_first=True):
        condition, body = loop.regions
        tested = set(Function([], condition.body, condition.results).captures())
        reads = {var: (*op.operands, *op.captures()) for op in body.body for var in op.results}
        updates = dict(zip(body.parameters, body.results, strict=True))
        carries = zip(loop.results, condition.parameters, body.parameters, strict=True)
        pending = [x for result, y, x in carries if y in tested or graph.is_read(result)]
        pending += (
            var for op in body.body if op.has_effects for var in (*op.operands, *op.captures())
        )
        live: set[Var] = set()
        while pending:
            if (var := pending.pop()) not in live:
                live.add(var)
                pending += [updates[var]] if var in updates else reads.get(var, ())
        kept = [i for i, var in enumerate(body.parameters) if var in live]
        if not kept or len(kept) == len(loop.results):
            continue
        steps = [op for op in body.body if op.has_effects or not live.isdisjoint(op.results)]
        regions = (
            Function([condition.parameters[i] for i in kept], condition.body, condition.results),
            Function([body.parameters[i] for i in kept], steps, [body.results[i] for i in kept]),
        )
        _keep_carries(graph, loop, kept, regions)


def _keep_carries(
    graph: Rewriter, loop: Operation, kept: Sequence[int], regions: Sequence[Function]
) -> None:
    """``regions`` have only these. Each other result of the loop becomes its first value."""
    initial = [loop.operands[i] for i in kept]
    carried = graph.add("while", initial, [var.type for var in initial], regions)
    results = dict(enumerate(loop.operands)) | dict(zip(kept, carried, strict=True))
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
    """The operations that can leave, and the region without them.

    A value that is larger than what it is computed from stays, if it would be held for the whole
    loop. So does all such work, if the loop may run no step.
    """
    inside: set[Var] = set(region.parameters)
    input_sizes: dict[Var, int] = {}
    inflated: set[Var] = set()
    for op in region.body:
        reads = [*op.operands, *op.captures()]
        inputs = max((input_sizes.get(var) or var.stored_size for var in reads), default=0)
        input_sizes |= dict.fromkeys(op.results, max(inputs, MOST_FOLDED))
        touched = () if op.is_free or not op.operands else (*reads, *op.results)
        inflates = any(var.type.size > max(inputs, MOST_FOLDED) for var in touched)
        if not op.traits.is_pure or not inside.isdisjoint(reads) or (inflates and not surely_runs):
            inside.update(op.results)
        elif inflates or (op.is_free and not inflated.isdisjoint(reads)):
            inflated.update(x for x in op.results if x.type.size > max(inputs, MOST_FOLDED))
    read_inside, leaving = set(region.results), set[Operation]()
    read_outside: set[Var] = set()
    for op in reversed(region.body):
        is_held = any(var in inflated and var in read_inside for var in op.results)
        is_held &= read_outside.isdisjoint(op.results)
        stays = is_held or not inside.isdisjoint(op.results) or not op.traits.is_pure
        (read_inside if stays else read_outside).update((*op.operands, *op.captures()))
        leaving |= set() if stays else {op}
    kept = [op for op in region.body if op not in leaving]
    invariants = [op for op in region.body if op in leaving]
    return invariants, Function(region.parameters, kept, region.results)
