// The sets of dtypes that the general kernels share. They are those of the A2 and A3, which are the
// chips of the npu platform.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

constexpr Dtypes kIndices = {ACL_INT32, ACL_INT64};
constexpr Dtypes kComplex = {ACL_COMPLEX64, ACL_COMPLEX128};
// PyTorch's integers. Most kernels refuse the other unsigned ones.
constexpr Dtypes kIntegers = {kSigned, ACL_UINT8};

inline Dtypes real_floats() { return floats() | ACL_DOUBLE; }
inline Dtypes real_numbers() { return real_floats() | kIntegers; }
inline Dtypes reals_and_bool() { return real_numbers() | ACL_BOOL; }
inline Dtypes torch_dtypes() { return reals_and_bool() | kComplex; }
inline Dtypes all_dtypes() { return torch_dtypes() | kUnsigned; }

// As check_can_cast, and a complex result needs a complex `out`.
inline void check_result(aclDataType dtype, const Tensor& out) {
  check_can_cast(dtype, out);
  if (kComplex.contains(dtype)) check_dtypes({out}, kComplex);
}

inline void check_same_format(const Tensor& tensor, const Tensor& out) {
  if (tensor.format != out.format) refuse(tensor.name + " and " + out.name + " differ in format");
}

// The checks of a kernel of two broadcast operands. Returns their common dtype.
inline aclDataType check_pair(const Tensor& self, const Tensor& other, Dtypes allowed) {
  check_dtypes({self, other}, allowed);
  check_max_rank({self, other});
  return promote({self, other});
}

}  // namespace emulator
