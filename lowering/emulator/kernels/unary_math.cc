// Functions of one tensor. Their code for the A2 is not public, so each is rounded just once.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

constexpr Dtypes kAnyInteger = {kIntegers, ACL_BOOL}, kWidestInteger = {ACL_INT64, ACL_BOOL};

// `more` are the dtypes that the kernel takes beside floats(). It casts an integer to `widened`.
template <class F>
void function(const Tensor& self, const Output& out, Dtypes more, F f,
              aclDataType widened = ACL_FLOAT) {
  check_dtypes({self}, floats() | more);
  check_can_cast(ACL_FLOAT, out);
  check_max_rank({self});
  elementwise_in(kInexact.contains(self.dtype) ? self.dtype : widened, out, f, self);
}

// These keep the dtype. `of_integer` is what they make of one.
template <class F, class G>
void same_dtype(const Tensor& self, const Output& out, Dtypes more, F of_float, G of_integer) {
  check_dtypes({self}, real_floats() | more);
  check_same_dtype({self, out});
  check_max_rank({self});
  if (kInexact.contains(self.dtype)) return elementwise(out, of_float, self);
  elementwise(out, of_integer, self);
}

int64_t unchanged(int64_t x) { return x; }

}  // namespace

ACLNN_KERNEL(aclnnExp, In self, Out out) {
  check_result(self.dtype, out);
  function(self, out, kInexact | kWidestInteger, [](double x) { return std::exp(x); });
}

ACLNN_KERNEL(aclnnExpm1, In self, Out out) {
  function(self, out, kWidestInteger, [](double x) { return std::expm1(x); });
}

ACLNN_KERNEL(aclnnLog, In self, Out out) {
  check_result(self.dtype, out);
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::log(x); });
}

ACLNN_KERNEL(aclnnLog1p, In self, Out out) {
  check_dtypes({out}, real_floats());
  function(self, out, kAnyInteger | ACL_DOUBLE, [](double x) { return std::log1p(x); }, out.dtype);
}

ACLNN_KERNEL(aclnnSqrt, In self, Out out) {
  check_result(self.dtype, out);
  function(
      self, out, kInexact | kAnyInteger, [](double x) { return std::sqrt(x); },
      self.dtype == ACL_INT64 ? ACL_DOUBLE : ACL_FLOAT);
}

ACLNN_KERNEL(aclnnRsqrt, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return 1 / std::sqrt(x); }, out.dtype);
}

ACLNN_KERNEL(aclnnAsin, In self, Out out) {
  check_dtypes({out}, real_floats());
  function(self, out, kAnyInteger | ACL_DOUBLE, [](double x) { return std::asin(x); });
}

ACLNN_KERNEL(aclnnAcos, In self, Out out) {
  check_dtypes({out}, real_floats());
  function(self, out, kAnyInteger | ACL_DOUBLE, [](double x) { return std::acos(x); });
}

ACLNN_KERNEL(aclnnSinh, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::sinh(x); }, out.dtype);
}

ACLNN_KERNEL(aclnnCosh, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::cosh(x); });
}

ACLNN_KERNEL(aclnnTanh, In self, Out out) {
  check_floats({out});
  check_same_format(self, out);
  function(self, out, kAnyInteger, [](double x) { return std::tanh(x); });
}

ACLNN_KERNEL(aclnnAsinh, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::asinh(x); });
}

ACLNN_KERNEL(aclnnAcosh, In self, Out out) {
  check_result(self.dtype, out);
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::acosh(x); });
}

ACLNN_KERNEL(aclnnAtanh, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::atanh(x); });
}

ACLNN_KERNEL(aclnnErf, In self, Out out) {
  function(self, out, kWidestInteger | ACL_DOUBLE, [](double x) { return std::erf(x); });
}

// Its page and that of aclnnCos promise nothing past 1e7. That they hold there is a probed
// assumption.
ACLNN_KERNEL(aclnnSin, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::sin(x); });
}

ACLNN_KERNEL(aclnnCos, In self, Out out) {
  function(self, out, kInexact | kAnyInteger, [](double x) { return std::cos(x); });
}

ACLNN_KERNEL(aclnnAbs, In self, Out out) {
  check_same_format(self, out);
  same_dtype(
      self, out, kAnyInteger, [](double x) { return std::abs(x); },
      [](int64_t x) { return x < 0 ? -x : x; });
}

ACLNN_KERNEL(aclnnFloor, In self, Out out) {
  same_dtype(self, out, kSigned | kUnsigned, [](double x) { return std::floor(x); }, unchanged);
}

ACLNN_KERNEL(aclnnCeil, In self, Out out) {
  same_dtype(self, out, {}, [](double x) { return std::ceil(x); }, unchanged);
}

// The vendor's page gives 0, not -0, from -0.5 to -0.
ACLNN_KERNEL(aclnnRound, In self, Out out) {
  same_dtype(self, out, kIndices, [](double x) { return std::nearbyint(x) + 0.0; }, unchanged);
}
