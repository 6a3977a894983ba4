"""When a form for one CPU applies. Slicing and concatenating would gather sharded input."""

import jax

from jax_aclnn._compat import VECTORIZES_TRIGONOMETRY
from jax_aclnn._numerics.context import lowering_for


def single_cpu() -> bool:
    """Whether the formula is being lowered for one CPU device, with nothing left to partition."""
    return lowering_for.value == ("cpu", 1)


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
