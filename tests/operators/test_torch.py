"""Names, options, values and gradients against PyTorch in float64."""

import jax
import numpy as np
import pytest
import table
from table import assert_close, every_sample

from jax_aclnn._core.samples import FINITE_EDGES, Draw

torch = pytest.importorskip("torch")


def in_torch(name, *args, **options):
    options = {"dim" if key == "axis" else key: value for key, value in options.items()}
    if name.startswith("foreach_"):
        scalars = [options.pop(key) for key in ("other", "weight", "exponent") if key in options]
        if isinstance(options.get("value"), tuple):
            scalars = [options.pop("value")]
        if name == "foreach_pow" and not isinstance(args[0], list):
            return [args[0] ** exponent for exponent in args[1]]
        return list(getattr(torch, f"_{name}")(*args, *scalars, **options))
    if name.endswith("_norm"):
        eps = options.get("eps", 1e-5 if name == "layer_norm" else 1e-6)
        return getattr(torch.nn.functional, name)(args[0], args[0].shape[-1:], *args[1:], eps=eps)
    if name == "mse_loss_out":
        losses, reduction = (args[0] - args[1]) ** 2, options.get("reduction", "mean")
        return losses if reduction == "none" else getattr(losses, reduction)(0)
    if name == "mse_loss":
        args = torch.broadcast_tensors(*args)
    if name.endswith("softmax"):
        options.setdefault("dim", -1)
    if "pos_weight" in options:
        options["pos_weight"] = torch.tensor(options["pos_weight"], dtype=torch.float64)
    if name == "kl_div" and "reduction" not in options:  # PyTorch warns about its own default
        return in_torch(name, *args, **options, reduction="none").mean()
    name = {"log_sigmoid": "logsigmoid", "nll_loss2d": "nll_loss"}.get(name, name)
    return getattr(torch.nn.functional, name)(*args, **options)


@every_sample
def test_values_and_gradients(sample):
    if sample.operator in ("swiglu", "rotary_embedding", "dot_product_attention"):
        pytest.skip("PyTorch has no such function, or its layout differs: see test_torch_opinfo.py")
    args = sample.arrays(Draw(edges=FINITE_EDGES))
    tensors = jax.tree.map(
        lambda x: torch.tensor(x if table.is_float(x) else np.int64(x)), table.widened(args)
    )
    # PyTorch has no gradient for a weight.
    count = 1 if sample.note == "weight" or "nll" in sample.operator else len(args)
    inputs = [x.requires_grad_() for x in jax.tree.leaves(tensors[:count]) if x.is_floating_point()]
    expected = jax.tree.leaves(in_torch(sample.operator, *tensors, **sample.options))
    seeds = [torch.tensor(table.weights_like(y.detach().numpy()), dtype=y.dtype) for y in expected]
    slopes = torch.autograd.grad(expected, inputs, seeds)

    result, gradients = jax.jit(lambda *a: table.value_and_gradients(table.function_of(sample), a))(
        *args
    )
    assert_close(jax.tree.leaves(result), [y.detach().numpy() for y in expected])
    assert_close(jax.tree.leaves(gradients[:count]), [g.numpy() for g in slopes])
