#include "emulator/kernel.h"

using namespace emulator;

namespace {

Values squared_errors(const Tensor& x, const Tensor& target) {
  return map(x, target, [](double a, double b) { return f32(a - b) * f32(a - b); });
}

// Returns the broadcast shape.
Shape check_forward(Plan& plan, const Tensor& x, const Tensor& target, int64_t reduction,
                    const Tensor& out) {
  plan.missing_on({Chip::k310B});
  plan.check_floats({x, target, out});
  check_reduction(reduction);
  check_max_rank({x, target});
  return broadcast({x, target});
}

}  // namespace

ACLNN_KERNEL(aclnnMseLoss, const aclTensor* self, const aclTensor* target, int64_t reduction,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor y = plan.output(out, "out");
    const Shape shape = check_forward(plan, x, t, reduction, y);
    check_shape(y, reduction == kNone ? shape : Shape());
    if (reduction != kNone) plan.workspace(x.bytes());
    plan.run([=] { y.write(round_to(promote({x, t}), reduce(squared_errors(x, t), reduction))); });
  });
}

// Reduces axis 0 only, after storing the squared errors in the inputs' dtype.
ACLNN_KERNEL(aclnnMseLossOut, const aclTensor* self, const aclTensor* target, int64_t reduction,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor y = plan.output(out, "out");
    const Shape shape = check_forward(plan, x, t, reduction, y);
    const bool drops_axis = reduction != kNone && !shape.empty();
    check_shape(y, Shape(shape.begin() + drops_axis, shape.end()));
    if (x.empty() || t.empty()) return;
    // CANN's checks let this through, and what follows is unknown, so no caller may rely on it.
    require(reduction == kNone || drops_axis, "rank 0 has no axis to reduce", kInnerNull);
    const aclDataType dtype = promote({x, t});
    plan.workspace(element_count(shape) * dtype_size(dtype));
    plan.run([=] {
      const Values errors = round_to(dtype, squared_errors(x, t));
      if (reduction == kNone) return y.write(errors);
      const Axis axis(shape, 0);
      Values reduced(axis.lanes()), column(axis.length);
      for (int64_t lane = 0; lane < axis.lanes(); ++lane) {
        for (int64_t i = 0; i < axis.length; ++i) column[i] = errors[axis.index(lane, i)];
        reduced[lane] = reduce(column, reduction)[0];
      }
      y.write(round_to(dtype, reduced));
    });
  });
}

ACLNN_KERNEL(aclnnMseLossBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* target, int64_t reduction, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), dx = plan.output(out, "out");
    plan.missing_on({Chip::k910, Chip::k310B});
    plan.check_floats({g, x, t, dx});
    check_same_dtype({x, g, t});
    check_reduction(reduction);
    check_max_rank({g, x, t});
    check_shape(dx, broadcast({g, x, t}));
    if (dx.empty()) return;
    if (g.shape != dx.shape) plan.workspace(dx.bytes());
    // The mean divides by self's own count, not the broadcast count that the forward uses.
    const double scale = reduction == kMean ? 2.0 / static_cast<double>(x.size()) : 2.0;
    const auto slope = [=](double grad, double a, double b) { return scale * f32(a - b) * grad; };
    plan.run([=] { dx.write(round_to(x.dtype, map(g, x, t, slope))); });
  });
}
