#include "emulator/kernel.h"

using namespace emulator;

ACLNN_KERNEL(aclnnL1Loss, const aclTensor* self, const aclTensor* target, int64_t reduction,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor y = plan.output(out, "out");
    plan.missing_on({Chip::k310B});
    check_reduction(reduction);
    plan.check_floats({x, t});
    check_takes_floats(y);
    check_max_rank({x, t});
    const Shape shape = broadcast({x, t});
    check_shape(y, reduction == kNone ? shape : Shape{});
    if (reduction != kNone) plan.workspace(x.bytes());
    const auto distance = [](double a, double b) { return std::abs(a - b); };
    plan.run([=] { y.write(round_to(promote({x, t}), reduce(map(x, t, distance), reduction))); });
  });
}

ACLNN_KERNEL(aclnnL1LossBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* target, int64_t reduction, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), dx = plan.output(gradInput, "gradInput");
    plan.missing_on({Chip::k310B});
    check_reduction(reduction);
    plan.check_floats({g, x, t});
    check_takes_floats(dx);
    check_max_rank({g, x, t});
    check_shape(dx, broadcast({g, x, t}));
    if (dx.empty()) return;
    const double count = reduction == kMean ? static_cast<double>(dx.size()) : 1;
    // Off the 950, whatever is neither greater nor equal counts as less.
    const double sign_of_nan = plan.chip() == Chip::k950 ? 0 : -1;
    const auto slope = [=](double grad, double a, double b) {
      return grad / count * (std::isunordered(a, b) ? sign_of_nan : (a > b) - (a < b));
    };
    plan.run([=] { dx.write(round_to(promote({g, x, t}), map(g, x, t, slope))); });
  });
}
