"""Losses that compare `x` and `target` element by element, and then reduce."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import Option, Reduction
from jax_aclnn._core.samples import ANY, Sample, complete, uniform
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.broadcasting import BroadcastCall
from jax_aclnn._families.kernel_rule import KernelRule
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.context import can_branch
from jax_aclnn._numerics.cpu.sums import sum_over
from jax_aclnn._numerics.extremes import SHRINK, headroom, mean_of, rescued
from jax_aclnn._numerics.reductions import BATCH_MEAN, MEAN, NONE, SUM, element_count


class PairwiseLoss(Operator):
    """An operator ``f(x, target, *weights, reduction, *options)``.

    Args:
        name: The name of the public function.
        formula: ``formula(x, target, *weights, *options)`` is each element's loss, in jnp. It sees
            float32 arrays of one shape, and None for a weight that was not given.
        forward: The rule of the forward kernel.
        backward: The rule of the kernel that gives the cotangent of ``x``.
        weights: The names of optional tensors that broadcast to the shape of the losses.
        reduction: Given only by a loss that has more than the usual three.
        options: The other options.
        samples: The calls that `selftest` and the generic tests make. By default there is one.
        depends_on_difference: The loss is a function of ``x - target``, so the backward kernel
            gives the cotangent of ``target`` too.
        degree: Scaling all the formula's arguments scales the loss by this power, if any does.
        reduces_first_axis_only: The other axes are kept.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        forward: KernelRule,
        backward: KernelRule,
        *,
        weights: Sequence[str] = (),
        reduction: Reduction | None = None,
        options: Sequence[Option] = (),
        samples: Sequence[Sample] | None = None,
        depends_on_difference: bool = False,
        degree: int | None = None,
        reduces_first_axis_only: bool = False,
    ) -> None:
        self._formula, self._forward, self._backward = formula, forward, backward
        self._depends_on_difference, self._degree = depends_on_difference, degree
        self._reduces_first_axis_only = reduces_first_axis_only
        super().__init__(
            name,
            tensors=["x", "target"],
            optional_tensors=weights,
            options=[reduction or Reduction(), *options],
            forward_kernels=[forward.kernel],
            backward_kernels=[backward.kernel],
            samples=complete(samples, name, uniform(ANY, ANY)),
        )

    def __call__(self, *values: Any) -> Array:
        x, target = getattr(values[0], "shape", ()), getattr(values[1], "shape", ())
        if len(x) != len(target) and _do_both_grow(x, target):
            warnings.warn(
                f"{self.name}: x {x} and target {target} differ in rank and both grow to "
                f"{lax.broadcast_shapes(x, target)}, which compares every x with every target. If "
                "you meant that, give them the same rank.",
                stacklevel=3,
            )
        return super().__call__(*values)

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        x = arguments.as_float(self.name, "x", tensors[0])
        target = arguments.as_array(self.name, "target", tensors[1])
        are_both_weak = x.weak_type and target.weak_type and target.ndim == 0
        if arguments.adopts_dtype(target) and not are_both_weak:
            target = arguments.cast(target, x.dtype)
        target = arguments.as_float(self.name, "target", target)
        dtype = arguments.promoted_dtype([x, target])
        x, target = arguments.cast(x, dtype), arguments.cast(target, dtype)
        weights = [
            None if weight is None else arguments.as_dtype_of(self.name, name, weight, x)
            for name, weight in zip(self.optional_tensors, tensors[2:], strict=True)
        ]
        return x, target, *weights

    def check(self, call: Call) -> None:
        shapes = {name: call.example_shape(name) for name in self.tensors if name in call.operands}
        for name, shape in shapes.items():
            arguments.check_tensor(self.name, name, call[name].dtype, shape)
        x, target = shapes.pop("x"), shapes.pop("target")
        if any(m != n and 1 not in (m, n) for m, n in _trailing_sizes(x, target)):
            raise AclnnValueError(
                f"{self.name}: the shapes of x {x} and target {target} do not broadcast. From the "
                "last axis on, their sizes must be equal or 1."
            )
        losses = lax.broadcast_shapes(x, target)
        for name, shape in shapes.items():
            if not arguments.broadcasts_to(shape, losses):
                raise AclnnValueError(
                    f"{self.name}: {name} has shape {shape}, but must broadcast to the shape of "
                    f"the losses, {losses}. From the last axis on, its sizes must be those or 1."
                )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        elements = BroadcastCall(self, call)
        return [lax.reduce_sum(elements.elements_like(), self._reduction(call, elements)[0])]

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        elements = BroadcastCall(self, call)
        axes, divisor = self._reduction(call, elements)
        loss = self._formula(*elements.arguments(FLOAT32))
        is_mean = bool(axes) and call["reduction"] != SUM
        scale = headroom([loss.shape[axis] for axis in axes]) if is_mean else 1.0
        loss = mean_of(sum_over(loss * scale, axes), divisor * scale) if axes else loss
        if is_mean and can_branch():
            careful = functools.partial(self._mean_of_huge_losses, call)
            loss = rescued(loss, jnp.isinf(loss), careful, call.operands)
        return [loss.astype(elements.dtype)]

    def _mean_of_huge_losses(self, call: Call, operands: Mapping[str, Array]) -> Array:
        """Their sum overflows, and one of them may too, although the mean fits."""
        elements = BroadcastCall(self, call.with_operands(operands))
        values = elements.arguments(FLOAT32)
        if self._degree:
            scale = SHRINK ** (1 / self._degree)
            losses = self._formula(*(value * scale for value in values))
        else:
            losses = self._formula(*values) * SHRINK
        axes, divisor = self._reduction(call, elements)
        return mean_of(sum_over(losses, axes), divisor * SHRINK)

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        elements, rule = BroadcastCall(self, call), self._forward
        axes, divisor = self._reduction(call, elements)
        if not elements.can_launch(launcher, rule):
            return self.formula(call)
        if axes and rule.can_reduce and _sees_whole_loss(launcher, rule, call, elements):
            kept = elements.shape[len(axes) :]
            loss = elements.launch(launcher, rule, reduction=call["reduction"], out_shape=kept)
        else:
            losses = elements.launch(launcher, rule, in_float32=bool(axes))
            loss = sum_over(losses, axes) / divisor if axes else losses
        return [loss.astype(elements.dtype)]

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        elements, rule, g = BroadcastCall(self, call), self._backward, cotangents[0]
        names = [name for name in ("x", "target")[: 1 + self._depends_on_difference] if name in wrt]
        if not names or not elements.can_launch(launcher, rule):
            return {}
        axes, divisor = self._reduction(call, elements)
        in_float32, reduction = any(map(elements.is_broadcast, names)), call["reduction"]
        if not (axes and g.ndim == 0 and _sees_whole_loss(launcher, rule, call, elements)):
            # Undo the reduction here, and give the kernel the cotangent of each element's loss.
            g = lax.expand_dims(g.astype(FLOAT32) / divisor, axes) if axes else g
            g = jnp.broadcast_to(g, elements.shape)
            in_float32, reduction = in_float32 or bool(axes), NONE
        gradient = elements.launch(
            launcher, rule, cotangent=g, in_float32=in_float32, reduction=reduction
        )
        return {n: call.unbroadcast(n, gradient if n == "x" else -gradient) for n in names}

    def _reduction(self, call: Call, elements: BroadcastCall) -> tuple[tuple[int, ...], Any]:
        """The axes to sum over, and what to divide the sum by."""
        axes = tuple(range(len(call.batch), len(elements.shape)))
        if call["reduction"] == NONE:
            axes = ()
        elif self._reduces_first_axis_only:
            axes = axes[:1]
        averaged_axes = {MEAN: len(axes), BATCH_MEAN: 1}.get(call["reduction"], 0)
        return axes, element_count(elements.example_shape[:averaged_axes])


def _sees_whole_loss(
    launcher: Launcher, rule: KernelRule, call: Call, elements: BroadcastCall
) -> bool:
    """Whether one launch gets exactly the elements of one loss, and so can apply the reduction."""
    is_whole = not call.batch and not launcher.is_partitioned
    return is_whole and elements.kernel_takes_options(launcher, rule)


def _trailing_sizes(a: tuple[int, ...], b: tuple[int, ...]) -> list[tuple[int, int]]:
    """The pairs of sizes that broadcasting compares."""
    return list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))


def _do_both_grow(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether the shapes broadcast to one larger than either, as ``(N, 1)`` and ``(N,)`` do."""
    growing = {(m == 1, n == 1) for m, n in _trailing_sizes(a, b) if m != n}
    return growing == {(True, False), (False, True)}
