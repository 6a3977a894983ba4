"""Makes a backward `scan` compute an attention's weights again, in place of reading them.

Without remat, the forward loop saves each layer's weights in a stack, which hides half of the
attention from each loop. After this pass it saves the attention's inputs, and both loops fuse.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.passes.attention.fuse import candidates, find
from jax_aclnn._npu.passes.factors import MismatchError
from jax_aclnn._npu.passes.loops import values_by_step
from jax_aclnn._npu.passes.rewriter import Rewriter


class _Stack(NamedTuple):
    """The carry at ``position``. Each step writes a row of it, which a later loop reads."""

    position: int
    write: Operation
    reads: list[Operation]


def recompute_attention_residuals(graph: Rewriter) -> None:
    for forward in graph.operations("while"):
        readers = {op for var in forward.results for op in graph.users[var] if op.name == "while"}
        for backward in sorted(readers, key=graph.positions.__getitem__)[:1]:
            body = Rewriter(forward.regions[1], graph.module)
            stacks = list(_stacks(graph, body, forward, backward))
            cheap = _values_of_attentions(body, {x.write for x in stacks}) if stacks else set()
            if stacks := [each for each in stacks if each.write.operands[1] in cheap]:
                _recompute(graph, forward, backward, stacks, cheap)
                graph.commit()


def _stacks(
    graph: Rewriter, body: Rewriter, forward: Operation, backward: Operation
) -> Iterator[_Stack]:
    """Those that are written whole and only read by rows, all in the same two orders."""
    later, orders = Rewriter(backward.regions[1], graph.module), None
    outside_its_body = {*backward.operands, *backward.regions[0].captures(), *graph.results}
    for position, carry in enumerate(body.function.parameters):
        stack = forward.results[position]
        write, reads = body.only_user(carry, "dynamic_update_slice"), list(later.users[stack])
        if not write or write.operands[0] is not carry or body.users[write.results[0]]:
            continue
        if body.function.results[position] is not write.results[0] or not reads:
            continue
        if set(graph.users[stack]) != {backward} or stack in outside_its_body | later.results:
            continue
        rows = _rows(forward, write), *(_rows(backward, read) for read in reads)
        is_whole = rows[0] and sorted(rows[0]) == list(range(stack.type.shape[0]))
        if is_whole and rows[1] and len(set(rows[1:])) == 1 and orders in (None, rows[:2]):
            orders = rows[:2]
            yield _Stack(position, write, reads)


def _rows(loop: Operation, op: Operation) -> tuple[int, ...] | None:
    """The whole row that ``op`` reads or writes in each step."""
    if op.name not in ("dynamic_slice", "dynamic_update_slice"):
        return None
    shape, is_read = op.operands[0].type.shape, op.name == "dynamic_slice"
    row = op.results[0] if is_read else op.operands[1]
    if not shape or row.type.shape != (1, *shape[1:]):
        return None
    indices = values_by_step(loop, op.operands[-len(shape)])
    return None if indices is None else tuple(indices.tolist())


def _values_of_attentions(body: Rewriter, writes: Container[Operation]) -> set[Var]:
    """Of each attention that only ``writes`` keep from fusing, with the views of its inputs."""
    values: set[Var] = set()
    for power, path, _ in candidates(body):
        try:
            found = find(body, power, path, writes)
        except MismatchError:
            continue
        if found.escapes or not found.outputs:
            continue
        values |= found.inside
        pending = [each.root.var for each in found.inputs()]
        # A mask may be much larger than what it is made of.
        made, most = list(pending), max(side.used.var.type.size for side in found.sides)
        for var in made:
            op = var.producer
            is_cheap = op and (op.is_elementwise or op.traits.is_view or op.name == "iota")
            if op and is_cheap and var.type.size > most and var not in values:
                values.add(var)
                made += op.operands
        values.update(results := [output.var for _, output, _ in found.outputs])
        pending += results
        for var in pending:
            for op in body.users[var]:
                varying = [operand for operand in op.operands if number_of(operand) is None]
                is_cheap = op.traits.is_view or op.name in ("convert", "multiply", "divide")
                if is_cheap and varying == [var]:
                    values.add(op.results[0])
                    pending.append(op.results[0])
    return values


def _recompute(
    graph: Rewriter, forward: Operation, backward: Operation, stacks: list[_Stack], cheap: set[Var]
) -> None:
    body, saved = forward.regions[1], [each.write.operands[1] for each in stacks]
    needed, steps = set(saved), list[Operation]()
    for op in reversed(body.body):
        if not needed.isdisjoint(op.results) and (op.is_free or op.results[0] in cheap):
            steps.insert(0, op)
            needed.update(op.operands)
    own = {*body.parameters, *(var for op in body.body for var in op.results)}
    inputs = [var for var in Function([], steps, saved).captures() if var in own]

    # An input that the loop scans over is a row of a stack already.
    write, sources = stacks[0].write, {}
    for var in inputs:
        read = var.made_by("dynamic_slice")
        if read and read.operands[0] not in own and _rows(forward, read) == _rows(forward, write):
            sources[var] = read.operands[0]
    others = [var for var in inputs if var not in sources]
    sources |= zip(others, _save(graph, forward, others, write), strict=True)

    original = backward.regions[1]
    later = Rewriter(original.copy({}), graph.module)
    copies = dict(zip(original.body, later.function.body, strict=True))
    first = min((op for each in stacks for op in each.reads), key=original.body.index)
    order = _rows(backward, first)
    reads = (op for op in original.body if op.name == first.name and _rows(backward, op) == order)
    rows = {graph.current(op.operands[0]): copies[op].results[0] for op in reads}
    later.work_on(copies[first])
    for stack in sources.values():
        if stack not in rows:
            row = stack.type._replace(shape=(1, *stack.type.shape[1:]))
            operands = [stack, *_starts(later, copies[first].operands[1], stack)]
            [rows[stack]] = later.add(first.name, operands, [row], slice_sizes=row.shape)
    arguments = [later.reshape(rows[sources[var]], var.type.shape) for var in inputs]
    values = later.inline(Function(inputs, steps, saved), arguments)
    for each, value in zip(stacks, values, strict=True):
        for read in each.reads:
            later.replace(copies[read].results[0], value)
    later.commit()
    graph.work_on(backward)
    regions, types = [backward.regions[0], later.function], [var.type for var in backward.results]
    graph.replace_operation(backward, graph.add("while", backward.operands, types, regions))


def _save(graph: Rewriter, loop: Operation, values: list[Var], like: Operation) -> list[Var]:
    """Gives the loop a stack for each of these values, with writes ``like`` that one."""
    (condition, body), length = loop.regions, like.type.shape[0]
    types = [var.type._replace(shape=(length, *var.type.shape)) for var in values]
    editor, carries = Rewriter(Function([], [], []), graph.module), list(map(Var, types))
    written = []
    for var, carry in zip(values, carries, strict=True):
        row = editor.reshape(var, (1, *var.type.shape))
        operands = [carry, row, *_starts(editor, like.operands[2], carry)]
        written += editor.add("dynamic_update_slice", operands, [carry.type])
    regions = (
        Function([*condition.parameters, *map(Var, types)], condition.body, condition.results),
        Function(
            [*body.parameters, *carries], [*body.body, *editor.positions], [*body.results, *written]
        ),
    )
    initial = [*loop.operands, *(graph.full(each, 0) for each in types)]
    results = graph.add("while", initial, [var.type for var in initial], regions)
    graph.replace_operation(loop, results[: len(loop.results)])
    return results[len(loop.results) :]


def _starts(graph: Rewriter, index: Var, stack: Var) -> list[Var]:
    zero = graph.full(index.type, 0)
    return [index, *[zero] * (len(stack.type.shape) - 1)]
