"""Turn a case into calls of PyTorch, eager or compiled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import devices
from benchmarks.torch_forms import torch_form


def _tensor(array: Any) -> torch.Tensor:
    if np.issubdtype(array.dtype, np.integer):
        elements, dtype = np.asarray(array), torch.int64
    else:
        elements, dtype = np.asarray(array, np.float32), getattr(torch, array.dtype.name)
    return torch.tensor(elements, dtype=dtype, device=devices.torch_device())


def waiting_for(call: Callable[[], Any]) -> Callable[[], Any]:
    """An NPU runs its work after the call has returned."""
    synchronize = torch.get_device_module(devices.torch_device()).synchronize

    def call_and_wait() -> Any:
        result = call()
        synchronize()
        return result

    return call_and_wait


def torch_call(case_name: str, arguments: Any, cotangent: Any, compiled: bool) -> Callable[[], Any]:
    """The value, and with a ``cotangent`` also the gradient for the first argument."""
    function = form = torch_form(case_name)
    if compiled:
        torch.compiler.reset()  # or its recompilation limit would leave later cases eager
        function = torch.compile(lambda *a: form(*a), fullgraph=True, dynamic=False)
    arguments = jax.tree.map(_tensor, arguments)
    if cotangent is None:
        return waiting_for(lambda: function(*arguments))

    cotangent = jax.tree.map(_tensor, cotangent)
    variables = [tensor.requires_grad_() for tensor in jax.tree.leaves(arguments[0])]

    def value_and_gradient() -> Any:
        value = function(*arguments)
        return value, torch.autograd.grad(value, variables, cotangent)

    return waiting_for(value_and_gradient)
