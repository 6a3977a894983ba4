"""Class labels on their way in: their checks, NumPy's wide integers, and `checkify`."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._errors import AclnnTypeError, AclnnValueError
from jax_aclnn._numerics.labels import SKIPPED, is_counted

Shape = tuple[int, ...]


def class_axis(scores: Shape, axis: int | None = None) -> int:
    """By default it is PyTorch's."""
    return min(len(scores) - 1, 1) if axis is None else axis % len(scores)


def check_axis(owner: str, scores: Shape, axis: int | None) -> None:
    if axis is not None and not -len(scores) <= axis < len(scores):
        raise AclnnValueError(
            f"{owner}: axis is {axis}, but x has shape {scores}, so it must be from "
            f"{-len(scores)} to {len(scores) - 1}."
        )


def warn_if_ambiguous(owner: str, x: Any) -> None:
    """With no ``axis`` given, labels that suit classes on axis 1 may suit the last axis too."""
    shape: Shape = getattr(x, "shape", ())
    if len(shape) > 2 and len(set(shape[1:])) == 1 and shape[1] != 1 and 0 not in shape:
        warnings.warn(
            f"{owner}: x has shape {shape}, so its classes could be on axis 1, as in PyTorch, or "
            "on the last axis, as in optax. Axis 1 is used. Pass axis=1 or axis=-1 to choose.",
            stacklevel=3,
        )


def check_labels(
    owner: str, dtype: Any, shape: Shape, scores: Shape, axis: int, takes_axis: bool
) -> None:
    expected = scores[:axis] + scores[axis + 1 :]
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    hint = _hint(is_integer, shape, scores, axis, takes_axis)
    if not is_integer:
        raise AclnnTypeError(
            f"{owner}: target has dtype {dtype} and shape {shape}, but must hold integer class "
            f"labels of shape {expected}.{hint}"
        )
    if shape != expected:
        raise AclnnValueError(
            f"{owner}: target has shape {shape}, but x has shape {scores} with its classes on axis "
            f"{axis}, so it must be {expected}.{hint}"
        )


def _hint(is_integer: bool, shape: Shape, scores: Shape, axis: int, takes_axis: bool) -> str:
    """The likely cure, judged from the shapes; nothing if they suggest none."""
    expected, is_default = scores[:axis] + scores[axis + 1 :], axis == class_axis(scores)
    to_integers = "" if is_integer else ".astype(jnp.int32)"
    for_last = "pass axis=-1" if takes_axis else "use jnp.moveaxis(x, -1, 1)"
    if shape == expected:
        return f" If it holds whole numbers, use target{to_integers}."
    if shape == scores and scores[axis] != 1:
        last = f", or if the classes are last, {for_last} with target.argmax(-1)"
        return (
            f" If it is one-hot, use target.argmax({axis})"
            f"{last * (is_default and len(scores) > 2)}. For other probabilities the loss is "
            f"-(target * log_probabilities).sum({axis}), and cross_entropy takes them as floats."
        )
    if _without_ones(shape) == _without_ones(expected):
        return f" Use target.reshape({expected}){to_integers}."
    if not is_default:
        return ""
    if len(scores) > 2 and _without_ones(shape) == _without_ones(scores[:-1]):
        reshape = f".reshape({scores[:-1]})" * (shape != scores[:-1])
        target = f" with target{reshape}{to_integers}" * bool(reshape or to_integers)
        return f" If the classes are last, {for_last}{target}."
    if len(scores) == 2 and math.prod(shape) == scores[1]:
        return " If the classes are first, use x.T."
    return ""


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def would_wrap(target: Any) -> bool:
    """Whether JAX would wrap one of these NumPy labels while it narrows them to 32 bits."""
    if not isinstance(target, np.ndarray | np.integer) or target.dtype not in (np.int64, np.uint64):
        return False
    return bool((target.astype(jax.dtypes.canonicalize_dtype(target.dtype)) != target).any())


def narrowed(target: np.ndarray, ignore_index: int) -> np.ndarray:
    """In int32, where ``SKIPPED`` is to be ignored and what was out of range still is."""
    clipped = np.clip(target.astype(np.int64), -1, np.iinfo(np.int32).max)
    return np.where(target == ignore_index, SKIPPED, clipped).astype(np.int32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def shown_to_checkify(target: Array, classes: Any, ignore_index: int) -> Array:
    """``target``, after indexing with it for `checkify.index_checks` to see.

    `checkify.debug_check` has an effect, which slows every dispatch and stops serialisation.
    """
    if classes == 0 or 0 in target.shape:
        return target
    labels = lax.select(is_counted(target, ignore_index), target, jnp.zeros_like(target))
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    sharding = jax.typeof(target).sharding
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        looked_up = jnp.zeros(classes, target.dtype).at[labels]
        zeros = looked_up.get(
            mode="promise_in_bounds",
            wrap_negative_indices=False,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )
    # JAX would drop an unused gather before `checkify` sees it. XLA folds this one away.
    return target + zeros * 0
