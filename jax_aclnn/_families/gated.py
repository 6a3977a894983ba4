"""SwiGLU: one half of an axis gates the other."""

import math
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.call import Call
from jax_aclnn._core.options import Integer
from jax_aclnn._core.samples import Draw, Sample, complete
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.kernel_rule import select
from jax_aclnn._families.layer import Layer
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics import transformer

# Below this a gate is exactly 0. The kernels would multiply -inf by that.
_CLOSED = -1e4
# The backward kernel's page demands that each half of a row fill whole blocks of this size.
BLOCK_BYTES = 64


def _sample_arrays(draw: Draw) -> tuple[np.ndarray]:
    return (draw.floats(shape=[size + size % 2 for size in draw.shape or (2,)]),)


class SwiGlu(Layer):
    """The kernels see rows of everything from ``axis`` on, whose halves are the same."""

    def __init__(self, name: str, forward: Kernel, backward: Kernel) -> None:
        super().__init__(
            name,
            tensors=["x"],
            options=[Integer("axis", -1)],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete([Sample(), Sample(axis=0)], name, _sample_arrays),
        )

    def check(self, call: Call) -> None:
        self.check_floats(call, "x")
        shape, axis = call.example_shape("x"), call["axis"]
        if not -len(shape) <= axis < len(shape) or shape[axis] % 2 != 0:
            raise AclnnValueError(
                f"{self.name}: axis is {axis} and x has shape {shape}, but axis must name one of "
                "even length, which holds the gates and then the values."
            )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return [jnp.split(call["x"], 2, _axis(call))[0]]

    def of_example(self, call: Call) -> list[Array]:
        return [transformer.swiglu(call["x"], call["axis"])]

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        is_static = isinstance(math.prod(call["x"].shape[_axis(call) :]), int)
        return is_static and super().can_launch(launcher, call)

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        [kernel], axis, x = self.forward_kernels, _axis(call), _with_finite_gates(call)
        out = jax.ShapeDtypeStruct((*x.shape[:axis], x.shape[axis] // 2), x.dtype)
        [like] = jax.eval_shape(lambda: self.results_like(call))
        return [launcher(kernel, x, 1, out=out, rows=axis).reshape(like.shape)]

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        [kernel], axis, x = self.backward_kernels, _axis(call), _with_finite_gates(call)
        g, (gate, value) = lax.collapse(cotangents[0], axis), jnp.split(x, 2, axis)
        half = gate.shape[axis]
        if extra := -half % (BLOCK_BYTES // x.dtype.itemsize):
            widths = [(0, 0)] * axis + [(0, extra)]
            x = jnp.concatenate([jnp.pad(gate, widths), jnp.pad(value, widths)], axis)
        padded = jnp.pad(g, widths) if extra else g
        both = launcher(kernel, padded, x, 1, out=x, rows=axis)
        of_gate, of_value = (part[..., :half] for part in jnp.split(both, 2, axis))
        of_gate = select(gate == math.inf, g * value, of_gate)  # the kernel gives NaN
        return {"x": jnp.concatenate([of_gate, of_value], axis).reshape(call["x"].shape)}


def _axis(call: Call) -> int:
    return len(call.batch) + call["axis"] % len(call.example_shape("x"))


def _with_finite_gates(call: Call) -> Array:
    """As rows, with no gate at -inf."""
    x, axis = call["x"], _axis(call)
    halves = x.reshape(*x.shape[:axis], 2, -1)
    return lax.collapse(jnp.maximum(halves, np.array([[_CLOSED], [-math.inf]], x.dtype)), axis)
