"""Functions of one argument, applied to every array of a pytree."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import ANY, INSIDE_UNIT, POSITIVE, Range
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.kernel_rule import FLOAT16, HALF_PRECISION, KernelRule, select
from jax_aclnn._families.trees import jit_over_trees
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import foreach
from jax_aclnn._numerics.arithmetic import odd_series, polynomial

Tree = TypeVar("Tree")
Repair = Callable[[Array, Array], Array]


class TreeFunction(Protocol):
    def __call__(self, tensors: Tree) -> Tree: ...


def _unary(
    name: str,
    mathematics: str,
    at_one_half: str,
    domain: Range = ANY,
    *,
    repair: Repair = lambda x, y: y,
    widens: Collection[np.dtype] = (),
    has_long_formula: bool = True,
    **options: Any,
) -> TreeFunction:
    """Declare ``foreach_<name>``, with the formula and the kernel of that name.

    ``repair(x, y)`` mends the kernel's result ``y`` for one member ``x``.
    """
    kernel = catalogue.FOREACH_FUNCTIONS[name]
    rule = KernelRule(kernel, lambda run, xs: list(map(repair, xs, run(xs))), widens=widens)
    formula = getattr(foreach, name)
    operator = Foreach(
        f"foreach_{name}",
        formula,
        rule,
        trees={"tensors": domain},
        has_long_formula=has_long_formula,
        **options,
    )

    def function(tensors: Tree) -> Tree:
        return operator(tensors)

    function.__name__ = function.__qualname__ = operator.name
    function.__doc__ = f"""{mathematics} for every array `x` of a list, a tuple or any pytree.

    The result has the same structure, and each array keeps its shape and dtype.

    Examples:
        >>> (y,) = jax_aclnn.{operator.name}([jnp.array(0.5)])
        >>> print(f"{{y:.4f}}")
        {at_one_half}
    """
    return register(operator)(jit_over_trees(function))


def _series_near_zero(coefficients: Sequence[float], is_odd: bool = False) -> dict[str, Any]:
    """The A2 and A3 subtract nearly equal numbers there. The ``coefficients`` follow that of x."""

    def repair(x: Array, y: Array) -> Array:
        if is_odd:
            return select(jnp.abs(x) < 1 / 16, odd_series(coefficients, x, x * x), y)
        return select(jnp.abs(x) < 1 / 16, x * polynomial([1, *coefficients], x), y)

    return {"repair": repair, "widens": HALF_PRECISION}


def _far_from_zero(function: Callable[[Array], Array]) -> Repair:
    """The kernels' range reduction holds up to 65504, and no short one holds further."""
    return lambda x, y: y if x.dtype in FLOAT16 else select(jnp.abs(x) > 65504, function(x), y)


def _repair_asin(x: Array, y: Array) -> Array:
    """The kernel takes the root of a square, which underflows."""
    return y if x.dtype in FLOAT16 else select(jnp.abs(x) < 1e-4, x, y)


def _repair_atan(x: Array, y: Array) -> Array:
    """The kernel clamps its argument to 10,000, which only float32 can tell from infinity."""
    if x.dtype in HALF_PRECISION:
        return y
    return select(jnp.abs(x) > 1e4, lax.sign(x) * (math.pi / 2) - 1 / x, y)


_SIGN_ONLY: dict[str, Any] = {"formula_takes_half": True, "has_long_formula": False}

foreach_abs = _unary("abs", "`|x|`, with slope 0 at 0,", "0.5000", **_SIGN_ONLY)
foreach_acos = _unary("acos", "`arccos(x)`, which is NaN outside `[-1, 1]`,", "1.0472", INSIDE_UNIT)
foreach_asin = _unary(
    "asin",
    "`arcsin(x)`, which is NaN outside `[-1, 1]`,",
    "0.5236",
    INSIDE_UNIT,
    repair=_repair_asin,
)
foreach_atan = _unary("atan", "`arctan(x)`", "0.4636", repair=_repair_atan)
foreach_cos = _unary("cos", "`cos(x)`", "0.8776", repair=_far_from_zero(lax.cos))
foreach_cosh = _unary("cosh", "`cosh(x)`", "1.1276")
foreach_erf = _unary("erf", "The error function `erf(x)`", "0.5205")
foreach_erfc = _unary("erfc", "`1 - erf(x)`, accurate in the tail,", "0.4795")
foreach_exp = _unary("exp", "`exp(x)`", "1.6487")
foreach_expm1 = _unary(
    "expm1", "`exp(x) - 1`, accurate near 0,", "0.6487", **_series_near_zero([1 / 2, 1 / 6, 1 / 24])
)
foreach_log = _unary("log", "`log(x)`", "-0.6931", POSITIVE)
foreach_log10 = _unary("log10", "`log(x) / log(10)`", "-0.3010", POSITIVE, widens=FLOAT16)
foreach_log1p = _unary(
    "log1p",
    "`log(1 + x)`, accurate near 0,",
    "0.4055",
    POSITIVE,
    **_series_near_zero([-1 / 2, 1 / 3, -1 / 4, 1 / 5]),
)
foreach_log2 = _unary("log2", "`log(x) / log(2)`", "-1.0000", POSITIVE)
foreach_neg = _unary("neg", "`-x`", "-0.5000", linear_in=[("tensors",)], **_SIGN_ONLY)
foreach_reciprocal = _unary("reciprocal", "`1 / x`", "2.0000", POSITIVE, has_long_formula=False)
foreach_sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`", "0.6225", widens=FLOAT16)
foreach_sign = _unary(
    "sign",
    "-1, 0, 1 or NaN, as the sign of `x`,",
    "1.0000",
    repair=lambda x, y: select(jnp.isnan(x), x, y),  # the kernel turns NaN into 0
    **_SIGN_ONLY,
)
foreach_sin = _unary("sin", "`sin(x)`", "0.4794", repair=_far_from_zero(lax.sin))
foreach_sinh = _unary(
    "sinh", "`sinh(x)`", "0.5211", **_series_near_zero([1 / 6, 1 / 120], is_odd=True)
)
foreach_sqrt = _unary("sqrt", "`sqrt(x)`", "0.7071", POSITIVE, has_long_formula=False)
foreach_tan = _unary("tan", "`tan(x)`", "0.5463", INSIDE_UNIT, repair=_far_from_zero(lax.tan))
foreach_tanh = _unary(
    "tanh", "`tanh(x)`", "0.4621", **_series_near_zero([-1 / 3, 2 / 15], is_odd=True)
)
