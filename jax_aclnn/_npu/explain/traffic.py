"""How many bytes of device memory a launch reads and writes.

Each tensor counts once. On top of that come the copies and casts that CANN's wrappers queue around
a kernel, which are read from their source. A copy reads and writes, so it counts twice.
"""

import math
from collections.abc import Callable, Mapping

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._npu.explain.matrix_work import Arguments, by_catalogue_name
from jax_aclnn._npu.ir.dtypes import BFLOAT16, FLOAT32
from jax_aclnn._npu.ir.program import Launch, Tensor
from jax_aclnn._npu.select.matrices import is_dense, is_repacked, is_transposed
from jax_aclnn._npu.select.rules.shapes import MOST_PIECES
from jax_aclnn._npu.target import cann_release

Hidden = Callable[[Arguments], int]

# The matrix unit takes channels in blocks of this many bytes, and features and heads by 16.
_CHANNEL_BYTES, _BLOCK = 32, 16

_HIDDEN: dict[str, Hidden] = {}


def device_bytes(launch: Launch) -> int:
    if launch.generated:
        return launch.generated.device_bytes
    tensors = [tensor for argument in launch.arguments for tensor in argument.tensors]
    traits = kernels.traits_of(launch.kernel)
    if traits.indexed_like:
        others = (tensor for tensor in tensors if tensor != tensors[0])
        return sum(map(_size, [*others, *(tensors[i] for i in traits.indexed_like)]))
    copied = [
        tensor
        for tensor in ([] if traits.takes_any_view else tensors)
        if not (is_dense(tensor) or (traits.is_matrix_product and is_transposed(tensor)))
    ]
    arguments = launch.kernel in _HIDDEN and by_catalogue_name(launch)
    hidden = _HIDDEN[launch.kernel](arguments) if arguments else 0
    return sum(map(_size, tensors)) + 2 * sum(map(_size, copied)) + hidden


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _through_float32(tensor: Tensor) -> int:
    """What it adds if a kernel works on a float32 copy of the tensor."""
    return 0 if tensor.dtype == FLOAT32 else 2 * math.prod(tensor.shape) * FLOAT32.itemsize


def _through_padding(tensor: Tensor, multiples: Mapping[int, int]) -> int:
    """The same for a copy in which some axes are rounded up."""
    steps = (multiples.get(axis, 1) for axis in range(len(tensor.shape)))
    padded = (-(-size // step) * step for size, step in zip(tensor.shape, steps, strict=True))
    return 2 * math.prod(padded) * tensor.dtype.itemsize


def _hides(*hiding: Kernel) -> Callable[[Hidden], Hidden]:
    def register(function: Hidden) -> Hidden:
        _HIDDEN.update({kernel.name: function for kernel in hiding})
        return function

    return register


@_hides(kernels.MATMUL, kernels.MATMUL_WITH_BIAS)
def _matrices(arguments: Arguments) -> int:
    has_bias, out = "mat1" in arguments, arguments["out"]
    factors = arguments["mat1" if has_bias else "self"], arguments["mat2"]
    repacked = (*factors, out) if is_repacked(*factors, out.dtype) else ()
    bias = _through_float32(arguments["self"]) if has_bias and out.dtype == BFLOAT16 else 0
    return bias + sum(_through_padding(x, {0: _BLOCK, 1: _BLOCK}) for x in repacked)


@_hides(kernels.CONVOLUTION, kernels.CONVOLUTION_BACKWARD)
def _convolution(arguments: Arguments) -> int:
    """Each array goes into the matrix unit's own format, or comes out of it."""
    total = 0
    for name in ("input", "output", "gradOutput", "weight", "gradWeight"):
        if tensor := arguments.get(name):
            features = {0: _BLOCK} if name.lower().endswith("weight") else {}
            channels = {1: _CHANNEL_BYTES // tensor.dtype.itemsize}
            total += _through_padding(tensor, channels | features)
    return total


@_hides(kernels.AVERAGE_POOL)
def _average_pool(arguments: Arguments) -> int:
    """It pools with the channels last."""
    return 2 * (_size(arguments["self"]) + _size(arguments["out"]))


@_hides(kernels.SUM, kernels.PRODUCT)
def _reduction(arguments: Arguments) -> int:
    return _through_float32(arguments["self"]) if arguments["dtype"] == FLOAT32 else 0


@_hides(kernels.SPLIT)
def _split(arguments: Arguments) -> int:
    return 2 * _size(arguments["self"]) if len(arguments["out"]) > MOST_PIECES else 0


@_hides(kernels.CONCATENATE)
def _concatenate(arguments: Arguments) -> int:
    joins_twice = len(arguments["tensors"]) > MOST_PIECES and cann_release() < (9, 0)
    return 2 * _size(arguments["out"]) if joins_twice else 0


@_hides(kernels.EMBEDDING_BACKWARD)
def _embedding_gradient(arguments: Arguments) -> int:
    """It fills a table with zeros and then adds to it, in float32."""
    out = arguments["out"]
    zeros = math.prod(out.shape) * FLOAT32.itemsize
    return zeros + _through_float32(arguments["grad"]) + _through_float32(out)


@_hides(kernels.SORT)
def _sort(arguments: Arguments) -> int:
    """The kernel's indices are int32."""
    return _size(arguments["indicesOut"])


@_hides(kernels.BATCH_NORM)
def _batch_norm(arguments: Arguments) -> int:
    """It fills running statistics of its own."""
    return 4 * _size(arguments["saveMean"])


@_hides(kernels.BATCH_NORM_BACKWARD)
def _batch_norm_gradient(arguments: Arguments) -> int:
    """One kernel reduces, and another reads both arrays again."""
    return _size(arguments["gradOut"]) + _size(arguments["input"])


@_hides(kernels.FLASH_ATTENTION, kernels.FLASH_ATTENTION_BACKWARD)
def _attention(arguments: Arguments) -> int:
    if arguments["query"].shape[-1] % _BLOCK == 0:
        return 0
    names = "query", "key", "value", "out", "dy", "result", "dq", "dk", "dv"
    return sum(
        _through_padding(arguments[name], {3: _BLOCK}) for name in names if name in arguments
    )
