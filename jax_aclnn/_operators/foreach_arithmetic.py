"""Arithmetic over pytrees of arrays, as optimizers need it."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_aclnn._core import arguments
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import ANY, POSITIVE, Sample
from jax_aclnn._errors import AclnnTypeError
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.foreach_norm import ForeachNorm, parse_order
from jax_aclnn._families.foreach_scalar_list import ForeachScalarList
from jax_aclnn._families.kernel_rule import FLOAT16, HALF_PRECISION, KernelRule, Run, clamp
from jax_aclnn._families.trees import jit_over_trees
from jax_aclnn._kernels import catalogue
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._numerics import foreach, norms

Tree = TypeVar("Tree")


def _scale_second_list(run: Run, first: Any, second: Any, *rest: Any) -> Any:
    """For a scalar that the kernel cannot take: multiply by it here, and give the kernel 1."""
    *others, scalars = rest
    return run(first, list(map(operator.mul, scalars, second)), *others, 1.0)


def _scalar_rule(kernel: Kernel, list_kernel: Kernel, *alpha: float) -> KernelRule:
    """A scalar that ``kernel`` cannot take goes to ``list_kernel`` as one more list."""
    return KernelRule(
        kernel, launch_with_array_option=lambda run, *lists: run(*lists, *alpha, kernel=list_kernel)
    )


def _is_one_scalar(value: Any) -> bool:
    value = arguments.unwrapped(value)
    return arguments.is_array_like(value) and np.ndim(value) == 0


ADD = Foreach(
    "foreach_add",
    foreach.add,
    KernelRule(catalogue.FOREACH_ADD_LIST, launch_with_array_option=_scale_second_list),
    trees={"tensors": ANY, "other": ANY},
    scalar="alpha",
    samples=[Sample(alpha=0.3)],
    linear_in=[("tensors", "other")],
)
ADD_SCALAR = Foreach(
    "foreach_add_scalar",
    foreach.add_scalar,
    _scalar_rule(catalogue.FOREACH_ADD_SCALAR, catalogue.FOREACH_ADD_LIST, 1),
    scalar="other",
    samples=[Sample(other=0.3)],
)
SUB = Foreach(
    "foreach_sub",
    foreach.sub,
    # The A2 and A3 round the product to float16, and the 950 misreads alpha beside bfloat16.
    KernelRule(
        catalogue.FOREACH_SUB_LIST,
        launch_with_array_option=_scale_second_list,
        widens=HALF_PRECISION,
    ),
    trees={"tensors": ANY, "other": ANY},
    scalar="alpha",
    samples=[Sample(alpha=0.3)],
    linear_in=[("tensors", "other")],
)
SUB_SCALAR = Foreach(
    "foreach_sub_scalar",
    foreach.sub_scalar,
    _scalar_rule(catalogue.FOREACH_SUB_SCALAR, catalogue.FOREACH_SUB_LIST, 1),
    scalar="other",
    samples=[Sample(other=0.3)],
)


def _shift(lists: Foreach, scalar: Foreach, tensors: Tree, other: Any, alpha: ArrayLike) -> Tree:
    if not _is_one_scalar(other):
        return lists(tensors, other, alpha)
    step = arguments.as_scalar(lists.name, "other", other)
    return scalar(tensors, arguments.as_scalar(lists.name, "alpha", alpha) * step)


@register(ADD, ADD_SCALAR)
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


@register(SUB, SUB_SCALAR)
@jit_over_trees
def foreach_sub(tensors: Tree, other: Tree | ArrayLike, alpha: ArrayLike = 1.0) -> Tree:
    """`x - alpha * y`. The arguments are those of `foreach_add`.

    Examples:
        >>> print(*jax_aclnn.foreach_sub([jnp.array([1.0, 2.0])], 0.5))
        [0.5 1.5]
    """
    return _shift(SUB, SUB_SCALAR, tensors, other, alpha)


MUL = Foreach(
    "foreach_mul",
    foreach.mul,
    KernelRule(catalogue.FOREACH_MUL_LIST),
    trees={"tensors": ANY, "other": POSITIVE},
    linear_in=[("tensors",), ("other",)],
)
MUL_SCALAR = Foreach(
    "foreach_mul_scalar",
    foreach.mul,
    _scalar_rule(catalogue.FOREACH_MUL_SCALAR, catalogue.FOREACH_MUL_LIST),
    scalar="other",
    samples=[Sample(other=0.3)],
    linear_in=[("tensors",), ("other",)],
)


@register(MUL, MUL_SCALAR)
@jit_over_trees
def foreach_mul(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """`x * y`. The arguments are those of `foreach_add`.

    Examples:
        >>> print(*jax_aclnn.foreach_mul([jnp.array([1.0, 2.0]), jnp.array(3.0)], 2))
        [2. 4.] 6.0
    """
    return (MUL_SCALAR if _is_one_scalar(other) else MUL)(tensors, other)


DIV = Foreach(
    "foreach_div",
    foreach.div,
    KernelRule(catalogue.FOREACH_DIV_LIST),
    trees={"tensors": ANY, "other": POSITIVE},
    linear_in=[("tensors",)],
)
DIV_SCALAR = Foreach(
    "foreach_div_scalar",
    foreach.div,
    _scalar_rule(catalogue.FOREACH_DIV_SCALAR, catalogue.FOREACH_DIV_LIST),
    scalar="other",
    samples=[Sample(other=0.3)],
    linear_in=[("tensors",)],
)


@register(DIV, DIV_SCALAR)
@jit_over_trees
def foreach_div(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """`x / y`. The arguments are those of `foreach_add`.

    Examples:
        >>> grads = [jnp.array([0.0, 4.0])]
        >>> print(*jax_aclnn.foreach_div(grads, jax_aclnn.foreach_norm(grads)))
        [0. 1.]
    """
    return (DIV_SCALAR if _is_one_scalar(other) else DIV)(tensors, other)


def _lists_and_scalar(
    name: str, formula: Any, list_kernel: Kernel, scalar_kernel: Kernel
) -> tuple[Foreach, Foreach]:
    """An operator of two lists, and its twin that takes a scalar for the second."""
    trees = {"tensors": ANY, "other": ANY}
    return Foreach(f"foreach_{name}", formula, KernelRule(list_kernel), trees=trees), Foreach(
        f"foreach_{name}_scalar",
        formula,
        _scalar_rule(scalar_kernel, list_kernel),
        scalar="other",
        samples=[Sample(other=1.5)],
    )


MAXIMUM, MAXIMUM_SCALAR = _lists_and_scalar(
    "maximum", foreach.maximum, catalogue.FOREACH_MAXIMUM_LIST, catalogue.FOREACH_MAXIMUM_SCALAR
)
MINIMUM, MINIMUM_SCALAR = _lists_and_scalar(
    "minimum", foreach.minimum, catalogue.FOREACH_MINIMUM_LIST, catalogue.FOREACH_MINIMUM_SCALAR
)


@register(MAXIMUM, MAXIMUM_SCALAR)
@jit_over_trees
def foreach_maximum(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """The larger of `x` and `y`, or NaN if either is. Equal ones share the gradient.

    The arguments are those of `foreach_add`.

    Examples:
        >>> print(*jax_aclnn.foreach_maximum([jnp.array([1.0, 3.0])], 2))
        [2. 3.]
    """
    return (MAXIMUM_SCALAR if _is_one_scalar(other) else MAXIMUM)(tensors, other)


@register(MINIMUM, MINIMUM_SCALAR)
@jit_over_trees
def foreach_minimum(tensors: Tree, other: Tree | ArrayLike) -> Tree:
    """The smaller of `x` and `y`, as `foreach_maximum` gives the larger.

    Examples:
        >>> print(*jax_aclnn.foreach_minimum([jnp.array([1.0, 3.0])], 2))
        [1. 2.]
    """
    return (MINIMUM_SCALAR if _is_one_scalar(other) else MINIMUM)(tensors, other)


# The kernels take no exponent from 2**31 on. This is the bfloat16 before that. It is even, as all
# larger ones are, and it already takes both of float32's neighbours of 1 to 0 or infinity.
_LARGEST_EXPONENT = 2.0**31 - 2.0**23


def _in_range(exponents: Any) -> Any:
    return jax.tree.map(
        lambda y: y if y.dtype in FLOAT16 else clamp(y, _LARGEST_EXPONENT), exponents
    )


def _launch_pow(run: Run, bases: Any, exponents: Any) -> Any:
    return run(bases, _in_range(exponents))


def _launch_pow_of_lists(run: Run, bases: Any, exponents: Any) -> Any:
    return run(bases, _in_range(exponents), kernel=POW.kernels[0])


POW = Foreach(
    "foreach_pow",
    foreach.power,
    KernelRule(catalogue.FOREACH_POW_LIST, _launch_pow),
    trees={"tensors": POSITIVE, "exponent": (-2, 2)},
)
POW_SCALAR = Foreach(
    "foreach_pow_scalar",
    foreach.power,
    KernelRule(
        catalogue.FOREACH_POW_SCALAR,
        _launch_pow,
        _launch_pow_of_lists,
    ),
    trees={"tensors": POSITIVE},
    scalar="exponent",
    samples=[Sample(exponent=1.5)],
)
POW_SCALAR_BASE = Foreach(
    "foreach_pow_scalar_base",
    lambda exponent, base: foreach.power(base, exponent),
    KernelRule(
        catalogue.FOREACH_POW_SCALAR_AND_TENSOR,
        lambda run, exponents, base: _launch_pow(run, base, exponents),
        lambda run, exponents, bases: _launch_pow_of_lists(run, bases, exponents),
    ),
    trees={"exponent": ANY},
    scalar="tensors",
    samples=[Sample(lambda draw: (np.array(1.5, draw.dtype), draw.members()), "base")],
)


@register(POW_SCALAR_BASE, POW_SCALAR, POW)
@jit_over_trees
def foreach_pow(tensors: Tree | ArrayLike, exponent: Tree | ArrayLike) -> Tree:
    """`x ** y` for the partners in two pytrees. Either one may be a single scalar instead.

    Examples:
        >>> print(*jax_aclnn.foreach_pow([jnp.array([-3.0, 2.0])], 2))
        [9. 4.]
    """
    if _is_one_scalar(exponent):
        return POW_SCALAR(tensors, exponent)
    return POW_SCALAR_BASE(exponent, tensors) if _is_one_scalar(tensors) else POW(tensors, exponent)


LERP_SCALAR = Foreach(
    "foreach_lerp_scalar",
    foreach.lerp,
    _scalar_rule(catalogue.FOREACH_LERP_SCALAR, catalogue.FOREACH_LERP_LIST),
    trees={"tensors": ANY, "ends": ANY},
    scalar="weight",
    samples=[Sample(weight=0.3)],
    linear_in=[("tensors", "ends")],
)
LERP = Foreach(
    "foreach_lerp",
    foreach.lerp,
    KernelRule(catalogue.FOREACH_LERP_LIST),
    trees={"tensors": ANY, "ends": ANY, "weight": (0, 1)},
    linear_in=[("tensors", "ends")],
)


@register(LERP_SCALAR, LERP)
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
    return (LERP_SCALAR if _is_one_scalar(weight) else LERP)(tensors, ends, weight)


ADDCMUL = Foreach(
    "foreach_addcmul",
    foreach.addcmul,
    KernelRule(
        catalogue.FOREACH_ADDCMUL_SCALAR,
        launch_with_array_option=_scale_second_list,
    ),
    trees={"tensors": ANY, "tensors1": ANY, "tensors2": ANY},
    scalar="value",
    samples=[Sample(value=0.3)],
)
ADDCMUL_SCALARS = ForeachScalarList(
    "foreach_addcmul_scalar_list",
    foreach.addcmul,
    KernelRule(catalogue.FOREACH_ADDCMUL_SCALAR_LIST),
    trees={"tensors": ANY, "tensors1": ANY, "tensors2": ANY},
    scalar="value",
    samples=[Sample(value=(0.3, -2.0))],
)


@register(ADDCMUL, ADDCMUL_SCALARS)
@jit_over_trees
def foreach_addcmul(tensors: Tree, tensors1: Tree, tensors2: Tree, value: Any = 1.0) -> Tree:
    """`x + value * a * b` for the partners `x`, `a` and `b` in three pytrees of one structure.

    `value` is one scalar, or one for each member: in a vector, a flat list or a fourth such pytree.
    A vector or a flat list follows the order of `jax.tree.leaves`, which sorts a dict's keys.

    Examples:
        >>> grads = [jnp.array([2.0, 4.0])]
        >>> print(*jax_aclnn.foreach_addcmul([jnp.ones(2)], grads, grads, value=0.5))
        [3. 9.]
    """
    return (ADDCMUL if _is_one_scalar(value) else ADDCMUL_SCALARS)(
        tensors, tensors1, tensors2, value
    )


ADDCDIV = Foreach(
    "foreach_addcdiv",
    foreach.addcdiv,
    KernelRule(
        catalogue.FOREACH_ADDCDIV_SCALAR,
        launch_with_array_option=_scale_second_list,
    ),
    trees={"tensors": ANY, "tensors1": ANY, "tensors2": POSITIVE},
    scalar="value",
    samples=[Sample(value=-0.3)],
)
ADDCDIV_SCALARS = ForeachScalarList(
    "foreach_addcdiv_scalar_list",
    foreach.addcdiv,
    KernelRule(catalogue.FOREACH_ADDCDIV_SCALAR_LIST),
    trees={"tensors": ANY, "tensors1": ANY, "tensors2": POSITIVE},
    scalar="value",
    samples=[Sample(value=(0.3, -2.0))],
)


@register(ADDCDIV, ADDCDIV_SCALARS)
@jit_over_trees
def foreach_addcdiv(tensors: Tree, tensors1: Tree, tensors2: Tree, value: Any = 1.0) -> Tree:
    """`x + value * a / b`. The arguments are those of `foreach_addcmul`.

    Examples:
        >>> ones = [jnp.ones(2)]
        >>> print(*jax_aclnn.foreach_addcdiv(ones, ones, [jnp.array([2.0, 4.0])], value=-1))
        [0.5  0.75]
    """
    return (ADDCDIV if _is_one_scalar(value) else ADDCDIV_SCALARS)(
        tensors, tensors1, tensors2, value
    )


NORM = ForeachNorm(
    "foreach_norm",
    norms.norm,
    norm=catalogue.FOREACH_NORM,
    multiply=catalogue.FOREACH_MUL_LIST,
    absolute=catalogue.FOREACH_FUNCTIONS["abs"],
    samples=[Sample(ord=1), Sample(ord=3), Sample(ord=math.inf), Sample()],
)


@functools.partial(jit_over_trees, static_argnames=("ord", "dtype"))
def _norms(tensors: Tree, ord: float, dtype: Any) -> Tree:
    if dtype is None:
        return NORM(tensors, ord=ord)

    def widened(x: Any) -> Any:
        # The kernel writes its members' dtype. What is no float is left for the usual error.
        return x.astype(np.float32) if getattr(x, "dtype", None) in HALF_PRECISION else x

    return jax.tree.map(lambda y: y.astype(dtype), NORM(jax.tree.map(widened, tensors), ord=ord))


@register(NORM)
def foreach_norm(tensors: Tree, ord: float = 2, dtype: DTypeLike | None = None) -> Tree:
    """`sum(|x|**ord)**(1 / ord)` over all the elements of each array `x` of a pytree.

    Args:
        tensors: A pytree of float32, float16 and bfloat16 arrays. Each gives a scalar.
        ord: A static number. `inf` and `-inf` give the largest and smallest magnitude, and 0
            counts the elements that are not zero. The gradient at a zero vector is 0.
        dtype: That of the results; by default each member's own. A float16 norm overflows at
            65,504, so ask for float32.

    Examples:
        >>> print(*jax_aclnn.foreach_norm([jnp.array([3.0, 4.0]), jnp.ones((2, 2))]))
        5.0 2.0
    """
    if dtype is not None:
        dtype = jnp.dtype(dtype)
        if dtype not in arguments.FLOATS:
            allowed = arguments.one_of(arguments.FLOATS)
            raise AclnnTypeError(f"foreach_norm: dtype is {dtype}, but must be {allowed}.")
    return _norms(tensors, ord=parse_order("foreach_norm", ord), dtype=dtype)
