#include "emulator/kernel.h"

using namespace emulator;

namespace {

double log_sigmoid(double x) {
  return x < 0 ? x - std::log1p(std::exp(x)) : 0 - std::log1p(std::exp(-x));
}

void plan_forward(Plan& plan, const aclTensor* self, const aclTensor* out) {
  const Tensor x = plan.input(self, "self"), y = plan.output(out, "out");
  plan.check_floats({x});
  check_same_dtype({x, y});
  check_shape(y, x.shape);
  plan.run([=] { y.write(map(x, log_sigmoid)); });
}

}  // namespace

ACLNN_KERNEL(aclnnLogSigmoid, const aclTensor* self, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    plan.missing_on({Chip::k310P, Chip::k310B});
    plan_forward(plan, self, out);
  });
}

// `buffer` is neither checked nor written.
ACLNN_KERNEL(aclnnLogSigmoidForward, const aclTensor* self, aclTensor* out, aclTensor* buffer) {
  return ACLNN_PLAN([&](Plan& plan) {
    plan.missing_on({Chip::k310B});
    if (buffer) plan.unused(buffer, "buffer");
    plan_forward(plan, self, out);
  });
}

// `buffer` must not be NULL, and is never read.
ACLNN_KERNEL(aclnnLogSigmoidBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* buffer, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor dx = plan.output(gradInput, "gradInput");
    plan.unused(buffer, "buffer");
    plan.missing_on({Chip::k310B});
    plan.check_floats({x});
    check_same_dtype({x, g, dx});
    check_shape(g, x.shape);
    check_shape(dx, x.shape);
    const auto slope = [](double grad, double v) { return grad * f32(1 / (1 + std::exp(v))); };
    plan.run([=] { dx.write(map(g, x, slope)); });
  });
}
