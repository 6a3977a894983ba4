"""Apply a long formula to many small arrays without compiling it for each."""

from collections.abc import Callable, Sequence

from jax import Array, lax

from jax_aclnn._numerics.cpu.fusion import on_stored
from jax_aclnn._numerics.cpu.sizes import size_on_single_cpu

# Copying an array of this size costs about as much as starting its loop.
_LARGEST_JOINED = 2**12
# XLA's time to compile a concatenation grows with the square of its operands.
_GROUP = 16


def map_joined(formula: Callable[[Array], Array], arrays: Sequence[Array]) -> list[Array]:
    """An elementwise ``formula`` of each of ``arrays``, which have one dtype."""
    small = [i for i, x in enumerate(arrays) if 0 < size_on_single_cpu(x) <= _LARGEST_JOINED]
    results: dict[int, Array] = {}
    for start in range(0, len(small) - _GROUP + 1, _GROUP):
        group = {i: arrays[i] for i in small[start : start + _GROUP]}
        joined = on_stored(formula, lax.concatenate([x.ravel() for x in group.values()], 0))
        pieces = lax.split(joined, [x.size for x in group.values()])
        results |= {i: y.reshape(x.shape) for (i, x), y in zip(group.items(), pieces, strict=True)}
    return [results[i] if i in results else formula(x) for i, x in enumerate(arrays)]
