"""The primitives, which mirror the kernels and have none of the functions' conveniences.

`bind` takes the kernel's tensors and then its options. Nothing is converted, and a class loss
needs its weight and gives `(out, total_weight)`. A foreach primitive takes the members of each
list in turn, all of one dtype, and then its scalar.

Examples:
    >>> x, target = -jnp.ones((1, 2, 1, 3)), jnp.zeros((1, 1, 3), jnp.int32)
    >>> print(*jax_aclnn.primitives.nll_loss2d_p.bind(x, target, jnp.ones(2), reduction=2))
    [3.] [3.]
"""

from jax_aclnn._operators import (
    class_losses,
    foreach_arithmetic,
    foreach_unary,
    piecewise_activations,
    probability_losses,
    regression_losses,
    smooth_activations,
    softmax,
)

nll_loss2d_p = class_losses.NLL_LOSS2D.primitive
nll_loss_p = class_losses.NLL_LOSS.primitive
cross_entropy_p = class_losses.CROSS_ENTROPY.primitive

foreach_add_p = foreach_arithmetic.ADD.primitive
foreach_add_scalar_p = foreach_arithmetic.ADD_SCALAR.primitive
foreach_sub_p = foreach_arithmetic.SUB.primitive
foreach_sub_scalar_p = foreach_arithmetic.SUB_SCALAR.primitive
foreach_mul_p = foreach_arithmetic.MUL.primitive
foreach_mul_scalar_p = foreach_arithmetic.MUL_SCALAR.primitive
foreach_div_p = foreach_arithmetic.DIV.primitive
foreach_div_scalar_p = foreach_arithmetic.DIV_SCALAR.primitive
foreach_lerp_p = foreach_arithmetic.LERP.primitive
foreach_lerp_scalar_p = foreach_arithmetic.LERP_SCALAR.primitive
foreach_addcmul_p = foreach_arithmetic.ADDCMUL.primitive
foreach_addcdiv_p = foreach_arithmetic.ADDCDIV.primitive
foreach_norm_p = foreach_arithmetic.NORM.primitive

foreach_abs_p = foreach_unary.ABS.primitive
foreach_acos_p = foreach_unary.ACOS.primitive
foreach_asin_p = foreach_unary.ASIN.primitive
foreach_atan_p = foreach_unary.ATAN.primitive
foreach_cos_p = foreach_unary.COS.primitive
foreach_cosh_p = foreach_unary.COSH.primitive
foreach_erf_p = foreach_unary.ERF.primitive
foreach_erfc_p = foreach_unary.ERFC.primitive
foreach_exp_p = foreach_unary.EXP.primitive
foreach_expm1_p = foreach_unary.EXPM1.primitive
foreach_log_p = foreach_unary.LOG.primitive
foreach_log10_p = foreach_unary.LOG10.primitive
foreach_log1p_p = foreach_unary.LOG1P.primitive
foreach_log2_p = foreach_unary.LOG2.primitive
foreach_neg_p = foreach_unary.NEG.primitive
foreach_reciprocal_p = foreach_unary.RECIPROCAL.primitive
foreach_sigmoid_p = foreach_unary.SIGMOID.primitive
foreach_sign_p = foreach_unary.SIGN.primitive
foreach_sin_p = foreach_unary.SIN.primitive
foreach_sinh_p = foreach_unary.SINH.primitive
foreach_sqrt_p = foreach_unary.SQRT.primitive
foreach_tan_p = foreach_unary.TAN.primitive
foreach_tanh_p = foreach_unary.TANH.primitive

hardshrink_p = piecewise_activations.HARDSHRINK.primitive
softshrink_p = piecewise_activations.SOFTSHRINK.primitive
hardswish_p = piecewise_activations.HARDSWISH.primitive
leaky_relu_p = piecewise_activations.LEAKY_RELU.primitive

binary_cross_entropy_with_logits_p = probability_losses.BINARY_CROSS_ENTROPY_WITH_LOGITS.primitive
kl_div_p = probability_losses.KL_DIV.primitive

mse_loss_p = regression_losses.MSE_LOSS.primitive
mse_loss_out_p = regression_losses.MSE_LOSS_OUT.primitive
l1_loss_p = regression_losses.L1_LOSS.primitive
smooth_l1_loss_p = regression_losses.SMOOTH_L1_LOSS.primitive

log_sigmoid_p = smooth_activations.LOG_SIGMOID.primitive
sigmoid_p = smooth_activations.SIGMOID.primitive
softplus_p = smooth_activations.SOFTPLUS.primitive
silu_p = smooth_activations.SILU.primitive
mish_p = smooth_activations.MISH.primitive
gelu_p = smooth_activations.GELU.primitive

softmax_p = softmax.SOFTMAX.primitive
log_softmax_p = softmax.LOG_SOFTMAX.primitive
