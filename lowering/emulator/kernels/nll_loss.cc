#include "emulator/kernel.h"
#include "emulator/kernels/labels.h"

using namespace emulator;

namespace {

// Returns the number of classes.
int64_t check_inputs(Plan& plan, const Tensor& x, const Tensor& labels, const Tensor& weight,
                     int64_t reduction) {
  plan.missing_on({Chip::k310B});
  plan.check_floats({x});
  check_same_dtype({x, weight});
  check_dtype(labels, {ACL_INT64, ACL_INT32, ACL_UINT8});
  check_reduction(reduction);
  check_rank(x, 1, 2);
  check_shape(labels, Shape(x.shape.begin(), x.shape.end() - 1));
  check_shape(weight, {x.shape.back()});
  if (x.dtype == ACL_FLOAT16 && plan.chip() != Chip::k950) plan.workspace(2 * x.bytes());
  return x.shape.back();
}

void check_loss_shape(const Tensor& loss, const Tensor& labels, int64_t reduction) {
  if (reduction == kNone && labels.rank() == 1) return check_shape(loss, labels.shape);
  check_rank(loss, 0, 1);
  check_one_element(loss);
}

}  // namespace

ACLNN_KERNEL(aclnnNLLLoss, const aclTensor* self, const aclTensor* target, const aclTensor* weight,
             int64_t reduction, int64_t ignoreIndex, aclTensor* out, aclTensor* totalWeightOut) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor w = plan.input(weight, "weight"), y = plan.output(out, "out");
    const Tensor total = plan.output(totalWeightOut, "totalWeightOut");
    const int64_t classes = check_inputs(plan, x, t, w, reduction);
    check_takes_floats(y);
    check_takes_floats(total);
    check_loss_shape(y, t, reduction);
    check_one_element(total);
    require(classes > 0 || t.empty(), "there are labels but no classes");
    const bool widened = x.dtype == ACL_FLOAT16 && plan.chip() != Chip::k950;
    const aclDataType dtype = widened ? ACL_FLOAT : x.dtype;
    plan.run([=] {
      const Values scores = x.read(), weights = w.read();
      const std::vector<int64_t> labels = t.read_integers();
      Values losses(t.size()), used(t.size());
      for (int64_t row = 0; row < t.size(); ++row) {
        if (labels[row] == ignoreIndex) continue;
        used[row] = weights[checked_label(labels[row], classes)];
        losses[row] = -used[row] * scores[row * classes + labels[row]];
      }
      if (reduction == kNone) return y.write(round_to(dtype, losses));
      y.write({round_to(dtype, reduction == kMean ? sum(losses) / sum(used) : sum(losses))});
      total.write({round_to(dtype, sum(used))});
    });
  });
}

ACLNN_KERNEL(aclnnNLLLossBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* target, const aclTensor* weight, int64_t reduction,
             int64_t ignoreIndex, const aclTensor* totalWeight, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), w = plan.input(weight, "weight");
    const Tensor total = plan.input(totalWeight, "totalWeight"), dx = plan.output(out, "out");
    plan.missing_on({Chip::k310P});
    const int64_t classes = check_inputs(plan, x, t, w, reduction);
    check_same_dtype({x, g, total});
    check_takes_floats(dx);
    check_loss_shape(g, t, reduction);
    check_one_element(total);
    check_shape(dx, x.shape);
    if (x.empty()) return;
    const bool narrows_labels = plan.chip() != Chip::k950;
    plan.run([=] {
      const Values grads = g.read({t.size()}), weights = w.read();
      const std::vector<int64_t> labels = t.read_integers();
      const double divisor = reduction == kMean ? total.read()[0] : 1;
      Values slopes(x.size());
      for (int64_t row = 0; row < t.size(); ++row) {
        const int64_t label = narrows_labels ? static_cast<int32_t>(labels[row]) : labels[row];
        if (label == ignoreIndex) continue;
        const double scale = weights[checked_label(label, classes)];
        slopes[row * classes + label] = -scale * grads[row] / divisor;
      }
      dx.write(slopes);
    });
  });
}
