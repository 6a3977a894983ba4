"""The one foreach operator that reduces."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.options import check_static
from jax_aclnn._core.samples import Sample
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.foreach_launch import chunks, launch_in_chunks
from jax_aclnn._families.kernel_rule import KernelRule
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.cpu.sums import sum_over

# Before CANN 9.1 the kernel overruns a buffer when one launch has somewhat more elements than this.
MOST_ELEMENTS = 200_000_000


def parse_order(owner: str, value: Any) -> float:
    check_static(owner, "ord", value)
    is_scalar = type(value) in (int, float) or (
        arguments.is_array_like(value) and not np.ndim(value)
    )
    if not is_scalar or math.isnan(value):
        raise AclnnValueError(f"{owner}: ord is {value!r}, but must be a number, such as 2.")
    return float(value)


class ForeachNorm(Foreach):
    """``formula(x, axes, ord)`` takes ``x`` in its own dtype, and gives float32.

    The ``norm`` kernel reduces whole members, and takes any order but 1 for 2 without a word. Where
    that is not enough, ``multiply`` or ``absolute`` does the elementwise part and jnp reduces.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        *,
        norm: Kernel,
        multiply: Kernel,
        absolute: Kernel,
        samples: Sequence[Sample],
    ) -> None:
        super().__init__(name, formula, KernelRule(norm), samples=samples)
        self.kernels = self.forward_kernels = (norm, multiply, absolute)

    def parse_bind(self, *args: Any, **kwargs: Any) -> Call:
        order = parse_order(self.name, kwargs.pop("ord", 2))
        return Call(super().parse_bind(*args, **kwargs).operands, {"ord": order})

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return [lax.reduce_sum(x, _axes(call, name)) for name, x in call.operands.items()]

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        names, members, order = list(call.operands), list(call.operands.values()), call["ord"]
        if order not in (1, 2) or call.batch or launcher.is_partitioned:
            return self._launch_and_reduce(launcher, call, names)
        norms = [jnp.zeros((), x.dtype) for x in members]
        for chunk in chunks(launcher, members):
            inputs = [members[i] for i in chunk]
            size = sum(x.size for x in inputs)
            if jax.export.is_symbolic_dim(size) or size > MOST_ELEMENTS:
                results = self._launch_and_reduce(launcher, call, [names[i] for i in chunk])
            else:
                out = [jax.ShapeDtypeStruct((1,), x.dtype) for x in inputs]
                results = launcher(self.forward_kernels[0], inputs, order, out=out)
            for i, result in zip(chunk, results, strict=True):
                norms[i] = result.reshape(())
        return norms

    def _launch_and_reduce(self, launcher: Launcher, call: Call, names: list[str]) -> list[Array]:
        _, multiply, absolute = self.forward_kernels
        order, members = call["ord"], [[call[name].astype(FLOAT32)] for name in names]
        if order == 2:
            terms = launch_in_chunks(launcher, multiply, lambda run, xs: run(xs, xs), members)
        else:
            terms = launch_in_chunks(launcher, absolute, lambda run, xs: run(xs), members)

        def reduce(terms: Array, axes: tuple[int, ...]) -> Array:
            if order not in (1, 2):
                return self._formula(terms, axes, order)
            return sum_over(terms, axes) if order == 1 else jnp.sqrt(sum_over(terms, axes))

        pairs = zip(names, terms, strict=True)
        return [reduce(x, _axes(call, name)).astype(call[name].dtype) for name, x in pairs]

    def _static(self, call: Call, position: int) -> Any:
        return _axes(call, self.dependencies(position)[0]), call["ord"]

    def _member(self, static: Any, *operands: Array) -> Array:
        return self._formula(*operands, *static).astype(operands[0].dtype)


def _axes(call: Call, name: str) -> tuple[int, ...]:
    rank = call[name].ndim
    return tuple(range(rank - len(call.example_shape(name)), rank))
