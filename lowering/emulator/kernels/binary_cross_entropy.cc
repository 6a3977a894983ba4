#include <algorithm>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

// One element's logit, label and positive weight, to its loss or slope before weighting.
using Formula = double (*)(double x, double y, double p);

struct Problem {
  Problem(Plan& plan, const aclTensor* self, const aclTensor* target, const aclTensor* weight,
          const aclTensor* pos_weight, int64_t reduction, const aclTensor* result)
      : x(plan.input(self, "self")),
        t(plan.input(target, "target")),
        w(plan.optional_input(weight, "weightOptional")),
        p(plan.optional_input(pos_weight, "posWeightOptional")),
        out(plan.output(result, "out")) {
    plan.missing_on({Chip::k310B});
    plan.check_floats({x, t, w, p});
    check_same_dtype({t, out});
    check_reduction(reduction);
    check_max_rank({x, w, p});
    check_shape(t, x.shape);
    check_shape(x, broadcast({x, w, p}));
    plan.workspace(x.size() * sizeof(float));
  }

  // The weights are converted to `dtype` first.
  Values weighted(Formula formula, aclDataType dtype) const {
    const auto factors = [&](const Tensor& weight) {
      return weight ? round_to(dtype, weight.read(x.shape)) : Values(x.size(), 1.0);
    };
    const Values labels = t.read(), weights = factors(w), positives = factors(p);
    Values values = x.read();
    for (int64_t i = 0; i < values.count(); ++i) {
      values[i] = formula(values[i], labels[i], positives[i]) * weights[i];
    }
    return values;
  }

  Tensor x, t, w, p, out;
};

// It takes log(1 + e) rather than log1p(e), lets x cancel against itself, and multiplies an
// infinite x by 0.
double loss(double x, double y, double p) {
  const double log_sigmoid = f32(std::min(x, 0.0) - std::log(f32(1 + std::exp(-std::abs(x)))));
  return f32((1 - y) * x) - f32((1 + (p - 1) * y) * log_sigmoid);
}

double logit_slope(double x, double y, double p) {
  return (p * y + 1 - y) * f32(1 / (1 + std::exp(-x))) - p * y;
}

}  // namespace

ACLNN_KERNEL(aclnnBinaryCrossEntropyWithLogits, const aclTensor* self, const aclTensor* target,
             const aclTensor* weightOptional, const aclTensor* posWeightOptional, int64_t reduction,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Problem p(plan, self, target, weightOptional, posWeightOptional, reduction, out);
    reduction == kNone ? check_shape(p.out, p.x.shape) : check_one_element(p.out);
    plan.run([=] { p.out.write(reduce(p.weighted(loss, promote({p.x, p.t})), reduction)); });
  });
}

ACLNN_KERNEL(aclnnBinaryCrossEntropyWithLogitsBackward, const aclTensor* gradOutput,
             const aclTensor* self, const aclTensor* target, const aclTensor* weightOptional,
             const aclTensor* posWeightOptional, int64_t reduction, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Problem p(plan, self, target, weightOptional, posWeightOptional, reduction, out);
    const Tensor g = plan.input(gradOutput, "gradOutput");
    plan.check_floats({g});
    check_shape(p.x, broadcast({p.x, g}));
    check_shape(p.out, p.x.shape);
    const double count = reduction == kMean ? static_cast<double>(p.x.size()) : 1;
    plan.run([=] {
      const Values grads = g.read(p.x.shape);
      Values slopes = p.weighted(logit_slope, ACL_FLOAT);
      for (int64_t i = 0; i < slopes.count(); ++i) slopes[i] *= grads[i] / count;
      p.out.write(slopes);
    });
  });
}
