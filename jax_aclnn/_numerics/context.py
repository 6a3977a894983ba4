"""Tell a formula where it will run. Slicing and concatenating would gather sharded input."""

import jax

from jax_aclnn._compat import VECTORIZES_TRIGONOMETRY

# The platform and the number of partitions. A user context, so that a formula traced under one
# answer is not reused under another.
lowering_for = jax.make_user_context(None)


def single_cpu() -> bool:
    """Whether the formula is being lowered for one CPU device, with nothing left to partition."""
    return lowering_for.value == ("cpu", 1)


def on_npu() -> bool:
    """Whether it is being lowered for `npu`, where nothing is fused and each operation costs."""
    return lowering_for.value is not None and lowering_for.value[0] == "npu"


def can_branch() -> bool:
    """Whether a branch on the data is cheap: it needs no collective, and no wait for an NPU."""
    return not on_npu() and (lowering_for.value is None or lowering_for.value[1] == 1)


def size_on_single_cpu(x: jax.Array) -> int:
    """The number of elements; 0 if it is symbolic, or if the formula is not for one CPU."""
    is_static = all(isinstance(size, int) for size in x.shape)
    return x.size if single_cpu() and is_static else 0


def is_large_on_cpu(x: jax.Array) -> bool:
    """Whether a form that runs faster on one CPU is worth its longer compilation."""
    return size_on_single_cpu(x) >= 2**15


def is_huge_on_cpu(x: jax.Array) -> bool:
    """Whether it is even worth a loop of its own, which XLA cannot fuse with its neighbours."""
    return size_on_single_cpu(x) >= 2**19


def calls_libm() -> bool:
    """Whether XLA would compute `sin` and `cos` one element at a time, as it does `tan`."""
    return single_cpu() and not VECTORIZES_TRIGONOMETRY
