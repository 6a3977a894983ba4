"""Losses over class labels. The scores have their classes on axis 1, unless ``axis`` is given."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import DEFAULT_AXIS, Integer, Option, Reduction, as_integer
from jax_aclnn._core.samples import Sample, complete, labelled
from jax_aclnn._errors import PARAM_NULLPTR, AclnnTypeError, AclnnValueError
from jax_aclnn._families import class_labels
from jax_aclnn._families.along_axis import AlongAxis, launch_along_axis
from jax_aclnn._families.class_labels import class_axis
from jax_aclnn._families.class_loss_kernels import NllKernels, NllLaunch
from jax_aclnn._families.kernel_rule import select
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics import normalisation
from jax_aclnn._numerics.context import can_branch
from jax_aclnn._numerics.extremes import SHRINK, divide, is_out_of_range, rescued
from jax_aclnn._numerics.labels import (
    SKIPPED,
    Labels,
    classify,
    label_weights,
    sum_over_labels,
    total_weight,
)
from jax_aclnn._numerics.reductions import MEAN, NONE, SUM, element_count
from jax_aclnn._numerics.rounding import to_float32

_KERNEL_LABELS = tuple(map(np.dtype, ("int32", "int64", "uint8")))
_TOTAL_WEIGHT = 1  # its position among the results


class ClassLoss(Operator):
    """An operator ``f(x, target, weight, reduction, ignore_index, *options)``.

    The results are the loss and the total weight. The public functions bind with ``relaxed=True``,
    which takes labels of any integer dtype and no weight, and gives scalars, the total in float32.

    The residuals are the three parts of the `Labels`, each label's weight and, with
    ``log_softmax``, the float32 log-probabilities.

    Args:
        name: The name of the public function.
        formula: One of those in `_numerics.class_losses`.
        kernels: The kernels of the negative log likelihood.
        log_softmax: Given if ``x`` holds logits. CANN's fused cross-entropy needs int64 labels,
            which JAX has only with x64 on, so two kernels run each way.
        options: Any of ``axis`` and ``label_smoothing``.
        samples: The calls that `selftest` and the generic tests make.
    """

    multiple_results = has_residuals = True

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        kernels: NllKernels,
        *,
        log_softmax: AlongAxis | None = None,
        options: Sequence[Option] = (),
        samples: Sequence[Sample],
    ) -> None:
        self._formula, self._kernels, self._log_softmax = formula, kernels, log_softmax
        super().__init__(
            name,
            tensors=["x", "target"],
            optional_tensors=["weight"],
            options=[Reduction(), Integer("ignore_index", -100), *options],
            forward_kernels=[
                *(log_softmax.forward_kernels if log_softmax else ()),
                kernels.forward,
            ],
            backward_kernels=[
                *(log_softmax.backward_kernels if log_softmax else ()),
                kernels.backward,
            ],
            samples=complete(samples, name, labelled()),
        )

    def __call__(self, *values: Any) -> list[Array]:
        x, target, weight, reduction, ignore_index, *options = values
        if class_labels.would_wrap(target):
            ignored = as_integer(self.name, "ignore_index", ignore_index)
            target, ignore_index = class_labels.narrowed(target, ignored), SKIPPED
        return super().__call__(x, target, weight, reduction, ignore_index, *options)

    def make_call(self, tensors: Sequence[Array | None], options: Sequence[Any]) -> Call:
        call = super().make_call(tensors, options)
        given = {name: value for name, value in call.options.items() if value is not DEFAULT_AXIS}
        return Call(call.operands, given)

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        x, target, weight = tensors
        x = arguments.as_float(self.name, "x", x)
        target = arguments.as_array(self.name, "target", target)
        if jnp.issubdtype(target.dtype, jnp.integer) and jnp.iinfo(target.dtype).bits < 8:
            target = target.astype(jnp.int32)
        if weight is not None:
            weight = arguments.as_dtype_of(self.name, "weight", weight, x)
        return x, target, weight

    def bind(self, tensors: Sequence[Array | None], options: Sequence[Any]) -> list[Array]:
        call = self.make_call(tensors, options)
        call = Call(call.operands, {**call.options, "relaxed": True})
        self.check(call)
        target = class_labels.shown_to_checkify(
            call["target"], _classes(call), call["ignore_index"]
        )
        return self.primitive.bind_call(call.with_operands({"target": target}))

    def dependencies(self, output: int) -> Collection[str] | None:
        return ("target", "weight") if output == _TOTAL_WEIGHT else None

    def check(self, call: Call) -> None:
        shape, is_relaxed = call.example_shape("x"), "relaxed" in call.options
        arguments.check_tensor(self.name, "x", call["x"].dtype, shape)
        if not shape or (self._kernels.plane_rank and len(shape) != 4):
            allowed = "(N, C, H, W). For other ranks use nll_loss"
            if not self._kernels.plane_rank:
                allowed = "(C,), (N, C) or (N, C, ...), with a score for each class"
            raise AclnnValueError(f"{self.name}: x has shape {shape}, but must be {allowed}.")
        class_labels.check_axis(self.name, shape, call.options.get("axis"))
        dtype, classes, axis = call["target"].dtype, _classes(call), _axis(call) - len(call.batch)
        labels, takes_axis = call.example_shape("target"), not self._kernels.plane_rank
        class_labels.check_labels(self.name, dtype, labels, shape, axis, takes_axis)
        if not is_relaxed:
            arguments.check_dtype(self.name, "target", dtype, _KERNEL_LABELS)
        if "weight" in call.operands:
            arguments.check_dtype(self.name, "weight", call["weight"].dtype, (call["x"].dtype,))
            if call.example_shape("weight") != (classes,):
                raise AclnnValueError(
                    f"{self.name}: weight has shape {call.example_shape('weight')}, but x has "
                    f"shape {shape}, so it must be ({classes},): one weight for each class."
                )
        elif not is_relaxed:
            raise AclnnTypeError(
                f"{self.name}: weight is None, but the primitive needs one. Pass "
                f"jnp.ones({classes}, x.dtype), or call jax_aclnn.{self.name}.",
                PARAM_NULLPTR,
            )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        def like(example: Call) -> tuple[Array, Array, Array]:
            x = example["x"]
            losses = lax.reduce_sum(x, (_axis(example),))
            losses = arguments.broadcast_with(losses, example["target"])
            return (
                lax.reduce_sum(losses, range(losses.ndim * (call["reduction"] != NONE))),
                losses,
                x,
            )

        loss, losses, x = call.map_examples(like)
        total = call.restricted_to(("target", "weight")).map_examples(lambda e: e["target"].sum())
        residuals = [losses.astype(dtype) for dtype in (jnp.int32, bool, bool, FLOAT32)]
        residuals += [x.astype(FLOAT32)] if self._log_softmax else []
        return _results(call, loss, total) + residuals * with_residuals

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        own = call.restricted_to(("target", "weight"))
        labels = classify(own.broadcast_to_batch("target"), _classes(call), call["ignore_index"])
        total = total_weight(labels, _class_weights(own), len(own.batch))
        loss = self._loss(call, _class_weights(call), call["reduction"])
        if call["reduction"] == MEAN and can_branch():
            is_lost = jnp.isinf(loss)
            if "weight" in call.operands:
                is_lost = is_out_of_range(loss) & (_with_all_batch_axes(call, total) != 0)
            careful = functools.partial(self._careful_mean, call)
            loss = rescued(loss, is_lost, careful, call.operands, total)
        results = _results(call, loss, total)
        if not with_residuals:
            return results
        labels, weights, _ = _weigh_labels(call)
        scores = (
            [normalisation.log_softmax(_scores(call), _axis(call))] if self._log_softmax else []
        )
        return [*results, *labels, weights, *scores]

    def _careful_mean(self, call: Call, operands: Mapping[str, Array], total: Array) -> Array:
        """For a sum that overflows, as with two labels that are masked by the lowest float."""
        call, total = call.with_operands(operands), _with_all_batch_axes(call, total)
        if (weight := _class_weights(call)) is None:
            shares = self._loss(call, None, NONE) * SHRINK
            return sum_over_labels(shares, len(call.batch), _classes(call)) / (total * SHRINK)
        # A loss times its weight can leave the range too, so divide the weights first.
        weight, total = jnp.broadcast_arrays(weight.astype(FLOAT32), total[..., None])
        return self._loss(call, divide(weight, total), SUM)

    def _loss(self, call: Call, weight: Array | None, reduction: int) -> Array:
        smoothing = {"label_smoothing": _smoothing(call)} if self._log_softmax else {}
        return self._formula(
            _scores(call),
            call.broadcast_to_batch("target"),
            weight,
            axis=_axis(call),
            batch_rank=len(call.batch),
            reduction=reduction,
            ignore_index=call["ignore_index"],
            **smoothing,
        )

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        scores, axis, reduction = call.broadcast_to_batch("x"), _axis(call), call["reduction"]
        if self._log_softmax:
            kernel = self._log_softmax.forward_kernels[0]
            scores = launch_along_axis(launcher, kernel, axis, to_float32(scores))
        labels, weights, total = _weigh_labels(call)
        nll = NllLaunch(launcher, self._kernels, scores, labels.index, axis)
        is_whole = not call.batch and not launcher.is_partitioned
        if is_whole and reduction != NONE and not _is_smoothed(call):
            loss = nll.reduced_loss(call.operands.get("weight"), reduction)
            loss = select(labels.invalid.any(), np.nan, loss)
        else:
            loss = nll.negated_scores().astype(FLOAT32)
            loss = loss * weights if "weight" in call.operands else loss
            if _is_smoothed(call):
                spread = (scores * _smoothing_weights(call)).sum(axis)
                loss = (1 - _smoothing(call)) * loss - select(
                    _are_smoothed(call, labels), spread, 0
                )
            loss = select(labels.invalid, np.nan, loss)
            if reduction != NONE:
                loss = _sum_over_labels(call, loss)
            if reduction == MEAN:
                loss /= _with_all_batch_axes(call, total)
        residuals = [*labels, weights, *([scores] if self._log_softmax else [])]
        return _results(call, loss, total) + residuals * with_residuals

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
        labels, weights, axis = Labels(*residuals[:3]), residuals[3], _axis(call)
        g = cotangents[0].astype(FLOAT32)
        if call["reduction"] != NONE:
            g = g.reshape(call.batch_shape)
            if call["reduction"] == MEAN:  # the mean of nothing is NaN, but its gradient is 0
                total = _sum_over_labels(call, weights)
                g = select(total == 0, 0, g / total)
            g = lax.broadcast_in_dim(g, weights.shape, range(g.ndim))
        picked = g * weights if "weight" in call.operands else g
        picked = picked * (1 - _smoothing(call)) if _is_smoothed(call) else picked
        scores = residuals[4] if self._log_softmax else _scores(call)
        gradient = NllLaunch(launcher, self._kernels, scores, labels.index, axis).transpose(picked)
        invalid = jnp.expand_dims(labels.invalid, axis)
        if self._log_softmax:
            if _is_smoothed(call):
                gradient -= jnp.expand_dims(g, axis) * _smoothing_weights(call)
            kernel = self._log_softmax.backward_kernels[0]
            gradient = launch_along_axis(launcher, kernel, axis, gradient, scores)
            # The logits of an ignored label may hold anything, NaN included.
            others = select(invalid, np.nan, jnp.zeros((), gradient.dtype))
            gradient = select(jnp.expand_dims(labels.kept, axis), gradient, others)
        else:
            gradient = select(invalid, np.nan, gradient)
        return {"x": call.unbroadcast("x", gradient)}


def _axis(call: Call) -> int:
    return len(call.batch) + class_axis(call.example_shape("x"), call.options.get("axis"))


def _classes(call: Call) -> Any:
    return call.example_shape("x")[_axis(call) - len(call.batch)]


def _scores(call: Call) -> Array:
    """``x`` for every example. If they share it, its gradient is a sum, which needs float32."""
    if all("x" in level for level in call.batch):
        return call["x"]
    return call.with_operands({"x": to_float32(call["x"])}).broadcast_to_batch("x")


def _class_weights(call: Call) -> Array | None:
    return call.with_batch_axes("weight") if "weight" in call.operands else None


def _weigh_labels(call: Call) -> tuple[Labels, Array, Array]:
    """The labels and their weights for every example, and the result that is the total weight.

    The kernel's own total is rounded to half precision, and is not written without a reduction.
    """
    own = call.restricted_to(("target", "weight"))
    labels = classify(own.broadcast_to_batch("target"), _classes(call), call["ignore_index"])
    weights = label_weights(labels, _class_weights(own))
    shape = call.batch_shape + call.example_shape("target")
    *parts, for_each = (
        jnp.broadcast_to(_with_all_batch_axes(call, array), shape) for array in (*labels, weights)
    )
    return Labels(*parts), for_each, _sum_over_labels(own, weights)


def _with_all_batch_axes(call: Call, array: Array) -> Array:
    """Add an axis of size 1 for each `vmap` that maps neither the labels nor the weights."""
    lacking = [i for i, level in enumerate(call.batch) if level.isdisjoint(("target", "weight"))]
    return lax.expand_dims(array, lacking)


def _sum_over_labels(call: Call, values: Array) -> Array:
    axes = tuple(range(len(call.batch), values.ndim))
    return lax.reduce_sum(values, axes) if axes else values


def _is_smoothed(call: Call) -> bool:
    return "label_smoothing" in call.operands or bool(call.options.get("label_smoothing"))


def _smoothing(call: Call) -> Any:
    """A number, or an array that broadcasts against the labels."""
    if "label_smoothing" in call.operands:
        return call.with_batch_axes("label_smoothing", len(call.example_shape("target")))
    return call["label_smoothing"]


def _are_smoothed(call: Call, labels: Labels) -> Array:
    """A traced smoothing that turns out to be 0 must not meet a masked class's infinity."""
    smoothing = _smoothing(call)
    return labels.kept & (smoothing != 0) if isinstance(smoothing, Array) else labels.kept


def _smoothing_weights(call: Call) -> Any:
    """What smoothing multiplies each class's log-probability by. It broadcasts against those."""
    axis, share = _axis(call), _smoothing(call) / element_count([_classes(call)])
    if "label_smoothing" in call.operands:
        share = jnp.expand_dims(share, axis)
    if (weight := _class_weights(call)) is None:
        return share
    ranks = range(len(call.batch), len(call.batch) + len(call.example_shape("x")))
    weighted = share * lax.expand_dims(weight.astype(FLOAT32), [i for i in ranks if i != axis])
    return select(share == 0, 0, weighted) if isinstance(share, Array) else weighted


def _results(call: Call, loss: Array, total: Array) -> list[Array]:
    loss = arguments.cast(loss, call["x"].dtype)
    if "relaxed" in call.options:
        return [loss, total.astype(FLOAT32)]
    loss = loss if call["reduction"] == NONE else loss[..., None]
    return [loss, total.astype(loss.dtype)[..., None]]
