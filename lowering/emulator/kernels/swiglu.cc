#include "emulator/kernel.h"

using namespace emulator;

namespace {

// The kernels see x as rows, each a run of gates and then a run of values. Returns a run's length.
int64_t check_halves(const Tensor& x, int64_t dim, const Tensor& out) {
  mark_generated();
  missing_on(k910 | k310B);
  check_same_floats({x, out});
  require(out.strides.empty(), "out must be contiguous");
  require(dim >= -x.rank() && dim < x.rank(), "dim is not an axis of x", kTilingError);
  const Axis axis(x.shape, check_axis(x, dim));
  // From the page. The tiling asks only that the axes from dim on have an even product.
  require(axis.length % 2 == 0, "the axis to halve has an odd length", kTilingError);
  add_workspace(1);
  return axis.length / 2 * axis.inner;
}

void check_whole_blocks(const Tensor& x, int64_t half) {
  require(!x.empty(), "x is empty", kTilingError);
  require(half * dtype_size(x.dtype) % 64 == 0, "half a row of x must be a multiple of 64 bytes",
          kTilingError);
}

}  // namespace

ACLNN_KERNEL(aclnnSwiGlu, In x, int64_t dim, Const<Out> out) {
  const int64_t half = check_halves(x, dim, out);
  require(x.strides.empty(), "x must be contiguous");  // only the page asks this
  if (on(k310P)) check_whole_blocks(x, half);
  // Nothing checks the shape of out, so one that is too small is overrun.
  run([=] {
    const Array<float> pairs = x.read<float>();
    Array<float> results(x.size() / 2);
    for (int64_t first = 0; first < results.count(); first += half) {
      const float *const gate = pairs.data() + 2 * first, *const value = gate + half;
      float* const y = results.data() + first;
      for (int64_t i = 0; i < half; ++i) y[i] = gate[i] / (1 + std::exp(-gate[i])) * value[i];
    }
    out.write(results);
  });
}

ACLNN_KERNEL(aclnnSwiGluGrad, In yGrad, In x, int64_t dim, Const<Out> out) {
  check_same_dtype({x, yGrad});
  const int64_t half = check_halves(x, dim, out);
  // These are from the page. The A2's tiling checks none, and has a path for unaligned rows.
  Shape halved = x.shape;
  halved[check_axis(x, dim)] /= 2;
  require(yGrad.shape == halved, "yGrad must have x's shape, halved along dim", kTilingError);
  require(out.shape == x.shape, "out must have the shape of x", kTilingError);
  require(yGrad.strides.empty(), "yGrad must be contiguous");
  check_max_rank({x});
  check_whole_blocks(x, half);
  run([=] {
    const Array<float> slopes = yGrad.read<float>();
    Array<float> pairs = x.read<float>();
    for (int64_t first = 0; first < slopes.count(); first += half) {
      float *const gate = pairs.data() + 2 * first, *const value = gate + half;
      const float* const slope = slopes.data() + first;
      for (int64_t i = 0; i < half; ++i) {
        const float a = gate[i], sigmoid = 1 / (1 + std::exp(-a));
        gate[i] = (sigmoid * (1 - sigmoid) * a + sigmoid) * value[i] * slope[i];
        value[i] = sigmoid * a * slope[i];
      }
    }
    out.write(pairs);
  });
}
