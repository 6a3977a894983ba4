"""The cases in PyTorch, by operator name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.training import ADAM, Adam


def _training_step(parameters: Any, first: Any, second: Any, x: Any, labels: Any) -> Any:
    def loss(parameters: Any) -> Any:
        w1, b1, w2, b2 = parameters
        return functional.cross_entropy(functional.gelu(x @ w1 + b1) @ w2 + b2, labels)

    gradients, value = torch.func.grad_and_value(loss)(parameters)
    return value, *_adam(ADAM, parameters, first, second, gradients)


def _adam(adam: Adam, parameters: Any, first: Any, second: Any, gradients: Any) -> Any:
    first = torch._foreach_lerp(first, gradients, 1 - adam.b1)
    second = torch._foreach_mul(second, adam.b2)
    second = torch._foreach_addcmul(second, gradients, gradients, value=1 - adam.b2)
    scale = torch._foreach_sqrt(torch._foreach_div(second, adam.second_correction))
    scale = torch._foreach_add(scale, adam.eps)
    return torch._foreach_addcdiv(parameters, first, scale, value=-adam.step_size), first, second


def _swiglu(x: Any) -> Any:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def _rotary_embedding(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _attention(*arrays: Any) -> Any:
    query, key, value = (x.transpose(1, 2) for x in arrays)
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(
        1, 2
    )


_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
    "swiglu": _swiglu,
    "rotary_embedding": _rotary_embedding,
    "dot_product_attention": _attention,
    "mse_loss_out": lambda x, y: functional.mse_loss(x, y, reduction="none").mean(0),
    "nll_loss2d": functional.nll_loss,
    "kl_div": lambda x, y: functional.kl_div(x, y, reduction="sum"),
    "log_sigmoid": functional.logsigmoid,
    "sigmoid": torch.sigmoid,
    "gelu[tanh]": partial(functional.gelu, approximate="tanh"),
    "softmax": partial(functional.softmax, dim=-1),
    "log_softmax": partial(functional.log_softmax, dim=-1),
    "foreach_add": lambda x, y: torch._foreach_add(x, y, alpha=0.3),
    "foreach_sub": lambda x, y: torch._foreach_sub(x, y, alpha=0.3),
    "foreach_addcmul": lambda x, y, z: torch._foreach_addcmul(x, y, z, value=0.3),
    "foreach_addcdiv": lambda x, y, z: torch._foreach_addcdiv(x, y, z, value=0.3),
    "foreach_lerp": lambda x, y: torch._foreach_lerp(x, y, 0.3),
    "training_step": _training_step,
}


def torch_form(case_name: str) -> Callable[..., Any]:
    """PyTorch's function for a case such as ``"silu"`` or ``"nll_loss2d[21]"``."""
    operator = case_name.partition("[")[0]
    for name in (case_name, operator):
        if name in _SPELLED_OUT:
            return _SPELLED_OUT[name]
    if operator.startswith("foreach_"):
        return getattr(torch, f"_{operator}")
    return getattr(functional, operator)
