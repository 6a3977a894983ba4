"""Sums."""

from jax import Array, lax


def total(values: Array, axes: tuple[int, ...]) -> Array:
    """The sum of float32 ``values`` over ``axes``."""
    return lax.reduce_sum(values, axes)
