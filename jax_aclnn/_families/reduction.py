"""The `reduction` option of the losses."""

import dataclasses
from typing import Any

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import Integer
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._numerics.reductions import MEAN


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
