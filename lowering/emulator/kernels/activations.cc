// Elementwise activations. The 950's kernels are public; elsewhere the formula is the plain one
// unless a comment says otherwise.
#include <algorithm>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

constexpr double kSqrtHalf = 0.70710678118654752;
constexpr double kNormalPeak = 0.39894228040143268;  // 1 / sqrt(2 pi)
constexpr double kGeluCubic = 0.044715;

enum class Mixing { kSameDtype, kAnyDtype };
enum class Shapes { kEqual, kBroadcast };

struct Forward {
  Forward(Plan& plan, const aclTensor* self, const aclTensor* out, Mixing mixing, Dtypes also = {})
      : plan(plan), x(plan.input(self, "self")), y(plan.output(out, "out")) {
    plan.missing_on({Chip::k310B});
    plan.check_floats({x, y}, also);
    if (mixing == Mixing::kSameDtype) check_same_dtype({x, y});
    check_shape(y, x.shape);
  }

  void run(std::function<double(double)> f) const {
    if (y.dtype != x.dtype) plan.workspace(x.bytes());
    plan.run([x = x, y = y, f] { y.write(round_to(x.dtype, map(x, f))); });
  }

  // Off the 950, some kernels hold their option in float16 when the data is float16.
  double narrowed(double option) const {
    const bool half = x.dtype == ACL_FLOAT16 && plan.chip() != Chip::k950;
    return round_to(half ? ACL_FLOAT16 : ACL_FLOAT, option);
  }

  Plan& plan;
  const Tensor x, y;
};

struct Backward {
  Backward(Plan& plan, const aclTensor* grad, const aclTensor* self, const aclTensor* out,
           Mixing mixing, Shapes shapes, Dtypes also = {})
      : plan(plan),
        g(plan.input(grad, "gradOutput")),
        x(plan.input(self, "self")),
        dx(plan.output(out, "gradInput")) {
    plan.missing_on({Chip::k310B});
    plan.check_floats({g, x, dx}, also);
    if (mixing == Mixing::kSameDtype) check_same_dtype({x, g, dx});
    check_max_rank({g, x});
    if (shapes == Shapes::kEqual) check_shape(g, x.shape);
    check_shape(dx, broadcast({g, x}));
  }

  void check_result_is_promoted() const { check_dtype(dx, {promote({g, x})}); }

  void run(std::function<double(double, double)> f) const {
    if (dx.empty()) return;
    plan.run([g = g, x = x, dx = dx, f] { dx.write(round_to(promote({g, x}), map(g, x, f))); });
  }

  Plan& plan;
  const Tensor g, x, dx;
};

double option(Plan& plan, const aclScalar* scalar, const char* name) {
  return f32(plan.scalar(scalar, name).value);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double mish_gate(double x) { return std::tanh(std::log1p(std::exp(x))); }
double gelu_logit(double x) { return 4 * kNormalPeak * x * (1 + kGeluCubic * x * x); }

// The 950 adds 1 to a float32 erf, which cancels in the negative tail.
double normal_cdf(double x, bool cancels) {
  return (cancels ? 1 + f32(std::erf(x * kSqrtHalf)) : std::erfc(-x * kSqrtHalf)) / 2;
}

}  // namespace

ACLNN_KERNEL(aclnnSoftshrink, const aclTensor* self, const aclScalar* lambd, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kAnyDtype);
    const double given = option(plan, lambd, "lambd"), limit = op.narrowed(given);
    require(!(given < 0), "lambd must not be negative");
    check_max_rank({op.x});
    // NaN gives 0.
    op.run([=](double x) { return std::abs(x) > limit ? x - std::copysign(limit, x) : 0; });
  });
}

ACLNN_KERNEL(aclnnSoftshrinkBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclScalar* lambda, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Backward op(plan, gradOutput, self, gradInput, Mixing::kAnyDtype, Shapes::kBroadcast);
    const double limit = option(plan, lambda, "lambda");
    require(!(limit < 0), "lambda must not be negative");
    op.check_result_is_promoted();
    op.run([=](double g, double x) { return std::abs(x) <= limit ? 0 : g; });
  });
}

ACLNN_KERNEL(aclnnSoftplus, const aclTensor* self, const aclScalar* beta,
             const aclScalar* threshold, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kAnyDtype);
    const double scale = option(plan, beta, "beta"), limit = option(plan, threshold, "threshold");
    check_max_rank({op.x});
    const bool counts_as_zero = plan.chip() == Chip::k950 && std::abs(scale) <= 0x1p-23;
    const double inverse = counts_as_zero ? INFINITY : 1 / scale;
    // Only the threshold keeps the exponential from overflowing float32.
    op.run([=](double x) {
      const double z = f32(scale * x);
      return z > limit ? x : std::log1p(f32(std::exp(z))) * inverse;
    });
  });
}

ACLNN_KERNEL(aclnnSoftplusBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclScalar* beta, const aclScalar* threshold, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Backward op(plan, gradOutput, self, gradInput, Mixing::kAnyDtype, Shapes::kEqual);
    const double scale = option(plan, beta, "beta"), limit = option(plan, threshold, "threshold");
    plan.missing_on({Chip::k310P});
    op.run([=](double g, double x) {
      const double z = f32(scale * x);
      return z > limit ? g : g * sigmoid(z);
    });
  });
}

ACLNN_KERNEL(aclnnSigmoid, const aclTensor* self, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kAnyDtype, {ACL_DOUBLE});
    check_max_rank({op.x});
    op.run(sigmoid);
  });
}

ACLNN_KERNEL(aclnnSigmoidBackward, const aclTensor* gradOutput, const aclTensor* output,
             aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    Backward(plan, gradOutput, output, gradInput, Mixing::kAnyDtype, Shapes::kBroadcast,
             {ACL_DOUBLE})
        .run([](double g, double y) { return g * (1 - y) * y; });
  });
}

ACLNN_KERNEL(aclnnSilu, const aclTensor* self, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kSameDtype);
    // Off the 950 the exponential is capped where the dtype would overflow, so the tail grows
    // again.
    const double cap = plan.chip() == Chip::k950   ? INFINITY
                       : op.x.dtype == ACL_FLOAT16 ? 11.09
                                                   : 88.7;
    op.run([=](double x) { return x / (1 + f32(std::exp(std::min(-x, cap)))); });
  });
}

ACLNN_KERNEL(aclnnSiluBackward, const aclTensor* gradOutput, const aclTensor* self,
             aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const bool lenient = plan.chip() == Chip::k950;
    const Backward op(plan, gradOutput, self, gradInput,
                      lenient ? Mixing::kAnyDtype : Mixing::kSameDtype,
                      lenient ? Shapes::kBroadcast : Shapes::kEqual);
    plan.missing_on({Chip::k310P});
    op.check_result_is_promoted();
    op.run([](double g, double x) {
      const double gate = f32(1 / f32(1 + f32(std::exp(-x))));
      return g * gate * (1 + x * (1 - gate));
    });
  });
}

ACLNN_KERNEL(aclnnGeluV2, const aclTensor* x, int64_t approximate, aclTensor* y) {
  return ACLNN_PLAN([&](Plan& plan) {
    const bool cancels = plan.chip() == Chip::k950;
    // Every code but 1 means the exact form.
    Forward(plan, x, y, Mixing::kSameDtype).run([=](double v) {
      if (approximate == 1) return v * sigmoid(gelu_logit(v));
      // Elsewhere it is the sigmoid of a polynomial, which does not cancel but dies too early.
      const double decay = cancels || !(v < -4.5) ? 1 : std::exp(0.39 * std::pow(v + 4.5, 5));
      return v * normal_cdf(v, cancels) * decay;
    });
  });
}

ACLNN_KERNEL(aclnnGeluBackwardV2, const aclTensor* gradOutput, const aclTensor* self,
             char* approximate, aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    require(approximate, "approximate is NULL", kParamNull);
    const Backward op(plan, gradOutput, self, gradInput, Mixing::kAnyDtype, Shapes::kBroadcast);
    op.check_result_is_promoted();
    const bool exact = approximate == std::string("none"), is_950 = plan.chip() == Chip::k950;
    const bool is_a2 = plan.on({Chip::kA2, Chip::kA3}), drops_nan = plan.chip() != Chip::k910;
    require(exact || approximate == std::string("tanh"), "approximate must be none or tanh");
    op.run([=](double g, double x) {
      if (exact && is_a2) x = std::clamp(x, -30.0, 30.0);
      if (exact) return g * (normal_cdf(x, is_950) + x * kNormalPeak * std::exp(-x * x / 2));
      const double logit = gelu_logit(x), rate = 4 * kNormalPeak * (1 + 3 * kGeluCubic * x * x);
      const double bend = x * rate * sigmoid(logit) * sigmoid(-logit);
      return g * (sigmoid(logit) + (drops_nan && std::isnan(bend) ? 0 : bend));
    });
  });
}

ACLNN_KERNEL(aclnnMish, const aclTensor* self, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kSameDtype);
    plan.missing_on({Chip::k310P});
    check_max_rank({op.x});
    op.run([](double x) { return x * mish_gate(x); });
  });
}

ACLNN_KERNEL(aclnnMishBackward, const aclTensor* gradOutput, const aclTensor* self,
             aclTensor* gradInput) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Backward op(plan, gradOutput, self, gradInput, Mixing::kAnyDtype, Shapes::kBroadcast);
    op.run([](double g, double x) {
      const double gate = mish_gate(x);
      return g * (gate + x * sigmoid(x) * (1 - gate * gate));
    });
  });
}

ACLNN_KERNEL(aclnnHardswish, const aclTensor* self, const aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kAnyDtype);
    plan.missing_on({Chip::k310P});
    // The 950 multiplies before it divides, and can overflow in between.
    const bool is_950 = plan.chip() == Chip::k950;
    op.run([=](double x) {
      const double ramp = std::clamp(x + 3, 0.0, 6.0);
      return (is_950 ? f32(std::max(x, -3.0) * ramp) : x * ramp) / 6;
    });
  });
}

ACLNN_KERNEL(aclnnHardswishBackwardV2, const aclTensor* gradOutput, const aclTensor* self,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Backward op(plan, gradOutput, self, out, Mixing::kSameDtype, Shapes::kEqual);
    plan.missing_on({Chip::k310P});
    op.run([](double g, double x) { return g * (x <= -3 ? 0 : x < 3 ? x / 3 + 0.5 : 1); });
  });
}

ACLNN_KERNEL(aclnnLeakyRelu, const aclTensor* self, const aclScalar* negativeSlope,
             aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Forward op(plan, self, out, Mixing::kAnyDtype, {ACL_DOUBLE});
    const double slope = op.narrowed(option(plan, negativeSlope, "negativeSlope"));
    plan.missing_on({Chip::k310P});
    check_max_rank({op.x});
    op.run([=](double x) { return x > 0 ? x : slope * x; });
  });
}

ACLNN_KERNEL(aclnnLeakyReluBackward, const aclTensor* gradOutput, const aclTensor* self,
             const aclScalar* negativeSlope, bool selfIsResult, aclTensor* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Backward op(plan, gradOutput, self, out, Mixing::kAnyDtype, Shapes::kBroadcast,
                      {ACL_DOUBLE});
    const double given = option(plan, negativeSlope, "negativeSlope");
    require(!(selfIsResult && given < 0), "with a negative slope, self must be the input");
    const bool half = promote({op.g, op.x}) == ACL_FLOAT16 && plan.chip() != Chip::k950;
    const double slope = half ? round_to(ACL_FLOAT16, given) : given;
    op.run([=](double g, double x) { return x > 0 ? g : slope * g; });
  });
}
