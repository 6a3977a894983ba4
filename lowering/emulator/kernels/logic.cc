// Comparisons, bitwise operations and selection.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

#define COMPARISON(name, symbol, dtypes)                                      \
  ACLNN_KERNEL(name, In self, In other, Out out) {                            \
    check_pair(self, other, dtypes);                                          \
    check_dtypes({out}, dtypes);                                              \
    elementwise(out, [](auto x, auto y) { return x symbol y; }, self, other); \
  }

COMPARISON(aclnnEqTensor, ==, torch_dtypes())
COMPARISON(aclnnNeTensor, !=, torch_dtypes())
COMPARISON(aclnnLtTensor, <, reals_and_bool() | kUnsigned)
COMPARISON(aclnnLeTensor, <=, reals_and_bool() | ACL_UINT16)

#define BITWISE(name, symbol, dtypes)                                               \
  ACLNN_KERNEL(name, In self, In other, Out out) {                                  \
    check_can_cast(check_pair(self, other, kIntegers | ACL_BOOL | dtypes), out);    \
    elementwise(out, [](int64_t x, int64_t y) { return x symbol y; }, self, other); \
  }

BITWISE(aclnnBitwiseAndTensor, &, ACL_UINT16)
BITWISE(aclnnBitwiseOrTensor, |, kUnsigned)
BITWISE(aclnnBitwiseXorTensor, ^, Dtypes())

// The count is clamped, so shifting by the width does not give 0.
ACLNN_KERNEL(aclnnRightShift, In input, In shiftBits, Out out) {
  check_dtypes({input, shiftBits, out}, kSigned | kUnsigned);
  check_max_rank({input, shiftBits});
  if (cann_release() < Release::k9_0) check_shape(input, out.shape);  // only the count broadcasts
  const aclDataType dtype = promote({input, shiftBits});
  const int most = 8 * dtype_size(dtype) - 1;
  if (kUnsigned.contains(dtype)) {
    const auto shift = [=](uint64_t x, uint64_t count) {
      return x >> std::min<uint64_t>(count, most);
    };
    return elementwise(out, shift, input, shiftBits);
  }
  const auto shift = [=](int64_t x, int64_t count) {
    return x >> std::clamp<int64_t>(count, 0, most);
  };
  elementwise(out, shift, input, shiftBits);
}

ACLNN_KERNEL(aclnnSWhere, In condition, In self, In other, Out out) {
  const aclDataType dtype = check_pair(self, other, all_dtypes());
  check_dtypes({condition}, {ACL_BOOL, ACL_UINT8});
  check_max_rank({condition});
  if (self.dtype != other.dtype || dtype != out.dtype || kComplex.contains(dtype)) {
    return elementwise_in(
        dtype, out, [](auto c, auto x, auto y) { return c ? x : y; }, condition, self, other);
  }
  const Output bits = as_bits<Output>(out);
  elementwise_in(
      bits.dtype, bits, [](uint64_t c, uint64_t x, uint64_t y) { return c ? x : y; }, condition,
      as_bits<Tensor>(self), as_bits<Tensor>(other));
}
