"""Count PyTorch's operators, each of which torch_npu would launch, and what they cost."""

import collections
import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jax_aclnn._npu.explain.records import estimate_seconds

# These launch nothing, although they are not marked as views.
_FREE = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "unsafe_split")
# These read only as much of their first argument as they give, or none of it.
_SPARSE = (
    "embedding",
    "gather",
    "index",
    "nll_loss_forward",
    "nll_loss2d_forward",
    "ones_like",
    "zeros_like",
)


@dataclasses.dataclass
class Counts:
    """As `explain` has them. ``seconds`` is the roofline."""

    launches: int = 0
    bytes: int = 0
    flops: int = 0
    peak_bytes: int = 0
    seconds: float = 0


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self._held = Counts(), 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name, counts = func.overloadpacket.__name__, self.counts
        inputs, outputs = _tensors(args[name in _SPARSE :], kwargs), _tensors(result)
        for tensor in outputs:
            self._hold(tensor.untyped_storage())
        if name.startswith("_foreach") and name.endswith("_"):
            outputs = _tensors(args[0])
        if outputs and not func.is_view and name not in _FREE and not _are_counters(outputs):
            nbytes = sum(x.numel() * x.element_size() for x in inputs + outputs)
            flops = 2 * _multiplications(func, args, outputs[0])
            counts.launches += 1
            counts.bytes += nbytes
            counts.flops += flops
            dtype = str(outputs[0].dtype).removeprefix("torch.")
            counts.seconds += estimate_seconds(nbytes, {dtype: flops})
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self._change_held(storage.nbytes())
            weakref.finalize(storage, self._change_held, -storage.nbytes())

    def _change_held(self, nbytes: int) -> None:
        self._held += nbytes
        self.counts.peak_bytes = max(self.counts.peak_bytes, self._held)


def _multiplications(func: Any, args: Any, result: torch.Tensor) -> int:
    """Only for the matrix products and the attention of the large models."""
    name = func.overloadpacket.__name__
    if name in ("mm", "addmm", "_weight_int8pack_mm", "_grouped_mm"):
        return args[name == "addmm"].numel() * result.shape[-1]
    if not name.startswith("_scaled_dot_product_flash_attention"):
        return 0
    names = (argument.name for argument in func._schema.arguments)
    named = collections.defaultdict(bool, zip(names, args, strict=False))
    scores = math.prod(named["query"].shape) * named["key"].shape[2] // (1 + named["is_causal"])
    return scores * (5 if name.endswith("backward") else 2)


def _tensors(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _are_counters(tensors: list[torch.Tensor]) -> bool:
    """The optimiser counts its steps on the host."""
    return all(isinstance(x, FakeTensor) and x.constant is not None for x in tensors)


def count(build: Callable[..., Callable[[], Any]], options: Mapping[str, Any]) -> Counts:
    """Of a warm step. The tensors are fake: they lie on the meta device, and take no memory."""
    with FakeTensorMode(), _Counter() as counter:
        step = build(**options)
        step()
        counter.counts = Counts()
        step()
    return counter.counts
