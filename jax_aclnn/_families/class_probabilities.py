"""Cross-entropy against a distribution over the classes, built on `log_softmax`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.lowering import standard_promotion
from jax_aclnn._core.operator import Operator, nan_unless
from jax_aclnn._core.options import DEFAULT_AXIS, Real
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.class_labels import check_axis, class_axis
from jax_aclnn._numerics.reductions import MEAN, NONE, element_count

# Stands for a masked logit. It is far enough from the end of the range to subtract a peak from.
_MASKED = -1e38


def are_probabilities(x: Any, target: Any) -> bool:
    """Floats in the shape of the logits."""
    x, target = arguments.unwrapped(x), arguments.unwrapped(target)
    has_shape = bool(getattr(x, "shape", ())) and getattr(target, "shape", None) == x.shape
    return has_shape and jnp.issubdtype(target.dtype, jnp.floating)


def cross_entropy(
    operator: Operator, log_softmax: Operator, x: Any, target: Any, weight: Any, *options: Any
) -> Array:
    """The arguments are those of ``operator``, which is the loss over labels."""
    owner, pairs = operator.name, zip(operator.options, options, strict=True)
    parsed: list[Any] = [option.parse(owner, value) for option, value in pairs]
    reduction, ignore_index, smoothing, axis = parsed
    x, target = arguments.as_float(owner, "x", x), arguments.as_float(owner, "target", target)
    axis = None if axis is DEFAULT_AXIS else axis
    arguments.check_tensor(owner, "x", x.dtype, x.shape)
    check_axis(owner, x.shape, axis)
    axis = class_axis(x.shape, axis)
    if ignore_index >= 0:
        raise AclnnValueError(
            f"{owner}: ignore_index is {ignore_index}, but target holds probabilities, which have "
            "no label to ignore. Give the examples to leave out a target of all zeros."
        )
    if weight is not None:
        weight = arguments.as_dtype_of(owner, "weight", weight, x)
        if weight.shape != (x.shape[axis],):
            raise AclnnValueError(
                f"{owner}: weight has shape {weight.shape}, but x has shape {x.shape}, so it must "
                f"be ({x.shape[axis]},): one weight for each class."
            )
    is_smoothed = isinstance(smoothing, Array) or smoothing != 0
    share = jnp.asarray(smoothing, FLOAT32) if is_smoothed else None
    loss = _loss(log_softmax, reduction, axis, x, target, weight, share)
    [option] = (option for option in operator.options if isinstance(option, Real))
    return nan_unless(option.allows(smoothing), loss) if isinstance(smoothing, Array) else loss


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@standard_promotion()
def _loss(
    log_softmax: Operator,
    reduction: int,
    axis: int,
    x: Array,
    target: Array,
    weight: Array | None,
    smoothing: Array | None,
) -> Array:
    others = [i for i in range(x.ndim) if i != axis]
    masses, logits = target.astype(FLOAT32), x.astype(FLOAT32)
    if smoothing is not None:
        masses = (1 - smoothing) * masses + smoothing / element_count([x.shape[axis]])
    if weight is not None:
        masses *= jnp.expand_dims(weight.astype(FLOAT32), others)
    # A masked class with no mass would cost 0 times infinity.
    logits = jnp.where((masses == 0) & (logits < _MASKED), _MASKED, logits)
    losses = -(masses * log_softmax(logits, axis)).sum(axis)
    if reduction != NONE:
        losses = losses.sum() / (element_count(losses.shape) if reduction == MEAN else 1)
    return losses.astype(x.dtype)
