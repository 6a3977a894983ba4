#include "emulator/kernel.h"

using namespace emulator;

namespace {

constexpr int64_t kBatchMean = 3;

double divisor(const Shape& shape, int64_t reduction) {
  if (reduction == kMean) return static_cast<double>(element_count(shape));
  return reduction == kBatchMean && !shape.empty() ? static_cast<double>(shape[0]) : 1;
}

// Undoes a broadcast from `narrow` to `wide`.
Values sum_back(const Values& values, const Shape& wide, const Shape& narrow) {
  Values sums(element_count(narrow));
  for (int64_t i = 0; i < values.count(); ++i) {
    int64_t rest = i, index = 0, stride = 1;
    for (auto n = narrow.rbegin(), w = wide.rbegin(); n != narrow.rend(); ++n, ++w) {
      index += rest % *w % *n * stride;
      rest /= *w;
      stride *= *n;
    }
    sums[index] += values[i];
  }
  return sums;
}

}  // namespace

ACLNN_KERNEL(aclnnKlDiv, const aclTensor* self, const aclTensor* target, int64_t reduction,
             bool logTarget, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor y = plan.output(out, "out");
    plan.missing_on({Chip::k310B});
    plan.check_floats({x, t, y});
    check_max_rank({x, t});
    require(reduction >= kNone && reduction <= kBatchMean, "reduction must be 0, 1, 2 or 3");
    const Shape shape = broadcast({x, t});
    reduction == kNone ? check_shape(y, shape) : check_one_element(y);
    if (reduction != kNone) plan.workspace(x.bytes());
    // A target without mass still multiplies the input, which may be infinite.
    const auto loss = [=](double a, double b) {
      return logTarget ? std::exp(b) * (b - a) : b * ((b == 0 ? 0 : f32(std::log(b))) - a);
    };
    plan.run([=] {
      Values losses = map(x, t, loss);
      if (reduction != kNone) losses = {sum(losses) / divisor(shape, reduction)};
      y.write(round_to(promote({x, t}), losses));
    });
  });
}

// Unlike the forward, it takes an unknown reduction as none.
ACLNN_KERNEL(aclnnKlDivBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* target, int64_t reduction, bool logTarget, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), dx = plan.output(out, "out");
    plan.missing_on({Chip::k910, Chip::k310P, Chip::k310B});
    plan.check_floats({g, x, t, dx});
    check_max_rank({g, x, t});
    const Shape shape = broadcast({x, t});
    require(broadcast({g, x, t}) == shape, "gradOutput must broadcast to the shape of the losses");
    check_shape(dx, x.shape);
    if (x.empty()) return;
    plan.workspace(element_count(shape) * sizeof(float));
    // From CANN 9.0, float16 stays float16 throughout, where 1 / count soon underflows.
    const bool half = promote({g, x, t}) == ACL_FLOAT16 && plan.chip() != Chip::k950;
    const auto step = [=](double v) { return round_to(half ? ACL_FLOAT16 : ACL_FLOAT, v); };
    const auto slope = [=, scale = step(1 / divisor(shape, reduction))](double grad, double,
                                                                        double b) {
      return step(-step(grad * (logTarget ? step(std::exp(b)) : b)) * scale);
    };
    plan.run([=] { dx.write(sum_back(map(g, x, t, slope), shape, dx.shape)); });
  });
}
