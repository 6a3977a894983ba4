"""One rule for each StableHLO operation. Importing a module registers its rules."""

from jax_aclnn._npu.evaluate import RULES
from jax_aclnn._npu.rules import (  # noqa: F401
    collectives,
    control_flow,
    conversions,
    convolution,
    custom_calls,
    division,
    dot,
    functions,
    gather,
    linalg,
    norms,
    random,
    reduce_window,
    reductions,
    scatter,
    shapes,
    shifts,
    sort,
)

__all__ = ["RULES"]
