"""One rule for each StableHLO operation. Importing a module registers its rules."""

from jax_aclnn._npu.select.rules import (  # noqa: F401
    collectives,
    control_flow,
    conversions,
    convolution,
    custom_calls,
    division,
    dot,
    functions,
    gather,
    layers,
    linalg,
    lu,
    random,
    reduce_window,
    reductions,
    scaled_sums,
    scatter,
    shapes,
    shifts,
    sort,
)
