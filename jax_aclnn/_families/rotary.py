"""Rotary position embedding."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.options import Choice
from jax_aclnn._core.samples import Draw, Sample, complete
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.layer import Layer, is_at_most
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics import transformer
from jax_aclnn._numerics.rounding import to_float32

# The kernels' limits: on the size of a head, and on how many heads may share one row of the tables.
MOST_SIZE, MOST_SHARING = 894, 512


def _sample_arrays(draw: Draw) -> tuple[Any, ...]:
    batch, length = (*draw.shape, 1, 1)[:2]
    x, shape = draw.floats(shape=(batch, length, 2, 4)), (1, length, 1, 4)
    return x, draw.floats(-1, 1, shape), draw.floats(-1, 1, shape)


class Rotary(Layer):
    """The primitive takes ``cos`` and ``sin`` of one shape, with the four axes of ``x``."""

    def __init__(self, name: str, forward: Kernel, backward: Kernel) -> None:
        super().__init__(
            name,
            tensors=["x", "cos", "sin"],
            options=[Choice("interleaved", False, (False, True))],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete([Sample(), Sample(interleaved=True)], name, _sample_arrays),
        )

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        pairs = zip(self.tensors, tensors, strict=True)
        return [arguments.as_float(self.name, name, value) for name, value in pairs]

    def bind(self, tensors: Sequence[Any], options: Sequence[Any]) -> Any:
        x, cos, sin = tensors
        if x.ndim == 4 and cos.shape == sin.shape and 1 <= cos.ndim <= 4:
            cos, sin = (_as_table(table, x, *options) for table in (cos, sin))
        return super().bind([x, cos, sin], options)

    def check(self, call: Call) -> None:
        self.check_floats(call, *self.tensors)
        shape, cos, sin = map(call.example_shape, self.tensors)
        if len(shape) != 4 or shape[-1] % 2 != 0:
            raise AclnnValueError(
                f"{self.name}: x has shape {shape}, but must be (batch, length, heads, size), with "
                "an even size."
            )
        if (
            cos != sin
            or len(cos) != 4
            or cos[3] != shape[3]
            or not arguments.broadcasts_to(cos, shape)
        ):
            raise AclnnValueError(
                f"{self.name}: cos and sin act as the shapes {cos} and {sin}, but x has shape "
                f"{shape}, so both must be {shape[1], shape[3]}, {(*shape[:2], shape[3])}, or four "
                "axes that broadcast to x and end in its size."
            )

    def is_linear_in(self, names: Collection[str]) -> bool:
        return set(names) in ({"x"}, {"cos", "sin"})

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return [call.map_examples(lambda e: arguments.broadcast_with(e["x"], e["cos"] + e["sin"]))]

    def of_example(self, call: Call) -> list[Array]:
        return [transformer.rotate(call["x"], call["cos"], call["sin"], call["interleaved"])]

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        return is_at_most(call["x"].shape[-1], MOST_SIZE) and super().can_launch(launcher, call)

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        given = call.broadcast_to_batch("x")
        x, cos, sin, rows = _arrange(launcher, call, given)
        mode = int(call["interleaved"])
        y = launcher(self.forward_kernels[0], x, cos, sin, mode, out=x, rows=rows)
        return [y.reshape(given.shape).astype(given.dtype)]

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        if "x" not in wrt:
            return {}
        g, cos, sin, rows = _arrange(launcher, call, cotangents[0])
        mode, out = int(call["interleaved"]), (g, cos, sin)  # it leaves the last two unwritten
        gradient, *_ = launcher(self.backward_kernels[0], g, cos, sin, mode, out=out, rows=rows)
        return {"x": call.unbroadcast("x", gradient.reshape(cotangents[0].shape))}


def _as_table(table: Array, x: Array, is_interleaved: bool) -> Array:
    """With the four axes of ``x``. An angle for each pair is repeated for both of its members."""
    if 2 * table.shape[-1] == x.shape[-1]:
        table = jnp.repeat(table, 2, -1) if is_interleaved else jnp.concatenate([table, table], -1)
    has_heads = table.ndim == 3 and table.shape[:2] == (x.shape[1], 1)
    if table.ndim in (2, 3) and not has_heads:
        table = table[..., None, :]
    return jnp.expand_dims(table, range(4 - table.ndim))


def _arrange(launcher: Launcher, call: Call, x: Array) -> tuple[Array, Array, Array, int | None]:
    """The kernels' tensors in one dtype, and how many of their leading axes are rows."""
    cos, sin = map(call.with_batch_axes, ("cos", "sin"))
    if not x.dtype == cos.dtype == sin.dtype:
        x, cos, sin = map(to_float32, (x, cos, sin))
    *batch, length, heads, size = x.shape
    sharing = math.prod(batch) * heads
    is_one_table = cos.shape == sin.shape == (*[1] * len(batch), length, 1, size)
    if (
        is_one_table
        and isinstance(sharing, int)
        and sharing <= MOST_SHARING
        and not launcher.is_partitioned
    ):
        shape = -1, length, 1, size
        return x.reshape(-1, length, heads, size), cos.reshape(shape), sin.reshape(shape), None
    # Otherwise each position is a row with its own angles, in the layout (length, batch, heads).
    is_shared_by_heads = cos.shape[-2] == 1 and isinstance(heads, int) and heads <= MOST_SHARING
    rows = x.shape[: -2 if is_shared_by_heads else -1]
    table = *x.shape[:-2], 1 if is_shared_by_heads else heads, size
    cos, sin = (jnp.broadcast_to(each, table).reshape(*rows, 1, 1, size) for each in (cos, sin))
    return x.reshape(*rows, 1, heads if is_shared_by_heads else 1, size), cos, sin, len(rows)
