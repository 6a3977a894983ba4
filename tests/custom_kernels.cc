// A custom operator package for the emulator. Tests build it as op_api/lib/libcust_opapi.so.
#include <cstring>

#include "emulator/kernel.h"

using namespace emulator;

// Takes every parameter type that CANN's kernels use. y = x * scalar + bias + sum(extras), and
// `seen` reports the other arguments as they arrived.
ACLNN_KERNEL(aclnnTestEverything, const aclTensor* x, const aclTensor* optionalBias,
             const aclTensorList* extras, const aclScalar* scalar, const aclScalarList* scalars,
             const aclIntArray* ints, const aclBoolArray* bools, int64_t i64, bool flag, double f64,
             float f32, char* text, int8_t i8, int32_t i32, int plain, aclDataType dtype,
             uint64_t u64, aclTensor* y, aclTensor* seen) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor input = plan.input(x, "x"), result = plan.output(y, "y");
    const Tensor report = plan.output(seen, "seen");
    TensorList addends = plan.inputs(extras, "extras");
    if (optionalBias) addends.push_back(plan.input(optionalBias, "optionalBias"));
    const double factor = plan.scalar(scalar, "scalar").value;
    plan.check_floats({input, result});
    check_shape(result, input.shape);
    for (const Tensor& addend : addends) check_shape(addend, input.shape);
    check_dtype(report, {ACL_FLOAT});
    check_shape(report, {13});
    require(text != nullptr, "text is NULL", kParamNull);

    Values arguments(3);
    for (const Scalar& member : plan.scalars(scalars, "scalars")) arguments[0] += member.value;
    for (int64_t member : plan.ints(ints, "ints")) arguments[1] += static_cast<double>(member);
    for (bool member : plan.bools(bools, "bools")) arguments[2] += member;
    const auto append = [&](auto... values) {
      (arguments.push_back(static_cast<double>(values)), ...);
    };
    append(i64, flag, f64, f32, std::strlen(text), i8, i32, plain, dtype, u64);

    plan.workspace(input.bytes());
    plan.run([=] {
      Values total = map(input, [=](double v) { return v * factor; });
      for (const Tensor& addend : addends) {
        const Values values = addend.read();
        for (int64_t i = 0; i < total.count(); ++i) total[i] += values[i];
      }
      result.write(total);
      report.write(arguments);
    });
  });
}

ACLNN_KERNEL(aclnnTestScaledCube, const aclTensor* x, double scale, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor input = plan.input(x, "x"), result = plan.output(out, "out");
    plan.check_floats({input});
    check_same_dtype({input, result});
    check_shape(result, input.shape);
    plan.run([=] { result.write(map(input, [=](double v) { return scale * v * v * v; })); });
  });
}

ACLNN_KERNEL(aclnnTestScaledCubeBackward, const aclTensor* gradOutput, const aclTensor* x,
             double scale, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor grad = plan.input(gradOutput, "gradOutput"), input = plan.input(x, "x");
    const Tensor result = plan.output(gradInput, "gradInput");
    plan.check_floats({input});
    check_same_dtype({input, grad, result});
    check_shape(grad, input.shape);
    check_shape(result, input.shape);
    const auto slope = [=](double g, double v) { return g * 3 * scale * v * v; };
    plan.run([=] { result.write(map(grad, input, slope)); });
  });
}
