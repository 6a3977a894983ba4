#include "emulator/kernels/loss.h"

using namespace emulator;

namespace {

void check_inputs(const Tensor& self, const Tensor& target, const Tensor& weight,
                  const Tensor& pos_weight, int64_t reduction, const Output& out) {
  missing_on(k310B);
  check_floats({self, target, weight, pos_weight});
  check_same_dtype({target, out});
  check_reduction(reduction);
  check_max_rank({self, weight, pos_weight});
  check_shape(target, self.shape);
  check_shape(self, broadcast({self, weight, pos_weight}));
  add_workspace(self.size() * sizeof(float));
}

// One factor for each element of `self`.
Values factors(const Tensor& weight, const Tensor& self) {
  return weight ? broadcast_to(weight, self.shape).read() : Values(self.size(), 1.0);
}

}  // namespace

ACLNN_KERNEL(aclnnBinaryCrossEntropyWithLogits, In self, In target, Optional<In> weightOptional,
             Optional<In> posWeightOptional, int64_t reduction, Out out) {
  check_inputs(self, target, weightOptional, posWeightOptional, reduction, out);
  reduction == kNone ? check_shape(out, self.shape) : check_one_element(out);
  run([=, dtype = promote({self, target})] {
    const Values y = target.read(), w = round_to(dtype, factors(weightOptional, self));
    const Values p = round_to(dtype, factors(posWeightOptional, self));
    Values losses = self.read();
    for (int64_t i = 0; i < losses.count(); ++i) {
      // It takes log(1 + e) rather than log1p(e), lets x cancel against itself, and multiplies an
      // infinite x by 0.
      const double x = losses[i];
      const double log_sigmoid = f32(std::min(x, 0.0) - std::log(f32(1 + std::exp(-std::abs(x)))));
      losses[i] = (f32((1 - y[i]) * x) - f32((1 + (p[i] - 1) * y[i]) * log_sigmoid)) * w[i];
    }
    out.write(reduce(losses, reduction));
  });
}

ACLNN_KERNEL(aclnnBinaryCrossEntropyWithLogitsBackward, In gradOutput, In self, In target,
             Optional<In> weightOptional, Optional<In> posWeightOptional, int64_t reduction,
             Out out) {
  check_inputs(self, target, weightOptional, posWeightOptional, reduction, out);
  check_floats({gradOutput});
  check_shape(self, broadcast({self, gradOutput}));
  check_shape(out, self.shape);
  run([=, count = divisor(reduction, self.size())] {
    const Values y = target.read(), g = factors(gradOutput, self);
    const Values w = factors(weightOptional, self), p = factors(posWeightOptional, self);
    Values slopes = map([](double x) { return f32(1 / (1 + std::exp(-x))); }, self);
    for (int64_t i = 0; i < slopes.count(); ++i) {
      slopes[i] = ((p[i] * y[i] + 1 - y[i]) * slopes[i] - p[i] * y[i]) * w[i] * (g[i] / count);
    }
    out.write(slopes);
  });
}
