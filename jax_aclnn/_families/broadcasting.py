"""What activations and pairwise losses share: their tensors broadcast to one shape."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import Real, Reduction
from jax_aclnn._families.kernel_rule import KernelRule
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.reductions import NONE
from jax_aclnn._numerics.rounding import rounded_to, to_float32


class BroadcastCall:
    """A call, seen as the same computation on every element of ``shape``."""

    def __init__(self, operator: Operator, call: Call) -> None:
        self._operator, self._call = operator, call
        self.tensors = [name for name in operator.tensors if name in call.operands]
        self.example_shape = lax.broadcast_shapes(*map(call.example_shape, self.tensors))
        self.shape = call.batch_shape + self.example_shape
        dtypes = {call[name].dtype for name in self.tensors}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32

    def is_broadcast(self, name: str) -> bool:
        """If so, the operand's gradient is a sum, which needs float32."""
        return self._call[name].shape != self.shape

    def elements_like(self) -> Array:
        """For abstract evaluation: the type of the result before any reduction."""
        call, rank = self._call, len(self.example_shape)
        tensors = [arguments.cast(call.with_batch_axes(n, rank), self.dtype) for n in self.tensors]
        mapped = [real.name for real in self._operator.reals if call.is_batched(real.name)]
        options = [call.with_batch_axes(name, rank) for name in mapped]
        return functools.reduce(
            arguments.broadcast_with, options, functools.reduce(lax.add, tensors)
        )

    def arguments(self, dtype: np.dtype) -> list[Any]:
        """The tensors in ``dtype`` and of one shape (None if absent), and then the options."""
        call, rank = self._call, len(self.example_shape)
        values: dict[str, Any] = dict.fromkeys(self._operator.tensors)
        for name in self.tensors:
            tensor = call.with_batch_axes(name, rank)
            tensor = to_float32(tensor) if dtype == FLOAT32 else tensor.astype(dtype)
            values[name] = jnp.broadcast_to(tensor, self.shape)
        for option in self._operator.options:
            name = option.name
            value = call.with_batch_axes(name, rank) if call.is_batched(name) else call[name]
            if isinstance(option, Real):
                values[name] = rounded_to(value, self.dtype if option.is_rounded_to_x else FLOAT32)
            elif not isinstance(option, Reduction):
                values[name] = value
        return list(values.values())

    def kernel_takes_options(self, launcher: Launcher, rule: KernelRule) -> bool:
        return rule.takes_options(launcher, self._call, [o.name for o in self._operator.reals])

    def can_launch(self, launcher: Launcher, rule: KernelRule) -> bool:
        return bool(rule.launch_with_array_option) or self.kernel_takes_options(launcher, rule)

    def launch(
        self,
        launcher: Launcher,
        rule: KernelRule,
        *,
        cotangent: Array | None = None,
        result: Array | None = None,
        in_float32: bool = False,
        reduction: int = NONE,
        out_shape: Sequence[int] | None = None,
    ) -> Array:
        """Apply a rule. A backward rule gets the ``cotangent``, and may get a ``result`` for ``x``.

        With a ``reduction``, the kernel reduces by itself, and its output has ``out_shape``.
        """
        takes_options = self.kernel_takes_options(launcher, rule)
        is_wide = in_float32 or self.dtype in rule.widens or not takes_options
        dtype = FLOAT32 if is_wide else self.dtype
        x, *rest = self.arguments(dtype)
        leading = [] if cotangent is None else [cotangent.astype(dtype)]

        def run(*inputs: Any) -> Array:
            named = {p.name: reduction for p in rule.kernel.inputs if p.name == "reduction"}
            shape = self.shape if out_shape is None else out_shape
            out = jax.ShapeDtypeStruct(shape, next(i for i in inputs if isinstance(i, Array)).dtype)
            launch = launcher.elementwise if reduction == NONE else launcher
            return launch(rule.kernel, *inputs, out=out, **named)

        launch = rule.launch if takes_options else rule.launch_with_array_option
        assert launch is not None
        return launch(run, *leading, x if result is None else result, *rest)
