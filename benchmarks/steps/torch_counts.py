"""Count PyTorch's operators, each of which torch_npu would launch, and their bytes."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.steps import torch_models
from benchmarks.steps.workloads import Workload

# These launch nothing, although they are not marked as views.
_FREE = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "unsafe_split")
# These read only as much of their first argument as they give, or none of it.
_SPARSE = (
    "embedding",
    "gather",
    "nll_loss_forward",
    "nll_loss2d_forward",
    "ones_like",
    "zeros_like",
)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        inputs, outputs = _tensors(args[name in _SPARSE :], kwargs), _tensors(result)
        if name.startswith("_foreach") and name.endswith("_"):
            outputs = _tensors(args[0])
        if outputs and not func.is_view and name not in _FREE and not _are_counters(outputs):
            self.launches += 1
            self.bytes += sum(x.numel() * x.element_size() for x in inputs + outputs)
        return result


def _tensors(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _are_counters(tensors: list[torch.Tensor]) -> bool:
    """The optimiser counts its steps on the host."""
    return all(isinstance(x, FakeTensor) and x.constant is not None for x in tensors)


def count(workload: Workload) -> tuple[int, int]:
    """The launches and the bytes of a warm step. The tensors are fake, so they take no memory."""
    with FakeTensorMode():
        step = getattr(torch_models, workload.peer)(**workload.sizes)
        step()
        with _Counter() as counter:
            step()
    return counter.launches, counter.bytes
