// The squared, L1 and smooth L1 losses.
#include "emulator/kernels/loss.h"

using namespace emulator;

namespace {

// Returns the shape that the inputs broadcast to.
Shape check_inputs(Tensors inputs, int64_t reduction) {
  missing_on(k310B);
  check_floats(inputs);
  check_max_rank(inputs);
  check_reduction(reduction);
  return broadcast(inputs);
}

double squared_error(double x, double target) { return f32(x - target) * f32(x - target); }

}  // namespace

ACLNN_KERNEL(aclnnMseLoss, In self, In target, int64_t reduction, Out out) {
  check_inputs({self, target}, reduction);
  check_floats({out});
  if (reduction != kNone) check_shape(out, {});
  pairwise_loss(out, reduction, squared_error, self, target);
}

// Reduces axis 0 only, after storing the squared errors in the inputs' dtype.
ACLNN_KERNEL(aclnnMseLossOut, In self, In target, int64_t reduction, Out out) {
  const Shape shape = check_inputs({self, target}, reduction);
  const bool drops_axis = reduction != kNone && !shape.empty();
  check_floats({out});
  check_shape(out, Shape(shape.begin() + drops_axis, shape.end()));
  if (self.empty() || target.empty()) return;
  // CANN's checks let this through, and what follows is unknown, so no caller may rely on it.
  require(reduction == kNone || drops_axis, "rank 0 has no axis to reduce", kInnerNull);
  const aclDataType dtype = promote({self, target});
  add_workspace(element_count(shape) * dtype_size(dtype));
  run([=] {
    const Values errors = round_to(dtype, map(squared_error, self, target));
    Values totals = fold(errors, shape, out.shape, 0, std::plus<>());
    for (double& total : totals) total = f32(total) / divisor(reduction, drops_axis ? shape[0] : 1);
    out.write(round_to(dtype, totals));
  });
}

ACLNN_KERNEL(aclnnMseLossBackward, In gradOutput, In self, In target, int64_t reduction, Out out) {
  missing_on(k910);
  check_inputs({gradOutput, self, target}, reduction);
  check_same_dtype({self, gradOutput, target});
  check_floats({out});
  if (gradOutput.shape != out.shape) add_workspace(out.bytes());
  // The mean divides by self's own count, not the broadcast count that the forward uses.
  const double scale = 2 / divisor(reduction, self.size());
  const auto slope = [=](double g, double x, double t) { return scale * f32(x - t) * g; };
  elementwise(out, slope, gradOutput, self, target);
}

ACLNN_KERNEL(aclnnL1Loss, In self, In target, int64_t reduction, Out out) {
  check_inputs({self, target}, reduction);
  check_dtypes({out}, kInexact);
  if (reduction != kNone) check_shape(out, {});
  pairwise_loss(out, reduction, [](double x, double t) { return std::abs(x - t); }, self, target);
}

ACLNN_KERNEL(aclnnL1LossBackward, In gradOutput, In self, In target, int64_t reduction,
             Out gradInput) {
  check_inputs({gradOutput, self, target}, reduction);
  check_dtypes({gradInput}, kInexact);
  // Off the 950, whatever is neither greater nor equal counts as less.
  const double count = divisor(reduction, gradInput.size()), sign_of_nan = on(k950) ? 0 : -1;
  const auto slope = [=](double g, double x, double t) {
    return g / count * (std::isunordered(x, t) ? sign_of_nan : (x > t) - (x < t));
  };
  elementwise(gradInput, slope, gradOutput, self, target);
}

ACLNN_KERNEL(aclnnSmoothL1Loss, In self, In target, int64_t reduction, float beta, Out result) {
  check_inputs({self, target}, reduction);
  check_dtypes({result}, kInexact);
  require(beta >= 0, "beta must be 0 or more");
  if (reduction != kNone && result.empty()) return add_workspace(self.bytes());
  require(reduction == kNone || result.size() == 1, "the loss cannot be copied into result",
          kInnerNull);
  const auto loss = [=](double x, double t) {
    const double distance = std::abs(f32(x - t));
    return distance < beta ? 0.5 * distance * distance / beta : distance - 0.5 * beta;
  };
  pairwise_loss(result, reduction, loss, self, target);
}

ACLNN_KERNEL(aclnnSmoothL1LossBackward, In gradOut, In self, In target, int64_t reduction,
             float beta, Out gradInput) {
  check_inputs({gradOut, self, target}, reduction);
  check_floats({gradInput});
  require(beta >= 0, "beta must be 0 or more");
  // What the difference is divided by, inside the quadratic zone.
  double width = beta + 1e-6;
  if (on(k950)) width = gradOut.size() != 1 && beta < 1e-6 ? NAN : beta > 0 ? beta : INFINITY;
  // The mean divides by self's own count, not the broadcast count that the forward uses.
  const auto slope = [=, scale = 1 / divisor(reduction, self.size())](double g, double x,
                                                                      double t) {
    const double error = f32(x - t);
    return scale * g * (std::abs(error) > beta ? std::copysign(1, error) : error / width);
  };
  elementwise(gradInput, slope, gradOut, self, target);
}
