"""The table of operators: each one's float64 NumPy reference, and what the suites share.

The arguments are the package's own samples, which `selftest` uses too.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jax_aclnn
from jax_aclnn._core.registry import all_samples

SAMPLES = all_samples()


def _reduce(losses, reduction):
    divisors = {"mean": losses.size, "sum": 1, "batchmean": (*losses.shape, 1)[0]}
    return losses if reduction == "none" else losses.sum() / np.float64(divisors[reduction])


def _mse_loss_out(x, target, reduction="mean"):
    losses = (x - target) ** 2
    if reduction == "none" or losses.ndim == 0:
        return losses
    return losses.sum(0) / np.float64(len(losses) if reduction == "mean" else 1)


def _smooth_l1_loss(x, target, reduction="mean", beta=1.0):
    d = abs(x - target)
    return _reduce(np.where(d < beta, d**2 / np.float64(2 * beta), d - beta / 2), reduction)


def _huber_loss(x, target, reduction="mean", delta=1.0):
    return _reduce(special.huber(delta, x - target), reduction)


def _times(a, b):
    return np.where(a == 0, 0, a * b)


def _binary_cross_entropy(x, target, weight=1.0, reduction="mean", pos_weight=1.0):
    likelihood = _times(pos_weight * target, special.log_expit(x))
    return _reduce(-weight * (likelihood + _times(1 - target, special.log_expit(-x))), reduction)


def _kl_div(x, target, reduction="mean", log_target=False):
    p = np.exp(target) if log_target else target
    return _reduce(special.xlogy(p, p) - _times(p, x), reduction)


def _nll_loss(x, target, weight=None, reduction="mean", ignore_index=-100, label_smoothing=0.0):
    rows = np.moveaxis(x, min(x.ndim - 1, 1), -1)
    weight = np.ones(rows.shape[-1]) if weight is None else weight
    losses, total = np.zeros(target.shape), np.float64(0)
    for at, label in np.ndenumerate(target):
        if label != ignore_index:
            losses[at] = -(1 - label_smoothing) * weight[label] * rows[at][label]
            losses[at] -= label_smoothing and label_smoothing * np.mean(weight * rows[at])
            total += weight[label]
    return losses.sum() / total if reduction == "mean" else _reduce(losses, reduction)


def _log_softmax(x, axis=-1):
    rows = np.atleast_1d(x)
    shifted = rows - rows.max(axis, keepdims=True, initial=-np.inf)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))).reshape(x.shape)


def _cross_entropy(x, *args, **options):
    return _nll_loss(_log_softmax(x, min(x.ndim - 1, 1)), *args, **options)


def _gelu(x, approximate="none"):
    cubic = np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)
    return _times(special.expit(cubic) if approximate == "tanh" else special.ndtr(x), x)


def _softplus(x, beta=1.0, threshold=20.0):
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _norm_layer(x, weight, bias, eps, is_centred):
    x = x - x.mean(-1, keepdims=True) if is_centred else x
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight + bias


def _swiglu(x, axis=-1):
    gate, value = np.split(x, 2, axis)
    return _times(special.expit(gate), gate) * value


def _rotary_embedding(x, cos, sin, interleaved=False):
    size, turned = x.shape[-1], np.empty_like(x)
    for pair in range(size // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + size // 2)
        turned[..., a], turned[..., b] = -x[..., b], x[..., a]
    return x * cos + turned * sin


def _attention(
    query, key, value, bias=0, mask=True, is_causal=False, scale=None, local_window_size=None
):
    key, value = (x.repeat(query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    scores = np.einsum("...qhd,...khd->...hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    is_seen = mask & (np.tri(*scores.shape[-2:], dtype=bool) | (not is_causal))
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        is_seen = np.triu(np.tril(is_seen, right), -left)
    weights = np.exp(_log_softmax(np.where(is_seen, scores + bias, np.float64(-1e300))))
    return np.einsum("...hqk,...khd->...qhd", weights, value)


def _each(function):
    def over_lists(*lists, **options):
        return [function(*members, **options) for members in zip(*lists, strict=True)]

    return over_lists


def _each_with_value(function):
    return lambda *lists, value=1: _each(function)(*lists, np.broadcast_to(value, len(lists[0])))


def _power(tensors, exponent):
    count = len(tensors if isinstance(tensors, list) else exponent)
    return _each(np.power)(
        *(x if isinstance(x, list) else [x] * count for x in (tensors, exponent))
    )


def _lerp(x, end, weight):
    """PyTorch's form, which decides what an infinite end gives."""
    return np.where(abs(weight) < 0.5, x + weight * (end - x), end - (1 - weight) * (end - x))


def _norm(x, ord=2):
    return np.linalg.norm(x.ravel(), ord) if x.size else np.float64(0)


_UNARY = {
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "neg": np.negative,
    "erf": special.erf,
    "erfc": special.erfc,
    "sigmoid": special.expit,
    **{name: getattr(np, name) for name in ("abs", "sign", "sqrt", "reciprocal", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{name: getattr(np, name) for name in ("log", "log1p", "log2", "log10")},
}

REFERENCES = {
    "mse_loss": lambda x, target, reduction="mean": _reduce((x - target) ** 2, reduction),
    "mse_loss_out": _mse_loss_out,
    "l1_loss": lambda x, target, reduction="mean": _reduce(abs(x - target), reduction),
    "smooth_l1_loss": _smooth_l1_loss,
    "huber_loss": _huber_loss,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "kl_div": _kl_div,
    "nll_loss2d": _nll_loss,
    "nll_loss": _nll_loss,
    "cross_entropy": _cross_entropy,
    "hardshrink": lambda x, lambd=0.5: np.where(abs(x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: x - np.clip(x, -lambd, lambd),
    "softplus": _softplus,
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, negative_slope * x),
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    "gelu": _gelu,
    "log_sigmoid": special.log_expit,
    "sigmoid": special.expit,
    "silu": lambda x: _times(special.expit(x), x),
    "mish": lambda x: _times(np.tanh(np.logaddexp(0, x)), x),
    "hardswish": lambda x: _times(np.clip(x + 3, 0, 6) / 6, x),
    "softmax": lambda x, axis=-1: np.exp(_log_softmax(x, axis)),
    "log_softmax": _log_softmax,
    "layer_norm": lambda x, weight=1, bias=0, eps=1e-5: _norm_layer(x, weight, bias, eps, True),
    "rms_norm": lambda x, weight=1, eps=1e-6: _norm_layer(x, weight, 0, eps, False),
    "swiglu": _swiglu,
    "rotary_embedding": _rotary_embedding,
    "dot_product_attention": _attention,
    **{f"foreach_{name}": _each(function) for name, function in _UNARY.items()},
    "foreach_add": _each(lambda x, other, alpha=1: x + alpha * other),
    "foreach_sub": _each(lambda x, other, alpha=1: x - alpha * other),
    "foreach_mul": _each(lambda x, other: x * other),
    "foreach_div": _each(lambda x, other: x / other),
    "foreach_lerp": _each(_lerp),
    "foreach_addcmul": _each_with_value(lambda x, a, b, value: x + value * a * b),
    "foreach_addcdiv": _each_with_value(lambda x, a, b, value: x + value * a / b),
    "foreach_maximum": _each(lambda x, other: np.maximum(x, other)),
    "foreach_minimum": _each(lambda x, other: np.minimum(x, other)),
    "foreach_pow": _power,
    "foreach_norm": _each(_norm),
}

# One sample for each way through a family's rules.
REPRESENTATIVES = [
    "mse_loss()",
    "mse_loss_out()",
    "smooth_l1_loss(reduction=none, beta=2.5)",
    "binary_cross_entropy_with_logits(weight, reduction=none, pos_weight=2.5)",
    "nll_loss2d(weight, ignore_index=1)",
    "cross_entropy(weight, ignore_index=1, label_smoothing=0.25)",
    "log_sigmoid()",
    "hardshrink(lambd=1.25)",
    "softmax()",
    "foreach_acos()",
    "foreach_add(alpha=0.3)",
    "foreach_norm()",
]
# The quick suite takes these of them.
ONE_OF_EACH_FAMILY = [
    "mse_loss()",
    "binary_cross_entropy_with_logits(weight, reduction=none, pos_weight=2.5)",
    "cross_entropy(weight, ignore_index=1, label_smoothing=0.25)",
    "hardshrink(lambd=1.25)",
    "softmax()",
    "foreach_add(alpha=0.3)",
    "foreach_norm()",
]
# With an integer operand, with residuals, and with several results and a real option.
ONE_OF_EACH_PRIMITIVE = [
    "nll_loss2d(weight, ignore_index=1)",
    "softmax()",
    "foreach_add(alpha=0.3)",
]

LAYERS = [
    "layer_norm(weight, eps=0.25)",
    "rms_norm(weight, eps=0.25)",
    "swiglu()",
    "rotary_embedding()",
    "dot_product_attention(is_causal=True, scale=0.3)",
]
# These have tests of their own too, so the generic ones leave them to the long run.
MORE_REPRESENTATIVES = [*LAYERS, "foreach_addcmul(value=(0.3, -2.0))"]

BY_NAME = {str(sample): sample for sample in SAMPLES}
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=str)


def long(*values):
    """One case of `parametrize` that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def _over(names, quick):
    samples = [BY_NAME[name] if name in quick else long(BY_NAME[name]) for name in names]
    return pytest.mark.parametrize("sample", samples, ids=str)


representatives = _over(REPRESENTATIVES + MORE_REPRESENTATIVES, ONE_OF_EACH_FAMILY)
of_any_shape = _over(REPRESENTATIVES, ONE_OF_EACH_FAMILY)
# For a test of the primitives' own rules, which are the same for every family.
kinds_of_primitive = _over(REPRESENTATIVES + MORE_REPRESENTATIVES, ONE_OF_EACH_PRIMITIVE)

# Relative, and for half precision one rounding.
TOLERANCES = {"float32": 4e-6, "float16": 2**-11 + 4e-6, "bfloat16": 2**-8 + 4e-6}


def slack(sample, backend, dtype):
    """Flash attention rounds its weights to the inputs' dtype. The sample's values are up to 1."""
    is_flash = (sample.operator, backend) == ("dot_product_attention", "emulator")
    return 2 * TOLERANCES[dtype] * (is_flash and dtype != "float32")


def function_of(sample):
    return functools.partial(getattr(jax_aclnn, sample.operator), **sample.options)


def is_float(array):
    return array.dtype.kind == "f" or jnp.issubdtype(array.dtype, jnp.floating)


def float_positions(args):
    return tuple(i for i, arg in enumerate(args) if is_float(jax.tree.leaves(arg)[0]))


def widened(tree):
    return jax.tree.map(lambda x: np.array(x, np.float64 if is_float(x) else None), tree)


def reference_of(sample):
    def reference(*args):
        with np.errstate(all="ignore"):
            result = REFERENCES[sample.operator](*widened(args), **sample.options)
        return jax.tree.map(np.asarray, result)

    return reference


def weights_like(y):
    """They differ, and every dtype holds them exactly."""
    return _weights(y.shape)


@functools.lru_cache(16)
def _weights(shape):
    return np.asarray(0.5 + np.arange(math.prod(shape), dtype=np.float32).reshape(shape) % 5 / 4)


def weighted_sum(result):
    return sum((y * weights_like(y)).sum() for y in jax.tree.leaves(result))


def value_and_gradients(function, args):
    def scalar(*args):
        result = function(*args)
        return weighted_sum(result), result

    gradients, result = jax.grad(scalar, float_positions(args), has_aux=True)(*args)
    return result, gradients


def numerical_gradients(function, args, step=1e-6):
    """Central differences of ``weighted_sum``; NaN at a kink, where the two sides disagree."""
    args = widened(args)
    middle = weighted_sum(function(*args))

    def gradient(array):
        sides = np.zeros((2, *array.shape))
        for at, value in np.ndenumerate(array.copy()):
            for side, signed_step in enumerate((step, -step)):
                array[at] = value + signed_step
                sides[side, *at] = (weighted_sum(function(*args)) - middle) / signed_step
            array[at] = value
        return np.where(np.isclose(*sides, rtol=1e-3, atol=1e-3), sides.mean(0), np.nan)

    return jax.tree.map(gradient, tuple(args[i] for i in float_positions(args)))


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """Equal in structure and shapes, and close in value. NaN matches only NaN."""

    def compare(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, strict=True)

    jax.tree.map(compare, actual, expected)
