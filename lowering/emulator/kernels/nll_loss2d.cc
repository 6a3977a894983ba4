#include "emulator/kernel.h"
#include "emulator/kernels/labels.h"

using namespace emulator;

namespace {

void check_inputs(Plan& plan, const Tensor& x, const Tensor& labels, const Tensor& weight,
                  int64_t reduction) {
  plan.check_floats({x});
  check_same_dtype({x, weight});
  check_dtype(labels, {ACL_INT64, ACL_INT32, ACL_UINT8});
  check_reduction(reduction);
  check_rank(x, 4, 4);
  check_shape(labels, {x.shape[0], x.shape[2], x.shape[3]});
  // Off the 950, the input is widened and transposed first.
  if (plan.chip() != Chip::k950) plan.workspace(x.size() * sizeof(float));
}

}  // namespace

ACLNN_KERNEL(aclnnNLLLoss2d, const aclTensor* self, const aclTensor* target,
             const aclTensor* weight, int64_t reduction, int64_t ignoreIndex, aclTensor* out,
             aclTensor* totalWeightOut) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor x = plan.input(self, "self"), t = plan.input(target, "target");
    const Tensor w = plan.input(weight, "weight"), y = plan.output(out, "out");
    const Tensor total = plan.output(totalWeightOut, "totalWeightOut");
    plan.missing_on({Chip::k310B});
    check_inputs(plan, x, t, w, reduction);
    check_takes_floats(y);
    check_takes_floats(total);
    require(w.rank() > 0 && w.shape[0] == x.shape[1], "weight must have one row for each class");
    reduction == kNone ? check_shape(y, t.shape) : check_one_element(y);
    check_one_element(total);
    const bool empty = x.empty() || w.empty();
    if (empty && reduction == kNone) return;
    const bool widened = x.dtype == ACL_FLOAT16 && plan.chip() != Chip::k950;
    const aclDataType dtype = widened ? ACL_FLOAT : x.dtype;
    plan.run([=] {
      const Values scores = x.read(), weights = w.read();
      const std::vector<int64_t> labels = t.read_integers();
      const Axis classes(x.shape, 1);
      Values losses(empty ? 0 : t.size()), used(losses.size());
      for (int64_t pixel = 0; pixel < losses.count(); ++pixel) {
        if (labels[pixel] == ignoreIndex) continue;
        const int64_t label = checked_label(labels[pixel], classes.length);
        used[pixel] = weights[label];
        losses[pixel] = -used[pixel] * scores[classes.index(pixel, label)];
      }
      if (reduction == kNone) return y.write(round_to(dtype, losses));
      y.write({round_to(dtype, reduction == kMean ? sum(losses) / sum(used) : sum(losses))});
      total.write({round_to(dtype, sum(used))});
    });
  });
}

ACLNN_KERNEL(aclnnNLLLoss2dBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclTensor* target, const aclTensor* weight, int64_t reduction,
             int64_t ignoreIndex, aclTensor* totalWeight, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(gradOutput, "gradOutput"), x = plan.input(self, "self");
    const Tensor t = plan.input(target, "target"), w = plan.input(weight, "weight");
    const Tensor total = plan.input(totalWeight, "totalWeight"), dx = plan.output(out, "out");
    plan.missing_on({Chip::k310P, Chip::k310B});
    check_inputs(plan, x, t, w, reduction);
    check_same_dtype({x, g, total, dx});
    require(w.size() == x.shape[1], "weight must have one element for each class");
    if (reduction == kNone) {
      check_shape(g, t.shape);
    } else {
      check_one_element(g);
      check_rank(g, 0, 1);
    }
    check_one_element(total);
    check_shape(dx, x.shape);
    if (x.empty()) return;
    const bool narrows_labels = plan.chip() != Chip::k950;
    plan.run([=] {
      const Values grads = g.read(t.shape), weights = w.read();
      const std::vector<int64_t> labels = t.read_integers();
      const double divisor = reduction == kMean ? total.read()[0] : 1;
      const Axis classes(x.shape, 1);
      Values slopes(x.size());
      for (int64_t pixel = 0; pixel < t.size(); ++pixel) {
        const int64_t label = narrows_labels ? static_cast<int32_t>(labels[pixel]) : labels[pixel];
        if (label == ignoreIndex) continue;
        const int64_t element = classes.index(pixel, checked_label(label, classes.length));
        slopes[element] = -weights[label] * grads[pixel] / divisor;
      }
      dx.write(slopes);
    });
  });
}
