"""Operators that normalise along one axis, and whose backward kernel takes their result."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import Integer
from jax_aclnn._core.samples import ANY, Sample, complete, uniform
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._kernels.kernel import MAX_RANK, Kernel
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.rounding import to_float32


class AlongAxis(Operator):
    """An operator ``f(x, axis)``.

    ``formula(x, axis)`` and ``vjp(x, cotangent, axis)`` take their arrays in their own dtype. The
    residual is the float32 result: one that was rounded to half precision would spoil the gradient.
    """

    has_residuals = True

    def __init__(
        self,
        name: str,
        formula: Callable[[Array, int], Array],
        vjp: Callable[[Array, Array, int], Array],
        forward: Kernel,
        backward: Kernel,
    ) -> None:
        self._formula, self._vjp = formula, vjp
        super().__init__(
            name,
            tensors=["x"],
            options=[Integer("axis", -1)],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete([Sample(), Sample(axis=0)], name, uniform(ANY)),
        )

    def check(self, call: Call) -> None:
        shape = call.example_shape("x")
        arguments.check_tensor(self.name, "x", call["x"].dtype, shape)
        rank = max(len(shape), 1)
        if not -rank <= call["axis"] < rank:
            raise AclnnValueError(
                f"{self.name}: axis is {call['axis']}, but x has shape {shape}, so it must be from "
                f"{-rank} to {rank - 1}."
            )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return _outputs(call, call["x"], with_residuals)

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return _outputs(call, self._formula(_rows(call, call["x"]), _axis(call)), with_residuals)

    def vjp(self, call: Call, cotangents: Mapping[int, Array], wrt: Sequence[str]) -> list[Array]:
        gradient = self._vjp(_rows(call, call["x"]), _rows(call, cotangents[0]), _axis(call))
        return [gradient.astype(call["x"].dtype).reshape(call["x"].shape)]

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        x = _rows(call, to_float32(call["x"]) if with_residuals else call["x"])
        y = launch_along_axis(launcher, self.forward_kernels[0], _axis(call), x)
        return _outputs(call, y, with_residuals)

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        g, y = _rows(call, cotangents[0].astype(FLOAT32)), _rows(call, residuals[0])
        gradient = launch_along_axis(launcher, self.backward_kernels[0], _axis(call), g, y)
        return {"x": gradient.astype(call["x"].dtype).reshape(call["x"].shape)}


def _rows(call: Call, x: Array) -> Array:
    """A scalar counts as one element along a new axis."""
    return x if call.example_shape("x") else x[..., None]


def _axis(call: Call) -> int:
    return len(call.batch) + call["axis"] % max(len(call.example_shape("x")), 1)


def _outputs(call: Call, y: Array, with_residuals: bool) -> list[Array]:
    y = y.reshape(call["x"].shape)
    result = arguments.cast(y, call["x"].dtype)
    return [result, y.astype(FLOAT32)] if with_residuals else [result]


def launch_along_axis(launcher: Launcher, kernel: Kernel, axis: int, *tensors: Array) -> Array:
    """Launch ``kernel(*tensors, axis, out)``, where all have one shape."""
    if not launcher.is_partitioned and tensors[0].ndim <= MAX_RANK:
        return launcher(kernel, *tensors, axis, out=tensors[0])
    rows = [jnp.moveaxis(tensor, axis, -1) for tensor in tensors]
    return jnp.moveaxis(launcher(kernel, *rows, 1, out=rows[0], rows=rows[0].ndim - 1), -1, axis)
