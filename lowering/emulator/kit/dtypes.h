// Dtypes: their table, sets of them, promotion, and conversion from one to another.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "emulator/acl.h"

#pragma GCC visibility push(default)
namespace emulator {

// A set, written as `{ACL_INT32, ACL_INT64}` or `kSigned | ACL_BOOL`.
class Dtypes {
 public:
  constexpr Dtypes(aclDataType dtype) : bits_(dtype < 0 ? 0 : uint64_t{1} << dtype) {}
  constexpr Dtypes(std::initializer_list<Dtypes> parts = {}) {
    for (Dtypes part : parts) bits_ |= part.bits_;
  }
  constexpr Dtypes operator|(Dtypes other) const { return {*this, other}; }
  constexpr bool contains(aclDataType dtype) const { return bits_ & Dtypes(dtype).bits_; }

 private:
  uint64_t bits_ = 0;
};

constexpr Dtypes kSigned = {ACL_INT8, ACL_INT16, ACL_INT32, ACL_INT64};
constexpr Dtypes kUnsigned = {ACL_UINT8, ACL_UINT16, ACL_UINT32, ACL_UINT64};
// Of a complex number only the real part is emulated, as a cast on the device would keep it.
constexpr Dtypes kInexact = {ACL_FLOAT,  ACL_FLOAT16,   ACL_BF16,
                             ACL_DOUBLE, ACL_COMPLEX64, ACL_COMPLEX128};

const char* dtype_name(aclDataType dtype);
uint64_t dtype_size(aclDataType dtype);  // 0 for one that the emulator does not know
// CANN's rule, which is PyTorch's. uint16, uint32 and uint64 mix with nothing: 161002.
aclDataType promote(aclDataType a, aclDataType b);

// Kernels compute in one of these four types.
template <class T>
constexpr aclDataType dtype_of() {
  if constexpr (std::is_same_v<T, double>) return ACL_DOUBLE;
  if constexpr (std::is_same_v<T, float>) return ACL_FLOAT;
  if constexpr (std::is_same_v<T, int64_t>) return ACL_INT64;
  static_assert(std::is_same_v<T, double> || std::is_same_v<T, float> ||
                    std::is_same_v<T, int64_t> || std::is_same_v<T, uint64_t>,
                "compute in double, float, int64_t or uint64_t");
  return ACL_UINT64;
}

// Calls `f` with a zero of the type that holds every value of the dtype: double for the floats,
// uint64_t for the unsigned integers, and int64_t for the signed ones and bool.
template <class F>
void with_exact_type(aclDataType dtype, const F& f) {
  if (kInexact.contains(dtype)) return f(double{});
  if (kUnsigned.contains(dtype)) return f(uint64_t{});
  return f(int64_t{});
}

namespace detail {

// Converts `count` elements. One side is a dense buffer of a computing type, and the other is a
// tensor's memory, whose elements lie `stride` apart.
using Converter = void (*)(const void* from, void* to, int64_t count, int64_t stride);
Converter loader(aclDataType stored, aclDataType computed);
Converter storer(aclDataType computed, aclDataType stored, bool saturates = false);
void round_to(aclDataType dtype, aclDataType computed, void* values, int64_t count);

}  // namespace detail

// What storing the value and loading it again gives. Floats round to nearest, ties to even. On the
// way to an integer they are truncated, with 0 for NaN. Integers wrap.
template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
T round_to(aclDataType dtype, T value) {
  detail::round_to(dtype, dtype_of<T>(), &value, 1);
  return value;
}
inline double f32(double value) { return static_cast<float>(value); }

}  // namespace emulator
#pragma GCC visibility pop
