// The matrix unit, which CANN calls the cube: how it reads its operands, and their products.
#pragma once

#include "emulator/kernel.h"

namespace emulator {

enum CubeMathType { kKeepDtype, kAllowLowerPrecision, kUseFloat16, kUseHf32, kGroupedSums };

// HF32 has float32's range and about float16's precision.
inline Values round_to_hf32(Values values) {
  for (double& value : values) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::nearbyint(fraction * 2048) / 2048, exponent);
  }
  return values;
}

struct CubePrecision {
  aclDataType dtype;  // that the operands are cast to
  int math_type;

  // Elements that are `stored` in some dtype, as the matrix unit sees them.
  Values rounded(aclDataType stored, Values values) const {
    if (dtype == ACL_FLOAT && (math_type == kUseHf32 || math_type == kAllowLowerPrecision)) {
      return round_to_hf32(std::move(values));
    }
    if (stored == dtype) return values;
    return round_to(dtype, std::move(values));
  }
  Values read(const Tensor& operand) const { return rounded(operand.dtype, operand.read()); }
};

// The fused kernels round to half precision with ties away from zero.
Values narrowed(aclDataType dtype, Values values);

// Whether the caller swapped the last two axes of dense memory, which only sets a flag.
bool is_transposed(const Tensor& operand);
// Any other view is copied first.
void copy_unless_transposed(const Tensor& operand);
// The most elements on the axis of an operand that is innermost in memory.
constexpr int64_t kLongestInnerAxis = 65535;

// Gives two stacks of matrices the same leading axes.
void broadcast_batches(Tensor& left, Tensor& right);

// The unrounded product of two matrices that a kernel has prepared, and that share `depth`.
Values product(const Values& left, const Values& right, int64_t depth);
// The unrounded products of two stacks of matrices, whose leading axes are equal.
Values product(const Tensor& left, const Tensor& right, const CubePrecision& precision);

// Some kernels never widen their integer operand. They write a row of the other as a sum of integer
// terms instead, in units of its largest element, so small elements lose their digits.
struct IntegerTerms {
  int count;
  double first_scale, next_scale;

  // Replaces the row by that sum. One element that is not finite spoils them all.
  void approximate(double* row, int64_t length) const;
};

}  // namespace emulator
