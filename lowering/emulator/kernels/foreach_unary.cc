#include "emulator/kernel.h"
#include "emulator/kernels/a2_math.h"
#include "emulator/kernels/lists.h"

using namespace emulator;

namespace {

// A2 and A3 compose these from two instructions, and keep float16 as float16 in between.
void composed_on_a2(Plan& plan, const aclTensorList* x, const aclTensorList* out,
                    double (*whole)(double), double (*first)(double), double (*second)(double)) {
  if (plan.chip() == Chip::k950) return foreach_unary(plan, x, out, whole);
  const TensorList inputs = plan.inputs(x, "x");
  const bool half = !inputs.empty() && inputs[0].dtype == ACL_FLOAT16;
  foreach_map(plan, {inputs}, plan.outputs(out, "out"), [=](const Values& v, size_t) {
    return second(round_to(half ? ACL_FLOAT16 : ACL_FLOAT, first(v[0])));
  });
}

double plus_one(double v) { return v + 1; }
double minus_one(double v) { return v - 1; }
double negate(double v) { return -v; }
double from_zero(double v) { return 0 - v; }              // +0 stays +0
double abs_by_sign(double v) { return v >= 0 ? v : -v; }  // -0 stays -0
double magnitude(double v) { return std::abs(v); }
double sign(double v) { return (v > 0) - (v < 0); }
double reciprocal(double v) { return 1 / v; }
double sigmoid(double v) { return 1 / (1 + std::exp(-v)); }
double log2_by_log(double v) { return f32(std::log(v)) * f32(1 / std::log(2)); }
double exp_of_minus(double v) { return std::exp(-v); }
double one_over_one_plus(double v) { return 1 / (1 + v); }
double to_decades(double v) { return v * f32(1 / std::log(10)); }

}  // namespace

#define FOREACH_UNARY(name, function)                                              \
  ACLNN_KERNEL(name, const aclTensorList* x, const aclTensorList* out) {           \
    return ACLNN_PLAN([&](Plan& plan) { foreach_unary(plan, x, out, function); }); \
  }

#define FOREACH_LIBRARY(name, f)                                      \
  FOREACH_UNARY(                                                      \
      name,                                                           \
      plan.chip() == Chip::k950 ? +[](double v) { return std::f(v); } \
                                : +[](double v) -> double { return a2::f(v); })

FOREACH_LIBRARY(aclnnForeachAcos, acos)
FOREACH_UNARY(aclnnForeachAbs, plan.chip() == Chip::k950 ? abs_by_sign : magnitude)
FOREACH_UNARY(aclnnForeachNeg, plan.chip() == Chip::k950 ? negate : from_zero)
FOREACH_UNARY(aclnnForeachSign, sign)
FOREACH_LIBRARY(aclnnForeachAsin, asin)
FOREACH_LIBRARY(aclnnForeachAtan, atan)
FOREACH_LIBRARY(aclnnForeachCos, cos)
FOREACH_LIBRARY(aclnnForeachCosh, cosh)
FOREACH_LIBRARY(aclnnForeachSin, sin)
FOREACH_LIBRARY(aclnnForeachSinh, sinh)
FOREACH_LIBRARY(aclnnForeachTan, tan)
FOREACH_LIBRARY(aclnnForeachTanh, tanh)
FOREACH_UNARY(aclnnForeachExp, std::exp)
FOREACH_UNARY(aclnnForeachLog, std::log)
FOREACH_UNARY(aclnnForeachLog2,
              plan.chip() == Chip::k950 ? +[](double v) { return std::log2(v); } : log2_by_log)
FOREACH_UNARY(aclnnForeachReciprocal, reciprocal)
FOREACH_UNARY(aclnnForeachErf, std::erf)
FOREACH_UNARY(aclnnForeachErfc, std::erfc)

ACLNN_KERNEL(aclnnForeachSigmoid, const aclTensorList* x, const aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { composed_on_a2(plan, x, out, sigmoid, exp_of_minus, one_over_one_plus); });
}

ACLNN_KERNEL(aclnnForeachLog10, const aclTensorList* x, const aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { composed_on_a2(plan, x, out, std::log10, std::log, to_decades); });
}

ACLNN_KERNEL(aclnnForeachSqrt, const aclTensorList* x, aclTensorList* out) {
  return ACLNN_PLAN([&](Plan& plan) {
    const TensorList inputs = plan.inputs(x, "x");
    check_short_list_on_950(plan, inputs);
    foreach_map(plan, {inputs}, plan.outputs(out, "out"),
                [](const Values& v, size_t) { return std::sqrt(v[0]); });
  });
}

ACLNN_KERNEL(aclnnForeachExpm1, const aclTensorList* x, const aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { composed_on_a2(plan, x, out, std::expm1, std::exp, minus_one); });
}

ACLNN_KERNEL(aclnnForeachLog1p, const aclTensorList* x, const aclTensorList* out) {
  return ACLNN_PLAN(
      [&](Plan& plan) { composed_on_a2(plan, x, out, std::log1p, plus_one, std::log); });
}
