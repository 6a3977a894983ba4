"""Functions of one argument, applied to every array of a pytree."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.dispatch import jit_over_trees
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.route import Route
from jax_aclnn._numerics import foreach
from jax_aclnn._operators.kernels import foreach_kernel

Tree = TypeVar("Tree")


class TreeFunction(Protocol):
    def __call__(self, tensors: Tree) -> Tree: ...


def _unary(
    name: str, formula: Callable[[Array], Array], widens: bool = True, **steering: Any
) -> Foreach:
    kernel = foreach_kernel(f"aclnnForeach{name.capitalize()}")
    return Foreach(f"foreach_{name}", formula, Route(kernel, **steering), widens=widens)


def _function(operator: Foreach, mathematics: str, at_one_half: str) -> TreeFunction:
    def function(tensors: Tree) -> Tree:
        return operator.apply(operator.name, tensors)

    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = f"""{mathematics} for every array `x` of a list, a tuple or any pytree.

    The result has the same structure, and each array keeps its shape and dtype.

    Examples:
        >>> (y,) = jax_aclnn.{operator.name}([jnp.array(0.5)])
        >>> print(f"{{y:.4f}}")
        {at_one_half}
    """
    return jit_over_trees(function)


# A2 and A3 compose expm1 and log1p from two instructions, which loses a small argument.
_AWAY_FROM_ZERO: dict[str, Any] = {"widen": True, "trusted": lambda x: jnp.abs(x) > 0.25}

ABS = _unary("abs", foreach.abs, widens=False)
ACOS = _unary("acos", foreach.acos)
ASIN = _unary("asin", foreach.asin)
ATAN = _unary("atan", foreach.atan)
COS = _unary("cos", foreach.cos)
COSH = _unary("cosh", foreach.cosh)
ERF = _unary("erf", foreach.erf)
ERFC = _unary("erfc", foreach.erfc)
EXP = _unary("exp", foreach.exp)
EXPM1 = _unary("expm1", foreach.expm1, **_AWAY_FROM_ZERO)
LOG = _unary("log", foreach.log)
LOG10 = _unary("log10", foreach.log10)
LOG1P = _unary("log1p", foreach.log1p, **_AWAY_FROM_ZERO)
LOG2 = _unary("log2", foreach.log2)
NEG = Foreach(
    "foreach_neg",
    foreach.neg,
    Route(foreach_kernel("aclnnForeachNeg")),
    widens=False,
    linear_in=[["tensors"]],
)
RECIPROCAL = _unary("reciprocal", foreach.reciprocal)
SIGMOID = _unary("sigmoid", foreach.sigmoid)
SIGN = _unary("sign", foreach.sign, widens=False, trusted=lambda x: ~jnp.isnan(x))
SIN = _unary("sin", foreach.sin)
SINH = _unary("sinh", foreach.sinh)
SQRT = _unary("sqrt", foreach.sqrt, widens=False)
TAN = _unary("tan", foreach.tan)
TANH = _unary("tanh", foreach.tanh)

foreach_abs = _function(ABS, "`|x|`, with slope 0 at 0,", "0.5000")
foreach_acos = _function(ACOS, "`arccos(x)`, which is NaN outside `[-1, 1]`,", "1.0472")
foreach_asin = _function(ASIN, "`arcsin(x)`, which is NaN outside `[-1, 1]`,", "0.5236")
foreach_atan = _function(ATAN, "`arctan(x)`", "0.4636")
foreach_cos = _function(COS, "`cos(x)`", "0.8776")
foreach_cosh = _function(COSH, "`cosh(x)`", "1.1276")
foreach_erf = _function(ERF, "The error function `erf(x)`", "0.5205")
foreach_erfc = _function(ERFC, "`1 - erf(x)`, accurate in the tail,", "0.4795")
foreach_exp = _function(EXP, "`exp(x)`", "1.6487")
foreach_expm1 = _function(EXPM1, "`exp(x) - 1`, accurate near 0,", "0.6487")
foreach_log = _function(LOG, "`log(x)`", "-0.6931")
foreach_log10 = _function(LOG10, "`log(x) / log(10)`", "-0.3010")
foreach_log1p = _function(LOG1P, "`log(1 + x)`, accurate near 0,", "0.4055")
foreach_log2 = _function(LOG2, "`log(x) / log(2)`", "-1.0000")
foreach_neg = _function(NEG, "`-x`", "-0.5000")
foreach_reciprocal = _function(RECIPROCAL, "`1 / x`", "2.0000")
foreach_sigmoid = _function(SIGMOID, "`1 / (1 + exp(-x))`", "0.6225")
foreach_sign = _function(SIGN, "-1, 0, 1 or NaN, as the sign of `x`,", "1.0000")
foreach_sin = _function(SIN, "`sin(x)`", "0.4794")
foreach_sinh = _function(SINH, "`sinh(x)`", "0.5211")
foreach_sqrt = _function(SQRT, "`sqrt(x)`", "0.7071")
foreach_tan = _function(TAN, "`tan(x)`", "0.5463")
foreach_tanh = _function(TANH, "`tanh(x)`", "0.4621")
