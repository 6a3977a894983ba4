"""The arguments of one bound primitive, as every rule sees them."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# A level for each enclosing `vmap`, outermost first: the names of the operands that it maps. An
# operand has one leading batch axis for each level that names it.
Batch = tuple[frozenset[str], ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """Operands (arrays, or avals in abstract evaluation) and static options, by name.

    A real option is an operand if it is traced, so ``call[name]`` looks in both places.
    """

    operands: Mapping[str, Any]
    options: Mapping[str, Any]
    batch: Batch = ()

    @classmethod
    def from_params(
        cls,
        arguments: Sequence[Any],
        *,
        operands: Sequence[str],
        settings: Any,
        batch: Batch = (),
        **options: Any,
    ) -> "Call":
        """Rebuild the call from a primitive's arguments and parameters."""
        return cls(dict(zip(operands, arguments, strict=True)), options, batch)

    def to_params(self, settings: Any) -> dict[str, Any]:
        batch = {"batch": self.batch} if self.batch else {}
        return {"operands": tuple(self.operands), "settings": settings, **batch, **self.options}

    def __getitem__(self, name: str) -> Any:
        return self.operands[name] if name in self.operands else self.options[name]

    def with_operands(self, operands: Mapping[str, Any]) -> "Call":
        return Call({**self.operands, **operands}, self.options, self.batch)

    def restricted_to(self, names: Collection[str]) -> "Call":
        """The call with just these operands, and just the levels that map one of them."""
        operands = {name: self.operands[name] for name in names if name in self.operands}
        levels = (level.intersection(operands) for level in self.batch)
        return Call(operands, self.options, tuple(level for level in levels if level))

    def is_batched(self, name: str) -> bool:
        return any(name in level for level in self.batch)

    def example_shape(self, name: str) -> tuple[int, ...]:
        """The operand's shape without its batch axes."""
        return self.operands[name].shape[sum(name in level for level in self.batch) :]

    @functools.cached_property
    def batch_shape(self) -> tuple[int, ...]:
        """The size of each level."""
        names = [min(level) for level in self.batch]
        return tuple(
            self.operands[name].shape[sum(name in outer for outer in self.batch[:depth])]
            for depth, name in enumerate(names)
        )

    def with_batch_axes(self, name: str, rank: int = 0) -> Array:
        """The operand with an axis for every level and at least ``rank`` more; new ones are 1."""
        if not self.batch and self.operands[name].ndim >= rank:
            return self.operands[name]
        return lax.expand_dims(self.operands[name], self._missing_axes(name, rank))

    def broadcast_to_batch(self, name: str) -> Array:
        """The operand, repeated for every example that shares it."""
        shape = self.batch_shape + self.example_shape(name)
        return jnp.broadcast_to(self.with_batch_axes(name), shape)

    def unbroadcast(self, name: str, cotangent: Array) -> Array:
        """Sum a cotangent that has every batch axis down to the operand's shape and dtype."""
        rank = cotangent.ndim - len(self.batch)
        shape = self.with_batch_axes(name, rank).shape
        if grown := [axis for axis, size in enumerate(shape) if size != cotangent.shape[axis]]:
            cotangent = jnp.sum(cotangent, grown, jnp.float32, keepdims=True)
        cotangent = lax.squeeze(cotangent, self._missing_axes(name, rank))
        return cotangent.astype(self.operands[name].dtype)

    def map_examples(self, function: Callable[["Call"], Any]) -> Any:
        """Apply a function of one example under every level's `vmap`."""

        def mapped(operands: Mapping[str, Array]) -> Any:
            # `vmap` sorts a dict's keys, and the members of a list must stay in order.
            return function(Call({name: operands[name] for name in self.operands}, self.options))

        for level in reversed(self.batch):
            in_axes = {name: 0 if name in level else None for name in self.operands}
            mapped = jax.vmap(mapped, (in_axes,))
        return mapped(dict(self.operands))

    def _missing_axes(self, name: str, rank: int) -> list[int]:
        depth, padding = len(self.batch), rank - len(self.example_shape(name))
        unmapped = [axis for axis, level in enumerate(self.batch) if name not in level]
        return [*unmapped, *range(depth, depth + padding)]
