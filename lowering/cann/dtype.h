// The element types that an aclTensor or an aclScalar can have.
#pragma once

#include "cann/acl.h"

namespace jax_aclnn {

struct Dtype {
  acl::DataType acl;
  size_t bytes;
  const char* name;  // As NumPy spells it.
};

inline constexpr Dtype kFloat32{acl::kFloat, 4, "float32"};
inline constexpr Dtype kFloat16{acl::kFloat16, 2, "float16"};
inline constexpr Dtype kBfloat16{acl::kBfloat16, 2, "bfloat16"};
inline constexpr Dtype kFloat64{acl::kDouble, 8, "float64"};
inline constexpr Dtype kBool{acl::kBool, 1, "bool"};
inline constexpr Dtype kInt8{acl::kInt8, 1, "int8"};
inline constexpr Dtype kInt16{acl::kInt16, 2, "int16"};
inline constexpr Dtype kInt32{acl::kInt32, 4, "int32"};
inline constexpr Dtype kInt64{acl::kInt64, 8, "int64"};
inline constexpr Dtype kUint8{acl::kUint8, 1, "uint8"};
inline constexpr Dtype kUint16{acl::kUint16, 2, "uint16"};
inline constexpr Dtype kUint32{acl::kUint32, 4, "uint32"};
inline constexpr Dtype kUint64{acl::kUint64, 8, "uint64"};
inline constexpr Dtype kComplex64{acl::kComplex64, 8, "complex64"};
inline constexpr Dtype kComplex128{acl::kComplex128, 16, "complex128"};

}  // namespace jax_aclnn
