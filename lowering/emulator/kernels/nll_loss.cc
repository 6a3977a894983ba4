// The negative log-likelihood of rows and of images, which share their device kernels.
#include "emulator/kernels/loss.h"

using namespace emulator;

namespace {

// The inputs that all four kernels have.
struct Problem {
  Tensor self, target, weight;
  int64_t reduction, ignore_index;

  Axis classes() const { return Axis(self.shape, self.rank() == 1 ? 0 : 1); }
  bool is_widened() const { return self.dtype == ACL_FLOAT16 && !on(k950); }

  void check_dtypes_and_reduction() const {
    missing_on(k310B);
    check_same_floats({self, weight});
    check_dtypes({target}, {ACL_INT64, ACL_INT32, ACL_UINT8});
    check_reduction(reduction);
  }

  void check_rows(const Tensor& loss) const {
    check_dtypes_and_reduction();
    check_rank(self, 1, 2);
    check_shape(target, Shape(self.shape.begin(), self.shape.end() - 1));
    check_shape(weight, {self.shape.back()});
    if (is_widened()) add_workspace(2 * self.bytes());
    if (reduction == kNone && target.rank() == 1) return check_shape(loss, target.shape);
    check_rank(loss, 0, 1);
    check_one_element(loss);
  }

  void check_images(const Tensor& loss) const {
    check_dtypes_and_reduction();
    check_rank(self, 4, 4);
    check_shape(target, {self.shape[0], self.shape[2], self.shape[3]});
    reduction == kNone ? check_shape(loss, target.shape) : check_one_element(loss);
    // Off the 950, the input is widened and transposed first.
    if (!on(k950)) add_workspace(self.size() * sizeof(float));
  }

  // No kernel checks a label: the hardware would access memory out of bounds without a word.
  static int64_t checked(int64_t label, const Axis& classes) {
    if (label >= 0 && label < classes.length) return label;
    device_fault("target " + std::to_string(label) + " is out of bounds for " +
                 std::to_string(classes.length) + " classes");
  }

  // Takes the first `count` labels. Without a reduction, the total is not written.
  void forward(const Output& out, const Output& total, int64_t count) const {
    const Values scores = self.read(), weights = weight.read();
    const Array<int64_t> labels = target.read<int64_t>();
    const Axis axis = classes();
    Values losses(count), used(count);
    for (int64_t i = 0; i < count; ++i) {
      if (labels[i] == ignore_index) continue;
      used[i] = weights[checked(labels[i], axis)];
      losses[i] = -used[i] * scores[axis.index(i, labels[i])];
    }
    const aclDataType dtype = is_widened() ? ACL_FLOAT : self.dtype;
    if (reduction == kNone) return out.write(round_to(dtype, losses));
    out.write({round_to(dtype, sum(losses) / (reduction == kMean ? sum(used) : 1))});
    total.write({round_to(dtype, sum(used))});
  }

  void backward(const Tensor& grad, const Tensor& total, const Output& out) const {
    const Values grads = grad.read(), weights = weight.read();
    // Off the 950, labels are cut to 32 bits.
    const auto labels = round_to(on(k950) ? ACL_INT64 : ACL_INT32, target.read<int64_t>());
    const double count = reduction == kMean ? total.read()[0] : 1;
    const Axis axis = classes();
    Values slopes(self.size());
    for (int64_t i = 0; i < labels.count(); ++i) {
      if (labels[i] == ignore_index) continue;
      const double scale = weights[checked(labels[i], axis)];
      slopes[axis.index(i, labels[i])] = -scale * grads[reduction == kNone ? i : 0] / count;
    }
    out.write(slopes);
  }
};

}  // namespace

ACLNN_KERNEL(aclnnNLLLoss, In self, In target, In weight, int64_t reduction, int64_t ignoreIndex,
             Out out, Out totalWeightOut) {
  const Problem problem{self, target, weight, reduction, ignoreIndex};
  problem.check_rows(out);
  check_dtypes({out, totalWeightOut}, kInexact);
  check_one_element(totalWeightOut);
  require(!weight.empty() || target.empty(), "there are labels but no classes");
  run([=] { problem.forward(out, totalWeightOut, target.size()); });
}

ACLNN_KERNEL(aclnnNLLLossBackward, In gradOutput, In self, In target, In weight, int64_t reduction,
             int64_t ignoreIndex, In totalWeight, Out out) {
  const Problem problem{self, target, weight, reduction, ignoreIndex};
  missing_on(k310P);
  problem.check_rows(gradOutput);
  check_same_dtype({self, gradOutput, totalWeight});
  check_dtypes({out}, kInexact);
  check_one_element(totalWeight);
  check_shape(out, self.shape);
  if (!self.empty()) run([=] { problem.backward(gradOutput, totalWeight, out); });
}

ACLNN_KERNEL(aclnnNLLLoss2d, In self, In target, In weight, int64_t reduction, int64_t ignoreIndex,
             Out out, Out totalWeightOut) {
  const Problem problem{self, target, weight, reduction, ignoreIndex};
  problem.check_images(out);
  check_dtypes({out, totalWeightOut}, kInexact);
  check_one_element(totalWeightOut);
  require(weight.rank() > 0 && weight.shape[0] == self.shape[1],
          "weight must have one row for each class");
  const int64_t count = self.empty() || weight.empty() ? 0 : target.size();
  run([=] { problem.forward(out, totalWeightOut, count); });
}

ACLNN_KERNEL(aclnnNLLLoss2dBackward, In gradOutput, In self, In target, In weight,
             int64_t reduction, int64_t ignoreIndex, NonConst<In> totalWeight, Out out) {
  const Problem problem{self, target, weight, reduction, ignoreIndex};
  missing_on(k310P);
  problem.check_images(gradOutput);
  check_same_dtype({self, gradOutput, totalWeight, out});
  require(weight.size() == self.shape[1], "weight must have one element for each class");
  if (reduction != kNone) check_rank(gradOutput, 0, 1);
  check_one_element(totalWeight);
  check_shape(out, self.shape);
  if (!self.empty()) run([=] { problem.backward(gradOutput, totalWeight, out); });
}
