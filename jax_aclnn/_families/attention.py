"""Scaled dot-product attention, in the layout ``(..., length, heads, size)``."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.options import Choice, Real
from jax_aclnn._core.samples import Draw, Sample, complete
from jax_aclnn._errors import AclnnTypeError, AclnnValueError
from jax_aclnn._families.kernel_rule import select
from jax_aclnn._families.layer import Layer, is_at_most
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher, Shared
from jax_aclnn._numerics.attention import attend

_INPUTS = "query", "key", "value"
# The kernels' limits on the length, the heads and the size of a head.
LIMITS = 2**20, 256, 768
# Values of sparseMode. For the second, a triangle of fixed size stands for a mask of any size.
_GIVEN_MASK, _CAUSAL = 0, 2
_TRIANGLE_SIDE = 2048
# The kernels keep this many copies of each query's statistics.
_COPIES = 8


def _sample_arrays(draw: Draw) -> tuple[Any, ...]:
    batch, length = (*draw.shape, 1, 1)[:2]
    query, key, value = (draw.floats(-1, 1, (batch, length, heads, 4)) for heads in (2, 1, 1))
    # Which elements an infinite score spoils is not defined, so the edges stay moderate.
    return np.where(abs(query) <= 3, query, query.dtype.type(3)), key, value


class Attention(Layer):
    """The residuals are the result, and each query's highest score and sum of weights."""

    has_residuals = True

    def __init__(self, name: str, forward: Kernel, backward: Kernel) -> None:
        samples = [Sample(), Sample(is_causal=True, scale=0.3), Sample(mask=np.False_)]
        super().__init__(
            name,
            tensors=_INPUTS,
            optional_tensors=["mask"],
            options=[Choice("is_causal", False, (False, True)), Real("scale", 1.0)],
            forward_kernels=[forward],
            backward_kernels=[backward],
            samples=complete(samples, name, _sample_arrays),
        )

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        *given, mask = tensors
        arrays = [arguments.as_float(self.name, *pair) for pair in zip(_INPUTS, given, strict=True)]
        dtype = arguments.promoted_dtype(arrays)
        mask = None if mask is None else arguments.as_array(self.name, "mask", mask)
        return [*(arguments.cast(x, dtype) for x in arrays), mask]

    def check(self, call: Call) -> None:
        self.check_floats(call, *_INPUTS)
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
        if "mask" in call.operands:
            self._check_mask(call, (*query[:-3], query[-2], query[-3], key[-3]))

    def _check_mask(self, call: Call, scores: tuple[int, ...]) -> None:
        if call["mask"].dtype != bool:
            raise AclnnTypeError(
                f"{self.name}: mask has dtype {call['mask'].dtype}, but must be bool, with True "
                "where a query may attend. For Flax's masks of 0 and 1 use mask != 0, and for "
                "PyTorch's additive ones mask == 0."
            )
        if not arguments.broadcasts_to(call.example_shape("mask"), scores):
            raise AclnnValueError(
                f"{self.name}: mask has shape {call.example_shape('mask')}, but must broadcast to "
                f"{scores}, which is (batch, heads, queries, keys)."
            )

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        y = call.map_examples(lambda example: example["query"])
        statistic = _with_copies(y.sum(-1, FLOAT32))
        return self.outputs(call, y, [y, statistic, statistic], with_residuals)

    def of_example(self, call: Call) -> list[Array]:
        query, key, value = (call[name] for name in _INPUTS)
        mask = call.with_batch_axes("mask", query.ndim) if "mask" in call.operands else None
        y, *statistics = attend(query, key, value, mask, call["is_causal"], call["scale"])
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
        inputs = tuple(map(_padded, (query, key, value)))
        peak, mass, y = launcher(
            self.forward_kernels[0],
            *inputs,
            out=(statistic, statistic, inputs[0]),
            **_shared_arguments(call),
        )
        y = _unpadded(call, y)
        if "mask" in call.operands:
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
        inputs, (y, peak, mass) = tuple(map(call.broadcast_to_batch, _INPUTS)), residuals
        [kernel], g = self.backward_kernels, cotangents[0]
        padded = tuple(map(_padded, inputs))
        results = launcher(
            kernel,
            *padded,
            _padded(g),
            peak,
            mass,
            _padded(y),
            out=padded,
            **_shared_arguments(call),
        )
        gradients = {name: _unpadded(call, x) for name, x in zip(_INPUTS, results, strict=True)}
        if "mask" in call.operands:
            *batch, keys, key_heads, size = inputs[2].shape
            of_mean = select(_sees_nothing(call), g, 0).sum(-3, FLOAT32)
            of_mean = of_mean.reshape(*batch, 1, key_heads, -1, size).sum(-2) / keys
            gradients["value"] += of_mean.astype(g.dtype)
        return {name: call.unbroadcast(name, gradient) for name, gradient in gradients.items()}


def _padded(x: Array) -> Array:
    """torch_npu does not trust the kernels with a float32 head size that is no multiple of 4.

    Zeros change no score. They fill it up to a multiple of 16, as the kernels' wrapper would.
    """
    if x.dtype != FLOAT32 or x.shape[-1] % 4 == 0:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 16)])


def _unpadded(call: Call, x: Array) -> Array:
    size = call["query"].shape[-1]
    return x if x.shape[-1] == size else x[..., :size]


def _with_copies(statistic: Array) -> Array:
    """From ``(..., length, heads)`` to the kernels' ``(..., heads, length, copies)``."""
    return jnp.broadcast_to(statistic.mT[..., None], (*statistic.mT.shape, _COPIES))


def _above_diagonal(rows: Any, columns: Any) -> Array:
    return lax.broadcasted_iota(jnp.int32, (rows, columns), 0) < lax.broadcasted_iota(
        jnp.int32, (rows, columns), 1
    )


def _hidden(call: Call) -> Array:
    """The kernels' mask, which is true where ours is false. It has the query's rank."""
    hidden = ~call.with_batch_axes("mask", len(call.example_shape("query")))
    lengths = call["query"].shape[-3], call["key"].shape[-3]
    return hidden | _above_diagonal(*lengths) if call["is_causal"] else hidden


def _sees_nothing(call: Call) -> Array:
    """The kernels give such a query zeros, where JAX gives the mean of all values."""
    return _hidden(call).all(-1).mT[..., None]


def _shared_arguments(call: Call) -> dict[str, Any]:
    """Those of both kernels, and the launcher's ``rows``."""
    batch = call.batch_shape + call.example_shape("query")[:-3]
    (queries, heads, _), keys = call["query"].shape[-3:], call["key"].shape[-3]
    mask: Array | Shared | None = None
    if "mask" in call.operands:
        hidden = _hidden(call)
        if all(size == 1 for size in hidden.shape[:-2]):
            mask = Shared(jnp.broadcast_to(hidden.reshape(hidden.shape[-2:]), (queries, keys)))
        else:
            mask = jnp.broadcast_to(hidden, (*batch, hidden.shape[-3], queries, keys))
    elif call["is_causal"]:
        mask = Shared(_above_diagonal(_TRIANGLE_SIDE, _TRIANGLE_SIDE))
    mode = _CAUSAL if call["is_causal"] and "mask" not in call.operands else _GIVEN_MASK
    return {
        "mask": mask,
        "scale": call["scale"],
        "heads": heads,
        "sparseMode": mode,
        "rows": len(batch),
    }
