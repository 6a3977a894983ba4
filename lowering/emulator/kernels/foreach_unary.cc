#include "emulator/kernels/a2_math.h"
#include "emulator/kernels/foreach.h"

using namespace emulator;

// Each formula is of `v`. The A2 and A3 compose some from two instructions, and `between` is the
// rounding from one to the next, where float16 stays float16.
#define FOREACH(name, on_950, elsewhere)                                                 \
  ACLNN_KERNEL(name, InList x, Const<OutList> out) {                                     \
    if (on(k950)) return foreach_map(out, [](double v) -> double { return on_950; }, x); \
    const bool half = !x.empty() && x[0].dtype == ACL_FLOAT16;                           \
    [[maybe_unused]] const auto between = [=](double v) {                                \
      return half ? round_to(ACL_FLOAT16, v) : f32(v);                                   \
    };                                                                                   \
    foreach_map(out, [=](double v) -> double { return elsewhere; }, x);                  \
  }
#define FOREACH_ON_ANY_CHIP(name, formula)                           \
  ACLNN_KERNEL(name, InList x, Const<OutList> out) {                 \
    foreach_map(out, [](double v) -> double { return formula; }, x); \
  }

FOREACH(aclnnForeachAbs, v >= 0 ? v : -v, std::abs(v))  // on the 950, -0 stays -0
FOREACH(aclnnForeachNeg, -v, 0 - v)                     // elsewhere, +0 stays +0
FOREACH(aclnnForeachAsin, std::asin(v), a2::asin(v))
FOREACH(aclnnForeachAtan, std::atan(v), a2::atan(v))
FOREACH(aclnnForeachCos, std::cos(v), a2::cos(v))
FOREACH(aclnnForeachCosh, std::cosh(v), a2::cosh(v))
FOREACH(aclnnForeachSin, std::sin(v), a2::sin(v))
FOREACH(aclnnForeachSinh, std::sinh(v), a2::sinh(v))
FOREACH(aclnnForeachTan, std::tan(v), a2::tan(v))
FOREACH(aclnnForeachTanh, std::tanh(v), a2::tanh(v))
FOREACH(aclnnForeachExpm1, std::expm1(v), between(std::exp(v)) - 1)
FOREACH(aclnnForeachLog1p, std::log1p(v), std::log(between(v + 1)))
FOREACH(aclnnForeachLog2, std::log2(v), f32(std::log(v)) * f32(1 / std::log(2)))
FOREACH(aclnnForeachLog10, std::log10(v), between(std::log(v)) * f32(1 / std::log(10)))
FOREACH(aclnnForeachSigmoid, 1 / (1 + std::exp(-v)), 1 / (1 + between(std::exp(-v))))
FOREACH_ON_ANY_CHIP(aclnnForeachAcos, std::acos(v))
FOREACH_ON_ANY_CHIP(aclnnForeachSign, (v > 0) - (v < 0))
FOREACH_ON_ANY_CHIP(aclnnForeachExp, std::exp(v))
FOREACH_ON_ANY_CHIP(aclnnForeachLog, std::log(v))
FOREACH_ON_ANY_CHIP(aclnnForeachReciprocal, 1 / v)
FOREACH_ON_ANY_CHIP(aclnnForeachErf, std::erf(v))
FOREACH_ON_ANY_CHIP(aclnnForeachErfc, std::erfc(v))

ACLNN_KERNEL(aclnnForeachSqrt, InList x, OutList out) {
  check_short_list_on_950(x);
  foreach_map(out, [](double v) { return std::sqrt(v); }, x);
}
