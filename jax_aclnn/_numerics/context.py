"""Tell a formula where it will run."""

import jax

# The platform and the number of partitions. A user context, so that a formula traced under one
# answer is not reused under another.
lowering_for = jax.make_user_context(None)


def on_npu() -> bool:
    """Whether it is being lowered for `npu`, where nothing is fused and each operation costs."""
    return lowering_for.value is not None and lowering_for.value[0] == "npu"


def can_branch() -> bool:
    """Whether a branch on the data is cheap: it needs no collective, and no wait for an NPU."""
    return not on_npu() and (lowering_for.value is None or lowering_for.value[1] == 1)
