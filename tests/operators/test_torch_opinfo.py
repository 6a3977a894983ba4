"""PyTorch's own sample inputs for every operator that we share, against PyTorch in float64."""

import functools
import inspect
import warnings

import jax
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
    if dropout_p or attn_mask is not None or arrays[1].shape != arrays[2].shape:
        raise NotOurs("dropout, an additive mask, or values of another size")
    if is_bare := arrays[0].ndim == 3:
        arrays = [x[:, None] for x in arrays]
    result = function(*(x.swapaxes(-2, -3) for x in arrays), **options).swapaxes(-2, -3)
    return result[:, 0] if is_bare else result


def call_foreach(function, *args, **options):
    """One scalar for each member is a list of scalars to us, and scalars may be tensors."""
    first = next((arg for arg in args if isinstance(arg, list)), None)
    if function in (jax_aclnn.foreach_addcmul, jax_aclnn.foreach_addcdiv):
        args += tuple(options.pop(name) for name in ("scalars",) if name in options)
    shapes = [jax.tree.map(np.shape, arg, is_leaf=np.isscalar) for arg in args]
    if any(isinstance(arg, list) and len(arg) != len(first) for arg in args):
        raise NotOurs(f"lists of different lengths: {shapes}")
    return function(*args, **options)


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
    if "axis" in inspect.signature(function).parameters and name in ("cross_entropy", "nll_loss"):
        options["axis"] = min(args[0].ndim - 1, 1)
    return (call_foreach if name.startswith("foreach") else lambda f, *a, **o: f(*a, **o))(
        function, *args, **options
    )


def is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def to_numpy(leaf):
    if isinstance(leaf, torch.dtype):
        return np.float32
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().numpy().astype(np.float32 if is_float(leaf) else np.int32)


@functools.cache
def cases(name):
    """Each sample's leaves and structure, those with gradients, and PyTorch's answers."""
    info, found = INFOS[RENAMED.get(name, name)], []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        options = {"num_input_tensors": [2]} if name.startswith("foreach") else {}
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True, **options):
            sample.kwargs.pop("disable_fastpath", None)
            leaves, tree = jax.tree.flatten(((sample.input, *sample.args), sample.kwargs))
            if any(isinstance(leaf, complex) for leaf in leaves):
                continue
            wrt = [i for i, leaf in enumerate(leaves) if is_float(leaf) and leaf.requires_grad]
            wide = [
                x.detach().double().requires_grad_(x.requires_grad) if is_float(x) else x
                for x in leaves
            ]
            wide = [torch.float64 if isinstance(x, torch.dtype) else x for x in wide]
            args, kwargs = tree.unflatten(wide)
            try:
                results = jax.tree.leaves(
                    (info.method_variant if "foreach" in name else info.op)(*args, **kwargs)
                )
            except RuntimeError:  # some of its foreach samples are meant to fail
                continue
            seeds = [
                torch.tensor(table.weights_like(y.detach().numpy())).to(y.dtype) for y in results
            ]
            slopes = torch.autograd.grad(
                results, [wide[i] for i in wrt], seeds, materialize_grads=True
            )
            found.append(
                (list(map(to_numpy, leaves)), tree, wrt, list(map(to_numpy, [*results, *slopes])))
            )
    return found


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - NOT_SHARED))
def test_values_and_gradients(name, backend, record_property):
    compared, left_out = 0, []
    for leaves, tree, wrt, expected in cases(name):

        def run(floats, leaves=leaves, tree=tree, wrt=wrt):
            changed = dict(enumerate(leaves)) | dict(zip(wrt, floats, strict=True))
            args, kwargs = tree.unflatten(changed.values())
            return ours(name, *args, **kwargs)

        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*broadcast")
                both = jax.jit(lambda floats, run=run: table.value_and_gradients(run, [floats]))
                actual = jax.tree.leaves(both([leaves[i] for i in wrt]))
        except NotOurs as reason:
            left_out.append(str(reason))
            continue
        for got, wanted in zip(actual, expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(
                got, wanted, 2e-5, 2e-6 * scale, err_msg=str(tree.unflatten(leaves))
            )
        compared += 1
    record_property("samples", f"{compared} compared, {len(left_out)} left out {set(left_out)}")
    assert compared
