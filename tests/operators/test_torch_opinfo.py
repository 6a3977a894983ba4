"""PyTorch's own sample inputs for every operator that we share, against PyTorch in float64."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table

import jax_aclnn
from jax_aclnn._core.registry import FUNCTIONS

torch = pytest.importorskip("torch")
with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal import common_methods_invocations as database

# PyTorch has no function for the first three, and the last is one case of its nll_loss.
NOT_SHARED = {"mse_loss_out", "swiglu", "rotary_embedding", "nll_loss2d"}
RENAMED = {"log_sigmoid": "logsigmoid", "dot_product_attention": "scaled_dot_product_attention"}
INFOS = {
    info.name.removeprefix("nn.functional.").removeprefix("_"): info
    for name in (
        "op",
        *(f"foreach_{kind}_op" for kind in ["unary", "binary", "pointwise", "reduce", "other"]),
    )
    for info in getattr(database, f"{name}_db")
    if not info.variant_test_name
}


class NotOurs(Exception):
    """The sample uses something that our function, by its signature, does not have."""


def call_norm(function, x, shape, *rest, **options):
    """Ours normalise the last axis, so several are merged into it."""
    size = int(np.prod(shape))

    def merged(value):
        return value.reshape(size) if hasattr(value, "reshape") else value

    rows = x.reshape(*x.shape[: x.ndim - len(shape)], size)
    if function is jax_aclnn.rms_norm and options.get("eps") is None and len(rest) < 2:
        options["eps"] = float(np.finfo(np.float64).eps)  # PyTorch's default, for its float64
    options = {name: merged(value) for name, value in options.items()}
    return function(rows, *map(merged, rest), **options).reshape(x.shape)


def call_attention(function, *arrays, attn_mask=None, dropout_p=0, enable_gqa=False, **options):
    if dropout_p or arrays[1].shape != arrays[2].shape:
        raise NotOurs("dropout, or values of another size")
    if attn_mask is not None:
        options["mask" if attn_mask.dtype == bool else "bias"] = attn_mask
    # PyTorch's heads come before the length, and it broadcasts the axes before those.
    leading = np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    arrays = [jnp.broadcast_to(x, leading + x.shape[-2:]).swapaxes(-2, -3) for x in arrays]
    if len(leading) == 1:
        return function(*(x[None] for x in arrays), **options)[0].swapaxes(-2, -3)
    return function(*arrays, **options).swapaxes(-2, -3)


def ours(name, *args, **options):
    function = getattr(jax_aclnn, name)
    options = {"axis" if key == "dim" else key: value for key, value in options.items()}
    if {"size_average", "reduce"} & options.keys():
        raise NotOurs("a deprecated spelling of the reduction")
    if options.pop("inplace", False):
        raise NotOurs("in place")
    if name.endswith("_norm") and not name.startswith("foreach"):
        return call_norm(function, *args, **options)
    if name == "dot_product_attention":
        return call_attention(function, *args, **options)
    if name in ("cross_entropy", "nll_loss"):
        options["axis"] = min(args[0].ndim - 1, 1)
    if "scalars" in options:
        options["value"] = options.pop("scalars")
    return function(*args, **options)


def is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def to_numpy(leaf):
    if isinstance(leaf, torch.dtype):
        return np.float32
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().numpy().astype(np.float32 if is_float(leaf) else np.int32)


def widened(leaf):
    if is_float(leaf):
        return leaf.detach().double().requires_grad_(leaf.requires_grad)
    return torch.float64 if isinstance(leaf, torch.dtype) else leaf


def addcdiv_each(*lists, value=1, scalars=None):
    """The backward pass of PyTorch's `_foreach_addcdiv` indexes a member as if it were the list."""
    members = zip(*lists, scalars or [value] * len(lists[0]), strict=True)
    return [torch.addcdiv(x, a, b, value=scalar) for x, a, b, scalar in members]


def samples_of(name):
    """PyTorch's function, and each sample's arguments."""
    info, is_foreach = INFOS[RENAMED.get(name, name)], name.startswith("foreach")
    options = {"num_input_tensors": [2]} if is_foreach else {}
    function = info.method_variant if is_foreach else info.op
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True, **options):
        sample.kwargs.pop("disable_fastpath", None)
        args = sample.input, *sample.args
        if is_foreach:  # where PyTorch cannot differentiate a scalar that is a tensor
            args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        yield addcdiv_each if name == "foreach_addcdiv" else function, (args, sample.kwargs)


@functools.cache
def cases(name):
    """Each sample's leaves and structure, those with gradients, and PyTorch's answers."""
    found = []
    for function, sample in samples_of(name):
        leaves, tree = jax.tree.flatten(sample)
        if any(isinstance(leaf, complex) for leaf in leaves):
            continue
        if name == "foreach_sub" and bool in map(type, leaves):  # PyTorch refuses it
            continue
        wide = list(map(widened, leaves))
        args, kwargs = tree.unflatten(wide)
        results = jax.tree.leaves(function(*args, **kwargs))
        wrt = [i for i, leaf in enumerate(wide) if is_float(leaf) and leaf.requires_grad]
        seeds = [y.new_tensor(table.weights_like(to_numpy(y))) for y in results]
        slopes = torch.autograd.grad(results, [wide[i] for i in wrt], seeds, materialize_grads=True)
        expected = list(map(to_numpy, [*results, *slopes]))
        found.append((list(map(to_numpy, leaves)), tree, wrt, expected))
    return found


@pytest.mark.filterwarnings("ignore:.*broadcast")
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - NOT_SHARED))
def test_values_and_gradients(name, backend, record_property):
    compared, left_out = 0, []
    with warnings.catch_warnings(action="ignore"):
        samples = cases(name)
    # Attention's samples have scores in the hundreds, whose rounding in float32 the softmax shows.
    tolerance = 1e-4 if name == "dot_product_attention" else 2e-6
    for leaves, tree, wrt, expected in samples:

        def run(floats, leaves=leaves, tree=tree, wrt=wrt):
            changed = dict(enumerate(leaves)) | dict(zip(wrt, floats, strict=True))
            args, kwargs = tree.unflatten(changed.values())
            return ours(name, *args, **kwargs)

        both = jax.jit(lambda floats, run=run: table.value_and_gradients(run, [floats]))
        try:
            actual = jax.tree.leaves(both([leaves[i] for i in wrt]))
        except NotOurs as reason:
            left_out.append(str(reason))
            continue
        for got, wanted in zip(actual, expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, 2e-5, tolerance * scale, err_msg=str(tree))
        compared += 1
    record_property("samples", f"{compared} compared, {len(left_out)} left out {set(left_out)}")
    assert compared
