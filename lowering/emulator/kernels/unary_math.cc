// Functions of one tensor. Their code for the A2 is not public, so each is rounded just once.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

constexpr Dtypes kAnyInteger = {kIntegers, ACL_BOOL}, kWidestInteger = {ACL_INT64, ACL_BOOL};

}  // namespace

// These compute integers in float32. `more` are the dtypes that they take beside floats().
#define FUNCTION(name, more, formula)                                                 \
  ACLNN_KERNEL(name, In self, Out out) {                                              \
    check_dtypes({self}, floats() | more);                                            \
    check_can_cast(ACL_FLOAT, out);                                                   \
    check_max_rank({self});                                                           \
    const aclDataType dtype = kInexact.contains(self.dtype) ? self.dtype : ACL_FLOAT; \
    elementwise_in(dtype, out, [](double x) { return formula; }, self);               \
  }

FUNCTION(aclnnExp, kInexact | kWidestInteger, std::exp(x))
FUNCTION(aclnnExpm1, kWidestInteger, std::expm1(x))
FUNCTION(aclnnLog, kInexact | kAnyInteger, std::log(x))
FUNCTION(aclnnLog1p, kAnyInteger | ACL_DOUBLE, std::log1p(x))
FUNCTION(aclnnSqrt, kInexact | kAnyInteger, std::sqrt(x))
FUNCTION(aclnnRsqrt, kInexact | kAnyInteger, 1 / std::sqrt(x))
FUNCTION(aclnnSin, kInexact | kAnyInteger, std::sin(x))
FUNCTION(aclnnCos, kInexact | kAnyInteger, std::cos(x))
FUNCTION(aclnnAsin, kAnyInteger | ACL_DOUBLE, std::asin(x))
FUNCTION(aclnnAcos, kAnyInteger | ACL_DOUBLE, std::acos(x))
FUNCTION(aclnnSinh, kInexact | kAnyInteger, std::sinh(x))
FUNCTION(aclnnCosh, kInexact | kAnyInteger, std::cosh(x))
FUNCTION(aclnnTanh, kAnyInteger, std::tanh(x))
FUNCTION(aclnnAsinh, kInexact | kAnyInteger, std::asinh(x))
FUNCTION(aclnnAcosh, kInexact | kAnyInteger, std::acosh(x))
FUNCTION(aclnnAtanh, kInexact | kAnyInteger, std::atanh(x))
FUNCTION(aclnnErf, kWidestInteger | ACL_DOUBLE, std::erf(x))

// These keep the dtype. `of_integer` is what they make of one.
#define SAME_DTYPE(name, more, of_float, of_integer)                    \
  ACLNN_KERNEL(name, In self, Out out) {                                \
    check_dtypes({self}, real_floats() | more);                         \
    check_same_dtype({self, out});                                      \
    check_max_rank({self});                                             \
    if (kInexact.contains(self.dtype)) {                                \
      return elementwise(out, [](double x) { return of_float; }, self); \
    }                                                                   \
    elementwise(out, [](int64_t x) { return of_integer; }, self);       \
  }

SAME_DTYPE(aclnnAbs, kAnyInteger, std::abs(x), x < 0 ? -x : x)
SAME_DTYPE(aclnnFloor, kSigned | kUnsigned, std::floor(x), x)
SAME_DTYPE(aclnnCeil, Dtypes(), std::ceil(x), x)
SAME_DTYPE(aclnnRound, kIndices, std::nearbyint(x), x)
