"""How many operations a launch asks of the matrix unit. A multiply-add counts as two."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.program import Launch

Arguments = Mapping[str, Any]

# Values of the attention kernels' sparseMode.
_CAUSAL, _CAUSAL_FROM_THE_END, _BAND = 2, 3, 4


def matrix_work(launch: Launch) -> dict[str, int]:
    """By the name of the factors' dtype. It is empty for a kernel of the vector unit."""
    if launch.kernel not in _WORK:
        return {}
    factor, count = _WORK[launch.kernel]
    if not (arguments := by_catalogue_name(launch)):
        return {}
    tensor = arguments[factor][0] if isinstance(arguments[factor], tuple) else arguments[factor]
    return {tensor.dtype.name: 2 * count(arguments)}


def by_catalogue_name(launch: Launch) -> Arguments:
    """A user who declares one of our kernels again may name its parameters anyhow.

    It is empty if their number differs.
    """
    parameters = kernels.KERNELS[launch.kernel].parameters
    if len(parameters) != len(launch.arguments):
        return {}
    return {each.name: x.value for each, x in zip(parameters, launch.arguments, strict=True)}


def _product(arguments: Arguments) -> int:
    return math.prod(arguments["out"].shape) * arguments["mat2"].shape[-2]


def _grouped_product(arguments: Arguments) -> int:
    """As if every row were in a group."""
    [x], [weight] = arguments["x"], arguments["weight"]
    return math.prod(x.shape) * weight.shape[-1]


def _convolution(arguments: Arguments) -> int:
    """Each element on the side that the window does not slide over meets one filter."""
    side = "input" if arguments["transposed"] else "output"
    array = arguments.get("gradOutput") or arguments[side]
    return math.prod(array.shape) * math.prod(arguments["weight"].shape[1:])


def _scores(arguments: Arguments) -> int:
    """The kernels skip what lies outside a triangle or a band, but compute under any other mask."""
    (batch, queries, heads, _), keys = arguments["query"].shape, arguments["key"].shape[1]
    mode = arguments["sparseMode"] if arguments["mask"] else None
    shift = keys - queries if mode in (_CAUSAL_FROM_THE_END, _BAND) else 0
    before, after = arguments["preTokens"], arguments["nextTokens"]
    if mode in (_CAUSAL, _CAUSAL_FROM_THE_END):
        before, after = queries + keys, 0
    elif mode not in (0, _BAND):
        return batch * heads * queries * keys
    ends = ((max(0, i - before), min(keys, i + after + 1)) for i in range(shift, queries + shift))
    return batch * heads * sum(max(0, stop - start) for start, stop in ends)


def _attention(arguments: Arguments) -> int:
    """The backward kernel computes the scores again, and then four products."""
    key, value = arguments["key"].shape[-1], arguments["value"].shape[-1]
    return _scores(arguments) * (3 * key + 2 * value if "dy" in arguments else key + value)


def _cached_attention(arguments: Arguments) -> int:
    return 2 * math.prod(arguments["query"].shape) * arguments["key"][0].shape[1]


# The parameter whose dtype counts, and the number of multiplications.
_WORK: dict[str, tuple[str, Callable[[Arguments], int]]] = {
    kernels.MATMUL.name: ("mat2", _product),
    kernels.BATCH_MATMUL.name: ("mat2", _product),
    kernels.MATMUL_WITH_BIAS.name: ("mat2", _product),
    kernels.GROUPED_MATMUL.name: ("x", _grouped_product),
    kernels.INT8_MATMUL.name: ("x1", lambda x: math.prod(x["out"].shape) * x["x1"].shape[-1]),
    kernels.INT8_WEIGHT_MATMUL.name: ("x", lambda x: math.prod(x["y"].shape) * x["x"].shape[-1]),
    kernels.CONVOLUTION.name: ("input", _convolution),
    kernels.CONVOLUTION_BACKWARD.name: ("input", _convolution),
    kernels.CACHED_ATTENTION.name: ("query", _cached_attention),
    kernels.FLASH_ATTENTION.name: ("query", _attention),
    kernels.FLASH_ATTENTION_BACKWARD.name: ("query", _attention),
}
