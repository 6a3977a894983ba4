// How the matrix unit, which CANN calls the cube, rounds its operands.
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

  Values read(const Tensor& operand) const {
    const bool uses_hf32 =
        dtype == ACL_FLOAT && (math_type == kUseHf32 || math_type == kAllowLowerPrecision);
    return uses_hf32 ? round_to_hf32(operand.read()) : round_to(dtype, operand.read());
  }
};

}  // namespace emulator
