"""The class loss of logits: log-softmax, then the negative log likelihood."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.arguments import Number
from jax_aclnn._core.call import Call
from jax_aclnn._families.along_axis import AlongAxis
from jax_aclnn._families.class_kernels import NllKernels
from jax_aclnn._families.class_loss import ClassLoss, Pixels
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._numerics.class_losses import cross_entropy, without_ignored


class CrossEntropy(ClassLoss):
    """Uses two kernels each way. CANN's fused one needs int64 labels, which JAX has only in x64."""

    def __init__(self, name: str, log_softmax: AlongAxis, kernels: NllKernels) -> None:
        self._log_softmax = log_softmax
        self.forward_kernels = log_softmax.forward_kernels
        self.backward_kernels = log_softmax.backward_kernels
        super().__init__(name, kernels, [Number("label_smoothing", 0.0, low=0.0, high=1.0)])

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        pixels = Pixels(call)
        scores = self._launch_log_softmax(launch, pixels)
        picked = self._nll(launch, pixels, scores).negated_scores()
        return self._with_total(pixels, self._loss(pixels, picked, scores))

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        if "x" not in wrt:
            return {}
        pixels = Pixels(call)
        scores = self._launch_log_softmax(launch, pixels)
        g, smoothing_slopes = self._pull_back(pixels, scores, cotangents[0])
        slopes = self._nll(launch, pixels, scores).gradient(g) + smoothing_slopes
        slopes = self._log_softmax.launch_backward(launch, slopes, scores, pixels.axis)
        return {"x": call.gradient_for("x", slopes)}

    def _launch_log_softmax(self, launch: Launcher, pixels: Pixels) -> Array:
        x = pixels.call.spread("x").astype(jnp.float32)
        logits = without_ignored(x, pixels.labels, pixels.axis)
        return self._log_softmax.launch_forward(launch, logits, pixels.axis)

    def _formula(self, x: Array, *operands: Any, call: Call, **options: Any) -> Array:
        return cross_entropy(x, *operands, **options, label_smoothing=self._smoothing(call))

    def _smoothing(self, call: Call) -> Any:
        if call.is_batched("label_smoothing"):
            return call.aligned("label_smoothing", len(call.example_shape("target")))
        return call["label_smoothing"]
