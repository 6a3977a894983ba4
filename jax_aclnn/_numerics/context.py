"""Tell a formula when it may reshape and concatenate, which would gather sharded input."""

import jax

# A user context, so that a formula traced under one answer is not reused under the other.
lowering_for_single_cpu = jax.make_user_context(False)


def single_cpu() -> bool:
    """Whether the formula is being lowered for one CPU device, with nothing left to partition."""
    return lowering_for_single_cpu.value
