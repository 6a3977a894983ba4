"""The arguments of one bound primitive, as every rule sees them."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# For each enclosing `vmap`, outermost first, the operands that it maps. An operand has one leading
# axis for each level that names it.
Batch = tuple[frozenset[str], ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """Operands (arrays, or avals in abstract evaluation) and static options, by name."""

    operands: Mapping[str, Any]
    options: Mapping[str, Any]
    batch: Batch = ()

    def __getitem__(self, name: str) -> Any:
        return self.operands[name] if name in self.operands else self.options[name]

    def is_batched(self, name: str) -> bool:
        return any(name in level for level in self.batch)

    def example_shape(self, name: str) -> tuple[int, ...]:
        return self.operands[name].shape[sum(name in level for level in self.batch) :]

    @functools.cached_property
    def batch_shape(self) -> tuple[int, ...]:
        names = [min(level) for level in self.batch]
        return tuple(
            self.operands[name].shape[sum(name in outer for outer in self.batch[:depth])]
            for depth, name in enumerate(names)
        )

    def replace(self, operands: Mapping[str, Any]) -> "Call":
        return dataclasses.replace(self, operands={**self.operands, **operands})

    def only(self, names: Collection[str]) -> "Call":
        """The call with just these operands, and just the levels that map one of them."""
        operands = {name: self.operands[name] for name in names if name in self.operands}
        levels = (level.intersection(operands) for level in self.batch)
        return Call(operands, self.options, tuple(level for level in levels if level))

    def _missing_axes(self, name: str, rank: int | None) -> list[int]:
        depth = len(self.batch)
        padding = 0 if rank is None else rank - len(self.example_shape(name))
        unmapped = [axis for axis, level in enumerate(self.batch) if name not in level]
        return [*unmapped, *range(depth, depth + padding)]

    def aligned(self, name: str, rank: int | None = None) -> Array:
        """The operand with an axis for every level and ``rank`` more, of size 1 where new."""
        return lax.expand_dims(self.operands[name], self._missing_axes(name, rank))

    def spread(self, name: str) -> Array:
        """The operand, repeated for every example that shares it."""
        return jnp.broadcast_to(self.aligned(name), self.batch_shape + self.example_shape(name))

    def gradient_for(self, name: str, gradient: Array) -> Array:
        """Sum a gradient that has every batch axis over the axes along which the operand grew."""
        missing = self._missing_axes(name, gradient.ndim - len(self.batch))
        shape = self.aligned(name, gradient.ndim - len(self.batch)).shape
        if grown := [axis for axis, size in enumerate(shape) if size != gradient.shape[axis]]:
            gradient = jnp.sum(gradient, grown, jnp.float32, keepdims=True)
        return lax.squeeze(gradient, missing).astype(self.operands[name].dtype)

    def map_examples(self, function: Callable[["Call"], Any]) -> Any:
        """Apply a function of one example under every level's `vmap`."""

        def mapped(operands: Mapping[str, Array]) -> Any:
            return function(Call(operands, self.options))

        for level in reversed(self.batch):
            in_axes = {name: 0 if name in level else None for name in self.operands}
            mapped = jax.vmap(mapped, (in_axes,))
        return mapped(dict(self.operands))
