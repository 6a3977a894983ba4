// Elementwise activations. The 950's kernels are public; elsewhere the formula is the plain one
// unless a comment says otherwise.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

constexpr double kSqrtHalf = 0.70710678118654752;
constexpr double kNormalPeak = 0.39894228040143268;  // 1 / sqrt(2 pi)
constexpr double kGeluCubic = 0.044715;

// What most of these kernels check: floats that may be mixed, of at most 8 axes, and no 310B.
void check_activation(Tensors tensors, Dtypes also = {}) {
  missing_on(k310B);
  check_dtypes(tensors, floats() | also);
  check_max_rank(tensors);
}

// Off the 950, some kernels hold their option in float16 when the data is float16.
double narrowed(float option, aclDataType data) {
  return data == ACL_FLOAT16 && !on(k950) ? round_to(ACL_FLOAT16, option) : option;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double log_sigmoid(double x) { return (x < 0 ? x : 0) - std::log1p(std::exp(-std::abs(x))); }
double mish_gate(double x) { return std::tanh(std::log1p(std::exp(x))); }
double gelu_logit(double x) { return 4 * kNormalPeak * x * (1 + kGeluCubic * x * x); }

// The 950 adds 1 to a float32 erf, which cancels in the negative tail.
double normal_cdf(double x, bool cancels) {
  return (cancels ? 1 + f32(std::erf(x * kSqrtHalf)) : std::erfc(-x * kSqrtHalf)) / 2;
}

}  // namespace

// A negative lambd becomes 0.
ACLNN_KERNEL(aclnnHardshrink, In self, InScalar lambd, Out out) {
  check_activation({self, out});
  const double limit = narrowed(std::max(lambd.as<float>(), 0.0f), self.dtype);
  elementwise(out, [=](double x) { return std::abs(x) <= limit ? 0 : x; }, self);
}

ACLNN_KERNEL(aclnnHardshrinkBackward, In gradOutput, In self, InScalar lambd, Out gradInput) {
  missing_on(k310P | k310B);
  check_floats({gradOutput, self, gradInput});
  if (gradOutput.empty() || self.empty()) return;
  check_max_rank({gradOutput, self});
  // Here the 950 narrows lambd too. The others multiply by a mask, so infinity gives NaN, not 0.
  const bool half = promote({gradOutput, self}) == ACL_FLOAT16, selects = on(k950);
  const double limit = round_to(half ? ACL_FLOAT16 : ACL_FLOAT, std::max(lambd.as<float>(), 0.0f));
  const auto slope = [=](double g, double x) {
    return std::abs(x) <= limit ? (selects ? 0 : g * 0) : g;
  };
  elementwise(gradInput, slope, gradOutput, self);
}

// NaN gives 0.
ACLNN_KERNEL(aclnnSoftshrink, In self, InScalar lambd, Out out) {
  check_activation({self, out});
  require(!(lambd.as<float>() < 0), "lambd must not be negative");
  const double limit = narrowed(lambd.as<float>(), self.dtype);
  const auto shrink = [=](double x) {
    return std::abs(x) > limit ? x - std::copysign(limit, x) : 0;
  };
  elementwise(out, shrink, self);
}

ACLNN_KERNEL(aclnnSoftshrinkBackward, In gradOutput, In self, InScalar lambda, Out gradInput) {
  check_activation({gradOutput, self, gradInput});
  check_dtypes({gradInput}, promote({gradOutput, self}));
  const double limit = lambda.as<float>();
  require(!(limit < 0), "lambda must not be negative");
  const auto slope = [=](double g, double x) { return std::abs(x) <= limit ? 0 : g; };
  elementwise(gradInput, slope, gradOutput, self);
}

ACLNN_KERNEL(aclnnSoftplus, In self, InScalar beta, InScalar threshold, Out out) {
  check_activation({self, out});
  const double scale = beta.as<float>(), limit = threshold.as<float>();
  const double inverse = on(k950) && std::abs(scale) <= 0x1p-23 ? INFINITY : 1 / scale;
  // Only the threshold keeps the exponential from overflowing float32.
  const auto softplus = [=](double x) {
    const double z = f32(scale * x);
    return z > limit ? x : std::log1p(f32(std::exp(z))) * inverse;
  };
  elementwise(out, softplus, self);
}

ACLNN_KERNEL(aclnnSoftplusBackward, In gradOutput, In self, InScalar beta, InScalar threshold,
             Out gradInput) {
  missing_on(k310P);
  check_activation({gradOutput, self, gradInput});
  check_shape(gradOutput, self.shape);
  const double scale = beta.as<float>(), limit = threshold.as<float>();
  const auto slope = [=](double g, double x) {
    return f32(scale * x) > limit ? g : g * sigmoid(f32(scale * x));
  };
  elementwise(gradInput, slope, gradOutput, self);
}

ACLNN_KERNEL(aclnnSigmoid, In self, Out out) {
  check_activation({self}, {kComplex, ACL_DOUBLE, kIntegers, ACL_BOOL});
  check_activation({out}, kComplex | ACL_DOUBLE);
  elementwise_in(kInexact.contains(self.dtype) ? self.dtype : out.dtype, out, sigmoid, self);
}

ACLNN_KERNEL(aclnnSigmoidBackward, In gradOutput, In output, Out gradInput) {
  check_activation({gradOutput, output, gradInput}, ACL_DOUBLE);
  elementwise(gradInput, [](double g, double y) { return g * (1 - y) * y; }, gradOutput, output);
}

ACLNN_KERNEL(aclnnLogSigmoid, In self, Out out) {
  missing_on(k310P | k310B);
  check_same_floats({self, out});
  elementwise(out, log_sigmoid, self);
}

ACLNN_KERNEL(aclnnLogSigmoidForward, In self, Out out,
             [[maybe_unused]] Optional<Untouched<Out>> buffer) {
  missing_on(k310B);
  check_same_floats({self, out});
  elementwise(out, log_sigmoid, self);
}

ACLNN_KERNEL(aclnnLogSigmoidBackward, In gradOutput, In self, [[maybe_unused]] Untouched<In> buffer,
             Out gradInput) {
  missing_on(k310B);
  check_same_floats({self, gradOutput, gradInput});
  check_shape(gradOutput, self.shape);
  elementwise(gradInput, [](double g, double x) { return g * f32(sigmoid(-x)); }, gradOutput, self);
}

ACLNN_KERNEL(aclnnSilu, In self, Out out) {
  missing_on(k310B);
  check_same_floats({self, out});
  // Off the 950 the exponential is capped where the dtype would overflow, so the tail grows again.
  const double cap = on(k950) ? INFINITY : self.dtype == ACL_FLOAT16 ? 11.09 : 88.7;
  elementwise(out, [=](double x) { return x / (1 + f32(std::exp(std::min(-x, cap)))); }, self);
}

ACLNN_KERNEL(aclnnSiluBackward, In gradOutput, In self, Out gradInput) {
  missing_on(k310P);
  check_activation({gradOutput, self, gradInput});
  check_dtypes({gradInput}, promote({gradOutput, self}));
  if (!on(k950)) check_same_dtype({self, gradOutput});
  if (!on(k950)) check_shape(gradOutput, self.shape);
  const auto slope = [](double g, double x) {
    const double gate = f32(1 / f32(1 + f32(std::exp(-x))));
    return g * gate * (1 + x * (1 - gate));
  };
  elementwise(gradInput, slope, gradOutput, self);
}

// Every code but 1 means the exact form.
ACLNN_KERNEL(aclnnGeluV2, In x, int64_t approximate, Out y) {
  missing_on(k310B);
  check_same_floats({x, y});
  const auto gelu = [=, is_950 = on(k950)](double v) {
    if (approximate == 1) return v * sigmoid(gelu_logit(v));
    // Off the 950 it is the sigmoid of a polynomial, which does not cancel but dies too early.
    const double decay = is_950 || !(v < -4.5) ? 1 : std::exp(0.39 * std::pow(v + 4.5, 5));
    return v * normal_cdf(v, is_950) * decay;
  };
  elementwise(y, gelu, x);
}

ACLNN_KERNEL(aclnnGeluBackwardV2, In gradOutput, In self, char* approximate, Out gradInput) {
  require(approximate, "approximate is NULL", kParamNull);
  check_activation({gradOutput, self, gradInput});
  check_dtypes({gradInput}, promote({gradOutput, self}));
  const bool exact = approximate == std::string("none");
  require(exact || approximate == std::string("tanh"), "approximate must be none or tanh");
  const bool is_950 = on(k950), clamps = on(kA2 | kA3), drops_nan = !on(k910);
  const auto slope = [=](double g, double x) {
    if (exact && clamps) x = std::clamp(x, -30.0, 30.0);
    if (exact) return g * (normal_cdf(x, is_950) + x * kNormalPeak * std::exp(-x * x / 2));
    const double logit = gelu_logit(x), rate = 4 * kNormalPeak * (1 + 3 * kGeluCubic * x * x);
    const double bend = x * rate * sigmoid(logit) * sigmoid(-logit);
    return g * (sigmoid(logit) + (drops_nan && std::isnan(bend) ? 0 : bend));
  };
  elementwise(gradInput, slope, gradOutput, self);
}

ACLNN_KERNEL(aclnnMish, In self, Out out) {
  missing_on(k310P);
  check_activation({self, out});
  check_same_dtype({self, out});
  elementwise(out, [](double x) { return x * mish_gate(x); }, self);
}

ACLNN_KERNEL(aclnnMishBackward, In gradOutput, In self, Out gradInput) {
  check_activation({gradOutput, self, gradInput});
  const auto slope = [](double g, double x) {
    const double gate = mish_gate(x);
    return g * (gate + x * sigmoid(x) * (1 - gate * gate));
  };
  elementwise(gradInput, slope, gradOutput, self);
}

ACLNN_KERNEL(aclnnHardswish, In self, Const<Out> out) {
  missing_on(k310P | k310B);
  check_floats({self, out});
  // The 950 multiplies before it divides, and can overflow in between.
  const auto hardswish = [is_950 = on(k950)](double x) {
    const double ramp = std::clamp(x + 3, 0.0, 6.0);
    return (is_950 ? f32(std::max(x, -3.0) * ramp) : x * ramp) / 6;
  };
  elementwise(out, hardswish, self);
}

ACLNN_KERNEL(aclnnHardswishBackwardV2, In gradOutput, In self, Out out) {
  missing_on(k310P);
  check_activation({gradOutput, self, out});
  check_same_dtype({self, gradOutput, out});
  check_shape(gradOutput, self.shape);
  const auto slope = [](double g, double x) { return g * (x <= -3 ? 0 : x < 3 ? x / 3 + 0.5 : 1); };
  elementwise(out, slope, gradOutput, self);
}

ACLNN_KERNEL(aclnnLeakyRelu, In self, InScalar negativeSlope, Out out) {
  missing_on(k310P);
  check_activation({self, out}, ACL_DOUBLE);
  const double slope = narrowed(negativeSlope.as<float>(), self.dtype);
  elementwise(out, [=](double x) { return x > 0 ? x : slope * x; }, self);
}

ACLNN_KERNEL(aclnnLeakyReluBackward, In gradOutput, In self, InScalar negativeSlope,
             bool selfIsResult, Out out) {
  check_activation({gradOutput, self, out}, ACL_DOUBLE);
  const float given = negativeSlope.as<float>();
  require(!(selfIsResult && given < 0), "with a negative slope, self must be the input");
  const double slope = narrowed(given, promote({gradOutput, self}));
  elementwise(out, [=](double g, double x) { return x > 0 ? g : slope * g; }, gradOutput, self);
}

// What the AI Core lacks goes to the AI CPU, so every chip takes all four dtypes.
ACLNN_KERNEL(aclnnElu, In self, InScalar alpha, InScalar scale, InScalar inputScale, Out out) {
  missing_on(k310B);
  check_dtypes({self}, {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_DOUBLE});
  check_can_cast(self.dtype, out);
  check_max_rank({self});
  const double depth = alpha.as<float>(), gain = scale.as<float>(), rate = inputScale.as<float>();
  const bool is_recent = cann_release() >= Release::k9_1;
  // From 9.1, an option that is not finite puts all of x <= 0 at the floor, even 0 itself.
  if (is_recent && !(std::isfinite(depth) && std::isfinite(rate))) {
    return elementwise(out, [=](double x) { return gain * (x <= 0 ? -depth : x); }, self);
  }
  // Subtracting 1 from a float32 exponential cancels. From 9.1 the 950 has a series near 0.
  const double series_reach = is_recent && on(k950) ? 0.1 : 0;
  const auto elu = [=, is_double = self.dtype == ACL_DOUBLE](double x) {
    const double z = rate * x, power = is_double ? std::exp(z) : f32(std::exp(z));
    const bool has_series = !is_double && std::abs(z) < series_reach;
    return gain * (x > 0 ? x : depth * (has_series ? std::expm1(z) : power - 1));
  };
  elementwise(out, elu, self);
}

ACLNN_KERNEL(aclnnEluBackward, In gradOutput, InScalar alpha, InScalar scale, InScalar inputScale,
             bool isResult, In selfOrResult, Out gradInput) {
  check_activation({gradOutput, selfOrResult});
  check_same_dtype({gradOutput, selfOrResult});
  check_can_cast(gradOutput.dtype, gradInput);
  check_shape(selfOrResult, gradOutput.shape);
  require(!(isResult && alpha.as<float>() < 0), "with a negative alpha, self must be the input");
  const double gain = scale.as<float>(), rate = inputScale.as<float>();
  const double depth = f32(alpha.as<float>() * gain);
  // NaN counts as positive. The cotangent meets alpha before the exponential, and can overflow.
  const auto slope = [=](double g, double x) {
    if (!(x <= 0)) return g * gain;
    return isResult ? g * rate * (x + depth) : f32(g * rate * depth) * f32(std::exp(rate * x));
  };
  elementwise(gradInput, slope, gradOutput, selfOrResult);
}

// NaN stays NaN, as the vendor's system tests expect. No source shows that, or the sign of zero.
ACLNN_KERNEL(aclnnRelu, In self, Const<Out> out) {
  missing_on(k310P);
  check_activation({self, out}, {ACL_INT8, ACL_UINT8, kIndices});
  check_same_dtype({self, out});
  elementwise(out, [](auto x) { return x <= 0 ? 0 : x; }, self);
}

// The A2's formulas are those of CANN's older Python kernels.
ACLNN_KERNEL(aclnnThresholdBackward, In gradOutput, In self, InScalar threshold, Out out) {
  const bool is_relu = std::abs(threshold.as<float>()) <= 0x1p-23;
  const Dtypes integers = {ACL_INT8, ACL_UINT8, on(k950) && is_relu ? kIndices : ACL_INT32};
  check_activation({gradOutput, self, out}, integers);
  check_same_dtype({self, gradOutput, out});
  if (is_relu && integers.contains(self.dtype)) {
    return elementwise(out, [](int64_t g, int64_t x) { return x > 0 ? g : 0; }, gradOutput, self);
  }
  // A product with a mask turns an infinite cotangent into NaN where it should be dropped.
  if (is_relu && on(k950)) {
    return elementwise(out, [](double g, double x) { return g * !(x <= 0); }, gradOutput, self);
  }
  // This mask comes from a minimum and a maximum, so it is NaN for NaN.
  if (is_relu && self.dtype == ACL_BF16) {
    const auto masked = [](double g, double x) { return g * std::clamp(x * 0x1p126, 0.0, 1.0); };
    return elementwise(out, masked, gradOutput, self);
  }
  // NaN lets the cotangent through. Integers pass through float32.
  const double limit = is_relu ? 0 : narrowed(threshold.as<float>(), self.dtype);
  elementwise(out, [=](float g, float x) { return x <= limit ? 0 : g; }, gradOutput, self);
}
