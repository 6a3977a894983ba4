"""Move work out of a loop if every step would repeat it."""

from jax_aclnn._npu.ir.graph import Function, Operation, Var

# These must not run for a loop of no steps, or are there to be done again.
_STAYS = (
    "while", "case", "custom_call", "optimization_barrier", "all_reduce", "all_gather",
    "reduce_scatter", "all_to_all", "collective_permute",
)  # fmt: skip


def hoist_loop_invariants(function: Function) -> None:
    """Inner loops come first, so that their invariants can leave the outer loops too."""
    body = []
    for op in function.body:
        for region in op.regions:
            hoist_loop_invariants(region)
        if op.name == "while":
            body += [hoisted for region in op.regions for hoisted in _take_invariants(op, region)]
        body.append(op)
    function.body = body


def _take_invariants(loop: Operation, region: Function) -> list[Operation]:
    step = loop.regions[1]
    initial_values = {
        region.parameters[i]: operand
        for i, operand in enumerate(loop.operands)
        if step.results[i] is step.parameters[i]
    }
    inside: set[Var] = set(region.parameters)
    hoisted, kept = [], []
    for op in region.body:
        operands = [initial_values.get(var, var) for var in op.operands]
        is_movable = op.name not in _STAYS and not op.has_effects
        if is_movable and inside.isdisjoint([*operands, *op.read_in_regions()]):
            op.operands = operands
            hoisted.append(op)
        else:
            inside.update(op.results)
            kept.append(op)
    region.body = kept
    return hoisted
