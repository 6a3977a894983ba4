"""Which programs are worth capturing as a graph, and can be."""

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import (
    Block,
    Case,
    Fetch,
    ForeignCall,
    HostOperation,
    Launch,
    While,
    walk,
)

# A shorter program is not worth a graph, of which a device has few.
FEWEST_REPLAYED = 8


def is_replayable(body: Block) -> bool:
    """The executor counts the launches of the first run, and has the last word."""
    waits = (
        isinstance(each, Fetch | HostOperation | ForeignCall)
        or (isinstance(each, Launch) and traits_of(each.kernel).synchronizes)
        for each, _ in walk(body)
    )
    return not any(waits) and _most_launches(body) >= FEWEST_REPLAYED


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
