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

// How the scaled sums round off the 950 is taken from CANN's older Python kernels. Whether their
// multiply-add is fused is not known. Here the product is rounded first.
void add_scaled(const Tensor& self, const Tensor& other, const Scalar& alpha, int sign,
                const Output& out) {
  const aclDataType dtype = check_pair(self, other, torch_dtypes());
  require(!kInexact.contains(alpha.dtype) || kInexact.contains(dtype),
          "alpha is a float, but the tensors are not");
  check_result(dtype, out);
  const float narrow = alpha.as<float>();
  const bool is_wide = on(k950) && dtype == ACL_DOUBLE;
  const double compared = is_wide ? alpha.as<double>() : narrow;
  const bool is_scaled = compared < 1 || compared > 1;  // so NaN counts as 1

  if (is_scaled && floats().contains(dtype)) {
    // aclnnSub casts halves to float32 first, but aclnnAdd rounds even alpha to their dtype.
    const aclDataType step = sign < 0 || on(k950) ? ACL_FLOAT : dtype;
    const double factor = sign * round_to(step, narrow);
    const auto sum = [=](double x, double y) { return f32(x + round_to(step, factor * y)); };
    return elementwise_in(on(k950) ? dtype : step, out, sum, self, other);
  }
  if (is_scaled && dtype == ACL_INT32 && sign > 0 && !on(k950)) {
    return elementwise(out, [=](float x, float y) { return x + narrow * y; }, self, other);
  }
  const double real = is_scaled ? sign * alpha.as<double>() : sign;
  const int64_t integer = sign * alpha.as<int64_t>();
  arithmetic(self, other, out, [=](auto x, auto y) -> decltype(x) {
    if constexpr (std::is_integral_v<decltype(x)>) return x + integer * y;
    return x + real * y;
  });
}

// The checks of aclnnAddcmul and aclnnAddcdiv. Returns the common dtype.
aclDataType check_triple(Tensors operands, const Tensor& out, Dtypes allowed) {
  missing_on(k310P | k310B);
  check_dtypes(operands, allowed);
  check_max_rank(operands);
  check_can_cast(promote(operands), out);
  return promote(operands);
}

// self + value * combine(first, second), for floats. The host casts the value to the tensors'
// dtype. float16 is rounded after every step, and bfloat16 only at the end. The 950 widens all of
// them.
template <class F>
void add_combined(const Tensor& self, const Tensor& first, const Tensor& second,
                  const Scalar& value, const Output& out, F combine) {
  const aclDataType dtype = promote({self, first, second});
  const aclDataType step =
      dtype == ACL_DOUBLE || (dtype == ACL_FLOAT16 && !on(k950)) ? dtype : ACL_FLOAT;
  const bool keeps_value = on(k950) && kInexact.contains(value.dtype);
  const double factor = round_to(keeps_value ? step : dtype, value.as<double>());
  const auto sum = [=](double x, double y, double z) {
    return round_to(step, x + round_to(step, factor * round_to(step, combine(y, z))));
  };
  elementwise(out, sum, self, first, second);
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

ACLNN_KERNEL(aclnnInplaceAdd, Const<InOut> selfRef, In other, InScalar alpha) {
  missing_on(k310P | k310B);
  add_scaled(selfRef, other, alpha, 1, selfRef);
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

ACLNN_KERNEL(aclnnAddcmul, In self, In tensor1, In tensor2, InScalar value, Out out) {
  const aclDataType dtype =
      check_triple({self, tensor1, tensor2}, out, {real_floats(), ACL_INT8, ACL_UINT8, kIndices});
  if (!kInexact.contains(dtype)) {
    const int64_t factor = value.as<int64_t>();
    const auto sum = [=](int64_t x, int64_t y, int64_t z) { return x + factor * y * z; };
    return elementwise(out, sum, self, tensor1, tensor2);
  }
  // With a value of 1, or NaN, another kernel may be chosen, which widens float16 too.
  const bool is_scaled = value.as<float>() < 1 || value.as<float>() > 1;
  if (!is_scaled && dtype != ACL_DOUBLE && !on(k950) && broadcast({self, tensor2}) == self.shape) {
    const auto sum = [](float x, float y, float z) { return x + y * z; };
    return elementwise(out, sum, self, tensor1, tensor2);
  }
  add_combined(self, tensor1, tensor2, value, out, std::multiplies<>());
}

ACLNN_KERNEL(aclnnAddcdiv, In self, In tensor1, In tensor2, InScalar value, Const<Out> out) {
  if (check_triple({self, tensor1, tensor2}, out, real_floats() | ACL_INT64) != ACL_INT64) {
    return add_combined(self, tensor1, tensor2, value, out, std::divides<>());
  }
  // The AI CPU's rounding of integers is not known. Here the quotient is truncated first.
  const auto sum = [factor = value.as<int64_t>()](int64_t x, int64_t y, int64_t z) {
    check_divisor(y, z);
    return x + factor * (y / z);
  };
  elementwise(out, sum, self, tensor1, tensor2);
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
