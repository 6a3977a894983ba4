"""Shows later passes the constants and broadcasts that `jax.checkpoint` puts behind a barrier."""

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter


def see_through_barriers(graph: Rewriter) -> None:
    """What follows from constants alone goes around a barrier, and a broadcast goes behind it."""
    is_constant: dict[Var, bool] = {}
    for barrier in graph.operations("optimization_barrier"):
        chains = {x: _broadcasts(x) for x in barrier.operands if not _is_constant(x, is_constant)}
        if len(chains) == len(barrier.operands) and not any(chains.values()):
            continue
        roots = [chain[0].operands[0] if chain else var for var, chain in chains.items()]
        passed = graph.add(barrier.name, roots, [var.type for var in roots])
        results = {}
        for (var, chain), result in zip(chains.items(), passed, strict=True):
            for op in chain:
                result = graph.add_like(op, [result], op.type.shape)
            results[var] = result
        graph.replace_operation(barrier, [results.get(var, var) for var in barrier.operands])


def _broadcasts(var: Var) -> list[Operation]:
    """Those that end in ``var``, in their order."""
    chain: list[Operation] = []
    while op := var.made_by("broadcast_in_dim"):
        chain.insert(0, op)
        [var] = op.operands
    return chain


def _is_constant(last: Var, known: dict[Var, bool]) -> bool:
    pending = [last]
    while pending:
        op = (var := pending[-1]).producer
        if not op or not (op.traits.is_linear_time and not op.captures()):
            known[var] = False
        elif unknown := [operand for operand in op.operands if operand not in known]:
            pending += unknown
            continue
        else:
            known[var] = all(known[operand] for operand in op.operands)
        pending.pop()
    return known[last]
