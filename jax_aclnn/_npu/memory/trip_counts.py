"""Find how many steps a loop takes, if it counts from one constant up to another."""

from jax_aclnn._npu.ir.program import Block, Case, Compute, Instruction, Register, While, map_blocks


def annotate_trip_counts(block: Block) -> list[Instruction]:
    annotated = []
    constants: dict[Register, int | None] = {}
    for instruction in (map_blocks(each, annotate_trip_counts) for each in block):
        match instruction:
            case Compute(register, "copy", [source]):
                constants[register] = source if isinstance(source, int) else constants.get(source)
            case Compute(register):
                constants[register] = None
            case While([Compute(test, "less", [Register() as counter, int(limit)])], predicate):
                start, step = constants.get(counter), _step(counter, instruction.body)
                if test == predicate and start is not None and step > 0:
                    instruction = instruction._replace(trip_count=len(range(start, limit, step)))
        if isinstance(instruction, While | Case):
            constants.clear()
        annotated.append(instruction)
    return annotated


def _step(counter: Register, body: Block) -> int:
    """What the body adds to the counter, or 0 if that is not a constant."""
    ahead = {counter: 0}
    for instruction in body:
        match instruction:
            case Compute(register, "copy", [Register() as source]) if source in ahead:
                ahead[register] = ahead[source]
            case Compute(register, "add", [Register() as source, int(more)]) if source in ahead:
                ahead[register] = ahead[source] + more
            case Compute(register):
                ahead.pop(register, None)
    return ahead.get(counter, 0)
