"""Which programs, and which steps of loops, are worth capturing as a graph, and can be."""

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import (
    RAGGED_COLLECTIVE,
    Block,
    Case,
    Fetch,
    ForeignCall,
    HostOperation,
    Instruction,
    Launch,
    While,
    walk,
)

# A shorter program is not worth a graph, of which a device has few. A longer loop fits none.
FEWEST_REPLAYED, MOST_REPLAYED = 8, 20_000


def waits(instruction: Instruction) -> bool:
    """Whether it needs the host, which no graph can."""
    if isinstance(instruction, Launch):
        return instruction.kernel == RAGGED_COLLECTIVE or traits_of(instruction.kernel).synchronizes
    return isinstance(instruction, Fetch | HostOperation | ForeignCall)


def count_waits(block: Block) -> int:
    return sum(waits(each) for each, _ in walk(block))


def reads_registers(instruction: Instruction) -> bool:
    """A graph would freeze their values."""
    return isinstance(instruction, Launch) and any(x.registers for x in instruction.arguments)


def is_replayable(body: Block) -> bool:
    """As a whole. The executor counts the launches of the first run, and has the last word."""
    has_steps = any(isinstance(each, While) and each.replays_steps for each, _ in walk(body))
    return not has_steps and not count_waits(body) and _most_launches(body) >= FEWEST_REPLAYED


def should_replay_steps(loop: While, follows_a_wait: bool) -> bool:
    """After a wait, a loop of unknown length has usually had its bound from the device."""
    step = [*loop.condition, *loop.body]
    is_unbounded = loop.trip_count is None and follows_a_wait
    is_too_long = (loop.trip_count or 0) > 1 and _most_launches([loop]) > MOST_REPLAYED
    fits_no_graph = is_unbounded or is_too_long or count_waits(step) > 0
    return fits_no_graph and _most_launches(step) >= FEWEST_REPLAYED


def _most_launches(block: Block) -> int:
    count = 0
    for instruction in block:
        match instruction:
            case Launch():
                count += 1
            case While(condition, _, body, trip_count):
                steps = FEWEST_REPLAYED if trip_count is None else trip_count
                count += steps * _most_launches([*condition, *body])
            case Case(_, branches):
                count += max(map(_most_launches, branches))
    return count
