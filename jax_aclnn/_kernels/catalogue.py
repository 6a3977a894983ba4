"""Every aclnn kernel that the operators or the compiler launch, once, with its traits.

``unlisted`` holds the chips for which the vendor does not list a kernel. Nearly none is listed for
the 310B, so that is left out by default.
"""

from typing import Any

from jax_aclnn._kernels.kernel import CHIPS, Kernel
from jax_aclnn._kernels.traits import KernelTraits

KERNELS: dict[str, Kernel] = {}
_TRAITS: dict[str, KernelTraits] = {}

# Their outputs' shapes depend on the data, or they upload a table with a synchronous copy. We
# launch none of them, but a user may.
_SYNCHRONIZING = """MaskedSelect Nonzero NonzeroV2 Unique Unique2 UniqueConsecutive UniqueDim
    aclRfft1D aclStft"""
# In CANN 8.5, 9.0 and 9.1, the host code of these has no variable that two threads would share.
# That of several losses, norms, convolutions and poolings has, and of any other we do not know.
_REENTRANT = """Abs Add Addcmul Addmm Amax Amin BatchMatMul BitwiseAndTensor BitwiseOrTensor
    BitwiseXorTensor Cast Cat ClampTensor Cos Div EqTensor Erf Exp IndexSelect InplaceCopy
    InplaceFillScalar LeTensor Log Log1p LtTensor Maximum Minimum Mm Mul NeTensor PowTensorTensor
    ReduceSum Relu Rsqrt Sigmoid Sin SplitWithSize Sqrt Sub SWhere Tanh"""


def traits_of(name: str) -> KernelTraits:
    """A kernel that a user declares is known only by its name."""
    return _TRAITS.get(name) or _traits_by_name(name.removeprefix("aclnn"))


def _traits_by_name(name: str) -> KernelTraits:
    return KernelTraits(
        is_heavy=any(word in name.lower() for word in ("matmul", "conv", "attention"))
        or name in ("Mm", "Addmm"),
        takes_images=any(word in name for word in ("Convolution", "ConvDepthwise", "Pool")),
        synchronizes=name in _SYNCHRONIZING.split(),
        is_reentrant=name in _REENTRANT.split(),
    )


def _chips_except(unlisted: str = "") -> str:
    return " ".join(chip for chip in CHIPS if chip not in ("310B", *unlisted.split()))


def _kernel(name: str, *parameters: str, chips: str = "", **traits: Any) -> Kernel:
    """Without ``chips`` it is for the compiler, which asks only for the A2 and A3."""
    kernel = Kernel(f"aclnn{name}", ", ".join(filter(None, parameters)), chips)
    assert kernel.name not in KERNELS, f"{kernel.name} is declared twice"
    KERNELS[kernel.name], _TRAITS[kernel.name] = kernel, _traits_by_name(name)._replace(**traits)
    return kernel


def _unary(name: str) -> Kernel:
    return _kernel(name, _SELF, _OUT, works_in_place=True)


def _binary(name: str, more: str = "", **traits: Any) -> Kernel:
    return _kernel(name, _SELF, _OTHER, more, _OUT, works_in_place=True, **traits)


def _forward(name: str, more: str = "", unlisted: str = "", **traits: Any) -> Kernel:
    return _kernel(name, _SELF, more, _OUT, chips=_chips_except(unlisted), **traits)


def _backward(name: str, more: str = "", unlisted: str = "") -> Kernel:
    return _kernel(name, _COTANGENT, _SELF, more, _OUT, chips=_chips_except(unlisted))


def _foreach(name: str, more: str = "", unlisted: str = "") -> Kernel:
    chips = _chips_except(f"910 310P {unlisted}")
    return _kernel(f"Foreach{name}", "aclTensorList* x", more, _OUT_LIST, chips=chips)


_SELF, _OTHER, _OUT = "aclTensor* self", "aclTensor* other", "out aclTensor* out"
_DIM, _DIMS, _KEEP = "int64_t dim", "aclIntArray* dim", "bool keepDim"
_INDEX, _DTYPE, _ALPHA = "aclTensor* index", "aclDataType dtype", "aclScalar* alpha"
_IN_PLACE, _OUT_LIST = "out aclTensor* selfRef", "out aclTensorList* out"
_COTANGENT, _MATH_TYPE = "aclTensor* gradOutput", "int8_t cubeMathType"
_BYTES = "bool", "int8"

# Elementwise

ADD = _binary("Add", _ALPHA)
SUBTRACT = _binary("Sub", _ALPHA)
MULTIPLY = _binary("Mul")
DIVIDE = _binary("Div")
FLOOR_DIVIDE = _binary("FloorDivide", ai_cpu_dtypes=("int64",), ai_core_from=(9, 0))
FMOD = _binary("FmodTensor")
MAXIMUM = _binary("Maximum")
MINIMUM = _binary("Minimum")
CLAMP = _kernel("ClampTensor", _SELF, "aclTensor* min, aclTensor* max", _OUT, works_in_place=True)
POWER = _binary("PowTensorTensor")
ATAN2 = _binary("Atan2")
ABS = _unary("Abs")
ADD_PRODUCT = _kernel(
    "Addcmul",
    *(_SELF, "aclTensor* tensor1, aclTensor* tensor2, aclScalar* value", _OUT),
    works_in_place=True,
)
EQUAL = _binary("EqTensor")
NOT_EQUAL = _binary("NeTensor")
LESS = _binary("LtTensor")
LESS_EQUAL = _binary("LeTensor")
AND = _binary("BitwiseAndTensor")
OR = _binary("BitwiseOrTensor")
XOR = _binary("BitwiseXorTensor")
RIGHT_SHIFT = _kernel("RightShift", _SELF, _OTHER, _OUT, ai_cpu_dtypes=("int64", "uint64"))
WHERE = _kernel("SWhere", "aclTensor* condition", _SELF, _OTHER, _OUT, works_in_place=True)
CAST = _kernel("Cast", _SELF, _DTYPE, _OUT)
SIGMOID = _forward("Sigmoid", works_in_place=True)

# By the name of StableHLO's or CHLO's operation.
FUNCTIONS = {
    "exponential": _unary("Exp"),
    "exponential_minus_one": _unary("Expm1"),
    "log": _unary("Log"),
    "log_plus_one": _unary("Log1p"),
    "sqrt": _unary("Sqrt"),
    "rsqrt": _unary("Rsqrt"),
    "sine": _unary("Sin"),
    "cosine": _unary("Cos"),
    "asin": _unary("Asin"),
    "acos": _unary("Acos"),
    "sinh": _unary("Sinh"),
    "cosh": _unary("Cosh"),
    "tanh": _unary("Tanh"),
    "asinh": _unary("Asinh"),
    "acosh": _unary("Acosh"),
    "atanh": _unary("Atanh"),
    "erf": _unary("Erf"),
    "erfc": _unary("Erfc"),
    "erf_inv": _unary("Erfinv"),
    "logistic": SIGMOID,
    "floor": _unary("Floor"),
    "ceil": _unary("Ceil"),
    "round_nearest_even": _unary("Round"),
}

# Moving elements

COPY = _kernel("InplaceCopy", _IN_PLACE, "aclTensor* src", takes_any_view=True)
FILL = _kernel("InplaceFillScalar", _IN_PLACE, "aclScalar* value")
FLIP = _kernel("Flip", _SELF, _DIMS, _OUT, ai_cpu_dtypes=_BYTES)
CONCATENATE = _kernel("Cat", "aclTensorList* tensors", _DIM, _OUT)
SPLIT = _kernel("SplitWithSize", _SELF, "aclIntArray* splitSize", _DIM, _OUT_LIST)
PAD = _kernel("ConstantPadNd", _SELF, "aclIntArray* pad, aclScalar* value", _OUT)
INDEX_SELECT = _kernel("IndexSelect", _SELF, _DIM, _INDEX, _OUT, indexed_like=(2,))
INDEX_COPY = _kernel(
    "InplaceIndexCopy",
    *(_IN_PLACE, _DIM, _INDEX, "aclTensor* source"),
    indexed_like=(2,),
    ai_cpu_dtypes=_BYTES,
)
# It adds into `self`, whatever its prototype says, so `self` and `out` must be one tensor.
INDEX_ADD = _kernel(
    "IndexAdd",
    *(_SELF, _DIM, _INDEX, "aclTensor* source", _ALPHA, _OUT),
    indexed_like=(2, 2),
    ai_cpu_dtypes=("int64",),
)
EMBEDDING_BACKWARD = _kernel(
    "EmbeddingDenseBackward",
    "aclTensor* grad, aclTensor* indices, uint64_t numWeights, uint64_t paddingIdx",
    *("bool scaleGradByFreq", _OUT),
)
SORT = _kernel(
    "Sort",
    *(_SELF, "bool stable", _DIM, "bool descending"),
    "out aclTensor* valuesOut, out aclTensor* indicesOut",
)

# Reductions

SUM = _kernel("ReduceSum", _SELF, _DIMS, _KEEP, _DTYPE, _OUT)
PRODUCT = _kernel("ProdDim", _SELF, _DIM, _KEEP, _DTYPE, _OUT)
REDUCE_MAX = _kernel("Amax", _SELF, _DIMS, _KEEP, _OUT)
REDUCE_MIN = _kernel("Amin", _SELF, _DIMS, _KEEP, _OUT)
ALL = _kernel("All", _SELF, _DIMS, _KEEP, _OUT)
ANY = _kernel("Any", _SELF, _DIMS, _KEEP, _OUT)
CUMSUM = _kernel(
    "CumsumV2", _SELF, _DIM, "bool exclusive, bool reverse", _OUT, ai_cpu_dtypes=("int64",)
)

# Matrix products, convolutions and pooling

_GROUPED_OPTIONS = (
    "bias", "scale", "offset", "antiquantScale", "antiquantOffset", "perTokenScale",
    "activationInput", "activationQuantScale", "activationQuantOffset",
)  # fmt: skip
_FACTORS = f"{_SELF}, aclTensor* mat2"
MATMUL = _kernel("Mm", _FACTORS, _OUT, _MATH_TYPE, is_matrix_product=True)
BATCH_MATMUL = _kernel("BatchMatMul", _FACTORS, _OUT, _MATH_TYPE, is_matrix_product=True)
MATMUL_WITH_BIAS = _kernel(
    "Addmm",
    *(_SELF, "aclTensor* mat1, aclTensor* mat2, aclScalar* beta", _ALPHA, _OUT, _MATH_TYPE),
    is_matrix_product=True,
)
GROUPED_MATMUL = _kernel(
    "GroupedMatmulV4",
    "aclTensorList* x, aclTensorList* weight",
    *(f"aclTensorList* {name}" for name in _GROUPED_OPTIONS[:6]),
    "aclTensor* groupList",
    *(f"aclTensorList* {name}" for name in _GROUPED_OPTIONS[6:]),
    "int64_t splitItem, int64_t groupType, int64_t groupListType, int64_t actType",
    *(_OUT_LIST, "out aclTensorList* activationFeatureOut, out aclTensorList* dynQuantScaleOut"),
    is_matrix_product=True,
)
INT8_MATMUL = _kernel(
    "QuantMatmulV5",
    "aclTensor* x1, aclTensor* x2, aclTensor* x1Scale, aclTensor* x2Scale, aclTensor* yScale",
    "aclTensor* x1Offset, aclTensor* x2Offset, aclTensor* yOffset, aclTensor* bias",
    *("bool transposeX1, bool transposeX2, int64_t groupSize", _OUT),
    is_matrix_product=True,
)
INT8_WEIGHT_MATMUL = _kernel(
    "WeightQuantBatchMatmulV2",
    "aclTensor* x, aclTensor* weight, aclTensor* antiquantScale, aclTensor* antiquantOffset",
    "aclTensor* quantScale, aclTensor* quantOffset, aclTensor* bias, int antiquantGroupSize",
    "out aclTensor* y",
    is_matrix_product=True,
)
CACHED_ATTENTION = _kernel(
    "FusedInferAttentionScoreV2",
    """aclTensor* query, aclTensorList* key, aclTensorList* value, aclTensor* bias, aclTensor* mask,
    aclIntArray* lengths, aclIntArray* keyLengths, aclTensor* deqScale1, aclTensor* quantScale1,
    aclTensor* deqScale2, aclTensor* quantScale2, aclTensor* quantOffset2,
    aclTensor* antiquantScale, aclTensor* antiquantOffset, aclTensor* blockTable,
    aclTensor* queryPadding, aclTensor* keyPadding, aclTensor* keyScale, aclTensor* keyOffset,
    aclTensor* valueScale, aclTensor* valueOffset, aclTensor* keyPrefix, aclTensor* valuePrefix,
    aclIntArray* prefixLength, int64_t heads, double scale, int64_t preTokens, int64_t nextTokens,
    char* layout, int64_t keyHeads, int64_t sparseMode, int64_t innerPrecise, int64_t blockSize,
    int64_t antiquantMode, bool hasLogSum, int64_t keyScaleMode, int64_t valueScaleMode""",
    *(_OUT, "out aclTensor* logSum"),
)

_GEOMETRY = """aclIntArray* stride, aclIntArray* padding, aclIntArray* dilation, bool transposed,
    aclIntArray* outputPadding"""
_THREE_GRADIENTS = "out aclTensor* gradInput, out aclTensor* gradWeight, out aclTensor* gradBias"
CONVOLUTION = _kernel(
    "Convolution",
    *("aclTensor* input, aclTensor* weight, aclTensor* bias", _GEOMETRY, "int64_t groups"),
    *("out aclTensor* output", _MATH_TYPE),
)
CONVOLUTION_BACKWARD = _kernel(
    "ConvolutionBackward",
    *(_COTANGENT, "aclTensor* input, aclTensor* weight, aclIntArray* biasSizes", _GEOMETRY),
    *("int groups, aclBoolArray* outputMask", _MATH_TYPE, _THREE_GRADIENTS),
)

_WINDOW = "aclIntArray* kernelSize, aclIntArray* stride, aclIntArray* padding"
_MAX_WINDOW = f"{_WINDOW}, aclIntArray* dilation, bool ceilMode"
MAX_POOL = _kernel("MaxPool2dWithIndices", _SELF, _MAX_WINDOW, _OUT, "out aclTensor* indices")
MAX_POOL_BACKWARD = _kernel(
    "MaxPool2dWithIndicesBackward",
    *(_COTANGENT, _SELF, "aclTensor* indices", _MAX_WINDOW, "out aclTensor* gradInput"),
)
AVERAGE_POOL = _kernel(
    "AvgPool2d",
    *(_SELF, _WINDOW, "bool ceilMode, bool countIncludePad, int64_t divisorOverride"),
    *(_MATH_TYPE, _OUT),
)

# Layers

GELU = _forward("GeluV2", "int64_t approximate")
GELU_BACKWARD = _backward("GeluBackwardV2", "char* approximate")
# These two backward kernels take the result as `self`.
SOFTMAX = _kernel("Softmax", _SELF, _DIM, _OUT, chips=" ".join(CHIPS))
SOFTMAX_BACKWARD = _backward("SoftmaxBackward", _DIM)
LOG_SOFTMAX = _forward("LogSoftmax", _DIM)
LOG_SOFTMAX_BACKWARD = _backward("LogSoftmaxBackward", _DIM)

_ROW, _AFFINE = "aclIntArray* normalizedShape", "aclTensor* weight, aclTensor* bias"
LAYER_NORM = _kernel(
    "LayerNorm",
    *("aclTensor* input", _ROW, _AFFINE, "double eps", _OUT),
    "out aclTensor* mean, out aclTensor* rstd",
    chips=f"{_chips_except('310P')} 310B",
)
LAYER_NORM_BACKWARD = _kernel(
    "LayerNormBackward",
    *("aclTensor* gradOut, aclTensor* input", _ROW, "aclTensor* mean, aclTensor* rstd", _AFFINE),
    *("aclBoolArray* outputMask", _THREE_GRADIENTS),
    chips=_chips_except(),
)
RMS_NORM = _kernel(
    "RmsNorm",
    "aclTensor* x, aclTensor* gamma, double epsilon, out aclTensor* y, out aclTensor* rstd",
    chips=_chips_except("910"),
)
RMS_NORM_BACKWARD = _kernel(
    "RmsNormGrad",
    "aclTensor* dy, aclTensor* x, aclTensor* rstd, aclTensor* gamma",
    "out aclTensor* dx, out aclTensor* dgamma",
    chips=_chips_except("910"),
)
_RUNNING = "aclTensor* runningMean, aclTensor* runningVar"
BATCH_NORM = _kernel(
    "BatchNorm",
    *("aclTensor* input", _AFFINE, _RUNNING, "bool training, double momentum, double eps"),
    "out aclTensor* output, out aclTensor* saveMean, out aclTensor* saveInvstd",
)
BATCH_NORM_BACKWARD = _kernel(
    "BatchNormBackward",
    *("aclTensor* gradOut, aclTensor* input, aclTensor* weight", _RUNNING),
    "aclTensor* saveMean, aclTensor* saveInvstd, bool training, double eps",
    *("aclBoolArray* outputMask", _THREE_GRADIENTS),
)

# The compiler needs all of the above, and the operators some of them and all that follow.
COMPILER_KERNELS = tuple(KERNELS.values())

SWIGLU = _kernel("SwiGlu", "aclTensor* x", _DIM, _OUT, chips=_chips_except("910"))
SWIGLU_BACKWARD = _kernel(
    "SwiGluGrad", "aclTensor* yGrad, aclTensor* x", _DIM, _OUT, chips=_chips_except("910")
)

_TABLES = "aclTensor* cos, aclTensor* sin"
ROTARY_EMBEDDING = _kernel(
    "RotaryPositionEmbedding",
    *("aclTensor* x", _TABLES, "int64_t mode", _OUT),
    chips=_chips_except("910"),
)
ROTARY_EMBEDDING_BACKWARD = _kernel(
    "RotaryPositionEmbeddingGrad",
    *("aclTensor* dy", _TABLES, "aclTensor* x = null, int64_t mode"),
    "out aclTensor* dx, out aclTensor* dcos, out aclTensor* dsin",
    chips=_chips_except("910 310P"),
)

_ATTENDED = "aclTensor* query, aclTensor* key, aclTensor* value"
_MASKS = """aclTensor* bias, aclTensor* dropMask = null, aclTensor* paddingMask = null,
    aclTensor* mask"""
_ATTENTION_OPTIONS = """aclIntArray* prefix = null, aclIntArray* qStart = null,
    aclIntArray* kvStart = null, double scale, double keepProb = 1, int64_t preTokens,
    int64_t nextTokens, int64_t heads, char* layout = "BSND", int64_t innerPrecise,
    int64_t sparseMode, int64_t pseType"""
# Only the second versions can add a bias after scaling.
FLASH_ATTENTION = _kernel(
    "FlashAttentionScoreV2",
    *(_ATTENDED, _MASKS, _ATTENTION_OPTIONS),
    *("out aclTensor* max, out aclTensor* sum, out aclTensor* softmax = null", _OUT),
    chips="A2 A3",
)
FLASH_ATTENTION_BACKWARD = _kernel(
    "FlashAttentionScoreGradV2",
    *(_ATTENDED, "aclTensor* dy", _MASKS),
    "aclTensor* max, aclTensor* sum, aclTensor* softmax = null, aclTensor* result",
    _ATTENTION_OPTIONS,
    "out aclTensor* dq, out aclTensor* dk, out aclTensor* dv, out aclTensor* dBias = null",
    chips="A2 A3",
)

# Activations

HARDSHRINK = _forward("Hardshrink", "aclScalar* lambd", unlisted="950")
HARDSHRINK_BACKWARD = _backward("HardshrinkBackward", "aclScalar* lambd", unlisted="310P")
SOFTSHRINK = _forward("Softshrink", "aclScalar* lambd")
SOFTSHRINK_BACKWARD = _backward("SoftshrinkBackward", "aclScalar* lambd")
HARDSWISH = _forward("Hardswish", unlisted="310P", works_in_place=True)
HARDSWISH_BACKWARD = _backward("HardswishBackwardV2", unlisted="310P")
LEAKY_RELU = _forward("LeakyRelu", "aclScalar* slope", unlisted="310P", works_in_place=True)
LEAKY_RELU_BACKWARD = _backward("LeakyReluBackward", "aclScalar* slope, bool selfIsResult")
LOG_SIGMOID = _forward("LogSigmoid", unlisted="310P")
LOG_SIGMOID_BACKWARD = _backward("LogSigmoidBackward", "aclTensor* buffer")
SIGMOID_BACKWARD = _backward("SigmoidBackward")
_BEND = "aclScalar* beta, aclScalar* threshold"
SOFTPLUS = _forward("Softplus", _BEND, unlisted="950")
SOFTPLUS_BACKWARD = _backward("SoftplusBackward", _BEND, unlisted="310P")
_ELU_SCALARS = "aclScalar* alpha, aclScalar* scale, aclScalar* inputScale"
ELU = _forward("Elu", _ELU_SCALARS, works_in_place=True)
ELU_BACKWARD = _kernel(
    "EluBackward",
    *(_COTANGENT, _ELU_SCALARS, "bool isResult, aclTensor* selfOrResult, out aclTensor* gradInput"),
    chips=_chips_except(),
)
SILU = _forward("Silu")
SILU_BACKWARD = _backward("SiluBackward", unlisted="310P")
MISH = _forward("Mish", unlisted="310P", works_in_place=True)
MISH_BACKWARD = _backward("MishBackward")

# Losses

_PAIR = "aclTensor* target, int64_t reduction"
MSE_LOSS = _forward("MseLoss", _PAIR)
MSE_LOSS_OUT = _forward("MseLossOut", _PAIR)
MSE_LOSS_BACKWARD = _backward("MseLossBackward", _PAIR, unlisted="910")
L1_LOSS = _forward("L1Loss", _PAIR)
L1_LOSS_BACKWARD = _backward("L1LossBackward", _PAIR)
SMOOTH_L1_LOSS = _forward("SmoothL1Loss", f"{_PAIR}, float beta")
SMOOTH_L1_LOSS_BACKWARD = _backward("SmoothL1LossBackward", f"{_PAIR}, float beta")
KL_DIV = _forward("KlDiv", f"{_PAIR}, bool logTarget")
KL_DIV_BACKWARD = _backward("KlDivBackward", f"{_PAIR}, bool logTarget", unlisted="910 310P")
_WEIGHTED = "aclTensor* target, aclTensor* weight, aclTensor* posWeight, int64_t reduction"
BINARY_CROSS_ENTROPY = _forward("BinaryCrossEntropyWithLogits", _WEIGHTED)
BINARY_CROSS_ENTROPY_BACKWARD = _backward("BinaryCrossEntropyWithLogitsBackward", _WEIGHTED)

_LABELLED = "aclTensor* target, aclTensor* weight, int64_t reduction, int64_t ignore"
NLL_LOSS, NLL_LOSS_2D = (
    _kernel(
        name,
        _SELF,
        _LABELLED,
        _OUT,
        "out aclTensor* total",
        chips=_chips_except(),
        indexed_like=(1,),
    )
    for name in ("NLLLoss", "NLLLoss2d")
)
NLL_LOSS_BACKWARD, NLL_LOSS_2D_BACKWARD = (
    _backward(f"{name}Backward", f"{_LABELLED}, aclTensor* total", unlisted="310P")
    for name in ("NLLLoss", "NLLLoss2d")
)

# Lists of tensors

_LIST, _SCALAR = "aclTensorList* x2", "aclTensor* scalar"
_TWO_LISTS_AND_SCALAR = f"{_LIST}, aclTensorList* x3, {_SCALAR}"
FOREACH_ADD_LIST = _foreach("AddList", f"{_LIST}, aclTensor* alpha")
FOREACH_ADD_SCALAR = _foreach("AddScalar", _SCALAR)
FOREACH_SUB_LIST = _foreach("SubList", f"{_LIST}, aclTensor* alpha", unlisted="950")
FOREACH_SUB_SCALAR = _foreach("SubScalar", _SCALAR, unlisted="950")
FOREACH_MUL_LIST = _foreach("MulList", _LIST)
FOREACH_MUL_SCALAR = _foreach("MulScalar", _SCALAR)
FOREACH_DIV_LIST = _foreach("DivList", _LIST)
FOREACH_DIV_SCALAR = _foreach("DivScalar", _SCALAR)
FOREACH_MAXIMUM_LIST = _foreach("MaximumList", _LIST)
FOREACH_MAXIMUM_SCALAR = _foreach("MaximumScalar", _SCALAR, unlisted="950")
FOREACH_MINIMUM_LIST = _foreach("MinimumList", _LIST)
FOREACH_MINIMUM_SCALAR = _foreach("MinimumScalar", _SCALAR, unlisted="950")
FOREACH_POW_LIST = _foreach("PowList", _LIST)
FOREACH_POW_SCALAR = _foreach("PowScalar", _SCALAR, unlisted="950")
FOREACH_POW_SCALAR_AND_TENSOR = _kernel(
    "ForeachPowScalarAndTensor", "aclScalar* scalar, aclTensorList* x", _OUT_LIST, chips="A2 A3 950"
)
FOREACH_LERP_LIST = _foreach("LerpList", f"{_LIST}, aclTensorList* weight")
FOREACH_LERP_SCALAR = _foreach("LerpScalar", f"{_LIST}, aclScalar* weight")
FOREACH_ADDCMUL_SCALAR = _foreach("AddcmulScalar", _TWO_LISTS_AND_SCALAR)
FOREACH_ADDCMUL_SCALAR_LIST = _foreach("AddcmulScalarList", _TWO_LISTS_AND_SCALAR)
FOREACH_ADDCDIV_SCALAR = _foreach("AddcdivScalar", _TWO_LISTS_AND_SCALAR)
FOREACH_ADDCDIV_SCALAR_LIST = _foreach("AddcdivScalarList", _TWO_LISTS_AND_SCALAR)
FOREACH_NORM = _foreach("Norm", "aclScalar* ord")
_FOREACH_NAMES = """abs acos asin atan cos cosh erf erfc exp expm1 log log10 log1p log2 neg
    reciprocal sigmoid sign sin sinh sqrt tan tanh"""
FOREACH_FUNCTIONS = {name: _foreach(name.capitalize()) for name in _FOREACH_NAMES.split()}
