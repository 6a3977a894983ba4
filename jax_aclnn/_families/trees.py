"""From the pytrees that foreach functions take to the uniform lists that their primitives take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array, lax

from jax_aclnn._compat import varying_axes
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._errors import PARAM_NULLPTR, TILING_ERROR, AclnnTypeError, AclnnValueError
from jax_aclnn._kernels.kernel import MAX_RANK

Function = TypeVar("Function", bound=Callable[..., Any])


def jit_over_trees(function: Function, static_argnames: Sequence[str] = ()) -> Function:
    """`jax.jit`, so that an eager call is one dispatch however many leaves it has.

    A leaf that `jax.jit` would refuse goes to ``function``, which has a clearer error for it.
    """
    jitted = jax.jit(function, static_argnames=static_argnames)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree_util.tree_leaves((args, kwargs) if kwargs else args)
        return (jitted if arguments.can_jit_take(leaves) else function)(*args, **kwargs)

    return cast(Function, call)


def check_same_shape(owner: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    (first, expected), *others = shapes.items()
    for name, shape in others:
        if shape != expected:
            hint = f" Use jnp.broadcast_to({name}, {expected})."
            raise AclnnValueError(
                f"{owner}: {name} has shape {shape}, but must have that of {first}, {expected}."
                + hint * arguments.broadcasts_to(shape, expected),
                TILING_ERROR,
            )


def _common_structure(owner: str, trees: Mapping[str, Any]) -> Any:
    first = next(iter(trees))
    expected: Any = jax.tree.structure(trees[first])
    for name, tree in trees.items():
        if tree is None:
            raise AclnnTypeError(f"{owner}: {name} is None, but needs arrays.", PARAM_NULLPTR)
        if expected != jax.tree.structure(tree):
            raise AclnnValueError(
                f"{owner}: {name} has the structure {jax.tree.structure(tree)}, but must have "
                f"that of {first}, {expected}: the same containers, keys and lengths.",
                TILING_ERROR,
            )
    return expected


def _as_member(owner: str, name: str, leaf: Any) -> Array:
    leaf = arguments.unwrapped(leaf)
    is_key = isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    if is_key or not arguments.is_array_like(leaf):
        kind = "random key" if is_key else type(leaf).__name__
        raise AclnnTypeError(
            f"{owner}: {name} is a {kind}, but every leaf must be an array of numbers. Replace "
            "the others with None, as equinox.filter(tree, equinox.is_inexact_array) does."
        )
    return arguments.as_float(owner, name, leaf)


def _partners(owner: str, leaves: Mapping[str, Any]) -> tuple[list[Array], np.dtype]:
    """One leaf of each tree, in one shape and dtype, and the dtype of their result."""
    arrays = {name: _as_member(owner, name, leaf) for name, leaf in leaves.items()}
    (first, x), *others = arrays.items()
    if x.ndim > MAX_RANK:
        raise arguments.rank_error(owner, first, x.shape, TILING_ERROR)
    scalars = {name for name, y in others if y.ndim == 0 and (x.ndim or y.weak_type)}
    tensors = {name: y for name, y in arrays.items() if name not in scalars}
    check_same_shape(owner, {name: y.shape for name, y in tensors.items()})
    dtype = arguments.promoted_dtype(list(tensors.values()))
    # A scalar partner does not widen the result, but is not rounded to half precision either, and
    # its gradient is a sum.
    converted = (arguments.cast(y, FLOAT32 if scalars else dtype) for y in arrays.values())
    return [y if y.shape == x.shape else lax.broadcast(y, x.shape) for y in converted], dtype


def map_in_groups(
    owner: str, trees: Mapping[str, Any], bind: Callable[[list[Array], list[int]], Sequence[Array]]
) -> Any:
    """Call ``bind`` on the members of each list in turn, once for each group of like members.

    It also gets their positions among the leaves. A group has one dtype and, inside `shard_map`,
    varies over the same mesh axes.
    """
    structure = _common_structure(owner, trees)
    groups: dict[Any, dict[int, list[Array]]] = {}
    dtypes = []
    for i, leaves in enumerate(zip(*map(jax.tree.leaves_with_path, trees.values()), strict=True)):
        path = jax.tree_util.keystr(leaves[0][0])
        named = {name + path: leaf for name, (_, leaf) in zip(trees, leaves, strict=True)}
        partners, dtype = _partners(owner, named)
        kind = partners[0].dtype, frozenset[Any]().union(*map(varying_axes, partners))
        groups.setdefault(kind, {})[i] = partners
        dtypes.append(dtype)
    results: dict[int, Array] = {}
    for group in groups.values():
        operands = [x for column in zip(*group.values(), strict=True) for x in column]
        results |= zip(group, bind(operands, list(group)), strict=True)
    return structure.unflatten(arguments.cast(results[i], dtype) for i, dtype in enumerate(dtypes))
