"""Tell a formula where it will run. Slicing and concatenating would gather sharded input."""

import jax

# A user context, so that a formula traced under one answer is not reused under the other.
lowering_for_single_cpu = jax.make_user_context(False)


def single_cpu() -> bool:
    """Whether the formula is being lowered for one CPU device, with nothing left to partition."""
    return lowering_for_single_cpu.value


def sines_call_libm() -> bool:
    """Whether XLA would compute `sin`, `cos` and `tan` one element at a time."""
    return single_cpu() and jax.__version_info__ < (0, 12)
