"""Arithmetic over pytrees of arrays, as optimizers need it."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core import arguments
from jax_aclnn._core.dispatch import jit_over_trees
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.foreach_norm import ForeachNorm, parse_order
from jax_aclnn._families.route import Route
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._numerics import foreach, norms
from jax_aclnn._operators.kernels import foreach_kernel

Tree = TypeVar("Tree")

_LIST = "aclTensorList* x2"
_SCALAR = "aclTensor* scalar"
_ADD_LIST = foreach_kernel("aclnnForeachAddList", f"{_LIST}, aclTensor* alpha")
_SUB_LIST = foreach_kernel("aclnnForeachSubList", f"{_LIST}, aclTensor* alpha", lacking="950")
_MUL_LIST = foreach_kernel("aclnnForeachMulList", _LIST)
_DIV_LIST = foreach_kernel("aclnnForeachDivList", _LIST)
_LERP_LIST = foreach_kernel("aclnnForeachLerpList", f"{_LIST}, aclTensorList* weight")


def _scale_second_list(run: Callable[..., Any], first: Any, second: Any, *rest: Any) -> Any:
    *others, scalars = rest
    return run(first, list(map(operator.mul, scalars, second)), *others, 1.0)


def _scalars_as_list(kernel: Kernel, *alpha: float) -> Callable[..., Any]:
    return lambda run, *lists: run(*lists, *alpha, kernel=kernel)


def _is_one_scalar(value: Any) -> bool:
    value = arguments.unwrapped(value)
    return arguments.is_array_like(value) and np.ndim(value) == 0


_PAIR = ("tensors", "other")
_EITHER = [("tensors",), ("other",)]

ADD = Foreach(
    "foreach_add",
    foreach.add,
    Route(_ADD_LIST, folded=_scale_second_list),
    _PAIR,
    scalar="alpha",
    linear_in=[_PAIR],
)
ADD_SCALAR = Foreach(
    "foreach_add_scalar",
    foreach.add_scalar,
    Route(foreach_kernel("aclnnForeachAddScalar", _SCALAR), folded=_scalars_as_list(_ADD_LIST, 1)),
    scalar="other",
)
SUB = Foreach(
    "foreach_sub",
    foreach.sub,
    # A2 and A3 round the product to float16, and the 950 misreads alpha beside bfloat16.
    Route(_SUB_LIST, folded=_scale_second_list, widen=True),
    _PAIR,
    scalar="alpha",
    linear_in=[_PAIR],
)
SUB_SCALAR = Foreach(
    "foreach_sub_scalar",
    foreach.sub_scalar,
    Route(
        foreach_kernel("aclnnForeachSubScalar", _SCALAR, lacking="950"),
        folded=_scalars_as_list(_SUB_LIST, 1),
    ),
    scalar="other",
)


def _shift(lists: Foreach, scalar: Foreach, tensors: Tree, other: Any, alpha: ArrayLike) -> Tree:
    if not _is_one_scalar(other):
        return lists.apply(lists.name, tensors, other, alpha)
    step = arguments.as_scalar(lists.name, "other", other)
    return scalar.apply(lists.name, tensors, arguments.as_scalar(lists.name, "alpha", alpha) * step)


@jit_over_trees
def foreach_add(tensors: Tree, other: Tree | ArrayLike, alpha: ArrayLike = 1.0) -> Tree:
    """`x + alpha * y` for every array `x` of `tensors` and its partner `y` in `other`.

    Args:
        tensors: A list, a tuple or any pytree of float32, float16 and bfloat16 arrays.
        other: One scalar, or a pytree of the same structure in which each leaf has its partner's
            shape or is a scalar.
        alpha: A scalar. Like every scalar here it may be traced, and is read as float32.

    Examples:
        >>> params, grads = {"w": jnp.array([1.0, 2.0])}, {"w": jnp.array([2.0, 2.0])}
        >>> print(jax_aclnn.foreach_add(params, grads, alpha=-0.25)["w"])
        [0.5 1.5]
    """
    return _shift(ADD, ADD_SCALAR, tensors, other, alpha)


@jit_over_trees
def foreach_sub(tensors: Tree, other: Tree | ArrayLike, alpha: ArrayLike = 1.0) -> Tree:
    """`x - alpha * y`. The arguments are those of `foreach_add`.

    Examples:
        >>> print(*jax_aclnn.foreach_sub([jnp.array([1.0, 2.0])], 0.5))
        [0.5 1.5]
    """
    return _shift(SUB, SUB_SCALAR, tensors, other, alpha)


MUL = Foreach("foreach_mul", foreach.mul, Route(_MUL_LIST), _PAIR, linear_in=_EITHER)
MUL_SCALAR = Foreach(
    "foreach_mul_scalar",
    foreach.mul,
    Route(foreach_kernel("aclnnForeachMulScalar", _SCALAR), folded=_scalars_as_list(_MUL_LIST)),
    scalar="other",
    linear_in=_EITHER,
)


@jit_over_trees
def foreach_mul(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """`x * y`. The arguments are those of `foreach_add`.

    Examples:
        >>> print(*jax_aclnn.foreach_mul([jnp.array([1.0, 2.0]), jnp.array(3.0)], 2))
        [2. 4.] 6.0
    """
    return (MUL_SCALAR if _is_one_scalar(other) else MUL).apply("foreach_mul", tensors, other)


DIV = Foreach("foreach_div", foreach.div, Route(_DIV_LIST), _PAIR, linear_in=_EITHER[:1])
DIV_SCALAR = Foreach(
    "foreach_div_scalar",
    foreach.div,
    Route(foreach_kernel("aclnnForeachDivScalar", _SCALAR), folded=_scalars_as_list(_DIV_LIST)),
    scalar="other",
    linear_in=_EITHER[:1],
)


@jit_over_trees
def foreach_div(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """`x / y`. The arguments are those of `foreach_add`.

    Examples:
        >>> grads = [jnp.array([0.0, 4.0])]
        >>> print(*jax_aclnn.foreach_div(grads, jax_aclnn.foreach_norm(grads)))
        [0. 1.]
    """
    return (DIV_SCALAR if _is_one_scalar(other) else DIV).apply("foreach_div", tensors, other)


LERP = Foreach(
    "foreach_lerp",
    foreach.lerp,
    Route(_LERP_LIST),
    ("tensors", "ends", "weight"),
    linear_in=[("tensors", "ends")],
)
LERP_SCALAR = Foreach(
    "foreach_lerp_scalar",
    foreach.lerp,
    Route(
        foreach_kernel("aclnnForeachLerpScalar", f"{_LIST}, aclScalar* weight"),
        folded=_scalars_as_list(_LERP_LIST),
    ),
    ("tensors", "ends"),
    scalar="weight",
    linear_in=[("tensors", "ends")],
)


@jit_over_trees
def foreach_lerp(tensors: Tree, ends: Tree, weight: Tree | ArrayLike) -> Tree:
    """`x + weight * (end - x)` for every array `x` of `tensors` and its partner in `ends`.

    Args:
        tensors: A pytree of float32, float16 and bfloat16 arrays.
        ends: A pytree of the same structure and shapes.
        weight: One scalar, which may be traced, or a third such pytree.

    Examples:
        >>> print(*jax_aclnn.foreach_lerp([jnp.zeros(2)], [jnp.array([4.0, 8.0])], 0.25))
        [1. 2.]
    """
    lerp = LERP_SCALAR if _is_one_scalar(weight) else LERP
    return lerp.apply("foreach_lerp", tensors, ends, weight)


def _add_scaled(name: str, formula: Callable[..., Array]) -> Foreach:
    more = f"{_LIST}, aclTensorList* x3, {_SCALAR}"
    return Foreach(
        f"foreach_{name}",
        formula,
        Route(foreach_kernel(f"aclnnForeach{name.title()}Scalar", more), folded=_scale_second_list),
        ("tensors", "tensors1", "tensors2"),
        scalar="value",
    )


ADDCMUL = _add_scaled("addcmul", foreach.addcmul)
ADDCDIV = _add_scaled("addcdiv", foreach.addcdiv)


@jit_over_trees
def foreach_addcmul(tensors: Tree, tensors1: Tree, tensors2: Tree, value: ArrayLike = 1.0) -> Tree:
    """`x + value * a * b` for the partners `x`, `a` and `b` in three pytrees of one structure.

    Examples:
        >>> grads = [jnp.array([2.0, 4.0])]
        >>> print(*jax_aclnn.foreach_addcmul([jnp.ones(2)], grads, grads, value=0.5))
        [3. 9.]
    """
    return ADDCMUL.apply("foreach_addcmul", tensors, tensors1, tensors2, value)


@jit_over_trees
def foreach_addcdiv(tensors: Tree, tensors1: Tree, tensors2: Tree, value: ArrayLike = 1.0) -> Tree:
    """`x + value * a / b` for the partners `x`, `a` and `b` in three pytrees of one structure.

    Examples:
        >>> ones = [jnp.ones(2)]
        >>> print(*jax_aclnn.foreach_addcdiv(ones, ones, [jnp.array([2.0, 4.0])], value=-1))
        [0.5  0.75]
    """
    return ADDCDIV.apply("foreach_addcdiv", tensors, tensors1, tensors2, value)


NORM = ForeachNorm(
    "foreach_norm",
    norms.norm,
    foreach_kernel("aclnnForeachNorm", "aclScalar* ord"),
    magnitudes=Route(foreach_kernel("aclnnForeachAbs")),
)


@partial(jit_over_trees, static=("ord",))
def foreach_norm(tensors: Tree, ord: float = 2) -> Tree:
    """`sum(|x|**ord)**(1 / ord)` over all the elements of each array `x` of a pytree.

    Args:
        tensors: A pytree of float32, float16 and bfloat16 arrays. Each gives a scalar of its dtype.
        ord: A static number. `inf` and `-inf` give the largest and smallest magnitude, and 0
            counts the elements that are not zero. The gradient at a zero vector is 0.

    Examples:
        >>> print(*jax_aclnn.foreach_norm([jnp.array([3.0, 4.0]), jnp.ones((2, 2))]))
        5.0 2.0
    """
    return NORM.apply("foreach_norm", tensors, ord=parse_order("foreach_norm", ord))
