#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// NaN in either gives NaN, as in aclnnMaximum. Which of two zeros wins is not promised.
template <class T>
T at_least(T x, T bound) {
  return bound != bound || bound > x ? bound : x;
}

template <class T>
T at_most(T x, T bound) {
  return bound != bound || bound < x ? bound : x;
}

}  // namespace

ACLNN_KERNEL(aclnnClampTensor, In self, Optional<In> clipValueMin, Optional<In> clipValueMax,
             Out out) {
  missing_on(k310B);
  const Tensor low = clipValueMin, high = clipValueMax;
  require(low || high, "clipValueMin and clipValueMax are both NULL", kParamNull);
  check_dtypes({self, out}, real_numbers());
  check_max_rank({self, low, high, out});
  if (self.empty() || (low && low.empty()) || (high && high.empty())) return;
  const aclDataType dtype = promote({self, low, high});
  check_can_cast(dtype, out);
  require(real_numbers().contains(dtype), "self and the bounds promote to an unsupported dtype");
  // The AI CPU has a short cut for one element, which passes over a bound that is NaN.
  if (dtype == ACL_DOUBLE && out.size() == 1 && cann_release() < Release::k9_1) {
    const auto clamp = [](double x, double a, double b) { return std::min(std::max(x, a), b); };
    const auto floor = [](double x, double a) { return std::max(x, a); };
    const auto ceiling = [](double x, double b) { return std::min(x, b); };
    if (low && high) return elementwise(out, clamp, self, low, high);
    return low ? elementwise(out, floor, self, low) : elementwise(out, ceiling, self, high);
  }
  if (!high) return elementwise(out, [](auto x, auto a) { return at_least(x, a); }, self, low);
  if (!low) return elementwise(out, [](auto x, auto b) { return at_most(x, b); }, self, high);
  // Where the bounds cross, the AI CPU and the 950 give the upper one, as PyTorch does. The other
  // chips' AI Core code is not public, and the page's formula gives the lower one.
  const bool lower_wins = !on(k950) && (floats() | kIndices).contains(dtype);
  elementwise(
      out,
      [=](auto x, auto a, auto b) {
        return lower_wins ? at_least(at_most(x, b), a) : at_most(at_least(x, a), b);
      },
      self, low, high);
}
