"""What the executor must know of a kernel, from the vendor's source of CANN 8.5, 9.0 and 9.1."""

# Their outputs' shapes depend on the data, or they upload a table with a synchronous copy.
_SYNCHRONIZING = (
    "aclnnMaskedSelect aclnnNonzero aclnnNonzeroV2 aclnnUnique aclnnUnique2 "
    "aclnnUniqueConsecutive aclnnUniqueDim aclRfft1D aclStft"
)
# The host code of these has no variable that two threads would share. That of several losses,
# norms, convolutions and poolings has, and of any other kernel we do not know.
_REENTRANT = (
    "Abs Add Addcmul Addmm Amax Amin BatchMatMul BitwiseAndTensor BitwiseOrTensor BitwiseXorTensor "
    "Cast Cat ClampTensor Cos Div EqTensor Erf Exp IndexSelect InplaceCopy InplaceFillScalar "
    "LeTensor Log Log1p LtTensor Maximum Minimum Mm Mul NeTensor PowTensorTensor ReduceSum Relu "
    "Rsqrt Sigmoid Sin SplitWithSize Sqrt Sub SWhere Tanh"
)

# They wait for the stream, which no graph can.
SYNCHRONIZING_KERNELS = frozenset(_SYNCHRONIZING.split())
# The threads of several devices may prepare these at the same time.
REENTRANT_KERNELS = frozenset(f"aclnn{name}" for name in _REENTRANT.split())
