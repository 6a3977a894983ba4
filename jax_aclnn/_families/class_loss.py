"""Losses over class labels. Scores are ``(C,)`` or ``(N, C, ...)``; a label is called a pixel."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._compat import vary_alike
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import Integer
from jax_aclnn._core.call import Call
from jax_aclnn._core.named import NamedOperator, Option
from jax_aclnn._errors import PARAM_NULLPTR, AclnnTypeError, AclnnValueError
from jax_aclnn._families import labels
from jax_aclnn._families.class_kernels import NllKernels, NllLaunch
from jax_aclnn._families.reduction import Reduction
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._numerics.class_losses import loss_of_picked, nll_loss
from jax_aclnn._numerics.labels import SKIPPED, Labels, classify, total_weight
from jax_aclnn._numerics.reductions import NONE

_KERNEL_LABELS = tuple(map(np.dtype, ("int32", "int64", "uint8")))


def _class_axis(shape: Sequence[int]) -> int:
    return min(len(shape) - 1, 1)


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A call's labels and their weights, with every batch axis."""

    call: Call

    @property
    def axis(self) -> int:
        return len(self.call.batch) + _class_axis(self.call.example_shape("x"))

    @property
    def classes(self) -> Any:
        return self.call.example_shape("x")[self.axis - len(self.call.batch)]

    @functools.cached_property
    def labels(self) -> Labels:
        return classify(self.call.spread("target"), self.classes, self.call["ignore_index"])

    @property
    def weight(self) -> Array | None:
        return None if self.call["weight"] is None else self.call.aligned("weight")


class ClassLoss(NamedOperator):
    """The negative log likelihood. The results are the loss and the total weight.

    The public functions bind with ``relaxed=True``, which takes labels of any integer dtype and
    no weight, and gives scalars, with the total in float32.
    """

    multiple_results = True
    needs_attention = staticmethod(labels.is_too_wide)

    def __init__(self, name: str, kernels: NllKernels, options: Sequence[Option] = ()) -> None:
        self._kernels = kernels
        self.forward_kernels = (*getattr(self, "forward_kernels", ()), kernels.forward)
        self.backward_kernels = (*self.backward_kernels, kernels.backward)
        options = (Reduction(), Integer("ignore_index", -100), *options)
        super().__init__(name, ("x", "target"), options, optional=("weight",))

    def apply(self, x: Any, target: Any, weight: Any, *options: Any) -> list[Array]:
        """The body of the public function."""
        x = arguments.as_float(self.name, "x", x)
        if weight is not None:
            weight = arguments.as_dtype_of(self.name, "weight", weight, x)
        if labels.is_too_wide(x, target):
            reduction, ignore_index, *others = options
            target = labels.narrowed(
                target, arguments.as_integer(self.name, "ignore_index", ignore_index)
            )
            options = (reduction, SKIPPED, *others)
        operands, static = self.parse(x, target, weight, *options)
        call = self.call(operands, **static, relaxed=True)
        self.check(call)
        target = labels.shown_to_checkify(
            call["target"], Pixels(call).classes, call["ignore_index"]
        )
        return self.bind([*call.replace({"target": target}).operands.values()], call.options)

    def sources(self, output: int) -> Collection[str] | None:
        return ("target", "weight") if output == 1 else None

    def check(self, call: Call) -> None:
        shape = call.example_shape("x")
        arguments.check_dtype(self.name, "x", call["x"].dtype)
        arguments.check_rank(self.name, "x", shape)
        if not shape or (self._kernels.plane_rank and len(shape) != 4):
            allowed = "(N, C, H, W). For other ranks use nll_loss"
            if not self._kernels.plane_rank:
                allowed = "(C,), (N, C) or (N, C, ...), with a score for each class"
            raise AclnnValueError(f"{self.name}: x has shape {shape}, but must be {allowed}.")
        self._check_target(call, shape)
        self._check_weight(call, shape)

    def _check_target(self, call: Call, shape: tuple[int, ...]) -> None:
        dtype, axis = call["target"].dtype, _class_axis(shape)
        if "relaxed" not in call.options:
            arguments.check_dtype(self.name, "target", dtype, _KERNEL_LABELS)
        elif not jnp.issubdtype(dtype, jnp.integer):
            raise AclnnTypeError(
                f"{self.name}: target has dtype {dtype}, but must hold integer class labels. "
                "Convert it with target.astype(jnp.int32), or one-hot rows with jnp.argmax."
            )
        expected = shape[:axis] + shape[axis + 1 :]
        if call.example_shape("target") != expected:
            raise AclnnValueError(
                f"{self.name}: target has shape {call.example_shape('target')}, but x has shape "
                f"{shape} with its classes on axis {axis}, so it must be {expected}. If the "
                "classes are last, use jnp.moveaxis(x, -1, 1)."
            )

    def _check_weight(self, call: Call, shape: tuple[int, ...]) -> None:
        classes = shape[_class_axis(shape)]
        if call["weight"] is None:
            if "relaxed" in call.options:
                return
            raise AclnnTypeError(
                f"{self.name}: weight is None, but the primitive needs one. Pass "
                f"jnp.ones({classes}, x.dtype), or call jax_aclnn.{self.name}.",
                PARAM_NULLPTR,
            )
        arguments.check_dtype(self.name, "weight", call["weight"].dtype, (call["x"].dtype,))
        if call.example_shape("weight") != (classes,):
            raise AclnnValueError(
                f"{self.name}: weight has shape {call.example_shape('weight')}, but x has shape "
                f"{shape}, so it must be ({classes},): one weight for each class."
            )

    def outline(self, call: Call) -> list[Array]:
        def loss(example: Call) -> Array:
            picked = lax.reduce_sum(example["x"], (_class_axis(example["x"].shape),))
            picked = arguments.joined(picked, example["target"])
            return lax.reduce_sum(picked, range(picked.ndim * (call["reduction"] != NONE)))

        weight = call.only(("target", "weight")).map_examples(lambda e: e["target"].sum())
        return self._results(call, call.map_examples(loss), weight)

    def formula(self, call: Call) -> list[Array]:
        pixels = Pixels(call)
        if call.spread("x").shape != call["x"].shape:  # its gradient is a sum, which needs float32
            x = call.replace({"x": call["x"].astype(jnp.float32)}).spread("x")
        else:
            x = call["x"]
        options = {name: call[name] for name in ("reduction", "ignore_index")}
        loss = self._formula(
            x,
            call.spread("target"),
            pixels.weight,
            call=call,
            axis=pixels.axis,
            batch_rank=len(call.batch),
            **options,
        )
        return self._with_total(pixels, loss)

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        pixels = Pixels(call)
        nll = self._nll(launch, pixels, call.spread("x"))
        if call.batch or launch.is_partitioned or call["reduction"] == NONE:
            loss = self._loss(pixels, nll.negated_scores().astype(jnp.float32), nll.scores)
        else:
            loss = nll.reduced(call["weight"], call["reduction"])[0]
        return self._with_total(pixels, loss)

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        if "x" not in wrt:
            return {}
        pixels, x = Pixels(call), call.spread("x")
        scores = x if x.shape == call["x"].shape else x.astype(jnp.float32)
        g, _ = self._pull_back(pixels, scores, cotangents[0])
        return {"x": call.gradient_for("x", self._nll(launch, pixels, scores).gradient(g))}

    def _formula(self, x: Array, *operands: Any, call: Call, **options: Any) -> Array:
        return nll_loss(x, *operands, **options)

    def _smoothing(self, call: Call) -> Any:
        return 0

    def _loss(self, pixels: Pixels, picked: Array, scores: Array) -> Array:
        call = pixels.call
        layout = pixels.axis, len(call.batch), call["reduction"]
        return loss_of_picked(
            picked, scores, pixels.labels, pixels.weight, *layout, self._smoothing(call)
        )

    def _pull_back(self, pixels: Pixels, scores: Array, cotangent: Array) -> tuple[Array, Array]:
        picked, scores = vary_alike([jnp.zeros(pixels.labels.index.shape, jnp.float32), scores])
        loss, pullback = jax.vjp(functools.partial(self._loss, pixels), picked, scores)
        return pullback(cotangent.astype(jnp.float32).reshape(loss.shape))

    def _nll(self, launch: Launcher, pixels: Pixels, scores: Array) -> NllLaunch:
        return NllLaunch(launch, self._kernels, scores, pixels.labels, pixels.axis)

    def _with_total(self, pixels: Pixels, loss: Array) -> list[Array]:
        # The kernel's own total is rounded to half precision, and unwritten with no reduction.
        own = pixels.call.only(("target", "weight"))
        classified = classify(own.spread("target"), pixels.classes, own["ignore_index"])
        weight = total_weight(classified, Pixels(own).weight, len(own.batch))
        return self._results(pixels.call, loss, weight)

    def _results(self, call: Call, loss: Array, weight: Array) -> list[Array]:
        loss = arguments.cast(loss, call["x"].dtype)
        if "relaxed" in call.options:
            return [loss, weight.astype(jnp.float32)]
        loss = loss if call["reduction"] == NONE else loss[..., None]
        return [loss, weight.astype(loss.dtype)[..., None]]
