"""Compare the kernels with the jnp lowering. `check_operator` and `selftest` both use this."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_aclnn import _settings
from jax_aclnn._trace import trace

LIBRARIES = {"ascend": "cann", "emulator": "emulator"}
# A few roundings.
HALF_PRECISION_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}

# A program is run a few times on small arrays, so compiling it is nearly all the cost.
_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Checker:
    """Runs one function on a kernel backend and in jnp, and counts the ``launches`` by kernel."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        self._function, self._backend = _jit(function), backend
        self.launches: collections.Counter[str] = collections.Counter()

    def on_kernels(self, *arguments: Any) -> Any:
        with _settings.backend(self._backend), trace() as calls:
            results = jax.device_get(self._function(*arguments))
        self.launches.update(c.kernel for c in calls if c.library == LIBRARIES[self._backend])
        return results

    def in_jnp(self, *arguments: Any) -> Any:
        with _settings.backend("xla"):
            return jax.device_get(self._function(*arguments))


def uneven_like(array: Any) -> np.ndarray:
    """A tangent or cotangent that is never 1, and is exact in every dtype."""
    return np.resize([1.5, -0.75, 2.0, 0.5, -1.25], array.shape).astype(jnp.dtype(array.dtype))


def pull_back(function: Callable[[Any], Any], primal: Any) -> Any:
    """The cotangent of ``primal``, for uneven cotangents of the results."""
    results, pullback = jax.vjp(function, primal)
    return pullback(jax.tree.map(uneven_like, results))[0]


@dataclasses.dataclass(frozen=True, order=True)
class Difference:
    """The worst element of a result."""

    size: float = 0.0
    description: str = ""


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def difference(
    result: Any,
    reference: Any,
    scales: tuple[float, float] = (0, math.inf),
    saturates: bool = False,
) -> Difference:
    """Each error is divided by the size of its element plus that of the largest one.

    Args:
        result: What the kernels gave.
        reference: What they should have given. It is rounded to the dtype of ``result``.
        scales: The size of the largest element is clipped to this range.
        saturates: The chip has no Inf or NaN, so only finite references count.
    """
    with np.errstate(all="ignore"):
        actual = _flat(result)
        expected = _flat(reference).astype(actual.dtype).astype(np.float64)
        actual = actual.astype(np.float64)
        is_finite = np.isfinite(expected)
        scale = np.clip(np.abs(expected[is_finite]).max(initial=0), *scales)
        sizes = np.abs(actual - expected) / (np.abs(expected) + scale)
    sizes[np.isnan(sizes)] = math.inf
    sizes[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    if saturates:
        sizes[~is_finite] = 0
    if not sizes.any():
        return Difference()
    i = sizes.argmax()
    return Difference(float(sizes[i]), f"element {i} is {actual[i]:.7g}, not {expected[i]:.7g}")
