"""The general kernels, into which the npu platform's compiler turns StableHLO."""

from jax_aclnn._kernels.kernel import Kernel

_SELF, _OTHER, _OUT = "aclTensor* self", "aclTensor* other", "out aclTensor* out"
_DIM, _DIMS, _KEEP = "int64_t dim", "aclIntArray* dim", "bool keepDim"
_INDEX, _DTYPE, _ALPHA = "aclTensor* index", "aclDataType dtype", "aclScalar* alpha"
_IN_PLACE = "out aclTensor* selfRef"

ALL_KERNELS: list[Kernel] = []


def _kernel(name: str, *parameters: str) -> Kernel:
    ALL_KERNELS.append(Kernel(f"aclnn{name}", ", ".join(parameters)))
    return ALL_KERNELS[-1]


def _unary(name: str) -> Kernel:
    return _kernel(name, _SELF, _OUT)


def _binary(name: str) -> Kernel:
    return _kernel(name, _SELF, _OTHER, _OUT)


ADD = _kernel("Add", _SELF, _OTHER, _ALPHA, _OUT)
SUBTRACT = _kernel("Sub", _SELF, _OTHER, _ALPHA, _OUT)
MULTIPLY = _binary("Mul")
DIVIDE = _binary("Div")
FLOOR_DIVIDE = _binary("FloorDivide")
FMOD = _binary("FmodTensor")
MAXIMUM = _binary("Maximum")
MINIMUM = _binary("Minimum")
CLAMP = _kernel("ClampTensor", _SELF, "aclTensor* min", "aclTensor* max", _OUT)
POWER = _binary("PowTensorTensor")
ATAN2 = _binary("Atan2")
ABS = _unary("Abs")

EQUAL = _binary("EqTensor")
NOT_EQUAL = _binary("NeTensor")
LESS = _binary("LtTensor")
LESS_EQUAL = _binary("LeTensor")
AND = _binary("BitwiseAndTensor")
OR = _binary("BitwiseOrTensor")
XOR = _binary("BitwiseXorTensor")
RIGHT_SHIFT = _binary("RightShift")
WHERE = _kernel("SWhere", "aclTensor* condition", _SELF, _OTHER, _OUT)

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
    "logistic": _unary("Sigmoid"),
    "floor": _unary("Floor"),
    "ceil": _unary("Ceil"),
    "round_nearest_even": _unary("Round"),
}

CAST = _kernel("Cast", _SELF, _DTYPE, _OUT)
COPY = _kernel("InplaceCopy", _IN_PLACE, "aclTensor* src")
FILL = _kernel("InplaceFillScalar", _IN_PLACE, "aclScalar* value")
FLIP = _kernel("Flip", _SELF, _DIMS, _OUT)
CONCATENATE = _kernel("Cat", "aclTensorList* tensors", _DIM, _OUT)

SUM = _kernel("ReduceSum", _SELF, _DIMS, _KEEP, _DTYPE, _OUT)
PRODUCT = _kernel("ProdDim", _SELF, _DIM, _KEEP, _DTYPE, _OUT)
REDUCE_MAX = _kernel("Amax", _SELF, _DIMS, _KEEP, _OUT)
REDUCE_MIN = _kernel("Amin", _SELF, _DIMS, _KEEP, _OUT)
ALL = _kernel("All", _SELF, _DIMS, _KEEP, _OUT)
ANY = _kernel("Any", _SELF, _DIMS, _KEEP, _OUT)
CUMSUM = _kernel("CumsumV2", _SELF, _DIM, "bool exclusive", "bool reverse", _OUT)

INDEX_SELECT = _kernel("IndexSelect", _SELF, _DIM, _INDEX, _OUT)
INDEX_COPY = _kernel("InplaceIndexCopy", _IN_PLACE, _DIM, _INDEX, "aclTensor* source")
# It adds into `self`, whatever its prototype says, so `self` and `out` must be one tensor.
INDEX_ADD = _kernel("IndexAdd", _SELF, _DIM, _INDEX, "aclTensor* source", _ALPHA, _OUT)
SORT = _kernel(
    "Sort",
    *(_SELF, "bool stable", _DIM, "bool descending"),
    *("out aclTensor* valuesOut", "out aclTensor* indicesOut"),
)

MATMUL = _kernel("Mm", _SELF, "aclTensor* mat2", _OUT, "int8_t cubeMathType")
BATCH_MATMUL = _kernel("BatchMatMul", _SELF, "aclTensor* mat2", _OUT, "int8_t cubeMathType")

_GEOMETRY = (
    *("aclIntArray* stride", "aclIntArray* padding", "aclIntArray* dilation", "bool transposed"),
    "aclIntArray* outputPadding",
)
CONVOLUTION = _kernel(
    "Convolution",
    *("aclTensor* input", "aclTensor* weight", "aclTensor* bias", *_GEOMETRY, "int64_t groups"),
    *("out aclTensor* output", "int8_t cubeMathType"),
)
CONVOLUTION_BACKWARD = _kernel(
    "ConvolutionBackward",
    *("aclTensor* gradOutput", "aclTensor* input", "aclTensor* weight", "aclIntArray* biasSizes"),
    *(*_GEOMETRY, "int groups", "aclBoolArray* outputMask", "int8_t cubeMathType"),
    *("out aclTensor* gradInput", "out aclTensor* gradWeight", "out aclTensor* gradBias"),
)

_WINDOW = "aclIntArray* kernelSize", "aclIntArray* stride", "aclIntArray* padding"
_MAX_WINDOW = (*_WINDOW, "aclIntArray* dilation", "bool ceilMode")
MAX_POOL = _kernel("MaxPool2dWithIndices", _SELF, *_MAX_WINDOW, _OUT, "out aclTensor* indices")
MAX_POOL_BACKWARD = _kernel(
    "MaxPool2dWithIndicesBackward",
    *("aclTensor* gradOutput", _SELF, "aclTensor* indices", *_MAX_WINDOW),
    "out aclTensor* gradInput",
)
AVERAGE_POOL = _kernel(
    "AvgPool2d",
    *(_SELF, *_WINDOW, "bool ceilMode", "bool countIncludePad", "int64_t divisorOverride"),
    *("int8_t cubeMathType", _OUT),
)

# The kernels that the compiler's fusions launch.
ADD_PRODUCT = _kernel(
    "Addcmul", _SELF, "aclTensor* tensor1", "aclTensor* tensor2", "aclScalar* value", _OUT
)
MATMUL_WITH_BIAS = _kernel(
    "Addmm",
    *(_SELF, "aclTensor* mat1", "aclTensor* mat2", "aclScalar* beta", _ALPHA),
    *(_OUT, "int8_t cubeMathType"),
)
SPLIT = _kernel("SplitWithSize", _SELF, "aclIntArray* splitSize", _DIM, "out aclTensorList* out")
PAD = _kernel("ConstantPadNd", _SELF, "aclIntArray* pad", "aclScalar* value", _OUT)
EMBEDDING_BACKWARD = _kernel(
    "EmbeddingDenseBackward",
    *("aclTensor* grad", "aclTensor* indices", "uint64_t numWeights", "uint64_t paddingIdx"),
    *("bool scaleGradByFreq", _OUT),
)

_COTANGENT = "aclTensor* gradOutput"
GELU = _kernel("GeluV2", _SELF, "int64_t approximate", _OUT)
GELU_BACKWARD = _kernel("GeluBackwardV2", _COTANGENT, _SELF, "char* approximate", _OUT)
# By whether it is the logarithm, and whether it is the gradient.
SOFTMAX = {
    (False, False): _kernel("Softmax", _SELF, _DIM, _OUT),
    (True, False): _kernel("LogSoftmax", _SELF, _DIM, _OUT),
    (False, True): _kernel("SoftmaxBackward", _COTANGENT, "aclTensor* output", _DIM, _OUT),
    (True, True): _kernel("LogSoftmaxBackward", _COTANGENT, "aclTensor* output", _DIM, _OUT),
}

_ROW, _AFFINE = "aclIntArray* normalizedShape", "aclTensor* weight, aclTensor* bias"
LAYER_NORM = _kernel(
    "LayerNorm",
    *("aclTensor* input", _ROW, _AFFINE, "double eps"),
    *(_OUT, "out aclTensor* mean", "out aclTensor* rstd"),
)
LAYER_NORM_BACKWARD = _kernel(
    "LayerNormBackward",
    *("aclTensor* gradOut", "aclTensor* input", _ROW, "aclTensor* mean", "aclTensor* rstd"),
    *(_AFFINE, "aclBoolArray* outputMask", "out aclTensor* gradInput"),
    *("out aclTensor* gradWeight", "out aclTensor* gradBias"),
)
RMS_NORM = _kernel(
    "RmsNorm",
    *("aclTensor* x", "aclTensor* gamma", "double epsilon"),
    *("out aclTensor* y", "out aclTensor* rstd"),
)
RMS_NORM_BACKWARD = _kernel(
    "RmsNormGrad",
    *("aclTensor* dy", "aclTensor* x", "aclTensor* rstd", "aclTensor* gamma"),
    *("out aclTensor* dx", "out aclTensor* dgamma"),
)
_RUNNING = "aclTensor* runningMean", "aclTensor* runningVar"
BATCH_NORM = _kernel(
    "BatchNorm",
    *("aclTensor* input", _AFFINE, *_RUNNING, "bool training", "double momentum", "double eps"),
    *("out aclTensor* output", "out aclTensor* saveMean", "out aclTensor* saveInvstd"),
)
BATCH_NORM_BACKWARD = _kernel(
    "BatchNormBackward",
    *("aclTensor* gradOut", "aclTensor* input", "aclTensor* weight", *_RUNNING),
    *("aclTensor* saveMean", "aclTensor* saveInvstd", "bool training", "double eps"),
    *("aclBoolArray* outputMask", "out aclTensor* gradInput"),
    *("out aclTensor* gradWeight", "out aclTensor* gradBias"),
)
