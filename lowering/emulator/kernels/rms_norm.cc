#include <algorithm>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

// Returns x's shape without the normalised axes.
Shape check_inputs(Plan& plan, const Tensor& x, const Tensor& gamma, const Tensor& rstd,
                   const Tensor& result) {
  plan.generated();
  plan.missing_on({Chip::k310B});
  plan.check_floats({x});
  check_same_dtype({x, result});
  if (gamma.dtype != ACL_FLOAT || plan.on({Chip::k310P, Chip::k910})) check_same_dtype({x, gamma});
  check_dtype(rstd, {ACL_FLOAT});
  require(x.rank() <= 8, "x has more than 8 axes", kTilingError);
  require(gamma.rank() >= 1 && gamma.rank() <= x.rank() &&
              std::equal(gamma.shape.rbegin(), gamma.shape.rend(), x.shape.rbegin()),
          "gamma's shape must be the last axes of x", kTilingError);
  require(result.shape == x.shape, "the result must have the shape of x", kTilingError);
  plan.workspace(1);
  return Shape(x.shape.begin(), x.shape.end() - gamma.rank());
}

}  // namespace

ACLNN_KERNEL(aclnnRmsNorm, const aclTensor* x, const aclTensor* gamma, double epsilon,
             const aclTensor* yOut, const aclTensor* rstdOut) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor input = plan.input(x, "x"), gain = plan.input(gamma, "gamma");
    const Tensor y = plan.output(yOut, "yOut"), rstd = plan.output(rstdOut, "rstdOut");
    const int64_t rows = element_count(check_inputs(plan, input, gain, rstd, y));
    require(!gain.empty(), "gamma is empty", kTilingError);
    require(!(epsilon < 0), "epsilon must not be negative", kTilingError);
    // This lets through an rstdOut that is too small, which the kernel then overruns.
    for (int64_t axis = 0; axis < rstd.rank(); ++axis) {
      require(
          rstd.shape[axis] == 1 || (axis < input.rank() && rstd.shape[axis] == input.shape[axis]),
          "each axis of rstdOut must be 1 or as in x", kTilingError);
    }
    plan.run([=] {
      const Values gains = gain.read();
      const int64_t width = gains.count();
      Values values = input.read(), scales(rows);
      for (int64_t row = 0; row < rows; ++row) {
        double* const v = values.data() + row * width;
        double squares = 0;
        for (int64_t i = 0; i < width; ++i) squares += f32(v[i] * v[i]);
        scales[row] = f32(1 / std::sqrt(squares / width + f32(epsilon)));
        for (int64_t i = 0; i < width; ++i) v[i] *= scales[row] * gains[i];
      }
      y.write(values);
      rstd.write(scales);
    });
  });
}

ACLNN_KERNEL(aclnnRmsNormGrad, const aclTensor* dy, const aclTensor* x, const aclTensor* rstd,
             const aclTensor* gamma, const aclTensor* dxOut, const aclTensor* dgammaOut) {
  return ACLNN_PLAN([&](Plan& plan) {
    const Tensor g = plan.input(dy, "dy"), input = plan.input(x, "x");
    const Tensor scale = plan.input(rstd, "rstd"), gain = plan.input(gamma, "gamma");
    const Tensor dx = plan.output(dxOut, "dxOut"), dgain = plan.output(dgammaOut, "dgammaOut");
    Shape rows = check_inputs(plan, input, gain, scale, dx), given = scale.shape;
    check_same_dtype({input, g});
    check_dtype(dgain, {ACL_FLOAT});
    require(g.shape == input.shape, "dy must have the shape of x", kTilingError);
    require(dgain.shape == gain.shape, "dgammaOut must have the shape of gamma", kTilingError);
    given.resize(std::max(given.size(), rows.size()), 1);
    rows.resize(given.size(), 1);
    require(given == rows, "rstd must have x's leading axes, and then only ones", kTilingError);
    plan.run([=] {
      const Values values = input.read(), scales = scale.read(), gains = gain.read();
      const int64_t width = gains.count();
      Values slopes = g.read(), gain_slopes(width);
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
      dx.write(slopes);
      dgain.write(gain_slopes);
    });
  });
}
