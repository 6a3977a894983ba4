"""What is timed: each operator, its arguments and the form one would write in plain JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy import special

import jax_aclnn
from benchmarks import inputs, training
from jax_aclnn._core.registry import FUNCTIONS

Function = Callable[..., Any]

MODES = ("forward", "gradient")
TARGET_SIZE = 2**22


@dataclass(frozen=True)
class Case:
    name: str  # the operator, then any variant in brackets
    inputs: inputs.Inputs
    plain: Function | None
    ours: Function
    modes: tuple[str, ...] = MODES
    only_size: int | None = None  # for a case that is about its number of arrays

    @property
    def operator(self) -> str:
        return self.name.partition("[")[0]


def _case(name: str, make: inputs.Inputs, plain: Function, **options: Any) -> Case:
    operator = name.partition("[")[0]
    return Case(name, make, plain, partial(getattr(jax_aclnn, operator), **options))


def _mapped(function: Function) -> Function:
    return partial(jax.tree.map, function)


def _picked(x: Array, labels: Array) -> Array:
    return jnp.take_along_axis(x, labels[:, None], axis=1)[:, 0]


def _weighted_nll(x: Array, labels: Array, weight: Array) -> Array:
    kept = labels != inputs.IGNORE_INDEX
    labels = jnp.where(kept, labels, 0)
    weights = jnp.where(kept, weight[labels], 0)
    return -jnp.sum(weights * _picked(x, labels)) / jnp.sum(weights)


def _mean_of(loss: Function) -> Function:
    return lambda x, target: jnp.mean(loss(x, target))


_LOSSES = [
    _case("mse_loss", inputs.regression, _mean_of(optax.squared_error)),
    _case("mse_loss_out", inputs.regression, lambda x, y: optax.squared_error(x, y).mean(0)),
    _case("l1_loss", inputs.regression, _mean_of(lambda x, y: jnp.abs(x - y))),
    _case("smooth_l1_loss", inputs.regression, _mean_of(optax.huber_loss)),
    _case("huber_loss", inputs.regression, _mean_of(optax.huber_loss)),
    _case(
        "binary_cross_entropy_with_logits",
        inputs.logits_and_probabilities,
        _mean_of(optax.sigmoid_binary_cross_entropy),
    ),
    _case(
        "kl_div",
        inputs.distributions,
        lambda x, y: optax.kl_divergence(x, y).sum(),
        reduction="sum",
    ),
    *(_case(f"nll_loss2d[{c}]", inputs.images(c), _weighted_nll) for c in (2, 21, 150)),
    *(
        _case(f"nll_loss[{c}]", inputs.rows(c), lambda x, y: -_picked(x, y).mean())
        for c in (2, 21, 150)
    ),
    *(
        _case(
            f"cross_entropy[{c}]",
            inputs.rows(c),
            _mean_of(optax.softmax_cross_entropy_with_integer_labels),
        )
        for c in (2, 21, 150, 8192)
    ),
]

_ACTIVATIONS = [
    _case("hardshrink", inputs.activations, lambda x: jnp.where(jnp.abs(x) <= 0.5, 0, x)),
    _case("softshrink", inputs.activations, lambda x: x - jnp.clip(x, -0.5, 0.5)),
    _case("hardswish", inputs.activations, jax.nn.hard_swish),
    _case("gelu", inputs.activations, partial(jax.nn.gelu, approximate=False)),
    _case("gelu[tanh]", inputs.activations, jax.nn.gelu, approximate="tanh"),
    *(
        _case(name, inputs.activations, getattr(jax.nn, name))
        for name in ("log_sigmoid", "softplus", "sigmoid", "silu", "mish", "leaky_relu", "elu")
    ),
    _case("softmax", inputs.long_rows, jax.nn.softmax),
    _case("log_softmax", inputs.long_rows, jax.nn.log_softmax),
    _case("softmax[10]", inputs.short_rows, jax.nn.softmax),
    _case("log_softmax[10]", inputs.short_rows, jax.nn.log_softmax),
]


def _rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def _layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (_rms_norm(wide - wide.mean(-1, keepdims=True), weight, 1e-5) + bias).astype(x.dtype)


def _swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * value


def _rotary_embedding(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-second, first], -1) * sin


_LAYERS = [
    _case("layer_norm", inputs.rows_and_vectors(2), _layer_norm),
    _case("rms_norm", inputs.rows_and_vectors(1), _rms_norm),
    _case("swiglu", inputs.activations, _swiglu),
    _case("rotary_embedding", inputs.heads_and_angles, _rotary_embedding),
    _case(
        "dot_product_attention",
        inputs.attention,
        partial(jax.nn.dot_product_attention, is_causal=True),
        is_causal=True,
    ),
]

_UNARY: dict[tuple[float, float], dict[str, Function]] = {  # by the range of their inputs
    (-0.99, 0.99): {"acos": jnp.arccos, "asin": jnp.arcsin},
    (0.1, 10): {
        name: getattr(jnp, name) for name in ("log", "log1p", "log2", "log10", "sqrt", "reciprocal")
    },
    (-4, 4): {
        **{name: getattr(jnp, name) for name in ("abs", "sign", "exp", "expm1")},
        **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        "neg": jnp.negative,
        "atan": jnp.arctan,
        "erf": special.erf,
        "erfc": special.erfc,
        "sigmoid": jax.nn.sigmoid,
    },
}
_ONE, _TWO, _THREE = (inputs.lists(count, 0.5, 2) for count in (1, 2, 3))

_FOREACH = [
    *(
        _case(f"foreach_{name}", inputs.lists(1, *bounds), _mapped(plain))
        for bounds, functions in _UNARY.items()
        for name, plain in functions.items()
    ),
    _case("foreach_add", _TWO, _mapped(lambda x, y: x + 0.3 * y), alpha=0.3),
    _case("foreach_sub", _TWO, _mapped(lambda x, y: x - 0.3 * y), alpha=0.3),
    _case("foreach_mul", _TWO, _mapped(jnp.multiply)),
    _case("foreach_div", _TWO, _mapped(jnp.divide)),
    _case("foreach_maximum", _TWO, _mapped(jnp.maximum)),
    _case("foreach_minimum", _TWO, _mapped(jnp.minimum)),
    _case("foreach_pow", _TWO, _mapped(jnp.power)),
    _case("foreach_lerp", _TWO, _mapped(lambda x, y: x + 0.3 * (y - x)), weight=0.3),
    _case("foreach_addcmul", _THREE, _mapped(lambda x, y, z: x + 0.3 * y * z), value=0.3),
    _case("foreach_addcdiv", _THREE, _mapped(lambda x, y, z: x + 0.3 * y / z), value=0.3),
    _case("foreach_norm", _ONE, _mapped(jnp.linalg.norm)),
]

MANY_ARRAYS = Case(
    "foreach_acos[1000]",
    inputs.ragged_list(1000),
    _mapped(jnp.arccos),
    jax_aclnn.foreach_acos,
    only_size=2**17,
)
_TRAINING = Case(
    "training_step", inputs.classifier, training.plain_step, training.step, modes=("forward",)
)

_WRITTEN = [*_LOSSES, *_ACTIVATIONS, *_LAYERS, *_FOREACH, MANY_ARRAYS, _TRAINING]


def _from_declaration(name: str) -> Case:
    """For an operator with no case above: its first sample, and no plain form to compare with."""
    sample = FUNCTIONS[name][0].samples[0]
    ours = partial(getattr(jax_aclnn, name), **sample.options)
    return Case(name, inputs.of_sample(sample), None, ours)


_OTHERS = map(_from_declaration, sorted(FUNCTIONS.keys() - {case.operator for case in _WRITTEN}))
CASES = {case.name: case for case in [*_WRITTEN, *_OTHERS]}
