"""Huawei's Ascend operators (CANN's aclnn kernels) as JAX primitives."""

from jax_aclnn._core.registry import FUNCTIONS as _FUNCTIONS
from jax_aclnn._define import define
from jax_aclnn._errors import AclnnError
from jax_aclnn._export import export_safety_checks, register_targets
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._npu.explain.explain import explain
from jax_aclnn._npu.plugin.registration import use_npu
from jax_aclnn._operators.class_losses import (
    cross_entropy as cross_entropy,
    nll_loss as nll_loss,
    nll_loss2d as nll_loss2d,
)
from jax_aclnn._operators.foreach_arithmetic import (
    foreach_add as foreach_add,
    foreach_addcdiv as foreach_addcdiv,
    foreach_addcmul as foreach_addcmul,
    foreach_div as foreach_div,
    foreach_lerp as foreach_lerp,
    foreach_maximum as foreach_maximum,
    foreach_minimum as foreach_minimum,
    foreach_mul as foreach_mul,
    foreach_norm as foreach_norm,
    foreach_pow as foreach_pow,
    foreach_sub as foreach_sub,
)
from jax_aclnn._operators.foreach_unary import (
    foreach_abs as foreach_abs,
    foreach_acos as foreach_acos,
    foreach_asin as foreach_asin,
    foreach_atan as foreach_atan,
    foreach_cos as foreach_cos,
    foreach_cosh as foreach_cosh,
    foreach_erf as foreach_erf,
    foreach_erfc as foreach_erfc,
    foreach_exp as foreach_exp,
    foreach_expm1 as foreach_expm1,
    foreach_log as foreach_log,
    foreach_log1p as foreach_log1p,
    foreach_log2 as foreach_log2,
    foreach_log10 as foreach_log10,
    foreach_neg as foreach_neg,
    foreach_reciprocal as foreach_reciprocal,
    foreach_sigmoid as foreach_sigmoid,
    foreach_sign as foreach_sign,
    foreach_sin as foreach_sin,
    foreach_sinh as foreach_sinh,
    foreach_sqrt as foreach_sqrt,
    foreach_tan as foreach_tan,
    foreach_tanh as foreach_tanh,
)
from jax_aclnn._operators.piecewise_activations import (
    hardshrink as hardshrink,
    hardswish as hardswish,
    leaky_relu as leaky_relu,
    softshrink as softshrink,
)
from jax_aclnn._operators.probability_losses import (
    binary_cross_entropy_with_logits as binary_cross_entropy_with_logits,
    kl_div as kl_div,
)
from jax_aclnn._operators.regression_losses import (
    huber_loss as huber_loss,
    l1_loss as l1_loss,
    mse_loss as mse_loss,
    mse_loss_out as mse_loss_out,
    smooth_l1_loss as smooth_l1_loss,
)
from jax_aclnn._operators.smooth_activations import (
    elu as elu,
    gelu as gelu,
    log_sigmoid as log_sigmoid,
    mish as mish,
    sigmoid as sigmoid,
    silu as silu,
    softplus as softplus,
)
from jax_aclnn._operators.softmax import log_softmax as log_softmax, softmax as softmax
from jax_aclnn._operators.transformer import (
    dot_product_attention as dot_product_attention,
    layer_norm as layer_norm,
    rms_norm as rms_norm,
    rotary_embedding as rotary_embedding,
    swiglu as swiglu,
)
from jax_aclnn._settings import backend, deterministic, device, get_backend, set_backend
from jax_aclnn._trace import KernelCall, trace

# isort: split
# This reads the registry, so it comes after the declarations.
from jax_aclnn import primitives, testing

__version__ = "0.1.0"

__all__ = ["AclnnError", "Kernel", "KernelCall", "define", "primitives", "testing", "trace"]
__all__ += ["backend", "deterministic", "device", "export_safety_checks", "register_targets"]
__all__ += ["explain", "get_backend", "set_backend", "use_npu"]
__all__ += sorted(_FUNCTIONS)
