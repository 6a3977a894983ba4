"""Losses that compare `x` and `target` element by element, and then reduce."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.named import Option
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.elementwise import FLOAT32, Elementwise
from jax_aclnn._families.reduction import Reduction
from jax_aclnn._families.route import Route
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._numerics.reductions import (
    BATCH_MEAN,
    MEAN,
    NONE,
    element_count,
    reduce_loss,
    sum_over,
)


def _is_outer_product(x: Any = None, target: Any = None, *_: Any, **__: Any) -> bool:
    """Whether the ranks differ and both sides grow, as with ``(N, 1)`` against ``(N,)``."""
    a, b = getattr(x, "shape", ()), getattr(target, "shape", ())
    if len(a) == len(b):
        return False
    rank = max(len(a), len(b))
    a, b = ((1,) * (rank - len(shape)) + shape for shape in (a, b))
    differing = [(m, n) for m, n in zip(a, b, strict=True) if m != n]
    growing = {(m == 1, n == 1) for m, n in differing}
    return growing == {(True, False), (False, True)}


class PairwiseLoss(Elementwise):
    """``formula(x, target, *weights, *options)`` gives the float32 loss of each element.

    Args:
        of_difference: The loss depends only on ``x - target``, so one kernel gives both gradients.
        first_axis_only: Reduce axis 0 and keep the others.
    """

    needs_attention = staticmethod(_is_outer_product)

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        forward: Route,
        backward: Route,
        options: Sequence[Option] = (),
        weights: Sequence[str] = (),
        reduction: Reduction | None = None,
        of_difference: bool = False,
        first_axis_only: bool = False,
    ) -> None:
        self._of_difference, self._first_axis_only = of_difference, first_axis_only
        options = (reduction or Reduction(), *options)
        super().__init__(name, formula, forward, backward, options, ("x", "target"), weights)

    def apply(self, x: Any, *rest: Any) -> Array:
        """The body of the public function: ``(x, target, *weights, reduction, *options)``."""
        (target, *weights), options = rest[: len(self.tensors) - 1], rest[len(self.tensors) - 1 :]
        x = arguments.as_float(self.name, "x", x)
        target = arguments.as_array(self.name, "target", target)
        are_both_weak = x.weak_type and target.weak_type and target.ndim == 0
        if arguments.has_no_precision(target) and not are_both_weak:
            target = arguments.cast(target, x.dtype)
        x, target = arguments.promote([x, arguments.as_float(self.name, "target", target)])
        if _is_outer_product(x, target):
            warnings.warn(
                f"{self.name}: x {x.shape} and target {target.shape} differ in rank and both grow "
                f"to {lax.broadcast_shapes(x.shape, target.shape)}, which compares every x with "
                "every target. If you meant that, give them the same rank.",
                stacklevel=4,
            )
        weights = [
            None if weight is None else arguments.as_dtype_of(self.name, name, weight, x)
            for name, weight in zip(self.optional, weights, strict=True)
        ]
        return self.bind(*self.parse(x, target, *weights, *options))[0]

    def check(self, call: Call) -> None:
        super().check(call)
        losses = lax.broadcast_shapes(call.example_shape("x"), call.example_shape("target"))
        for name in self._present(call)[2:]:
            if lax.broadcast_shapes(call.example_shape(name), losses) != losses:
                raise AclnnValueError(
                    f"{self.name}: {name} has shape {call.example_shape(name)}, but must broadcast "
                    f"to the shape of the losses, {losses}. Reshape it."
                )

    def outline(self, call: Call) -> list[Array]:
        return [lax.reduce_sum(super().outline(call)[0], self._axes(call))]

    def formula(self, call: Call) -> list[Array]:
        operands = self._arguments(call, FLOAT32)
        loss = reduce_loss(self._formula, operands, self._axes(call), self._divisor(call))
        return [loss.astype(self._dtype(call))]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        route = self._forward
        if not self._kernel_can_reduce(launch, route, call):
            losses = self._kernel_values(launch, call, widen=bool(self._axes(call)))
            return [self._reduced(call, losses)]
        dtype = FLOAT32 if route.widen else self._dtype(call)
        out = jax.ShapeDtypeStruct(self._example_shape(call)[len(self._axes(call)) :], dtype)
        return [self._launch_reducing(launch, route, call, out).astype(self._dtype(call))]

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        names = [n for n in ("x", "target") if n in wrt and (n == "x" or self._of_difference)]
        if not names:
            return {}
        route, g, axes = self._backward, cotangents[0], self._axes(call)
        shape = call.batch_shape + self._example_shape(call)
        widen = route.widen or any(self._grows(call, name) for name in names)
        if g.ndim == 0 and self._kernel_can_reduce(launch, route, call):
            out = jax.ShapeDtypeStruct(shape, FLOAT32 if widen else g.dtype)
            slopes = self._launch_reducing(launch, route, call, out, g.astype(out.dtype))
        else:
            if axes:
                g = lax.expand_dims(g.astype(FLOAT32) / self._divisor(call), axes)
            g = jnp.broadcast_to(g, shape)
            slopes = self._kernel_slopes(launch, call, g, widen or bool(axes))
        return {name: call.gradient_for(name, slopes if name == "x" else -slopes) for name in names}

    def _formula_options(self) -> Sequence[Option]:
        return self.options[1:]

    def _axes(self, call: Call) -> tuple[int, ...]:
        first = len(call.batch)
        axes = tuple(range(first, first + len(self._example_shape(call))))
        return () if call["reduction"] == NONE else axes[:1] if self._first_axis_only else axes

    def _divisor(self, call: Call) -> Any:
        averaged = {MEAN: len(self._axes(call)), BATCH_MEAN: 1}.get(call["reduction"], 0)
        return element_count(self._example_shape(call)[:averaged])

    def _reduced(self, call: Call, losses: Array) -> Array:
        if axes := self._axes(call):
            losses = sum_over(losses, axes) / self._divisor(call)
        return losses.astype(self._dtype(call))

    def _kernel_can_reduce(self, launch: Launcher, route: Route, call: Call) -> bool:
        """Whether the kernel sees exactly the elements to reduce, and none needs mending."""
        sees_all = not call.batch and not launch.is_partitioned
        is_direct = route.trusted is None and not self._must_fold(launch, route, call)
        return bool(self._axes(call)) and sees_all and is_direct

    def _launch_reducing(
        self, launch: Launcher, route: Route, call: Call, out: Any, *cotangent: Array
    ) -> Array:
        def run(*inputs: Any) -> Array:
            return launch(route.kernel, *inputs, out=out, reduction=call["reduction"])

        # These come broadcast. A backward mean would otherwise divide by the size of `x` alone.
        return route.call(run, *cotangent, *self._arguments(call, out.dtype))
