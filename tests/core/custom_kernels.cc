// A custom operator package for the emulator. Tests build it as op_api/lib/libcust_opapi.so.
#include <cstring>

#include "emulator/kernel.h"

using namespace emulator;

// Takes every parameter type that CANN's kernels use. y = x * scalar + bias + sum(extras), and
// `seen` reports the other arguments as they arrived.
ACLNN_KERNEL(aclnnTestEverything, In x, Optional<In> optionalBias, InList extras, InScalar scalar,
             InScalars scalars, InInts ints, InBools bools, int64_t i64, bool flag, double f64,
             float f32, char* text, int8_t i8, int32_t i32, int plain, aclDataType dtype,
             uint64_t u64, Out y, Out seen) {
  check_floats({x, y});
  check_dtypes({seen}, ACL_FLOAT);
  check_shape(seen, {13});
  require(text != nullptr, "text is NULL", kParamNull);
  add_workspace(x.bytes());

  elementwise(y, [factor = scalar.as<double>()](double v) { return v * factor; }, x);
  if (optionalBias) extras.push_back(optionalBias);
  for (const Tensor& addend : extras) {
    check_shape(addend, x.shape);
    elementwise(y, std::plus<double>(), y, addend);
  }

  Values arguments(3);
  for (const Scalar& member : scalars) arguments[0] += member.as<double>();
  for (int64_t member : ints) arguments[1] += static_cast<double>(member);
  for (bool member : bools) arguments[2] += member;
  const auto append = [&](auto... values) {
    (arguments.push_back(static_cast<double>(values)), ...);
  };
  append(i64, flag, f64, f32, std::strlen(text), i8, i32, plain, dtype, u64);
  run([=] { seen.write(arguments); });
}

ACLNN_KERNEL(aclnnTestScaledCube, In x, double scale, Out out) {
  check_same_floats({x, out});
  elementwise(out, [=](double v) { return scale * v * v * v; }, x);
}

ACLNN_KERNEL(aclnnTestScaledCubeBackward, In gradOutput, In x, double scale, Out gradInput) {
  check_same_floats({x, gradOutput, gradInput});
  check_shape(gradOutput, x.shape);
  elementwise(gradInput, [=](double g, double v) { return g * 3 * scale * v * v; }, gradOutput, x);
}
