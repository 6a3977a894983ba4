// erfc and the inverse of erf. Their code for the A2 is not public, so each is rounded just once.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// Newton's method. It starts below the root of a concave function, so it never overshoots.
double erfinv(double x) {
  const double target = std::abs(x);
  double root = std::sqrt(-M_PI_4 * std::log1p(-x * x));
  for (int step = 0; step < 8 && target < 1; ++step) {
    root += (target - std::erf(root)) * std::exp(root * root) / M_2_SQRTPI;
  }
  return std::copysign(root, x);
}

// Integers are computed in float32.
void evaluate(double (*formula)(double), const Tensor& self, const Output& out, Dtypes allowed) {
  check_dtypes({self}, allowed);
  check_can_cast(ACL_FLOAT, out);
  check_max_rank({self});
  elementwise_in(kInexact.contains(self.dtype) ? self.dtype : ACL_FLOAT, out, formula, self);
}

}  // namespace

ACLNN_KERNEL(aclnnErfc, In self, Out out) {
  evaluate(std::erfc, self, out, real_floats() | ACL_INT64 | ACL_BOOL);
}

ACLNN_KERNEL(aclnnErfinv, In self, Out out) {
  evaluate(erfinv, self, out, floats() | kIntegers | ACL_BOOL);
}
