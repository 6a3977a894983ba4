"""The class loss of logits: log-softmax, then the negative log likelihood."""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.arguments import Number
from jax_aclnn._core.call import Call
from jax_aclnn._families.along_axis import AlongAxis
from jax_aclnn._families.class_kernels import NllKernels
from jax_aclnn._families.class_loss import ClassLoss, Pixels
from jax_aclnn._families.reduction import count
from jax_aclnn._lowering.launcher import Launcher


def _without_ignored(pixels: Pixels, values: Array) -> Array:
    """An ignored pixel may hold anything, NaN included."""
    counted = pixels.labels.kept | pixels.labels.invalid
    return jnp.where(jnp.expand_dims(counted, pixels.axis), values, 0)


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
        logits = _without_ignored(pixels, pixels.call.spread("x").astype(jnp.float32))
        return self._log_softmax.launch_forward(launch, logits, pixels.axis)

    def _log_probabilities(self, pixels: Pixels, x: Array) -> Array:
        return self._log_softmax.along(_without_ignored(pixels, x), pixels.axis)

    def _loss(self, pixels: Pixels, picked: Array, scores: Array) -> Array:
        call, axis = pixels.call, pixels.axis
        if call.options.get("label_smoothing") == 0:
            return super()._loss(pixels, picked, scores)
        smoothing = call["label_smoothing"]
        if call.is_batched("label_smoothing"):
            smoothing = call.aligned("label_smoothing", len(call.example_shape("target")))
        smoothing = jnp.broadcast_to(jnp.asarray(smoothing, jnp.float32), picked.shape)
        # A smoothing that turns out to be 0 must not meet a masked class's infinity.
        masked = jnp.isneginf(scores) & jnp.expand_dims(smoothing == 0, axis)
        terms = jnp.where(masked | ~jnp.expand_dims(pixels.labels.kept, axis), 0, scores)
        if call["weight"] is not None:
            others = [other for other in range(len(call.batch), scores.ndim) if other != axis]
            terms *= jnp.expand_dims(call.aligned("weight").astype(jnp.float32), others)
        uniform = -terms.sum(axis) / count([pixels.classes])
        return pixels.reduce((1 - smoothing) * pixels.weights() * picked + smoothing * uniform)
