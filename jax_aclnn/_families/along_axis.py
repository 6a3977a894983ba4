"""Operators that normalise along one axis, and whose backward kernel takes their output."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import Integer
from jax_aclnn._core.call import Call
from jax_aclnn._core.named import NamedOperator
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._lowering.kernel import MAX_RANK, Kernel
from jax_aclnn._lowering.launcher import Launcher


class AlongAxis(NamedOperator):
    """``formula(x, axis)`` widens ``x`` itself, after taking the maximum, and gives float32."""

    def __init__(
        self, name: str, formula: Callable[[Array, int], Array], forward: Kernel, backward: Kernel
    ) -> None:
        self.along = formula
        self.forward_kernels, self.backward_kernels = (forward,), (backward,)
        super().__init__(name, ("x",), (Integer("axis", -1),))

    def apply(self, x: Any, axis: int) -> Array:
        """The body of the public function."""
        return self.bind(*self.parse(arguments.as_float(self.name, "x", x), axis))[0]

    def check(self, call: Call) -> None:
        shape = call.example_shape("x")
        arguments.check_dtype(self.name, "x", call["x"].dtype)
        arguments.check_rank(self.name, "x", shape)
        rank = max(len(shape), 1)
        if not -rank <= call["axis"] < rank:
            raise AclnnValueError(
                f"{self.name}: axis is {call['axis']}, but x has shape {shape}, so it must be from "
                f"{-rank} to {rank - 1}."
            )

    def outline(self, call: Call) -> list[Array]:
        return [call["x"]]

    def formula(self, call: Call) -> list[Array]:
        x, axis = _with_axis(call, call["x"])
        return [self.along(x, axis).astype(x.dtype).reshape(call["x"].shape)]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        return [self.launch_forward(launch, *_with_axis(call, call["x"])).reshape(call["x"].shape)]

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        # An output that was rounded to half precision would spoil the gradient.
        x, axis = _with_axis(call, call["x"].astype(jnp.float32))
        g, _ = _with_axis(call, cotangents[0].astype(jnp.float32))
        slopes = self.launch_backward(launch, g, self.launch_forward(launch, x, axis), axis)
        return {"x": slopes.astype(call["x"].dtype).reshape(call["x"].shape)}

    def launch_forward(self, launch: Launcher, x: Array, axis: int) -> Array:
        return _launch(launch, self.forward_kernels[0], axis, x)

    def launch_backward(self, launch: Launcher, g: Array, output: Array, axis: int) -> Array:
        return _launch(launch, self.backward_kernels[0], axis, g, output)


def _with_axis(call: Call, x: Array) -> tuple[Array, int]:
    """A scalar counts as one element along a new axis."""
    rank = len(call.example_shape("x"))
    return x if rank else x[..., None], len(call.batch) + call["axis"] % max(rank, 1)


def _launch(launch: Launcher, kernel: Kernel, axis: int, *tensors: Array) -> Array:
    if not launch.is_partitioned and tensors[0].ndim <= MAX_RANK:
        return launch(kernel, *tensors, axis, out=tensors[0])
    rows = [jnp.moveaxis(tensor, axis, -1) for tensor in tensors]
    return jnp.moveaxis(launch(kernel, *rows, 1, out=rows[0], rows=rows[0].ndim - 1), -1, axis)
