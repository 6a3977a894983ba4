"""Scaled dot-product attention, in the layout ``(..., length, heads, size)``."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.options import Choice, Real, WindowSize
from jax_aclnn._core.samples import Draw, Sample, complete
from jax_aclnn._errors import AclnnTypeError, AclnnValueError
from jax_aclnn._families.attention_arguments import (
    LIMITS,
    hidden,
    kernel_dtype,
    may_have_empty_rows,
    shared_arguments,
    window_of,
)
from jax_aclnn._families.kernel_rule import select
from jax_aclnn._families.layer import Layer, is_at_most
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.attention import attend

_INPUTS = "query", "key", "value"
# The kernels keep this many copies of each query's statistics.
_COPIES = 8


def _sample_arrays(draw: Draw) -> tuple[Any, ...]:
    batch, length = (*draw.shape, 1, 1)[:2]
    query, key, value = (draw.floats(-1, 1, (batch, length, heads, 4)) for heads in (2, 1, 1))
    # Which elements an infinite score spoils is not defined, so the edges stay moderate.
    return np.where(abs(query) <= 3, query, query.dtype.type(3)), key, value


def _sample_arrays_with_bias(draw: Draw) -> tuple[Any, ...]:
    query, key, value = _sample_arrays(draw)
    length, heads = query.shape[1:3]
    return query, key, value, draw.floats(-1, 1, (heads, length, length))


class Attention(Layer):
    """The residuals are the result, and each query's highest score and sum of weights."""

    has_residuals = True

    def __init__(self, name: str, forward: Kernel, backward: Kernel) -> None:
        samples = [
            Sample(),
            Sample(is_causal=True, scale=0.3),
            Sample(mask=np.False_),
            Sample(_sample_arrays_with_bias, "bias", local_window_size=(2, 1)),
        ]
        super().__init__(
            name,
            tensors=_INPUTS,
            optional_tensors=["mask", "bias"],
            options=[Choice("is_causal", False, (False, True)), Real("scale", 1.0), WindowSize()],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete(samples, name, _sample_arrays),
        )

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        *given, mask, bias = tensors
        arrays = [arguments.as_float(self.name, *pair) for pair in zip(_INPUTS, given, strict=True)]
        dtype = arguments.promoted_dtype(arrays)
        mask = None if mask is None else arguments.as_array(self.name, "mask", mask)
        bias = None if bias is None else arguments.as_float(self.name, "bias", bias)
        return [*(arguments.cast(x, dtype) for x in arrays), mask, bias]

    def check(self, call: Call) -> None:
        self.check_floats(call, *_INPUTS, "bias")
        for name in _INPUTS[1:]:
            arguments.check_dtype(self.name, name, call[name].dtype, [call["query"].dtype])
        query, key, value = map(call.example_shape, _INPUTS)
        fits = len(query) == len(key) >= 3 and key == value
        if not (fits and query[:-3] == key[:-3] and query[-1] == key[-1]):
            raise AclnnValueError(
                f"{self.name}: query, key and value have the shapes {query}, {key} and {value}, "
                "but must be (batch, length, heads, size), with one batch and size. Key and value "
                "must have one shape."
            )
        if query[-2] != key[-2] and (key[-2] == 0 or query[-2] % key[-2] != 0):
            raise AclnnValueError(
                f"{self.name}: query has {query[-2]} heads, which must be a multiple of the "
                f"{key[-2]} of key. The layout is (batch, length, heads, size), where PyTorch has "
                "the heads before the length."
            )
        if "mask" in call.operands and call["mask"].dtype != bool:
            raise AclnnTypeError(
                f"{self.name}: mask has dtype {call['mask'].dtype}, but must be bool, with True "
                "where a query may attend. For Flax's masks of 0 and 1 use mask != 0, and pass "
                "PyTorch's additive ones as the bias."
            )
        scores = *query[:-3], query[-2], query[-3], key[-3]
        for name in filter(call.operands.__contains__, self.optional_tensors):
            if not arguments.broadcasts_to(call.example_shape(name), scores):
                raise AclnnValueError(
                    f"{self.name}: {name} has shape {call.example_shape(name)}, but must broadcast "
                    f"to {scores}, which is (batch, heads, queries, keys)."
                )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        y = call.map_examples(lambda example: example["query"])
        statistic = _with_copies(y.sum(-1, FLOAT32))
        return self.outputs(call, y, [y, statistic, statistic], with_residuals)

    def of_example(self, call: Call) -> list[Array]:
        query, key, value = (call[name] for name in _INPUTS)
        bias, mask = (
            call.with_batch_axes(name, query.ndim) if name in call.operands else None
            for name in ("bias", "mask")
        )
        y, *statistics = attend(query, key, value, bias, mask, window_of(call), call["scale"])
        return [y, y.astype(query.dtype), *map(_with_copies, statistics)]

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        shapes = (call[name].shape[-3:] for name in _INPUTS)
        fits = all(all(map(is_at_most, shape, LIMITS)) for shape in shapes)
        return (
            fits and isinstance(call["query"].shape[-2], int) and super().can_launch(launcher, call)
        )

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        query, key, value = map(call.broadcast_to_batch, _INPUTS)
        statistic = jax.eval_shape(lambda: _with_copies(query.sum(-1, FLOAT32)))
        inputs = [_for_kernel(call, x) for x in (query, key, value)]
        peak, mass, y = launcher(
            self.forward_kernels[0],
            *inputs,
            out=(statistic, statistic, inputs[0]),
            **shared_arguments(call),
        )
        y = _from_kernel(call, y)
        if may_have_empty_rows(call):
            mean = value.mean(-3, FLOAT32, keepdims=True).astype(y.dtype)
            y = select(_sees_nothing(call), jnp.repeat(mean, y.shape[-2] // key.shape[-2], -2), y)
        return self.outputs(call, y, [y, peak, mass], with_residuals)

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        """No kernel gives the gradient of the bias, so that comes from the formula."""
        inputs, (y, peak, mass) = tuple(map(call.broadcast_to_batch, _INPUTS)), residuals
        [kernel], g = self.backward_kernels, cotangents[0]
        padded = tuple(_for_kernel(call, x) for x in inputs)
        results = launcher(
            kernel,
            *padded,
            _for_kernel(call, g),
            peak,
            mass,
            _for_kernel(call, y),
            out=padded,
            **shared_arguments(call),
        )
        gradients = {name: _from_kernel(call, x) for name, x in zip(_INPUTS, results, strict=True)}
        if may_have_empty_rows(call):
            *batch, keys, key_heads, size = inputs[2].shape
            of_mean = select(_sees_nothing(call), g, 0).sum(-3, FLOAT32)
            of_mean = of_mean.reshape(*batch, 1, key_heads, -1, size).sum(-2) / keys
            gradients["value"] += of_mean.astype(g.dtype)
        return {name: call.unbroadcast(name, gradient) for name, gradient in gradients.items()}


def _for_kernel(call: Call, x: Array) -> Array:
    """torch_npu does not trust the kernels with a float32 head size that is no multiple of 4.

    Zeros change no score. They fill it up to a multiple of 16, as the kernels' wrapper would.
    """
    x = x.astype(kernel_dtype(call))
    if x.dtype != FLOAT32 or x.shape[-1] % 4 == 0:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)])


def _from_kernel(call: Call, x: Array) -> Array:
    size = call["query"].shape[-1]
    return (x if x.shape[-1] == size else x[..., :size]).astype(call["query"].dtype)


def _with_copies(statistic: Array) -> Array:
    """From ``(..., length, heads)`` to the kernels' ``(..., heads, length, copies)``."""
    return jnp.broadcast_to(statistic.mT[..., None], (*statistic.mT.shape, _COPIES))


def _sees_nothing(call: Call) -> Array:
    """The kernels give such a query zeros, where JAX gives the mean of all values."""
    return hidden(call).all(-1).mT[..., None]
