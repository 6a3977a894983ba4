"""How many bytes of device memory a launch reads and writes, judged by its arguments."""

import math

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import Launch, Tensor


def device_bytes(launch: Launch) -> int:
    """Each tensor counts once. A strided one counts thrice, since CANN copies it on the way."""
    tensors = [tensor for argument in launch.arguments for tensor in argument.tensors]
    traits = traits_of(launch.kernel)
    if traits.indexed_like:
        others = (tensor for tensor in tensors if tensor != tensors[0])
        return sum(map(_size, [*others, *(tensors[i] for i in traits.indexed_like)]))
    if traits.takes_any_view:
        return sum(map(_size, tensors))
    may_be_transposed = traits.is_matrix_product
    return sum(_size(each) * (1 if _is_dense(each, may_be_transposed) else 3) for each in tensors)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _is_dense(tensor: Tensor, may_be_transposed: bool) -> bool:
    axes = list(zip(tensor.shape, tensor.strides, strict=False))
    orders = [axes, axes[:-2] + axes[:-3:-1]] if may_be_transposed else [axes]
    return any(
        all(
            size == 1 or stride == math.prod(inner for inner, _ in order[i + 1 :])
            for i, (size, stride) in enumerate(order)
        )
        for order in orders
    )
