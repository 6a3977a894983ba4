#include "emulator/kernel.h"

using namespace emulator;

namespace {

enum class Scale { kLinear, kLog };

void forward(Plan& plan, const aclTensor* self, int64_t dim, aclTensor* out, Scale scale) {
  const Tensor x = plan.input(self, "self"), y = plan.output(out, "out");
  const bool logs = scale == Scale::kLog;
  if (logs) plan.missing_on({Chip::k310B});
  plan.check_floats({x, y}, {ACL_DOUBLE});
  check_max_rank({x});
  check_shape(y, x.shape);
  const Axis axis(x.shape, check_axis(x, dim));
  // Softmax converts its result to out's dtype, but LogSoftmax converts its input.
  const aclDataType dtype = logs ? y.dtype : x.dtype;
  // Each step is rounded to float32, so a total near 1 loses the logarithm's leading digits.
  const auto step = [=](double v) { return dtype == ACL_DOUBLE ? v : f32(v); };
  plan.run([=] {
    Values values = round_to(dtype, x.read());
    for (int64_t lane = 0; lane < axis.lanes(); ++lane) {
      const auto at = [&](int64_t i) -> double& { return values[axis.index(lane, i)]; };
      double peak = -INFINITY, total = 0;
      for (int64_t i = 0; i < axis.length; ++i) peak = std::fmax(peak, at(i));
      for (int64_t i = 0; i < axis.length; ++i) total += std::exp(at(i) = step(at(i) - peak));
      total = step(total);
      for (int64_t i = 0; i < axis.length; ++i) {
        at(i) = logs ? at(i) - step(std::log(total)) : std::exp(at(i)) / total;
      }
    }
    y.write(round_to(dtype, values));
  });
}

void backward(Plan& plan, const aclTensor* grad, const aclTensor* output, int64_t dim,
              aclTensor* out, Scale scale) {
  const Tensor g = plan.input(grad, "gradOutput"), y = plan.input(output, "output");
  const Tensor dx = plan.output(out, "out");
  plan.missing_on({Chip::k310B});
  plan.check_floats({g});
  check_same_dtype({g, y});
  check_takes_floats(dx);
  check_max_rank({g});
  check_shape(y, g.shape);
  check_shape(dx, g.shape);
  const Axis axis(g.shape, check_axis(g, dim));
  const bool logs = scale == Scale::kLog;
  plan.run([=] {
    const Values shares = map(y, [=](double v) { return logs ? std::exp(v) : v; });
    Values slopes = logs ? g.read() : map(g, y, std::multiplies<double>());
    for (int64_t lane = 0; lane < axis.lanes(); ++lane) {
      double total = 0;
      for (int64_t i = 0; i < axis.length; ++i) total += slopes[axis.index(lane, i)];
      for (int64_t i = 0; i < axis.length; ++i) {
        slopes[axis.index(lane, i)] -= shares[axis.index(lane, i)] * total;
      }
    }
    dx.write(round_to(g.dtype, slopes));
  });
}

}  // namespace

ACLNN_KERNEL(aclnnSoftmax, const aclTensor* self, int64_t dim, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) { forward(plan, self, dim, out, Scale::kLinear); });
}

ACLNN_KERNEL(aclnnLogSoftmax, const aclTensor* self, int64_t dim, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) { forward(plan, self, dim, out, Scale::kLog); });
}

ACLNN_KERNEL(aclnnSoftmaxBackward, const aclTensor* gradOutput, const aclTensor* output,
             int64_t dim, aclTensor* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { backward(plan, gradOutput, output, dim, out, Scale::kLinear); });
}

ACLNN_KERNEL(aclnnLogSoftmaxBackward, const aclTensor* gradOutput, const aclTensor* output,
             int64_t dim, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) { backward(plan, gradOutput, output, dim, out, Scale::kLog); });
}
