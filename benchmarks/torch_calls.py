"""Turn a case into calls of PyTorch, eager or compiled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.torch_forms import torch_form


def _tensor(array: Any) -> torch.Tensor:
    if np.issubdtype(array.dtype, np.integer):
        return torch.tensor(np.asarray(array), dtype=torch.int64)
    return torch.tensor(np.asarray(array, np.float32), dtype=getattr(torch, array.dtype.name))


def torch_call(case_name: str, arguments: Any, cotangent: Any, compiled: bool) -> Callable[[], Any]:
    """The value, and with a ``cotangent`` also the gradient for the first argument."""
    function = form = torch_form(case_name)
    if compiled:
        torch.compiler.reset()  # or its recompilation limit would leave later cases eager
        function = torch.compile(lambda *a: form(*a), fullgraph=True, dynamic=False)
    arguments = jax.tree.map(_tensor, arguments)
    if cotangent is None:
        return lambda: function(*arguments)

    cotangent = jax.tree.map(_tensor, cotangent)
    variables = [tensor.requires_grad_() for tensor in jax.tree.leaves(arguments[0])]

    def value_and_gradient() -> Any:
        value = function(*arguments)
        return value, torch.autograd.grad(value, variables, cotangent)

    return value_and_gradient
