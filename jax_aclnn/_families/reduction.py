"""The `reduction` option of the losses."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import Integer
from jax_aclnn._errors import AclnnValueError

NONE, MEAN, SUM, BATCH_MEAN = range(4)


@dataclasses.dataclass(frozen=True)
class Reduction(Integer):
    """Stored as the kernels' code: the position of its name."""

    name: str = "reduction"
    default: int = MEAN
    names: tuple[str, ...] = ("none", "mean", "sum")

    def parse(self, owner: str, value: Any) -> int:
        arguments.check_static(owner, self.name, value)
        if isinstance(value, str) and value in self.names:
            return self.names.index(value)
        is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
        if is_integer and 0 <= super().parse(owner, value) < len(self.names):
            return int(value)
        raise AclnnValueError(
            f"{owner}: reduction is {value!r}, but must be "
            f"{arguments.one_of([repr(name) for name in self.names])} "
            f"(or the kernels' {arguments.one_of(range(len(self.names)))})."
        )


def count(sizes: Iterable[Any]) -> Any:
    """A number of elements as a float, because it can overflow int32."""
    return math.prod(
        jnp.asarray(size, jnp.float32) if jax.export.is_symbolic_dim(size) else float(size)
        for size in sizes
    )
