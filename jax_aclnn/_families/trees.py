"""From the pytrees that foreach functions take to the uniform lists that their primitives take."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._compat import varying_axes
from jax_aclnn._core import arguments
from jax_aclnn._errors import PARAM_NULLPTR, TILING_ERROR, AclnnTypeError, AclnnValueError


def check_same_shape(owner: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    (first, expected), *others = shapes.items()
    for name, shape in others:
        if shape != expected:
            raise AclnnValueError(
                f"{owner}: {name} has shape {shape}, but must have that of {first}, {expected}. "
                "Broadcast it with jnp.broadcast_to.",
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
                f"that of {first}, {expected}.",
                TILING_ERROR,
            )
    return expected


def _member(owner: str, leaves: Mapping[str, Any]) -> tuple[list[Array], np.dtype]:
    """One leaf of each tree, in one shape and dtype, and the dtype of their result."""
    arrays = {name: arguments.as_float(owner, name, leaf) for name, leaf in leaves.items()}
    (first, x), *partners = arrays.items()
    arguments.check_rank(owner, first, x.shape, TILING_ERROR)
    # A scalar partner is not rounded to half precision, and does not widen the result.
    scalars = {name for name, y in partners if y.ndim == 0 and (x.ndim or y.weak_type)}
    tensors = {name: y for name, y in arrays.items() if name not in scalars}
    check_same_shape(owner, {name: y.shape for name, y in tensors.items()})
    dtype = arguments.promote(list(tensors.values()))[0].dtype
    common = dtype if all(arrays[name].dtype == dtype for name in scalars) else jnp.dtype("float32")
    cast = (arguments.cast(y, common) for y in arrays.values())
    return [y if y.shape == x.shape else lax.broadcast(y, x.shape) for y in cast], dtype


def map_in_groups(
    owner: str, trees: Mapping[str, Any], apply: Callable[[list[Array]], Sequence[Array]]
) -> Any:
    """Call ``apply`` on the members of each list in turn, once for each group of like members.

    A group has one dtype and, inside `shard_map`, varies over the same mesh axes.
    """
    structure = _common_structure(owner, trees)
    groups: dict[Any, dict[int, list[Array]]] = {}
    dtypes = []
    for i, leaves in enumerate(zip(*map(jax.tree.leaves_with_path, trees.values()), strict=True)):
        path = jax.tree_util.keystr(leaves[0][0])
        named = {name + path: leaf for name, (_, leaf) in zip(trees, leaves, strict=True)}
        member, dtype = _member(owner, named)
        kind = member[0].dtype, frozenset[Any]().union(*map(varying_axes, member))
        groups.setdefault(kind, {})[i] = member
        dtypes.append(dtype)
    results: dict[int, Array] = {}
    for group in groups.values():
        operands = [x for column in zip(*group.values(), strict=True) for x in column]
        results |= zip(group, apply(operands), strict=True)
    return structure.unflatten(arguments.cast(results[i], dtype) for i, dtype in enumerate(dtypes))
