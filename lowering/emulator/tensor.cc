// Dtypes, rounding, and moving a tensor's elements in and out of device memory.
#include <algorithm>
#include <cstring>
#include <limits>

#include "emulator/machine.h"

namespace emulator {
namespace {

// A 16-bit binary format: a sign, then the exponent, then `fraction_bits`.
struct Half {
  int fraction_bits;
  int bias;
  int infinity() const { return (2 * bias + 1) << fraction_bits; }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7FFF;
    const int exponent = std::max(magnitude >> fraction_bits, 1);
    const int significand = magnitude - ((exponent - 1) << fraction_bits);
    double value = std::ldexp(significand, exponent - bias - fraction_bits);
    if (magnitude >= infinity()) value = magnitude == infinity() ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }

  // Kernels compute halves in float32, so that is what gets rounded: to nearest, ties to even.
  uint16_t encode(float value) const {
    if (std::isnan(value)) return 0x7FFF;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return static_cast<uint16_t>(sign | infinity());
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + bias, 1);
    const double scaled = std::ldexp(double{std::abs(value)}, fraction_bits + bias - exponent);
    const int magnitude = ((exponent - 1) << fraction_bits) + static_cast<int>(std::rint(scaled));
    return static_cast<uint16_t>(sign | std::min(magnitude, infinity()));
  }
};
constexpr Half kFloat16{10, 15}, kBfloat16{7, 127};

template <class T>
T get(const void* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

template <class T>
void put(void* element, T value) {
  std::memcpy(element, &value, sizeof value);
}

// Truncates, and leaves wrapping to the caller's narrower type.
int64_t to_integer(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(value, -0x1p63));
}

void store(aclDataType dtype, void* element, double value) {
  switch (dtype) {
    case ACL_FLOAT:
      return put(element, static_cast<float>(value));
    case ACL_FLOAT16:
      return put(element, kFloat16.encode(static_cast<float>(value)));
    case ACL_BF16:
      return put(element, kBfloat16.encode(static_cast<float>(value)));
    case ACL_DOUBLE:
      return put(element, value);
    case ACL_BOOL:
      return put(element, value != 0);
    case ACL_COMPLEX64:
      std::memset(element, 0, dtype_size(dtype));
      return put(element, static_cast<float>(value));
    case ACL_COMPLEX128:
      std::memset(element, 0, dtype_size(dtype));
      return put(element, value);
    default:
      const int64_t integer = to_integer(value);  // Ascend hosts are little-endian
      std::memcpy(element, &integer, dtype_size(dtype));
  }
}

double saturate(aclDataType dtype, double value) {
  if (dtype != ACL_FLOAT && dtype != ACL_FLOAT16) return value;
  const double largest = dtype == ACL_FLOAT ? std::numeric_limits<float>::max() : 65504;
  return std::isnan(value) ? 0 : std::clamp(value, -largest, largest);
}

// Visits the first `count` elements of the tensor broadcast to `shape`, in row-major order.
template <class Visit>
void walk(const Tensor& tensor, const Shape& shape, int64_t count, Visit visit) {
  if (count == 0) return;
  unsigned char* first = task_bytes(tensor.address, extent(tensor));
  const auto width = static_cast<int64_t>(dtype_size(tensor.dtype));
  if (tensor.strides.empty() && shape == tensor.shape) {
    for (int64_t i = 0; i < count; ++i) visit(i, first + i * width);
    return;
  }
  const int64_t added = static_cast<int64_t>(shape.size()) - tensor.rank();
  if (added < 0) device_fault(tensor.name + " does not broadcast to " + to_string(shape));
  Shape steps(shape.size()), position(shape.size());
  for (int64_t axis = tensor.rank() - 1, dense = 1; axis >= 0; dense *= tensor.shape[axis--]) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.shape[axis] != shape[added + axis]) {
      device_fault(tensor.name + " does not broadcast to " + to_string(shape));
    }
    steps[added + axis] = tensor.strides.empty() ? dense : tensor.strides[axis];
  }
  for (int64_t i = 0, offset = 0; i < count; ++i) {
    visit(i, first + offset * width);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += steps[axis];
      if (++position[axis] < shape[axis]) break;
      offset -= steps[axis] * shape[axis];
      position[axis] = 0;
    }
  }
}

struct DtypeFacts {
  aclDataType dtype;
  const char* name;
  uint64_t size;
};
constexpr DtypeFacts kDtypes[] = {{ACL_FLOAT, "float32", 4},
                                  {ACL_FLOAT16, "float16", 2},
                                  {ACL_BF16, "bfloat16", 2},
                                  {ACL_DOUBLE, "float64", 8},
                                  {ACL_INT8, "int8", 1},
                                  {ACL_INT16, "int16", 2},
                                  {ACL_INT32, "int32", 4},
                                  {ACL_INT64, "int64", 8},
                                  {ACL_UINT8, "uint8", 1},
                                  {ACL_UINT16, "uint16", 2},
                                  {ACL_UINT32, "uint32", 4},
                                  {ACL_UINT64, "uint64", 8},
                                  {ACL_COMPLEX64, "complex64", 8},
                                  {ACL_COMPLEX128, "complex128", 16},
                                  {ACL_BOOL, "bool", 1}};

DtypeFacts facts(aclDataType dtype) {
  for (const DtypeFacts& known : kDtypes) {
    if (known.dtype == dtype) return known;
  }
  return {dtype, "undefined", 0};
}

}  // namespace

const char* dtype_name(aclDataType dtype) { return facts(dtype).name; }
uint64_t dtype_size(aclDataType dtype) { return facts(dtype).size; }

// A complex number gives its real part, as a cast on the device does.
double load(aclDataType dtype, const void* element) {
  switch (dtype) {
    case ACL_FLOAT:
    case ACL_COMPLEX64:
      return get<float>(element);
    case ACL_FLOAT16:
      return kFloat16.decode(get<uint16_t>(element));
    case ACL_BF16:
      return kBfloat16.decode(get<uint16_t>(element));
    case ACL_DOUBLE:
    case ACL_COMPLEX128:
      return get<double>(element);
    case ACL_INT8:
      return get<int8_t>(element);
    case ACL_INT16:
      return get<int16_t>(element);
    case ACL_INT32:
      return get<int32_t>(element);
    case ACL_INT64:
      return static_cast<double>(get<int64_t>(element));
    case ACL_UINT8:
      return get<uint8_t>(element);
    case ACL_UINT16:
      return get<uint16_t>(element);
    case ACL_UINT32:
      return get<uint32_t>(element);
    case ACL_UINT64:
      return static_cast<double>(get<uint64_t>(element));
    case ACL_BOOL:
      return get<uint8_t>(element) != 0;
    default:
      refuse("dtype " + std::to_string(dtype) + " is not emulated");
  }
}

double round_to(aclDataType dtype, double value) {
  unsigned char element[16];
  store(dtype, element, value);
  return load(dtype, element);
}

Values round_to(aclDataType dtype, Values values) {
  for (double& value : values) value = round_to(dtype, value);
  return values;
}

void Values::out_of_bounds(int64_t index) const {
  device_fault("element " + std::to_string(index) + " of " + std::to_string(size()) +
               " is out of bounds");
}

uint64_t extent(const Tensor& tensor) {
  if (tensor.strides.empty()) return tensor.bytes();
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return static_cast<uint64_t>(last + 1) * dtype_size(tensor.dtype);
}

int64_t Tensor::size() const { return element_count(shape); }
uint64_t Tensor::bytes() const { return static_cast<uint64_t>(size()) * dtype_size(dtype); }
Values Tensor::read() const { return read(shape); }

Values Tensor::read(const Shape& broadcast_to) const {
  Values values(element_count(broadcast_to));
  walk(*this, broadcast_to, values.count(),
       [&](int64_t i, const void* element) { values.data()[i] = load(dtype, element); });
  return values;
}

std::vector<int64_t> Tensor::read_integers() const {
  std::vector<int64_t> values(size());
  const bool wide = dtype == ACL_INT64 || dtype == ACL_UINT64;
  walk(*this, shape, size(), [&](int64_t i, const void* element) {
    values[i] = wide ? get<int64_t>(element) : to_integer(load(dtype, element));
  });
  return values;
}

void Tensor::write(const Values& values) const {
  if (values.count() > size()) {
    device_fault(std::to_string(values.size()) + " elements written to " + name + ", which holds " +
                 std::to_string(size()));
  }
  const Chip chip = machine().chip;
  const bool saturates = chip == Chip::k910 || chip == Chip::k310P || chip == Chip::k310B;
  walk(*this, shape, values.count(), [&](int64_t i, void* element) {
    store(dtype, element, saturates ? saturate(dtype, values[i]) : values[i]);
  });
}

}  // namespace emulator
