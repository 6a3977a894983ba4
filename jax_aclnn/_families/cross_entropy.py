"""The class loss of logits: log-softmax, then the negative log likelihood."""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core.arguments import Number
from jax_aclnn._core.call import Call
from jax_aclnn._families.along_axis import AlongAxis
from jax_aclnn._families.class_kernels import NllKernels
from jax_aclnn._families.class_loss import ClassLoss, Pixels
from jax_aclnn._families.labels import Labels, hits, negated_scores
from jax_aclnn._families.reduction import count
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._numerics.derivatives import with_derivatives
from jax_aclnn._numerics.exponential import exp_neg
from jax_aclnn._numerics.fusion import stored
from jax_aclnn._numerics.normalisation import is_short, peak_and_mass, softmax


def _without_ignored(values: Array, labels: Labels, axis: int) -> Array:
    """An ignored pixel may hold anything, NaN included."""
    return jnp.where(jnp.expand_dims(labels.kept | labels.invalid, axis), values, 0)


def _probabilities(x: Array, as_given: Array, labels: Labels, axis: int) -> Array:
    """The softmax, and 0 at ignored pixels. Only its derivative needs a masked copy of ``x``."""

    def rule(tangent: Array, x: Array, _: Array, labels: Labels) -> Array:
        def masked(x: Array) -> Array:
            return _without_ignored(softmax(_without_ignored(x, labels, axis), axis), labels, axis)

        return jax.jvp(masked, (x,), (tangent,))[1]

    @with_derivatives(rule, None, None)
    def value(_: Array, as_given: Array, labels: Labels) -> Array:
        peak, mass = peak_and_mass(as_given, axis)
        if as_given.dtype == jnp.bfloat16 or is_short(as_given, axis):
            powers = exp_neg(stored(peak) - as_given)
        else:  # the terms of `mass`: XLA keeps them, in float32 where the gradient will go
            powers = jnp.exp(as_given.astype(jnp.float32) - peak)
        return _without_ignored(powers * (1 / mass), labels, axis)

    return value(x, as_given, labels)


def _surprisals(x: Array, as_given: Array, labels: Labels, axis: int) -> Array:
    """``negated_scores(log_softmax(x))``, without the log-probabilities of the other classes.

    Only derivatives go through the float32 ``x``: with several readers XLA would store it.
    """

    def rule(tangent: Array, x: Array, as_given: Array, labels: Labels) -> Array:
        slopes = _probabilities(x, as_given, labels, axis)
        slopes = jnp.where(hits(x, labels.index, axis), slopes - 1, slopes)
        moved = (_without_ignored(tangent, labels, axis) * slopes).sum(axis)
        return moved / jnp.where(labels.invalid, np.float32("nan"), np.float32(1))

    @with_derivatives(rule, None, None)
    def value(_: Array, as_given: Array, labels: Labels) -> Array:
        peak, mass = (statistic.squeeze(axis) for statistic in peak_and_mass(as_given, axis))
        picked = negated_scores(as_given, labels, axis)
        return jnp.where(labels.kept, peak + picked + jnp.log(mass), picked)

    return value(x, as_given, labels)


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
        logits = _without_ignored(x, pixels.labels, pixels.axis)
        return self._log_softmax.launch_forward(launch, logits, pixels.axis)

    def _loss_of(self, pixels: Pixels, as_given: Array) -> Array:
        x = pixels.call.spread("x")
        if pixels.call.options.get("label_smoothing") == 0:
            if pixels.classes == 2:  # JAX 0.10 would not vectorize the bfloat16 columns
                as_given = x
            return self._loss(pixels, _surprisals(x, as_given, pixels.labels, pixels.axis), x)
        logits = _without_ignored(x, pixels.labels, pixels.axis)
        return self._loss_of_scores(pixels, self._log_softmax.along(logits, pixels.axis))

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
