#include "emulator/kernels/loss.h"

using namespace emulator;

namespace {

constexpr int64_t kBatchMean = 3;

double count_of(const Shape& shape, int64_t reduction) {
  if (reduction == kBatchMean && !shape.empty()) return shape[0];
  return divisor(reduction, element_count(shape));
}

}  // namespace

ACLNN_KERNEL(aclnnKlDiv, In self, In target, int64_t reduction, bool logTarget, Out out) {
  missing_on(k310B);
  check_floats({self, target, out});
  check_max_rank({self, target});
  require(reduction >= kNone && reduction <= kBatchMean, "reduction must be 0, 1, 2 or 3");
  // A target without mass still multiplies the input, which may be infinite.
  const auto loss = [=](double x, double t) {
    return logTarget ? std::exp(t) * (t - x) : t * ((t == 0 ? 0 : f32(std::log(t))) - x);
  };
  if (reduction == kNone) return elementwise(out, loss, self, target);
  check_one_element(out);
  add_workspace(self.bytes());
  run([=, count = count_of(broadcast({self, target}), reduction)] {
    out.write({round_to(promote({self, target}), sum(map(loss, self, target)) / count)});
  });
}

// Unlike the forward, it takes an unknown reduction as none.
ACLNN_KERNEL(aclnnKlDivBackward, In gradOutput, In self, In target, int64_t reduction,
             bool logTarget, Out out) {
  missing_on(k910 | k310P | k310B);
  check_floats({gradOutput, self, target, out});
  check_max_rank({gradOutput, self, target});
  const Shape shape = broadcast({self, target});
  require(broadcast({gradOutput, self, target}) == shape,
          "gradOutput must broadcast to the shape of the losses");
  check_shape(out, self.shape);
  if (self.empty()) return;
  add_workspace(element_count(shape) * sizeof(float));
  // From CANN 9.0, float16 stays float16 throughout, where 1 / count soon underflows.
  const bool half = promote({gradOutput, self, target}) == ACL_FLOAT16 && !on(k950) &&
                    cann_release() >= Release::k9_0;
  const auto step = [=](double v) { return half ? round_to(ACL_FLOAT16, v) : f32(v); };
  const double scale = step(1 / count_of(shape, reduction));
  const auto slope = [=](double g, double, double t) {
    return step(-step(g * (logTarget ? step(std::exp(t)) : t)) * scale);
  };
  run([=] {
    out.write(fold(map(slope, gradOutput, self, target), shape, out.shape, 0, std::plus<>()));
  });
}
