"""Losses whose target is a class label."""

from typing import Literal, overload

from jax import Array
from jax.typing import ArrayLike

from jax_aclnn._core.arguments import check_static
from jax_aclnn._families.class_kernels import NllKernels
from jax_aclnn._families.class_loss import ClassLoss
from jax_aclnn._families.cross_entropy import CrossEntropy
from jax_aclnn._operators.kernels import chips_but
from jax_aclnn._operators.softmax import LOG_SOFTMAX

NLL_LOSS2D = ClassLoss(
    "nll_loss2d", NllKernels("aclnnNLLLoss2d", 2, chips_but(), backward_chips=chips_but("310P"))
)


@overload
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = ...,
    reduction: str | int = ...,
    ignore_index: int = ...,
    *,
    return_total_weight: Literal[False] = ...,
) -> Array: ...


@overload
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = ...,
    reduction: str | int = ...,
    ignore_index: int = ...,
    *,
    return_total_weight: Literal[True],
) -> tuple[Array, Array]: ...


@NLL_LOSS2D.function
def nll_loss2d(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str | int = "mean",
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
    loss, total_weight = NLL_LOSS2D.apply(x, target, weight, reduction, ignore_index)
    return (loss, total_weight) if return_total_weight else loss


_ROW_KERNELS = NllKernels("aclnnNLLLoss", 0, chips_but(), backward_chips=chips_but("310P"))
NLL_LOSS = ClassLoss("nll_loss", _ROW_KERNELS)


@NLL_LOSS.function
def nll_loss(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str | int = "mean",
    ignore_index: int = -100,
) -> Array:
    """For each label `c`, `-weight[c] * x[n, c, ...]`: `nll_loss2d` for any rank.

    Args:
        x: Log-probabilities of shape `(C,)`, `(N, C)` or `(N, C, ...)`.
        target: Labels, in the shape of `x` without `C`.
        weight: One for each class, cast to the dtype of `x`. None means ones.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
        ignore_index: The label of the examples to leave out.

    Examples:
        >>> print(jax_aclnn.nll_loss(jnp.array([[-1.0, -2.0], [-3.0, -4.0]]), jnp.array([0, 1])))
        2.5
    """
    return NLL_LOSS.apply(x, target, weight, reduction, ignore_index)[0]


CROSS_ENTROPY = CrossEntropy("cross_entropy", LOG_SOFTMAX, _ROW_KERNELS)


@CROSS_ENTROPY.function
def cross_entropy(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str | int = "mean",
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
) -> Array:
    """`nll_loss(log_softmax(x, class axis), target, ...)`, rounded once.

    Args:
        x: Logits of shape `(C,)`, `(N, C)` or `(N, C, ...)`. `-inf` masks a class.
        target: Integer labels, in the shape of `x` without `C`.
        weight: One for each class, cast to the dtype of `x`. None means ones.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
        ignore_index: The label of the examples to leave out.
        label_smoothing: The share of each label, from 0 to 1, that is spread evenly over all
            classes. It may be traced.

    Examples:
        >>> logits = jnp.array([[2.0, 2.0, -jnp.inf]])
        >>> print(f"{jax_aclnn.cross_entropy(logits, jnp.array([0])):.4f}")
        0.6931
    """
    return CROSS_ENTROPY.apply(x, target, weight, reduction, ignore_index, label_smoothing)[0]
