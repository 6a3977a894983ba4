"""Launch a foreach kernel on lists of any length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._kernels.kernel import MAX_RANK, Kernel
from jax_aclnn._kernels.launcher import Launcher, Shared

# Up to CANN 9.1 the kernels read only the first 50 members, and say nothing about the rest.
_LONGEST_LIST = 48


def chunks(launcher: Launcher, members: Sequence[Array]) -> list[list[int]]:
    """The positions of the members that are not empty, grouped by launch."""
    filled = [i for i, member in enumerate(members) if 0 not in member.shape]
    # XLA partitions a call's operands alike, and members differ in shape and sharding.
    length = 1 if launcher.is_partitioned else _LONGEST_LIST
    return [filled[start : start + length] for start in range(0, len(filled), length)]


def launch_in_chunks(
    launcher: Launcher,
    kernel: Kernel,
    launch: Callable[..., Sequence[Array]],
    members: Sequence[Sequence[Array]],
    *scalars: Array,
) -> list[Array]:
    """Apply a `KernelRule.launch` to lists of any length. ``members`` is by position, then list."""
    results = [partners[0] for partners in members]
    for chunk in chunks(launcher, results):
        columns = [list(column) for column in zip(*(members[i] for i in chunk), strict=True)]
        run = functools.partial(_run, launcher, kernel=kernel)
        for i, result in zip(chunk, launch(run, *columns, *scalars), strict=True):
            results[i] = result
    return results


def _run(launcher: Launcher, *inputs: Any, kernel: Kernel) -> list[Array]:
    """One launch, whose outputs are like its first list."""

    def within_rank(x: Array) -> Array:
        return x.ravel() if x.ndim > MAX_RANK and not launcher.is_partitioned else x

    def as_input(kind: str, value: Any) -> Any:
        if kind == "tensors":
            return list(map(within_rank, value))
        return Shared(jnp.asarray(value, np.float32).reshape(-1)) if kind == "tensor" else value

    given = [as_input(p.kind, x) for p, x in zip(kernel.inputs, inputs, strict=True)]
    first = next(members for members in inputs if isinstance(members, list))
    rows = first[0].ndim if launcher.is_partitioned else None
    results = launcher(kernel, *given, out=list(map(within_rank, first)), rows=rows)
    return [result.reshape(x.shape) for result, x in zip(results, first, strict=True)]
