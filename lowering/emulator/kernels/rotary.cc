// Rotary position embedding and its gradient, with the limits of the A2 and A3.
#include "emulator/kernel.h"

using namespace emulator;

namespace {

constexpr int64_t kInterleaved = 1;

// The pages read x as BSND, BNSD or SBND. Nothing says which, so any reading that fits will do.
bool fits_a_layout(const Shape& x, const Shape& cos, int64_t mode, bool sums_slopes) {
  constexpr int kLayouts[][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2}};
  for (const auto& [b, s, n] : kLayouts) {
    if (cos[s] != x[s]) continue;
    const bool shared = cos[b] == 1 && cos[n] == 1;
    const bool per_example = cos[b] == x[b] && (cos[n] == 1 || cos[n] == x[n]);
    if (mode == kInterleaved ? shared && x[b] * x[n] < 1000
                             : (shared || per_example) && x[b] < 1000 && x[n] < 1000 &&
                                   !(sums_slopes && x[b] * x[n] > 1024)) {
      return true;
    }
  }
  return false;
}

// Only the pages limit B and N, refuse a head size of 896, and limit it at all when interleaved.
void check_shapes(const Tensor& x, const Tensor& cos, const Tensor& sin, int64_t mode,
                  bool sums_slopes) {
  require(mode >= 0 && mode <= 3, "mode must be from 0 to 3", kTilingError);
  require(mode <= kInterleaved || !on(k950), "modes 2 and 3 are not emulated", kUnsupported);
  require(x.rank() == 4 && cos.rank() == 4, "the inputs must have 4 axes", kTilingError);
  require(sin.shape == cos.shape, "cos and sin must have one shape", kTilingError);
  const int64_t width = x.shape[3];
  require(cos.shape[3] == width, "cos must have the whole head size", kTilingError);
  require(width % 2 == 0 && width < 896, "the head size must be even and under 896", kTilingError);
  require(fits_a_layout(x.shape, cos.shape, mode, sums_slopes),
          "the shape of cos fits no layout, or the batch and heads are too many", kTilingError);
  add_workspace(1);
}

// A view is not written through: the result goes to a copy of it, or over its gaps.
void check_output(const Tensor& out, const Shape& shape) {
  require(out.shape == shape, "an output must have the shape of its input", kTilingError);
  require(out.strides.empty(), "the outputs must be dense");
}

// Turns each pair (a, b) into (-b, a). On the A2 and A3, modes 2 and 3 silently pair as mode 0.
Values quarter_turn(Values values, int64_t width, int64_t mode) {
  const int64_t gap = mode == kInterleaved ? 1 : width / 2;
  for (int64_t start = 0; start < values.count(); start += 2 * gap) {
    double* const first = values.data() + start;
    for (int64_t i = 0; i < gap; ++i) first[i] = -std::exchange(first[i + gap], first[i]);
  }
  return values;
}

// Every dtype is computed in float32.
Values products(Values values, const Values& factors) {
  for (int64_t i = 0; i < values.count(); ++i) values.data()[i] *= factors.data()[i];
  return round_to(ACL_FLOAT, std::move(values));
}

Values combined(Values values, double sign, const Values& terms) {
  for (int64_t i = 0; i < values.count(); ++i) values.data()[i] += sign * terms.data()[i];
  return round_to(ACL_FLOAT, std::move(values));
}

}  // namespace

ACLNN_KERNEL(aclnnRotaryPositionEmbedding, In x, In cos, In sin, int64_t mode, Out out) {
  mark_generated();
  missing_on(k910 | k310B);
  check_same_floats({x, cos, sin, out});
  check_output(out, x.shape);
  if (x.empty()) return;
  check_shapes(x, cos, sin, mode, false);
  const Shape &shape = x.shape, &table = cos.shape;
  const int64_t width = shape[3];
  require(!on(k310P) || (mode == 0 && width <= 128 && width % 32 == 0),
          "this chip takes mode 0, and head sizes of 32, 64, 96 and 128", kTilingError);
  // The tiling declines BNSD where it would be slow. It divides by 40 or 48 cores.
  if (mode != kInterleaved && table[0] != shape[0] && table[1] != shape[1] && table[2] > 1) {
    const int64_t repeats = shape[0] * shape[1], length = shape[2];
    const bool is_aligned = width / 2 * dtype_size(x.dtype) % 32 == 0;
    require(is_aligned ? repeats <= 8 * length : width >= 80 || 2 * repeats <= (length + 47) / 48,
            "in BNSD, the length is too short for this batch and these heads", kTilingError);
  }
  run([=] {
    const Values values = x.read();
    out.write(
        combined(products(values, broadcast_to(cos, x.shape).read()), 1,
                 products(quarter_turn(values, width, mode), broadcast_to(sin, x.shape).read())));
  });
}

// Without xOptional, dcosOut and dsinOut are still required, and are not written.
ACLNN_KERNEL(aclnnRotaryPositionEmbeddingGrad, In dy, In cos, In sin, Optional<In> xOptional,
             int64_t mode, Const<Out> dxOut, Const<Out> dcosOut, Const<Out> dsinOut) {
  mark_generated();
  missing_on(k910 | k310P | k310B);
  check_same_floats({dy, cos, sin, xOptional, dxOut, dcosOut, dsinOut});
  check_shapes(dy, cos, sin, mode, static_cast<bool>(xOptional));
  // The tilings have no case for this, and what they then do is unsettled.
  require(!dy.empty(), "dy is empty", kTilingError);
  require(!xOptional || xOptional.shape == dy.shape, "x must have the shape of dy", kTilingError);
  check_output(dxOut, dy.shape);
  check_output(dcosOut, cos.shape);
  check_output(dsinOut, cos.shape);
  const Shape &shape = dy.shape, &table = cos.shape;
  // The tiling recognises a cos of [B, 1, S, D] only by B being less than S.
  if (table[0] == shape[0] && table[1] != shape[1] && table[2] > 1) {
    require(shape[0] < shape[2], "for a cos of [B, 1, S, D], B must be less than S", kTilingError);
  }
  // With a head size that is a multiple of 64, the gap between positions is 16 bits of blocks.
  const int64_t width = shape[3];
  const int64_t sharing = table[2] > 1 ? 1 : shape[2] * (table[1] > 1 ? 1 : shape[1]);
  const bool gap_wraps = mode != kInterleaved && width % 64 == 0 && cos.size() > width &&
                         (sharing - 1) * width * dtype_size(dy.dtype) / 32 > UINT16_MAX;
  run([=] {
    if (gap_wraps) device_fault("the rows that share a position of cos span over 2 MiB");
    const Values slopes = dy.read();
    dxOut.write(
        combined(products(slopes, broadcast_to(cos, dy.shape).read()), -1,
                 quarter_turn(products(slopes, broadcast_to(sin, dy.shape).read()), width, mode)));
    if (!xOptional) return;
    const auto total = [&](const Values& factors) {
      return fold(products(slopes, factors), dy.shape, cos.shape, 0, std::plus<>());
    };
    const Values values = xOptional.read();
    dcosOut.write(total(values));
    dsinOut.write(total(quarter_turn(values, width, mode)));
  });
}
