"""Which launches an A2 or A3 runs on its AI CPU, which is far slower than the AI Core.

This is read from the vendor's wrappers, for the dtypes that the compiler's rules send.
"""

import math

from jax_aclnn._kernels.catalogue import traits_of
from jax_aclnn._npu.ir.program import Launch, Tensor
from jax_aclnn._npu.target import cann_release

_SHORTEST_RUN = 32


def runs_on_ai_cpu(launch: Launch) -> bool:
    if launch.generated:
        return False
    tensors = [tensor for argument in launch.arguments for tensor in argument.tensors]
    outputs = (t for argument in launch.arguments if argument.is_output for t in argument.tensors)
    traits = traits_of(launch.kernel)
    is_on_core_by_now = traits.ai_core_from and cann_release() >= traits.ai_core_from
    slow_dtypes = () if is_on_core_by_now else traits.ai_cpu_dtypes
    return (
        any(tensor.dtype.name == "float64" for tensor in tensors)
        or any(tensor.dtype.name in slow_dtypes for tensor in tensors[:1])
        or not all(map(_core_can_write, outputs))
    )


def _core_can_write(view: Tensor) -> bool:
    """The AI Core writes an array whole, in any order of axes, or in a few long runs."""
    axes = list(zip(view.shape, view.strides, strict=False))
    if not axes or 1 + sum((size - 1) * stride for size, stride in axes) == math.prod(view.shape):
        return True
    spans = [size * stride for size, stride in axes[1:]]
    gaps = [i for i, span in enumerate([*spans, 1]) if view.strides[i] != span]
    run = math.prod(view.shape[gaps[-1] + 1 :])
    is_regular = len(gaps) == 1 or (len(gaps) <= 3 and run >= _SHORTEST_RUN)
    return is_regular and all(view.strides[i] >= run for i in gaps)
