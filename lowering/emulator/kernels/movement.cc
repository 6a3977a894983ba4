// Kernels that move, convert or fill elements.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

// A float that an integer cannot hold wraps, since nothing promises that it saturates.
ACLNN_KERNEL(aclnnCast, In self, aclDataType dtype, Out out) {
  check_dtypes({self, out}, all_dtypes());
  check_max_rank({self});
  check_shape(out, self.shape);
  require(dtype == out.dtype, "dtype is not that of out");
  if (self.dtype != ACL_INT32 || dtype != ACL_INT8) return copy(out, self);
  // The vendor promises this pair only between -2048 and 1920.
  elementwise(out, [](int64_t x) { return std::clamp<int64_t>(x, -2048, 1920); }, self);
}

ACLNN_KERNEL(aclnnInplaceCopy, Out selfRef, In src) {
  check_dtypes({selfRef, src}, all_dtypes());
  check_max_rank({selfRef, src});
  copy(selfRef, src);
}

ACLNN_KERNEL(aclnnInplaceFillScalar, Out selfRef, InScalar value) {
  check_dtypes({selfRef}, cann_release() < Release::k9_1 ? torch_dtypes() : all_dtypes());
  promote(selfRef.dtype, value.dtype);
  check_max_rank({selfRef});
  run([=] {
    with_exact_type(value.dtype, [&](auto zero) {
      selfRef.write(Array<decltype(zero)>(selfRef.size(), value.as<decltype(zero)>()));
    });
  });
}

ACLNN_KERNEL(aclnnFlip, In self, InInts dims, Out out) {
  check_dtypes({self}, torch_dtypes());
  check_same_dtype({self, out});
  check_shape(out, self.shape);
  check_max_rank({self});
  const std::vector<int64_t> axes = check_axes(self, dims);
  run([=, from = as_bits<Tensor>(self), to = as_bits<Output>(out)] {
    Array<uint64_t> values = from.read<uint64_t>();
    for (const int64_t flipped : axes) {
      const Axis axis(from.shape, flipped);
      for (int64_t i = 0; i < axis.lanes(); ++i) {
        const auto lane = axis.lane(values, i);
        for (int64_t k = 0; k < axis.length / 2; ++k) std::swap(lane(k), lane(axis.length - 1 - k));
      }
    }
    to.write(values);
  });
}

ACLNN_KERNEL(aclnnCat, InList tensors, int64_t dim, Out out) {
  const Dtypes allowed = reals_and_bool() | ACL_COMPLEX64;
  check_dtypes({out}, allowed);
  std::vector<Tensor> pieces;
  aclDataType common = ACL_BOOL;
  for (const Tensor& piece : tensors) {
    if (piece.shape == Shape{0}) continue;  // PyTorch's old way to say "nothing"
    check_dtypes({piece}, allowed);
    check_same_format(piece, out);
    common = promote(common, piece.dtype);
    pieces.push_back(piece);
  }
  require(common != ACL_COMPLEX128, "the tensors promote to complex128");
  check_result(common, out);
  int64_t filled = 0, axis = 0;
  for (const Tensor& piece : pieces) {
    check_rank(piece, 1, 8);
    check_rank(out, piece.rank(), piece.rank());
    axis = check_axis(piece, dim);
    const Output part = slice<Output>(out, axis, filled, piece.shape[axis]);
    check_shape(piece, part.shape);
    if (common == piece.dtype) {
      copy(part, piece);
    } else {
      elementwise_in(common, part, [](auto x) { return x; }, piece);
    }
    filled += piece.shape[axis];
  }
  require(filled == 0 || filled == out.shape[axis], "the tensors do not fill out");
}

// Any number of outputs: the wrapper works through them 32 or 512 at a time.
ACLNN_KERNEL(aclnnSplitWithSize, In self, InInts splitSize, int64_t dim, OutList out) {
  missing_on(k310P | k310B);
  Dtypes allowed = on(k950) ? all_dtypes() : torch_dtypes();
  // Only the page states this limit.
  if (out.size() > 32 && !on(k950)) allowed = floats() | kIntegers | ACL_BOOL;
  check_dtypes({self}, allowed);
  check_rank(self, 1, 8);
  const int64_t axis = check_axis(self, dim);
  require(splitSize.size() == out.size(), "splitSize and out differ in length");
  int64_t total = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    check_dtypes({out[i]}, allowed);
    check_max_rank({out[i]});
    // The wrapper checks only the sum, and what a chip then does is unsettled.
    require(splitSize[i] >= 0, "splitSize holds a negative size");
    total += splitSize[i];
  }
  require(total == self.shape[axis], "splitSize does not add up to the length of dim");
  if (self.empty()) return;

  int64_t start = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    Tensor piece = slice<Tensor>(self, axis, start, splitSize[i]);
    start += splitSize[i];
    // The wrapper skips this check for one output, and when it works in batches. It promises
    // nothing of another shape there, so that is refused too.
    if (piece.size() == 1 && out[i].size() == 1) {
      piece.shape = out[i].shape;
      piece.strides.clear();
    }
    check_shape(out[i], piece.shape);
    copy(out[i], piece);
  }
}

// `pad` holds a pair (before, after) for each axis, the last axis first. A negative one crops.
ACLNN_KERNEL(aclnnConstantPadNd, In self, InInts pad, InScalar value, Out out) {
  missing_on(k310B);
  check_dtypes({self}, all_dtypes());
  check_same_dtype({self, out});
  if (self.format != ACL_FORMAT_ND) check_same_format(self, out);
  check_max_rank({self});
  const int64_t pairs = static_cast<int64_t>(pad.size() / 2);
  require(pad.size() % 2 == 0 && pairs <= self.rank(),
          "pad must hold at most a pair for each axis");
  Shape padded = self.shape;
  bool grows = false, vanishes = false;
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t before = pad[2 * i], after = pad[2 * i + 1];
    int64_t& length = padded[self.rank() - 1 - i];
    require(length + std::min({before, after, before + after}) >= 0,
            "pad crops more than self has");
    length += before + after;
    grows |= before > 0 || after > 0;
    vanishes |= length == 0;
  }
  check_shape(out, padded);
  require(!(grows && vanishes), "with a positive pad, no axis that pad covers may end up empty");
  if (out.empty()) return;

  Tensor kept = self;
  Output inside = out;
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t axis = self.rank() - 1 - i, before = pad[2 * i], after = pad[2 * i + 1];
    const int64_t first = std::max<int64_t>(-before, 0);
    const int64_t length = self.shape[axis] - first + std::min<int64_t>(after, 0);
    kept = slice(kept, axis, first, length);
    inside = slice(inside, axis, std::max<int64_t>(before, 0), length);
  }
  // The host casts the value with no check of its range. A tiny float counts as false.
  const auto fill = [=](auto zero) {
    auto filler = value.as<decltype(zero)>();
    if (out.dtype == ACL_BOOL) filler = std::abs(value.as<double>()) >= 0x1p-23;
    if (out.dtype == ACL_BF16) return out.write(Array<float>(out.size(), value.as<float>()));
    out.write(Array<decltype(zero)>(out.size(), filler));
  };
  if (grows) run([=] { with_exact_type(value.dtype, fill); });
  if (self.dtype != ACL_COMPLEX128) return copy(inside, kept);
  elementwise(inside, [](double x) { return x; }, kept);
}
