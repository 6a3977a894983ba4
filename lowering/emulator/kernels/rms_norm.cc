#include "emulator/kernel.h"

using namespace emulator;

namespace {

// Returns x's shape without the normalised axes.
Shape check_inputs(const Tensor& x, const Tensor& gamma, const Tensor& rstd, const Tensor& result) {
  mark_generated();
  missing_on(k910 | k310B);
  check_same_floats({x, result});
  if (gamma.dtype != ACL_FLOAT || on(k310P)) check_same_dtype({x, gamma});
  check_dtypes({rstd}, ACL_FLOAT);
  require(x.rank() <= 8, "x has more than 8 axes", kTilingError);
  require(gamma.rank() >= 1 && gamma.rank() <= x.rank() &&
              std::equal(gamma.shape.rbegin(), gamma.shape.rend(), x.shape.rbegin()),
          "gamma's shape must be the last axes of x", kTilingError);
  require(result.shape == x.shape, "the result must have the shape of x", kTilingError);
  require(!on(k310P) || x.shape.back() * dtype_size(x.dtype) >= 32,
          "the last axis is shorter than 32 bytes", kTilingError);
  add_workspace(1);
  return Shape(x.shape.begin(), x.shape.end() - gamma.rank());
}

}  // namespace

ACLNN_KERNEL(aclnnRmsNorm, In x, In gamma, double epsilon, Const<Out> yOut, Const<Out> rstdOut) {
  const int64_t rows = element_count(check_inputs(x, gamma, rstdOut, yOut)), width = gamma.size();
  require(width > 0, "gamma is empty", kTilingError);
  require(!(epsilon < 0), "epsilon must not be negative", kTilingError);
  // The tiling refuses an empty tensor, but is skipped when every output is empty.
  require(x.empty() == rstdOut.empty(), "only one of x and rstdOut is empty", kTilingError);
  // This lets through an rstdOut that is too small, which the kernel then overruns.
  for (int64_t i = 0; i < rstdOut.rank(); ++i) {
    require(rstdOut.shape[i] == 1 || (i < x.rank() && rstdOut.shape[i] == x.shape[i]),
            "each axis of rstdOut must be 1 or as in x", kTilingError);
  }
  run([=] {
    const Values gains = gamma.read();
    const auto add_square = [](double total, double v) { return total + f32(v * v); };
    Values values = x.read(), scales = fold(values, {rows, width}, {rows, 1}, 0, add_square);
    for (int64_t row = 0; row < rows; ++row) {
      scales[row] = f32(1 / std::sqrt(f32(scales[row]) / width + f32(epsilon)));
      for (int64_t i = 0; i < width; ++i) values[row * width + i] *= scales[row] * gains[i];
    }
    yOut.write(values);
    rstdOut.write(scales);
  });
}

ACLNN_KERNEL(aclnnRmsNormGrad, In dy, In x, In rstd, In gamma, Const<Out> dxOut,
             Const<Out> dgammaOut) {
  Shape rows = check_inputs(x, gamma, rstd, dxOut), given = rstd.shape;
  check_same_dtype({x, dy});
  check_dtypes({dgammaOut}, ACL_FLOAT);
  require(dy.shape == x.shape, "dy must have the shape of x", kTilingError);
  require(dgammaOut.shape == gamma.shape, "dgammaOut must have the shape of gamma", kTilingError);
  given.resize(std::max(given.size(), rows.size()), 1);
  rows.resize(given.size(), 1);
  require(given == rows, "rstd must have x's leading axes, and then only ones", kTilingError);
  require(!x.empty() || gamma.empty() || on(k950), "x has no rows", kTilingError);
  run([=, width = gamma.size()] {
    const Values values = x.read(), scales = rstd.read(), gains = gamma.read();
    Values slopes = dy.read(), gain_slopes(width);
    for (int64_t row = 0; row < scales.count(); ++row) {
      double* const slope = slopes.data() + row * width;
      const auto normalised = [&](int64_t i) { return values[row * width + i] * scales[row]; };
      double along = 0;
      for (int64_t i = 0; i < width; ++i) {
        gain_slopes[i] += slope[i] * normalised(i);
        along += slope[i] * gains[i] * normalised(i) / width;
      }
      for (int64_t i = 0; i < width; ++i) {
        slope[i] = scales[row] * (slope[i] * gains[i] - normalised(i) * along);
      }
    }
    dxOut.write(slopes);
    dgammaOut.write(gain_slopes);
  });
}
