// The element types that an aclTensor or an aclScalar can have.
#pragma once

#include "cann/acl.h"

namespace jax_aclnn {

struct Dtype {
  acl::DataType acl;
  int ffi;  // Its number in XLA's FFI.
  size_t bytes;
  const char* name;  // As NumPy spells it.
};

inline constexpr Dtype kDtypes[] = {{acl::kFloat, 11, 4, "float32"},
                                    {acl::kFloat16, 10, 2, "float16"},
                                    {acl::kBfloat16, 16, 2, "bfloat16"},
                                    {acl::kDouble, 12, 8, "float64"},
                                    {acl::kBool, 1, 1, "bool"},
                                    {acl::kInt8, 2, 1, "int8"},
                                    {acl::kInt16, 3, 2, "int16"},
                                    {acl::kInt32, 4, 4, "int32"},
                                    {acl::kInt64, 5, 8, "int64"},
                                    {acl::kUint8, 6, 1, "uint8"},
                                    {acl::kUint16, 7, 2, "uint16"},
                                    {acl::kUint32, 8, 4, "uint32"},
                                    {acl::kUint64, 9, 8, "uint64"},
                                    {acl::kComplex64, 15, 8, "complex64"},
                                    {acl::kComplex128, 18, 16, "complex128"}};

// The one with this number in that field, or null.
template <typename Number>
constexpr const Dtype* FindDtype(Number Dtype::* field, int64_t number) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.*field == number) return &dtype;
  }
  return nullptr;
}

// Those that our own code names.
inline constexpr const Dtype& kFloat32 = *FindDtype(&Dtype::acl, acl::kFloat);
inline constexpr const Dtype& kBfloat16 = *FindDtype(&Dtype::acl, acl::kBfloat16);
inline constexpr const Dtype& kFloat64 = *FindDtype(&Dtype::acl, acl::kDouble);
inline constexpr const Dtype& kBool = *FindDtype(&Dtype::acl, acl::kBool);
inline constexpr const Dtype& kInt32 = *FindDtype(&Dtype::acl, acl::kInt32);
inline constexpr const Dtype& kInt64 = *FindDtype(&Dtype::acl, acl::kInt64);

}  // namespace jax_aclnn
