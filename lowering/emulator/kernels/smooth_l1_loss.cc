#include "emulator/kernel.h"

using namespace emulator;

namespace {

constexpr double kTinyBeta = 1e-6;

void check_options(Plan& plan, int64_t reduction, float beta) {
  plan.missing_on({Chip::k310B});
  check_reduction(reduction);
  require(beta >= 0, "beta must be 0 or more");
}

// What the backward kernel divides the difference by, inside the quadratic zone.
double backward_divisor(const Plan& plan, const Tensor& grad, double beta) {
  if (plan.chip() != Chip::k950) return beta + kTinyBeta;
  if (grad.size() != 1 && beta < kTinyBeta) return NAN;
  return beta > 0 ? beta : INFINITY;
}

}  // namespace

ACLNN_KERNEL(aclnnSmoothL1Loss, const aclTensor* self, const aclTensor* target, int64_t reduction,
             float beta, aclTensor* result) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor y = plan.output(result, "result");
    plan.check_floats({x, t});
    check_takes_floats(y);
    check_options(plan, reduction, beta);
    check_max_rank({x, t});
    const Shape shape = broadcast({x, t});
    if (reduction == kNone) {
      check_shape(y, shape);
    } else {
      require(y.size() <= 1, "the loss cannot be copied into result", kInnerNull);
      plan.workspace(x.bytes());
    }
    if (y.empty()) return;
    const auto loss = [=](double a, double b) {
      const double distance = std::abs(f32(a - b));
      return distance < beta ? 0.5 * distance * distance / beta : distance - 0.5 * beta;
    };
    plan.run([=] { y.write(round_to(promote({x, t}), reduce(map(x, t, loss), reduction))); });
  });
}

ACLNN_KERNEL(aclnnSmoothL1LossBackward, const aclTensor* gradOut, const aclTensor* self,
             const aclTensor* target, int64_t reduction, float beta, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOut, "gradOut"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), dx = plan.output(gradInput, "gradInput");
    plan.check_floats({g, x, t, dx});
    check_options(plan, reduction, beta);
    check_max_rank({g, x, t});
    check_shape(dx, broadcast({g, x, t}));
    if (dx.empty()) return;
    // The mean divides by self's own count, not the broadcast count that the forward uses.
    const double scale = reduction == kMean ? 1 / static_cast<double>(x.size()) : 1;
    const double divisor = backward_divisor(plan, g, beta);
    const auto slope = [=](double grad, double a, double b) {
      const double difference = f32(a - b);
      const bool linear = std::abs(difference) > beta;
      return scale * grad * (linear ? std::copysign(1, difference) : difference / divisor);
    };
    plan.run([=] { dx.write(round_to(promote({g, x, t}), map(g, x, t, slope))); });
  });
}
