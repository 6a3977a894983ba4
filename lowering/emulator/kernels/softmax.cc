#include "emulator/kernel.h"

using namespace emulator;

namespace {

enum Scale { kLinear, kLog };

void forward(const Tensor& self, int64_t dim, const Output& out, Scale scale) {
  if (scale == kLog) missing_on(k310B);
  check_dtypes({self, out}, floats() | ACL_DOUBLE);
  check_max_rank({self});
  check_shape(out, self.shape);
  // Softmax converts its result to out's dtype, but LogSoftmax converts its input.
  const aclDataType dtype = scale == kLog ? out.dtype : self.dtype;
  // Each step is rounded to float32, so a total near 1 loses the logarithm's leading digits.
  const auto step = [=](double v) { return dtype == ACL_DOUBLE ? v : f32(v); };
  run([=, axis = Axis(self.shape, check_axis(self, dim))] {
    Values values = round_to(dtype, self.read());
    for (int64_t lane = 0; lane < axis.lanes(); ++lane) {
      const auto at = axis.lane(values, lane);
      double peak = -INFINITY, total = 0;
      for (int64_t i = 0; i < axis.length; ++i) peak = std::fmax(peak, at(i));
      for (int64_t i = 0; i < axis.length; ++i) total += std::exp(at(i) = step(at(i) - peak));
      const double rounded = step(total), log_total = step(std::log(rounded));
      for (int64_t i = 0; i < axis.length; ++i) {
        at(i) = scale == kLog ? at(i) - log_total : std::exp(at(i)) / rounded;
      }
    }
    out.write(round_to(dtype, std::move(values)));
  });
}

void backward(const Tensor& grad, const Tensor& output, int64_t dim, const Output& out,
              Scale scale) {
  missing_on(k310B);
  check_same_floats({grad, output});
  check_dtypes({out}, kInexact);
  check_max_rank({grad});
  check_shape(output, grad.shape);
  check_shape(out, grad.shape);
  run([=, axis = Axis(grad.shape, check_axis(grad, dim))] {
    const Values shares = map([=](double v) { return scale == kLog ? std::exp(v) : v; }, output);
    Values slopes = scale == kLog ? grad.read() : map(std::multiplies<double>(), grad, output);
    for (int64_t lane = 0; lane < axis.lanes(); ++lane) {
      const auto share = axis.lane(shares, lane);
      const auto slope = axis.lane(slopes, lane);
      double total = 0;
      for (int64_t i = 0; i < axis.length; ++i) total += slope(i);
      for (int64_t i = 0; i < axis.length; ++i) slope(i) -= share(i) * total;
    }
    out.write(round_to(grad.dtype, std::move(slopes)));
  });
}

}  // namespace

ACLNN_KERNEL(aclnnSoftmax, In self, int64_t dim, Out out) { forward(self, dim, out, kLinear); }
ACLNN_KERNEL(aclnnLogSoftmax, In self, int64_t dim, Out out) { forward(self, dim, out, kLog); }

ACLNN_KERNEL(aclnnSoftmaxBackward, In gradOutput, In output, int64_t dim, Out out) {
  backward(gradOutput, output, dim, out, kLinear);
}

ACLNN_KERNEL(aclnnLogSoftmaxBackward, In gradOutput, In output, int64_t dim, Out out) {
  backward(gradOutput, output, dim, out, kLog);
}
