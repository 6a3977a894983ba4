"""Compare a kernel's results with the jnp lowering's."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

# A few roundings in half precision. In float32, room for the chips' own approximations.
TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
_SMALLEST_SCALE = 1e-3


@dataclasses.dataclass(frozen=True, order=True)
class Difference:
    """The worst element of a result: relative where it is large, and absolute where it is small."""

    size: float = 0.0
    description: str = ""


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def difference(result: Any, reference: Any, saturates: bool) -> Difference:
    """``reference`` is rounded here. A chip that ``saturates`` has no Inf or NaN."""
    with np.errstate(all="ignore"):
        actual = _flat(result)
        expected = _flat(reference).astype(actual.dtype).astype(np.float64)
        actual = actual.astype(np.float64)
        is_finite = np.isfinite(expected)
        # The gradient of a mean is small throughout, and must not pass for that.
        largest = np.abs(expected[is_finite]).max(initial=0)
        scale = np.clip(largest, _SMALLEST_SCALE, 1) if actual.size > 1 else 1
        sizes = np.abs(actual - expected) / (np.abs(expected) + scale)
    sizes[np.isnan(sizes)] = math.inf
    sizes[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    if saturates:
        sizes[~is_finite] = 0
    if not sizes.any():
        return Difference()
    i = sizes.argmax()
    return Difference(float(sizes[i]), f"element {i} is {actual[i]:.7g}, not {expected[i]:.7g}")
