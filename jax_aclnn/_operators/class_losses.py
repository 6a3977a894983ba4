"""Losses whose target is a class label."""

from __future__ import annotations

from typing import Literal, overload

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.options import OptionalAxis, Real, ReductionName, check_static
from jax_aclnn._core.registry import register
from jax_aclnn._core.samples import Sample, labelled
from jax_aclnn._families import class_probabilities
from jax_aclnn._families.class_labels import warn_if_ambiguous
from jax_aclnn._families.class_loss import ClassLoss
from jax_aclnn._families.class_loss_kernels import NllKernels
from jax_aclnn._kernels import catalogue
from jax_aclnn._numerics import class_losses
from jax_aclnn._operators.softmax import LOG_SOFTMAX

NLL_LOSS2D = ClassLoss(
    "nll_loss2d",
    class_losses.nll_loss,
    NllKernels(catalogue.NLL_LOSS_2D, catalogue.NLL_LOSS_2D_BACKWARD, plane_rank=2),
    samples=[
        Sample(labelled(rank=3)),
        Sample(labelled(rank=3, weighted=True), "weight", ignore_index=1),
        Sample(labelled(rank=3, weighted=True), "weight", reduction="none", ignore_index=1),
        Sample(labelled(rank=3, weighted=True), "weight", reduction="sum"),
    ],
)


@overload
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = ...,
    reduction: ReductionName | int = ...,
    ignore_index: int = ...,
    *,
    return_total_weight: Literal[False] = ...,
) -> Array: ...


@overload
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = ...,
    reduction: ReductionName | int = ...,
    ignore_index: int = ...,
    *,
    return_total_weight: Literal[True],
) -> tuple[Array, Array]: ...


@register(NLL_LOSS2D)
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: ReductionName | int = "mean",
    ignore_index: int = -100,
    *,
    return_total_weight: bool = False,
) -> Array | tuple[Array, Array]:
    """At each pixel with the label `c`, `-weight[c] * x[n, c, h, w]`.

    A label outside `[0, C)` that is not `ignore_index` gives NaN at its pixel, in the loss and in
    the gradient.

    Args:
        x: Log-probabilities of shape `(N, C, H, W)`, in float32, float16 or bfloat16.
        target: Labels of shape `(N, H, W)`, in any integer dtype.
        weight: One for each class, cast to the dtype of `x`. None means ones.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
        ignore_index: Pixels with this label cost 0 and weigh 0, whatever `x` holds there.
        return_total_weight: Return `(loss, total_weight)`. The total is a float32 scalar.

    Examples:
        >>> x = -jnp.array([[1.0, 3.0], [2.0, 4.0]]).reshape(1, 2, 1, 2)
        >>> print(jax_aclnn.nll_loss2d(x, jnp.array([[[0, 1]]]), jnp.array([1.0, 3.0])))
        3.25
    """
    check_static("nll_loss2d", "return_total_weight", return_total_weight)
    loss, total_weight = NLL_LOSS2D(x, target, weight, reduction, ignore_index)
    return (loss, total_weight) if return_total_weight else loss


_ROW_KERNELS = NllKernels(catalogue.NLL_LOSS, catalogue.NLL_LOSS_BACKWARD, plane_rank=0)

NLL_LOSS = ClassLoss(
    "nll_loss",
    class_losses.nll_loss,
    _ROW_KERNELS,
    options=[OptionalAxis()],
    samples=[
        Sample(),
        Sample(labelled(weighted=True), "weight", ignore_index=1),
        Sample(labelled(weighted=True), "weight", reduction="none"),
    ],
)


@register(NLL_LOSS)
def nll_loss(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: ReductionName | int = "mean",
    ignore_index: int = -100,
    *,
    axis: int | None = None,
) -> Array:
    """For each label `c`, `-weight[c] * x[n, c, ...]`: `nll_loss2d` for any rank.

    Args:
        x: Log-probabilities of shape `(C,)`, `(N, C)` or `(N, C, ...)`.
        target: Labels, in the shape of `x` without `C`.
        weight: One for each class, cast to the dtype of `x`. None means ones.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
        ignore_index: The label of the examples to leave out.
        axis: Where the classes are, such as -1 for `(batch, length, C)`. By default it is 1, with
            a warning if the last axis would fit the labels too.

    Examples:
        >>> print(jax_aclnn.nll_loss(jnp.array([[-1.0, -2.0], [-3.0, -4.0]]), jnp.array([0, 1])))
        2.5
    """
    if axis is None:
        warn_if_ambiguous("nll_loss", x)
    return NLL_LOSS(x, target, weight, reduction, ignore_index, axis)[0]


CROSS_ENTROPY = ClassLoss(
    "cross_entropy",
    class_losses.cross_entropy,
    _ROW_KERNELS,
    log_softmax=LOG_SOFTMAX,
    options=[
        Real(
            "label_smoothing",
            0.0,
            "a number from 0 to 1",
            lambda share: (share >= 0) & (share <= 1),
        ),
        OptionalAxis(),
    ],
    samples=[
        Sample(),
        Sample(reduction="none"),
        Sample(labelled(weighted=True), "weight", ignore_index=1, label_smoothing=0.25),
    ],
)


@register(CROSS_ENTROPY)
def cross_entropy(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: ReductionName | int = "mean",
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    *,
    axis: int | None = None,
) -> Array:
    """`nll_loss(log_softmax(x, class axis), target, ...)`, rounded once.

    Args:
        x: Logits of shape `(C,)`, `(N, C)` or `(N, C, ...)`. `-inf` masks a class.
        target: Integer labels, in the shape of `x` without `C`; or each class's probability, as
            floats in the shape of `x`. A masked class of probability 0 costs nothing.
        weight: One for each class, cast to the dtype of `x`. None means ones.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight of the labels,
            or for probabilities by the number of examples.
        ignore_index: The label of the examples to leave out.
        label_smoothing: The share of each label, from 0 to 1, that is spread evenly over all
            classes. It may be traced.
        axis: Where the classes are, such as -1 for `(batch, length, C)`. By default it is 1, with
            a warning if the last axis would fit the target too.

    Examples:
        >>> logits = jnp.array([[2.0, 2.0, -jnp.inf]])
        >>> print(f"{jax_aclnn.cross_entropy(logits, jnp.array([0])):.4f}")
        0.6931
    """
    if axis is None:
        warn_if_ambiguous("cross_entropy", x)
    values = x, target, weight, reduction, ignore_index, label_smoothing, axis
    if class_probabilities.are_probabilities(x, target):
        return class_probabilities.cross_entropy(CROSS_ENTROPY, LOG_SOFTMAX, *values)
    return CROSS_ENTROPY(*values)[0]
