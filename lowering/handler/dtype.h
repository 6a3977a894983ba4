#pragma once

#include "handler/acl.h"
#include "xla/ffi/api/c_api.h"

namespace jax_aclnn {

struct Dtype {
  XLA_FFI_DataType xla;
  acl::DataType acl;
  size_t bytes;
  const char* name;
};

inline constexpr Dtype kDtypes[] = {
    {XLA_FFI_DataType_F32, acl::kFloat, 4, "float32"},
    {XLA_FFI_DataType_F16, acl::kFloat16, 2, "float16"},
    {XLA_FFI_DataType_BF16, acl::kBfloat16, 2, "bfloat16"},
    {XLA_FFI_DataType_F64, acl::kDouble, 8, "float64"},
    {XLA_FFI_DataType_PRED, acl::kBool, 1, "bool"},
    {XLA_FFI_DataType_S8, acl::kInt8, 1, "int8"},
    {XLA_FFI_DataType_S16, acl::kInt16, 2, "int16"},
    {XLA_FFI_DataType_S32, acl::kInt32, 4, "int32"},
    {XLA_FFI_DataType_S64, acl::kInt64, 8, "int64"},
    {XLA_FFI_DataType_U8, acl::kUint8, 1, "uint8"},
    {XLA_FFI_DataType_U16, acl::kUint16, 2, "uint16"},
    {XLA_FFI_DataType_U32, acl::kUint32, 4, "uint32"},
    {XLA_FFI_DataType_U64, acl::kUint64, 8, "uint64"},
    {XLA_FFI_DataType_C64, acl::kComplex64, 8, "complex64"},
    {XLA_FFI_DataType_C128, acl::kComplex128, 16, "complex128"},
};

// Null for a type that has no place in an aclTensor.
inline const Dtype* FindDtype(XLA_FFI_DataType xla) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.xla == xla) return &dtype;
  }
  return nullptr;
}

}  // namespace jax_aclnn
