#include "emulator/kernel.h"

using namespace emulator;

namespace {

// A negative lambd becomes 0. Whether float16 rounds it depends on the chip and the direction.
double threshold(Plan& plan, const aclScalar* lambd, bool as_float16) {
  const double value = f32(plan.scalar(lambd, "lambd").value);
  return round_to(as_float16 ? ACL_FLOAT16 : ACL_FLOAT, value < 0 ? 0 : value);
}

}  // namespace

ACLNN_KERNEL(aclnnHardshrink, const aclTensor* self, const aclScalar* lambd, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), y = plan.output(out, "out");
    const double limit =
        threshold(plan, lambd, x.dtype == ACL_FLOAT16 && plan.chip() != Chip::k950);
    plan.missing_on({Chip::k310B});
    plan.check_floats({x, y});
    check_max_rank({x, y});
    check_shape(y, x.shape);
    if (y.dtype != x.dtype) plan.workspace(x.bytes());
    plan.run([=] { y.write(map(x, [=](double v) { return std::abs(v) <= limit ? 0 : v; })); });
  });
}

ACLNN_KERNEL(aclnnHardshrinkBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclScalar* lambd, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor dx = plan.output(gradInput, "gradInput");
    const double limit = threshold(plan, lambd, promote({g, x}) == ACL_FLOAT16);
    plan.missing_on({Chip::k310P, Chip::k310B});
    plan.check_floats({g, x, dx});
    if (g.empty() || x.empty()) return;
    check_max_rank({g, x});
    check_shape(dx, broadcast({g, x}));
    // Off the 950 the kernel multiplies by a mask, so an infinite gradient gives NaN, not 0.
    const bool selects = plan.chip() == Chip::k950;
    const auto slope = [=](double grad, double v) {
      return std::abs(v) <= limit ? (selects ? 0 : grad * 0) : grad;
    };
    plan.run([=] { dx.write(map(g, x, slope)); });
  });
}
