#include "emulator/kernel.h"
#include "emulator/kernels/labels.h"

using namespace emulator;

namespace {

// Longer rows do not fit in the 950's buffer, and go to a second variant of the forward kernel.
constexpr int64_t kLongestBufferedRow = 2048;

// What the two directions share: scores [N, C], labels [N] and perhaps weights [C].
struct Problem {
  Problem(Plan& plan, Tensor scores, const aclTensor* target, const aclTensor* weight,
          const char* reduction_name, double smoothing)
      : x(std::move(scores)),
        t(plan.input(target, "target")),
        w(plan.optional_input(weight, "weightOptional")),
        is_950(plan.chip() == Chip::k950),
        smoothing(f32(smoothing)) {
    plan.generated();
    plan.missing_on({Chip::k910, Chip::k310P, Chip::k310B});
    plan.check_floats({x});
    is_950 ? check_dtype(t, {ACL_INT64, ACL_INT32}) : check_dtype(t, {ACL_INT64});
    if (w) check_dtype(w, {ACL_FLOAT});
    require(x.rank() == 2, "the scores must have rank 2", kTilingError);
    rows = x.shape[0];
    classes = x.shape[1];
    require(t.shape == Shape{rows}, "target must have one label for each row", kTilingError);
    require(!w || w.shape == Shape{classes}, "weightOptional must have one element for each class",
            kTilingError);
    const std::string name = reduction_name ? reduction_name : "mean";
    reduction = name == "none" ? kNone : name == "sum" ? kSum : kMean;
    require(reduction != kMean || name == "mean", "reductionOptional must be none, mean or sum",
            kTilingError);
    require(smoothing >= 0 && smoothing <= 1, "labelSmoothing must be in [0, 1]", kTilingError);
    plan.workspace(1);
  }

  Values weights() const { return w ? w.read() : Values(classes, 1.0); }

  Tensor x, t, w;
  bool is_950;
  double smoothing;
  int64_t rows, classes, reduction;
};

Values log_probabilities(const Problem& p) {
  Values values = p.x.read();
  for (int64_t row = 0; row < p.rows; ++row) {
    double* const x = values.data() + row * p.classes;
    double peak = -INFINITY, total = 0;
    for (int64_t c = 0; c < p.classes; ++c) peak = std::fmax(peak, x[c]);
    for (int64_t c = 0; c < p.classes; ++c) total += std::exp(x[c] - peak);
    // Off the 950 the peak is added back first, so large scores swallow the logarithm.
    const double log_total = std::log(total);
    for (int64_t c = 0; c < p.classes; ++c) {
      x[c] = p.is_950 ? x[c] - peak - log_total : x[c] - f32(peak + log_total);
    }
  }
  return values;
}

}  // namespace

ACLNN_KERNEL(aclnnCrossEntropyLoss, const aclTensor* input, const aclTensor* target,
             const aclTensor* weightOptional, char* reductionOptional, int64_t ignoreIndex,
             double labelSmoothing, [[maybe_unused]] double lseSquareScaleForZloss,
             [[maybe_unused]] bool returnZloss, const aclTensor* lossOut,
             const aclTensor* logProbOut, const aclTensor* zlossOut,
             const aclTensor* lseForZlossOut) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Problem p(plan, plan.input(input, "input"), target, weightOptional, reductionOptional,
                    labelSmoothing);
    const Tensor y = plan.output(lossOut, "lossOut"), logs = plan.output(logProbOut, "logProbOut");
    // Required, and never written.
    const Tensor zloss = plan.output(zlossOut, "zlossOut");
    const Tensor lse = plan.output(lseForZlossOut, "lseForZlossOut");
    check_same_dtype({p.x, y, logs, zloss, lse});
    const bool ignores = !p.is_950 || ignoreIndex >= 0 || p.classes <= kLongestBufferedRow;
    plan.run([=] {
      const Values log_p = log_probabilities(p), weights = p.weights();
      const std::vector<int64_t> labels = p.t.read_integers();
      Values losses(p.rows), used(p.rows);
      for (int64_t row = 0; row < p.rows; ++row) {
        if (ignores && labels[row] == ignoreIndex) continue;
        used[row] = weights[checked_label(labels[row], p.classes)];
        losses[row] = (p.smoothing - 1) * used[row] * log_p[row * p.classes + labels[row]];
        for (int64_t c = 0; c < p.classes && p.smoothing > 0; ++c) {
          losses[row] -= p.smoothing / p.classes * weights[c] * log_p[row * p.classes + c];
        }
      }
      logs.write(log_p);
      y.write(p.reduction == kMean ? Values{sum(losses) / sum(used)} : reduce(losses, p.reduction));
    });
  });
}

ACLNN_KERNEL(aclnnCrossEntropyLossGrad, const aclTensor* gradLoss, const aclTensor* logProb,
             const aclTensor* target, const aclTensor* weightOptional,
             [[maybe_unused]] const aclTensor* gradZlossOptional,
             [[maybe_unused]] const aclTensor* lseForZlossOptional, char* reductionOptional,
             int64_t ignoreIndex, double labelSmoothing,
             [[maybe_unused]] double lseSquareScaleForZloss, const aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Problem p(plan, plan.input(logProb, "logProb"), target, weightOptional, reductionOptional,
                    labelSmoothing);
    const Tensor g = plan.input(gradLoss, "gradLoss"), dx = plan.output(out, "out");
    check_same_dtype({p.x, g, dx});
    require(g.rank() <= 1 && g.size() == (p.reduction == kNone ? p.rows : 1),
            "gradLoss must have the shape of the loss", kTilingError);
    // Off the 950, smoothing is accepted and the result is never stored.
    if (p.x.empty() || (p.smoothing != 0 && !p.is_950)) return;
    const bool ignores = !p.is_950 || ignoreIndex >= 0;
    plan.run([=] {
      const Values grads = g.read({p.rows}), weights = p.weights();
      const std::vector<int64_t> labels = p.t.read_integers();
      Values kept(p.rows), used(p.rows);
      for (int64_t row = 0; row < p.rows; ++row) {
        kept[row] = !ignores || labels[row] != ignoreIndex;
        // An ignored label's weight is fetched too, and then multiplied by 0.
        if (kept[row] || p.w)
          used[row] = kept[row] * weights[checked_label(labels[row], p.classes)];
      }
      const double divisor = p.reduction == kMean ? sum(used) : 1, mass = sum(weights);
      Values slopes = p.x.read();
      for (int64_t row = 0; row < p.rows; ++row) {
        const double scale = grads[row] / divisor * kept[row];
        for (int64_t c = 0; c < p.classes; ++c) {
          double& slope = slopes[row * p.classes + c];
          const double share = std::exp(slope);
          slope = scale * (1 - p.smoothing) * used[row] * (share - (c == labels[row]));
          if (p.smoothing == 0) continue;
          slope += scale * p.smoothing / p.classes * (share * mass - weights[c]);
        }
      }
      dx.write(slopes);
    });
  });
}
