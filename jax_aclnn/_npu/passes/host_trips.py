"""Gathers the operations that the host must run, so that neighbours make one trip."""

import collections

from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.host import is_collective, name_of
from jax_aclnn._npu.select.selection import computes_in_double, needs_host

# The host does any operation on so few elements faster than it makes another trip.
MOST_SMALL_ELEMENTS = 2**16


def join_host_operations(graph: Rewriter) -> None:
    # For a variable: the last trip that it depends on, and whether that trip could compute it too.
    origins: dict[Var, tuple[int, bool]] = {}
    trips: dict[int, list[Operation]] = collections.defaultdict(list)
    for op in graph.operations():
        earlier = [origins[var] for var in (*op.operands, *op.captures()) if var in origins]
        trip = max((number + (not is_near) for number, is_near in earlier), default=0)
        if _needing_host(op) and _host_can_run(op):
            is_near = True
            trips[trip].append(op)
        elif earlier:
            last = max(number for number, _ in earlier)
            trip, is_near = last, trip == last and _host_can_run(op)
            # The AI CPU is no faster.
            trips[trip] += [op] if is_near and computes_in_double(op) else []
        else:
            continue
        origins |= dict.fromkeys(op.results, (trip, is_near))
    for trip, members in trips.items():
        inside = set(members)
        for op in members:
            for var in (*op.operands, *op.captures()):
                if origins.get(var) == (trip, True) and var.producer not in inside:
                    assert var.producer
                    inside.add(var.producer)
                    members.append(var.producer)
        if len(members) > 1 or (members and not needs_host(members[0])):
            _join(graph, sorted(members, key=graph.positions.__getitem__))


def _steps_of(op: Operation) -> list[Operation]:
    """Those inside a loop or a branch, or else itself."""
    if not op.traits.is_control_flow:
        return [op]
    return [step for region in op.regions for inner in region.body for step in _steps_of(inner)]


def _needing_host(op: Operation) -> list[Operation]:
    return list(filter(needs_host, _steps_of(op)))


def _host_can_run(op: Operation) -> bool:
    """And should: a whole loop goes only if nothing in it is worth the device."""

    def can_run(step: Operation) -> bool:
        if needs_host(step):
            return not step.has_effects and not is_collective(step)
        is_small = all(x.type.size <= MOST_SMALL_ELEMENTS for x in (*step.operands, *step.results))
        is_cheap = step.traits.passes_operands_on or (step is op and op.traits.is_linear_time)
        is_portable = step.traits.is_pure and step.traits.dialect != "aclnn"
        is_portable &= step.name not in ("partition_id", "replica_id")
        return is_portable and (is_small or is_cheap or computes_in_double(step))

    return all(map(can_run, _steps_of(op)))


def _join(graph: Rewriter, members: list[Operation]) -> None:
    inside = set(members)
    made = (var for op in members for var in op.results)
    results = [x for x in made if x in graph.results or not inside.issuperset(graph.users[x])]
    needed = [inner for op in members for inner in _needing_host(op)]
    graph.work_on(next(filter(_needing_host, members)))
    body = Function([], members, results).copy({})
    names = ", ".join(dict.fromkeys(map(name_of, needed)))
    joined = graph.add("on_host", [], [var.type for var in results], [body], names=names)
    for var, new in zip(results, joined, strict=True):
        graph.replace(var, new)
