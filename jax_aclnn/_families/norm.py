"""Layer norm and RMS norm, over the last axis."""

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.options import Real
from jax_aclnn._core.samples import Draw, Sample, complete
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.layer import Layer
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher, Shared
from jax_aclnn._numerics.cpu.fusion import on_stored
from jax_aclnn._numerics.cpu.sizes import is_large_on_cpu
from jax_aclnn._numerics.rounding import to_float32
from jax_aclnn._numerics.transformer import normalise, normalise_vjp


class _Norm(Layer):
    """The residuals are each row's factor and, if it is centred, its mean.

    The kernels get float32 weights, since they round those statistics to the weight's dtype. A
    weight that differs between the examples of a `vmap` is applied outside them.
    """

    has_residuals = True
    is_centred: bool

    def __init__(self, name: str, forward: Kernel, backward: Kernel, eps: float) -> None:
        self._affine = ("weight", "bias") if self.is_centred else ("weight",)

        def with_affine(draw: Draw) -> tuple[Any, ...]:
            return draw.floats(), *(draw.floats(0.5, 2, draw.shape[-1:]) for _ in self._affine)

        samples = [Sample(), Sample(with_affine, "weight", eps=0.25)]
        super().__init__(
            name,
            tensors=["x"],
            optional_tensors=self._affine,
            options=[Real("eps", eps)],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete(samples, name, lambda draw: (draw.floats(shape=draw.shape or (3,)),)),
        )

    @abc.abstractmethod
    def _forward(
        self, launcher: Launcher, x: Array, weight: Shared, bias: Shared | None, eps: float
    ) -> Sequence[Array]:
        """The result and the residuals."""

    @abc.abstractmethod
    def _backward(
        self,
        launcher: Launcher,
        g: Array,
        x: Array,
        weight: Shared,
        residuals: Sequence[Array],
        summed: Collection[str],
    ) -> dict[str, Array]:
        """The gradient of ``x``, and those of the ``summed`` operands."""

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        return [
            None if value is None and name != "x" else arguments.as_float(self.name, name, value)
            for name, value in zip(self.tensors, tensors, strict=True)
        ]

    def check(self, call: Call) -> None:
        self.check_floats(call, *self.tensors)
        if not (shape := call.example_shape("x")):
            raise AclnnValueError(
                f"{self.name}: x is a scalar, but must have an axis to normalise."
            )
        for name in filter(call.operands.__contains__, self._affine):
            if call.example_shape(name) != shape[-1:]:
                raise AclnnValueError(
                    f"{self.name}: {name} has shape {call.example_shape(name)}, but x has shape "
                    f"{shape}, so it must be {shape[-1:]}. To normalise over several axes, merge "
                    "them with reshape."
                )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        x = call.map_examples(lambda example: example["x"])
        statistic = x.sum(-1, FLOAT32, keepdims=True)
        return self.outputs(call, x, [statistic] * (1 + self.is_centred), with_residuals)

    def of_example(self, call: Call) -> list[Array]:
        y, mean, factor = normalise(call["x"], call["eps"], self.is_centred)
        return [_scale_and_shift(call, y), factor, *[mean] * self.is_centred]

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        plain = super().formula
        result, *residuals = plain(call, with_residuals)
        if is_large_on_cpu(call["x"]) and result.dtype != FLOAT32:
            result = _in_one_pass(lambda wide: plain(wide)[0], call)
        return [result, *residuals]

    def vjp(self, call: Call, cotangents: Mapping[int, Array], wrt: Sequence[str]) -> list[Array]:
        if not is_large_on_cpu(call["x"]) or "eps" in wrt or call.is_batched("eps"):
            return super().vjp(call, cotangents, wrt)

        def gradient(name: str, wide: Call, g: Array) -> Array:
            x, options = wide.broadcast_to_batch("x"), (wide["eps"], self.is_centred)
            if name == "x":
                scaled = g * _parameter(wide, "weight") if "weight" in wide.operands else g
                g = normalise_vjp(x, scaled, *options)
            elif name == "weight":
                g = g * normalise(x, *options)[0]
            return wide.unbroadcast(name, g)

        return [
            _in_one_pass(functools.partial(gradient, name), call, cotangents[0], like=name)
            for name in wrt
        ]

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        x = call.broadcast_to_batch("x")
        if is_mapped := any(map(call.is_batched, self._affine)):
            x = to_float32(x)
        weight, bias = self._shared_affine(call, is_mapped)
        y, *residuals = self._forward(launcher, x, weight, bias, call["eps"])
        y = _scale_and_shift(call, y) if is_mapped else y
        return self.outputs(call, y, residuals, with_residuals)

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        x, g = call.broadcast_to_batch("x"), cotangents[0]
        summed = [name for name in self._affine if name in wrt]
        if is_mapped := any(map(call.is_batched, self._affine)):
            x, g = to_float32(x), to_float32(g)
        scaled = g * _parameter(call, "weight") if is_mapped and "weight" in call.operands else g
        # A kernel's sum would run over all examples, or over the rows of just one shard.
        in_kernel = [] if is_mapped or launcher.is_partitioned else summed
        weight, _ = self._shared_affine(call, is_mapped)
        gradients = self._backward(launcher, scaled, x, weight, residuals, in_kernel)
        if "weight" in summed and not in_kernel:
            deviations = x - residuals[1] if self.is_centred else x
            gradients["weight"] = g * (deviations * residuals[0])
        if "bias" in summed and not in_kernel:
            gradients["bias"] = g
        return {
            name: y.astype(call[name].dtype) if name in in_kernel else call.unbroadcast(name, y)
            for name, y in gradients.items()
        }

    def _shared_affine(self, call: Call, is_mapped: bool) -> tuple[Shared, Shared | None]:
        given = {} if is_mapped else call.operands
        weight, bias = (
            Shared(to_float32(given[name])) if name in given else None
            for name in ("weight", "bias")
        )
        return weight or Shared(jnp.ones(call["x"].shape[-1], FLOAT32)), bias


def _in_one_pass(
    function: Callable[..., Array], call: Call, *others: Array, like: str = "x"
) -> Array:
    """``function(call, *others)`` in float32, rounded to the dtype of the operand ``like``.

    Stored arrays can be widened plainly. `to_float32` would keep XLA from fusing a row's steps.
    """

    def widened(*arrays: Array) -> Array:
        wide = [x.astype(FLOAT32) for x in arrays]
        operands = dict(zip(call.operands, wide, strict=False))
        return function(call.with_operands(operands), *wide[len(operands) :]).astype(
            call[like].dtype
        )

    return on_stored(widened, *call.operands.values(), *others)


def _parameter(call: Call, name: str) -> Array:
    return to_float32(call.with_batch_axes(name, len(call.example_shape("x"))))


def _scale_and_shift(call: Call, y: Array) -> Array:
    y = y * _parameter(call, "weight") if "weight" in call.operands else y
    return y + _parameter(call, "bias") if "bias" in call.operands else y


def _statistic(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], 1), FLOAT32)


class LayerNorm(_Norm):
    is_centred = True

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        return super().can_launch(launcher, call) and isinstance(call["x"].shape[-1], int)

    def _forward(
        self, launcher: Launcher, x: Array, weight: Shared, bias: Shared | None, eps: float
    ) -> Sequence[Array]:
        [kernel], out = self.forward_kernels, (x, _statistic(x), _statistic(x))
        y, mean, factor = launcher(
            kernel, x, x.shape[-1:], weight, bias, eps, out=out, rows=x.ndim - 1
        )
        return y, factor, mean

    def _backward(
        self,
        launcher: Launcher,
        g: Array,
        x: Array,
        weight: Shared,
        residuals: Sequence[Array],
        summed: Collection[str],
    ) -> dict[str, Array]:
        [kernel], (factor, mean) = self.backward_kernels, residuals
        mask = [True, *(name in summed for name in self._affine)]
        out = x, *(weight if is_wanted else None for is_wanted in mask[1:])
        # The bias is never read, but must be there if its gradient is wanted.
        inputs = g, x, x.shape[-1:], mean, factor, weight, weight, mask
        gradients = zip(
            self.tensors, launcher(kernel, *inputs, out=out, rows=x.ndim - 1), strict=True
        )
        return {name: gradient for name, gradient in gradients if gradient is not None}


class RmsNorm(_Norm):
    is_centred = False

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        return super().can_launch(launcher, call) and call["eps"] >= 0

    def _forward(
        self, launcher: Launcher, x: Array, weight: Shared, bias: Shared | None, eps: float
    ) -> Sequence[Array]:
        [kernel] = self.forward_kernels
        return launcher(kernel, x, weight, eps, out=(x, _statistic(x)), rows=x.ndim - 1)

    def _backward(
        self,
        launcher: Launcher,
        g: Array,
        x: Array,
        weight: Shared,
        residuals: Sequence[Array],
        summed: Collection[str],
    ) -> dict[str, Array]:
        [kernel], [factor] = self.backward_kernels, residuals
        if launcher.is_partitioned:  # it always writes the weight's gradient, which has no rows
            scaled, y = g * weight.array, x * factor
            return {"x": factor * (scaled - y * (scaled * y).mean(-1, keepdims=True))}
        inputs = g, x, factor, weight
        gradient, total = launcher(kernel, *inputs, out=(x, weight), rows=x.ndim - 1)
        return {"x": gradient} | dict.fromkeys(summed, total)
