"""The reductions of a loss, and the count that a mean divides by."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

# The values of a loss's `reduction`, numbered as the kernels number them.
NONE, MEAN, SUM, BATCH_MEAN = range(4)


def element_count(sizes: Iterable[Any]) -> Any:
    """A number of elements as a float, because it can overflow int32."""
    return math.prod(
        jnp.asarray(size, jnp.float32) if jax.export.is_symbolic_dim(size) else float(size)
        for size in sizes
    )
