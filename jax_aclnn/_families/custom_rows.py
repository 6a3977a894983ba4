"""When a user's kernel may get a whole batch, or one shard, as a stack of rows."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from jax_aclnn._core.call import Call
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._kernels.kernel import Kernel

GRADIENT = "grad_"

_INTEGER_KINDS = ("i8", "i32", "i64", "u64", "ints")


def parameter_of(operand: str) -> str:
    return operand.partition("[")[0]


@dataclasses.dataclass(frozen=True)
class Rows:
    """The ``core_rank`` and ``axes`` of `define`, for its forward ``kernel``."""

    kernel: Kernel
    core_rank: Mapping[str, int]
    axes: Mapping[str, str | None]

    def check_declaration(self, owner: str) -> None:
        tensors = [p.name for p in self.kernel.inputs if p.is_tensor]
        for name, rank in self.core_rank.items():
            if name not in tensors or not isinstance(rank, numbers.Integral) or rank < 0:
                raise ValueError(
                    f"{owner}: core_rank has {name!r}: {rank!r}, but must map some of the tensors "
                    f"({', '.join(tensors)}) to a number of axes."
                )
        for name, tensor in self.axes.items():
            if name not in self._integers or tensor not in (None, *tensors):
                raise ValueError(
                    f"{owner}: axes has {name!r}: {tensor!r}, but must map some of the integer "
                    f"parameters ({', '.join(self._integers) or 'there is none'}) to one of the "
                    f"tensors ({', '.join(tensors)}) or to None."
                )

    def check(self, owner: str, call: Call) -> None:
        shapes = {name: call.example_shape(name) for name in filter(self.has_rows, call.operands)}
        leading = {shape[: len(shape) - self._core(name)] for name, shape in shapes.items()}
        if len(leading) > 1 or any(len(shape) < self._core(n) for n, shape in shapes.items()):
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
            raise AclnnValueError(
                f"{owner}: got {listed}, but core_rank={dict(self.core_rank)} needs that many "
                "last axes, after leading axes that are the same for all."
            )

    def has_rows(self, name: str) -> bool:
        """Whether an operand, or a parameter of either kernel, has the leading axes."""
        parameter, inputs = parameter_of(name), {p.name for p in self.kernel.inputs}
        parameter = parameter if parameter in inputs else parameter.removeprefix(GRADIENT)
        return parameter in self.core_rank if parameter in inputs else bool(self.core_rank)

    def leading_shape(self, call: Call) -> tuple[int, ...] | None:
        """The batch axes and the axes before a row; None if no operand has rows."""
        for name in filter(self.has_rows, call.operands):
            shape = call.example_shape(name)
            return call.batch_shape + shape[: len(shape) - self._core(name)]
        return None

    def broadcast_to_batch(self, call: Call) -> Call:
        names = filter(self.has_rows, call.operands)
        return call.with_operands({name: call.broadcast_to_batch(name) for name in names})

    def are_independent(self, call: Call) -> bool:
        """False if a marked axis is a leading one, so that this call mixes the rows."""
        return all(self._axes_in_stack(call, name) is not None for name in self._marked(call))

    def can_split(self, call: Call) -> bool:
        """Whether the leading axes may change, with no change in what any integer means."""
        unmarked = [name for name in self._integers if name not in self.axes]
        return (
            self.leading_shape(call) is not None
            and self.are_independent(call)
            and not any(self._may_count_leading_axes(call, name) for name in unmarked)
        )

    def can_take_batch(self, call: Call) -> bool:
        return all(self.has_rows(n) for level in call.batch for n in level) and self.can_split(call)

    def axes_in_stack(self, call: Call) -> dict[str, Any]:
        """The marked parameters, for tensors whose leading axes have become one."""
        return {name: self._axes_in_stack(call, name) for name in self._marked(call)}

    @property
    def _integers(self) -> list[str]:
        return [p.name for p in self.kernel.inputs if p.kind in _INTEGER_KINDS]

    def _core(self, name: str) -> int:
        return self.core_rank[parameter_of(name)]

    def _ranks(self, call: Call, tensor: str | None = None) -> list[tuple[int, int]]:
        """The rank and the core rank of the operands with rows, or of those of one ``tensor``."""
        names = filter(self.has_rows, call.operands)
        return [
            (len(call.example_shape(name)), self._core(name))
            for name in names
            if tensor in (None, parameter_of(name))
        ]

    def _marked(self, call: Call) -> list[str]:
        return [n for n, tensor in self.axes.items() if tensor and self._ranks(call, tensor)]

    def _axes_in_stack(self, call: Call, name: str) -> Any:
        """None unless every axis is within a row. No axis at all often means every axis."""
        value, (ranks, *others) = call["static"][name], set(self._ranks(call, self.axes[name]))
        (rank, core), axes = ranks, _as_tuple(value)
        if others or not axes or not all(-core <= a < 0 or rank - core <= a < rank for a in axes):
            return None
        stacked = tuple(1 + axis % rank - (rank - core) for axis in axes)
        return stacked if isinstance(value, tuple) else stacked[0]

    def _may_count_leading_axes(self, call: Call, name: str) -> bool:
        """Whether an unmarked integer could be an axis other than one from the end of a row."""
        values = _as_tuple(call["static"][name])
        return not values or any(
            -rank - 1 <= value < -core or 0 <= value <= rank
            for value in values
            for rank, core in self._ranks(call)
        )


def _as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)
