#include "emulator/kit/dtypes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/kit/plan.h"

namespace emulator {
namespace {

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Each format has the `Bits` that lie in memory, and functions to and from a C++ number.

template <class Float>
struct Real {
  using Bits = Float;
  static constexpr Float kLargest = std::numeric_limits<Float>::max();
  static Float decode(Float bits) { return bits; }
  template <class T>
  static Float encode(T value) {
    return static_cast<Float>(value);
  }
};

template <class Float>
struct Complex {
  using Bits = std::array<Float, 2>;
  static Float decode(Bits bits) { return bits[0]; }
  template <class T>
  static Bits encode(T value) {
    return {static_cast<Float>(value), 0};
  }
};

// Kernels compute halves in float32, so that is what gets rounded.
constexpr uint16_t kHalfNan = 0x7FFF;

// Drops the last `dropped` bits, rounding to nearest with ties to even.
uint32_t shift_rounding(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

struct Bfloat16 {
  using Bits = uint16_t;
  static float decode(uint32_t bits) { return bit_cast<float>(bits << 16); }
  static uint16_t encode(float value) {
    return std::isnan(value) ? kHalfNan : shift_rounding(bit_cast<uint32_t>(value), 16);
  }
};

struct Float16 {
  using Bits = uint16_t;
  static constexpr float kLargest = 65504;
  static constexpr uint32_t kSign = 0x8000, kInfinity = 0x7C00, kLeastNormal = 0x0400;
  static constexpr uint32_t kExtraBias = (127 - 15) << 23;  // of float32's exponent

  static float decode(uint32_t bits) {
    const uint32_t magnitude = bits & ~kSign;
    float value = bit_cast<float>((magnitude << 13) + kExtraBias);
    if (magnitude < kLeastNormal) value = static_cast<float>(magnitude) * 0x1p-24f;
    if (magnitude >= kInfinity) value = magnitude == kInfinity ? INFINITY : NAN;
    return bit_cast<float>(bit_cast<uint32_t>(value) | (bits & kSign) << 16);
  }

  static uint16_t encode(float value) {
    if (std::isnan(value)) return kHalfNan;
    const float magnitude = std::abs(value);
    // Just above 0.5, float32's steps are those of a subnormal float16.
    const uint32_t bits = magnitude < 0x1p-14f
                              ? bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f)
                              : shift_rounding(bit_cast<uint32_t>(magnitude) - kExtraBias, 13);
    return (std::signbit(value) ? kSign : 0) | std::min(bits, kInfinity);
  }
};

// How chips without IEEE mode store a float.
template <class Format>
struct Saturating : Format {
  template <class T>
  static typename Format::Bits encode(T value) {
    const auto narrow = static_cast<float>(value);
    return Format::encode(
        std::isnan(narrow) ? 0 : std::clamp(narrow, -Format::kLargest, Format::kLargest));
  }
};

template <class Int>
struct Integer {
  using Bits = Int;
  static Int decode(Int bits) { return bits; }
  template <class T>
  static Int encode(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      // A float stops at the ends of 64 bits, and only then wraps.
      using Wide = std::conditional_t<std::is_same_v<Int, uint64_t>, uint64_t, int64_t>;
      constexpr Wide kMost = std::numeric_limits<Wide>::max();
      if (std::isnan(value)) return 0;
      if (value >= static_cast<T>(kMost)) return static_cast<Int>(kMost);
      if (value >= 0) return static_cast<Int>(static_cast<Wide>(value));
      return static_cast<Int>(static_cast<int64_t>(std::max<T>(value, -0x1p63f)));
    } else {
      return static_cast<Int>(value);
    }
  }
};

struct Bool {
  using Bits = uint8_t;
  static bool decode(uint8_t bits) { return bits != 0; }
  template <class T>
  static uint8_t encode(T value) {
    return value != 0;
  }
};

template <class Format, class T>
void load(const void* from, void* to, int64_t count, int64_t stride) {
  using Computed = std::conditional_t<std::is_integral_v<T>, Integer<T>, Real<T>>;
  using Bits = typename Format::Bits;
  const auto convert = [&](int64_t i, int64_t position) {
    Bits bits;
    std::memcpy(&bits, static_cast<const Bits*>(from) + position, sizeof bits);
    static_cast<T*>(to)[i] = Computed::encode(Format::decode(bits));
  };
  // A processor does not prefetch across pages, so a model's weights would wait at each one.
  constexpr int64_t kAtOnce = 16, kPageBytes = 4096;
  int64_t i = 0;
  for (; stride == 1 && i + kAtOnce <= count; i += kAtOnce) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + i * sizeof(Bits) + kPageBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), /*rw=*/0, /*locality=*/2);
    for (int64_t k = 0; k < kAtOnce; ++k) convert(i + k, i + k);
  }
  for (; i < count; ++i) convert(i, i * stride);
}

template <class Format, class T>
void store(const void* from, void* to, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = Format::encode(static_cast<const T*>(from)[i]);
    std::memcpy(static_cast<typename Format::Bits*>(to) + i * stride, &bits, sizeof bits);
  }
}

// One converter for each computing type.
struct Converters {
  detail::Converter of_double, of_float, of_int64, of_uint64;

  detail::Converter operator[](aclDataType computed) const {
    if (computed == ACL_DOUBLE) return of_double;
    if (computed == ACL_FLOAT) return of_float;
    return computed == ACL_INT64 ? of_int64 : of_uint64;
  }
};
template <class F>
constexpr Converters kLoaders = {load<F, double>, load<F, float>, load<F, int64_t>,
                                 load<F, uint64_t>};
template <class F>
constexpr Converters kStorers = {store<F, double>, store<F, float>, store<F, int64_t>,
                                 store<F, uint64_t>};

struct Facts {
  aclDataType dtype;
  const char* name;
  int precedence;  // in promotion
  uint64_t size;
  Converters loaders, storers;
};

template <class Format>
constexpr Facts row(aclDataType dtype, const char* name, int precedence) {
  return {dtype,           name, precedence, sizeof(typename Format::Bits), kLoaders<Format>,
          kStorers<Format>};
}

constexpr int kNeverPromoted = -1;
constexpr Facts kDtypes[] = {
    row<Real<float>>(ACL_FLOAT, "float32", 6),
    row<Float16>(ACL_FLOAT16, "float16", 5),
    row<Bfloat16>(ACL_BF16, "bfloat16", 5),
    row<Real<double>>(ACL_DOUBLE, "float64", 7),
    row<Bool>(ACL_BOOL, "bool", 0),
    row<Integer<int8_t>>(ACL_INT8, "int8", 1),
    row<Integer<int16_t>>(ACL_INT16, "int16", 2),
    row<Integer<int32_t>>(ACL_INT32, "int32", 3),
    row<Integer<int64_t>>(ACL_INT64, "int64", 4),
    row<Integer<uint8_t>>(ACL_UINT8, "uint8", 1),
    row<Integer<uint16_t>>(ACL_UINT16, "uint16", kNeverPromoted),
    row<Integer<uint32_t>>(ACL_UINT32, "uint32", kNeverPromoted),
    row<Integer<uint64_t>>(ACL_UINT64, "uint64", kNeverPromoted),
    row<Complex<float>>(ACL_COMPLEX64, "complex64", 7),
    row<Complex<double>>(ACL_COMPLEX128, "complex128", 8),
};
constexpr Facts kUndefined = {ACL_DT_UNDEFINED, "undefined", kNeverPromoted, 0, {}, {}};

const Facts& facts(aclDataType dtype) {
  for (const Facts& known : kDtypes) {
    if (known.dtype == dtype) return known;
  }
  return kUndefined;
}

const Facts& known_facts(aclDataType dtype) {
  const Facts& found = facts(dtype);
  if (found.size == 0) refuse("dtype " + std::to_string(dtype) + " is not emulated");
  return found;
}

}  // namespace

const char* dtype_name(aclDataType dtype) { return facts(dtype).name; }
uint64_t dtype_size(aclDataType dtype) { return facts(dtype).size; }

aclDataType promote(aclDataType a, aclDataType b) {
  if (a == b) return a;
  const int first = facts(a).precedence, second = facts(b).precedence;
  if (first == kNeverPromoted || second == kNeverPromoted) {
    refuse(std::string(dtype_name(a)) + " and " + dtype_name(b) + " have no common dtype");
  }
  if (first != second) return first > second ? a : b;
  // Neither holds the other, as with int8 and uint8, so both go one step up.
  const auto is_next = [=](const Facts& other) { return other.precedence == first + 1; };
  return std::find_if(std::begin(kDtypes), std::end(kDtypes), is_next)->dtype;
}

detail::Converter detail::loader(aclDataType stored, aclDataType computed) {
  return known_facts(stored).loaders[computed];
}

detail::Converter detail::storer(aclDataType computed, aclDataType stored, bool saturates) {
  if (saturates && stored == ACL_FLOAT) return kStorers<Saturating<Real<float>>>[computed];
  if (saturates && stored == ACL_FLOAT16) return kStorers<Saturating<Float16>>[computed];
  return known_facts(stored).storers[computed];
}

void detail::round_to(aclDataType dtype, aclDataType computed, void* values, int64_t count) {
  constexpr int64_t kAtOnce = 256;
  alignas(16) unsigned char stored[kAtOnce * 16];
  const Facts& format = known_facts(dtype);
  for (int64_t done = 0; done < count; done += kAtOnce) {
    void* part = static_cast<char*>(values) + done * dtype_size(computed);
    format.storers[computed](part, stored, std::min(kAtOnce, count - done), 1);
    format.loaders[computed](stored, part, std::min(kAtOnce, count - done), 1);
  }
}

}  // namespace emulator
