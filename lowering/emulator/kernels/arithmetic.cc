#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// The vector unit has no 8-bit arithmetic, and nothing promises that its way round wraps.
template <class F>
void arithmetic(const Tensor& self, const Tensor& other, const Output& out, F f) {
  const aclDataType dtype = check_pair(self, other, torch_dtypes());
  check_result(dtype, out);
  if (dtype != ACL_INT8 && dtype != ACL_UINT8) return elementwise(out, f, self, other);
  const int64_t least = dtype == ACL_INT8 ? -128 : 0;
  const auto saturating = [=](int64_t x, int64_t y) {
    return std::clamp<int64_t>(f(x, y), least, least + 255);
  };
  elementwise(out, saturating, self, other);
}

void add_scaled(const Tensor& self, const Tensor& other, const Scalar& alpha, int sign,
                const Output& out) {
  require(!kInexact.contains(alpha.dtype) || kInexact.contains(promote({self, other})),
          "alpha is a float, but the tensors are not");
  const double real = sign * alpha.as<double>();
  // aclnnAdd hands the factor of int32 tensors to the device as a float.
  const bool is_rounded = sign > 0 && promote({self, other}) == ACL_INT32;
  const int64_t integer =
      is_rounded ? static_cast<int64_t>(alpha.as<float>()) : sign * alpha.as<int64_t>();
  arithmetic(self, other, out, [=](auto x, auto y) -> decltype(x) {
    if constexpr (std::is_integral_v<decltype(x)>) return x + integer * y;
    return x + real * y;
  });
}

// A division on the AI Core goes through float32, and so is inexact past 2^24.
bool divides_in_float32(aclDataType dtype) {
  return (floats() | Dtypes{ACL_INT32, ACL_INT8, ACL_UINT8, ACL_BOOL}).contains(dtype);
}

void check_divisor(int64_t x, int64_t y) {
  if (y == 0 || (y == -1 && x == INT64_MIN)) device_fault("an integer division has no result");
}

// Which of two zeros wins is not promised. Here it is the first.
template <bool is_maximum>
void extreme(const Tensor& self, const Tensor& other, const Output& out) {
  check_can_cast(check_pair(self, other, reals_and_bool()), out);
  check_dtypes({out}, reals_and_bool());
  elementwise(
      out, [](auto x, auto y) { return y != y || (is_maximum ? y > x : y < x) ? y : x; }, self,
      other);
}

}  // namespace

ACLNN_KERNEL(aclnnAdd, In self, In other, InScalar alpha, Out out) {
  add_scaled(self, other, alpha, 1, out);
}

ACLNN_KERNEL(aclnnSub, In self, In other, InScalar alpha, Out out) {
  add_scaled(self, other, alpha, -1, out);
}

ACLNN_KERNEL(aclnnMul, In self, In other, Out out) {
  check_dtypes({out}, torch_dtypes());
  arithmetic(self, other, out, [](auto x, auto y) { return x * y; });
}

ACLNN_KERNEL(aclnnDiv, In self, In other, Out out) {
  const aclDataType common = check_pair(self, other, torch_dtypes());
  const aclDataType dtype = kInexact.contains(common) ? common : ACL_FLOAT;
  check_result(common, out);
  elementwise_in(dtype, out, [](double x, double y) { return x / y; }, self, other);
}

ACLNN_KERNEL(aclnnFloorDivide, In self, In other, Out out) {
  const aclDataType dtype = check_pair(self, other, reals_and_bool());
  if (divides_in_float32(dtype)) {
    return elementwise(out, [](float x, float y) { return std::floor(x / y); }, self, other);
  }
  if (dtype == ACL_DOUBLE) {
    return elementwise(out, [](double x, double y) { return std::floor(x / y); }, self, other);
  }
  const auto floor_divide = [](int64_t x, int64_t y) {
    check_divisor(x, y);
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
  };
  elementwise(out, floor_divide, self, other);
}

ACLNN_KERNEL(aclnnFmodTensor, In self, In other, Out out) {
  const Dtypes allowed = {real_floats(), ACL_INT8, ACL_UINT8, kIndices};
  const aclDataType dtype = check_pair(self, other, allowed);
  check_dtypes({out}, allowed);
  if (divides_in_float32(dtype)) {
    return elementwise(
        out, [](float x, float y) { return x - std::trunc(x / y) * y; }, self, other);
  }
  if (dtype == ACL_DOUBLE) {
    return elementwise(out, [](double x, double y) { return std::fmod(x, y); }, self, other);
  }
  elementwise(out, [](int64_t x, int64_t y) { return check_divisor(x, y), x % y; }, self, other);
}

ACLNN_KERNEL(aclnnMaximum, In self, In other, Out out) { extreme<true>(self, other, out); }
ACLNN_KERNEL(aclnnMinimum, In self, In other, Out out) { extreme<false>(self, other, out); }

// Integers go through floats here, since nothing promises more.
ACLNN_KERNEL(aclnnPowTensorTensor, In self, In exponent, Out out) {
  const aclDataType dtype = check_pair(self, exponent, torch_dtypes());
  require(dtype != ACL_BOOL, "self and exponent are both bool");
  check_result(dtype, out);
  const aclDataType precision = dtype == ACL_DOUBLE ? ACL_DOUBLE : ACL_FLOAT;
  elementwise(
      out, [=](double x, double y) { return round_to(precision, std::pow(x, y)); }, self, exponent);
}

ACLNN_KERNEL(aclnnAtan2, In self, In other, Out out) {
  const aclDataType common = check_pair(self, other, reals_and_bool());
  elementwise_in(
      kInexact.contains(common) ? common : ACL_FLOAT, out,
      [](double y, double x) { return std::atan2(y, x); }, self, other);
}
