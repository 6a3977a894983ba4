"""What the families of a transformer's layers share."""

import abc
from typing import Any

import jax
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import Real
from jax_aclnn._kernels.launcher import Launcher


class Layer(Operator):
    """An operator with one result, in the dtype of its first tensor, and a formula for one example.

    Its kernels take real options as C numbers, so a call with a traced one uses the formula.
    """

    @abc.abstractmethod
    def of_example(self, call: Call) -> list[Array]:
        """The result and then the residuals, for a call with no batch."""

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        result, *residuals = call.map_examples(self.of_example)
        return self.outputs(call, result, residuals, with_residuals)

    def outputs(
        self, call: Call, result: Array, residuals: Any, with_residuals: bool
    ) -> list[Array]:
        return [arguments.cast(result, call[self.tensors[0]].dtype), *residuals * with_residuals]

    def check_floats(self, call: Call, *names: str) -> None:
        for name in filter(call.operands.__contains__, names):
            arguments.check_tensor(self.name, name, call[name].dtype, call.example_shape(name))

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        is_traced = any(real.name in call.operands for real in self.reals)
        return not is_traced and super().can_launch(launcher, call)

    def _should_trace(self, option: Real, value: object) -> bool:
        return False


def is_at_most(size: Any, limit: int) -> bool:
    """For a kernel's limit. A symbolic size is left for the kernel itself to check."""
    return jax.export.is_symbolic_dim(size) or size <= limit
