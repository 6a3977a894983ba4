"""Huawei's Ascend operators (CANN's aclnn kernels) as JAX primitives."""

from jax_aclnn import primitives, testing
from jax_aclnn._define import define
from jax_aclnn._errors import AclnnError
from jax_aclnn._export import export_safety_checks, register_targets
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._operators.class_losses import cross_entropy, nll_loss, nll_loss2d
from jax_aclnn._operators.foreach_arithmetic import (
    foreach_add,
    foreach_addcdiv,
    foreach_addcmul,
    foreach_div,
    foreach_lerp,
    foreach_mul,
    foreach_norm,
    foreach_sub,
)
from jax_aclnn._operators.foreach_unary import (
    foreach_abs,
    foreach_acos,
    foreach_asin,
    foreach_atan,
    foreach_cos,
    foreach_cosh,
    foreach_erf,
    foreach_erfc,
    foreach_exp,
    foreach_expm1,
    foreach_log,
    foreach_log1p,
    foreach_log2,
    foreach_log10,
    foreach_neg,
    foreach_reciprocal,
    foreach_sigmoid,
    foreach_sign,
    foreach_sin,
    foreach_sinh,
    foreach_sqrt,
    foreach_tan,
    foreach_tanh,
)
from jax_aclnn._operators.piecewise_activations import hardshrink, hardswish, leaky_relu, softshrink
from jax_aclnn._operators.probability_losses import binary_cross_entropy_with_logits, kl_div
from jax_aclnn._operators.regression_losses import l1_loss, mse_loss, mse_loss_out, smooth_l1_loss
from jax_aclnn._operators.smooth_activations import gelu, log_sigmoid, mish, sigmoid, silu, softplus
from jax_aclnn._operators.softmax import log_softmax, softmax
from jax_aclnn._settings import backend, deterministic, device
from jax_aclnn._trace import KernelCall, trace

__version__ = "0.1.0"

__all__ = [
    "AclnnError",
    "Kernel",
    "KernelCall",
    "backend",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "define",
    "deterministic",
    "device",
    "export_safety_checks",
    "foreach_abs",
    "foreach_acos",
    "foreach_add",
    "foreach_addcdiv",
    "foreach_addcmul",
    "foreach_asin",
    "foreach_atan",
    "foreach_cos",
    "foreach_cosh",
    "foreach_div",
    "foreach_erf",
    "foreach_erfc",
    "foreach_exp",
    "foreach_expm1",
    "foreach_lerp",
    "foreach_log",
    "foreach_log1p",
    "foreach_log2",
    "foreach_log10",
    "foreach_mul",
    "foreach_neg",
    "foreach_norm",
    "foreach_reciprocal",
    "foreach_sigmoid",
    "foreach_sign",
    "foreach_sin",
    "foreach_sinh",
    "foreach_sqrt",
    "foreach_sub",
    "foreach_tan",
    "foreach_tanh",
    "gelu",
    "hardshrink",
    "hardswish",
    "kl_div",
    "l1_loss",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "mse_loss",
    "mse_loss_out",
    "nll_loss",
    "nll_loss2d",
    "primitives",
    "register_targets",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "softshrink",
    "testing",
    "trace",
]
