"""How many bytes of device memory a launch reads and writes, judged by its arguments."""

import math

from jax_aclnn._npu.ir.program import Launch, Tensor

# These touch only as much of their first tensor as the index names. That is the size of the tensor
# at this position, so many times.
_INDEXED = {
    "aclnnIndexSelect": (2, 1),
    "aclnnInplaceIndexCopy": (2, 1),
    "aclnnIndexAdd": (2, 2),
    "aclnnNLLLoss": (1, 1),
    "aclnnNLLLoss2d": (1, 1),
}
_MATRIX_PRODUCTS = ("aclnnMm", "aclnnAddmm", "aclnnBatchMatMul")


def device_bytes(launch: Launch) -> int:
    """Each tensor counts once. A strided one counts thrice, since CANN copies it on the way."""
    tensors = [tensor for argument in launch.arguments for tensor in argument.tensors]
    if launch.kernel in _INDEXED:
        position, times = _INDEXED[launch.kernel]
        others = (tensor for tensor in tensors if tensor != tensors[0])
        return times * _size(tensors[position]) + sum(map(_size, others))
    if launch.kernel == "aclnnInplaceCopy":
        return sum(map(_size, tensors))
    may_be_transposed = launch.kernel in _MATRIX_PRODUCTS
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
