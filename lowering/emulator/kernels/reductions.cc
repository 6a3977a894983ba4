#include <limits>

#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// Returns the shape of `self` with size 1 along the reduced axes. No axes mean all of them.
Shape check_reduction(const Tensor& self, const std::vector<int64_t>& dims, bool keep,
                      const Tensor& out) {
  check_max_rank({self, out});
  const std::vector<int64_t> axes = check_axes(self, dims);
  Shape with_ones, without;
  for (int64_t axis = 0; axis < self.rank(); ++axis) {
    const bool is_reduced = axes.empty() || std::count(axes.begin(), axes.end(), axis);
    with_ones.push_back(is_reduced ? 1 : self.shape[axis]);
    if (!is_reduced) without.push_back(self.shape[axis]);
  }
  check_shape(out, keep ? with_ones : without);
  return with_ones;
}

// Nothing promises that half precision accumulates in anything wider, so here it does not. But the
// A2 has no vector addition of bfloat16 (Ascend910B3.ini), so such a sum must be widened.
template <class F>
auto accumulating_in(aclDataType dtype, F f) {
  const bool rounds =
      dtype == ACL_FLOAT16 || (dtype == ACL_BF16 && !std::is_same_v<F, std::plus<>>);
  return [=](auto total, auto value) {
    return rounds ? round_to(dtype, f(total, value)) : f(total, value);
  };
}

// Casts to the dtype of `out` first.
template <class F>
void reduce(const Tensor& self, const Shape& onto, const Output& out, int initial, F f) {
  if (out.empty()) return;
  run([=] {
    with_exact_type(out.dtype, [&](auto zero) {
      const auto values = round_to(out.dtype, self.read<decltype(zero)>());
      out.write(fold(values, self.shape, onto, initial, accumulating_in(out.dtype, f)));
    });
  });
}

template <bool is_maximum>
void extreme(const Tensor& self, const std::vector<int64_t>& dims, bool keep, const Output& out) {
  check_dtypes({self}, reals_and_bool());
  check_same_dtype({self, out});
  const Shape onto = check_reduction(self, dims, keep, out);
  for (const int64_t axis : check_axes(self, dims)) {
    require(self.rank() == 0 || self.shape[axis] > 0, "a reduced axis is empty");
  }
  if (self.empty()) return;  // and `out` stays unwritten
  run([=] {
    with_exact_type(self.dtype, [&](auto zero) {
      using Limits = std::numeric_limits<decltype(zero)>;
      const auto most = Limits::has_infinity ? Limits::infinity() : Limits::max();
      const auto least = Limits::has_infinity ? -Limits::infinity() : Limits::min();
      const auto pick = [](auto x, auto y) {
        return y != y || (is_maximum ? y > x : y < x) ? y : x;
      };
      out.write(
          fold(self.read<decltype(zero)>(), self.shape, onto, is_maximum ? least : most, pick));
    });
  });
}

template <bool is_all>
void truth(const Tensor& self, const std::vector<int64_t>& dims, bool keep, const Output& out) {
  check_dtypes({self}, reals_and_bool());
  check_dtypes({out}, {ACL_BOOL, ACL_UINT8});
  run([=, onto = check_reduction(self, dims, keep, out)] {
    const auto combine = [](double x, double y) { return is_all ? x && y : x || y; };
    out.write(fold(self.read(), self.shape, onto, is_all, combine));
  });
}

}  // namespace

ACLNN_KERNEL(aclnnReduceSum, In self, InInts dims, bool keepDims, aclDataType dtype, Out out) {
  check_dtypes({self, out}, torch_dtypes());
  require(dtype == out.dtype, "dtype is not that of out");
  reduce(self, check_reduction(self, dims, keepDims, out), out, 0, std::plus<>());
}

ACLNN_KERNEL(aclnnProdDim, In self, int64_t dim, bool keepDim, aclDataType dtype, Out out) {
  check_dtypes({self}, torch_dtypes());
  require(dtype == out.dtype, "dtype is not that of out");
  reduce(self, check_reduction(self, {dim}, keepDim, out), out, 1, std::multiplies<>());
}

ACLNN_KERNEL(aclnnAmax, In self, InInts dim, bool keepDim, Out out) {
  extreme<true>(self, dim, keepDim, out);
}
ACLNN_KERNEL(aclnnAmin, In self, InInts dim, bool keepDim, Out out) {
  extreme<false>(self, dim, keepDim, out);
}
ACLNN_KERNEL(aclnnAll, In self, InInts dim, bool keepdim, Out out) {
  truth<true>(self, dim, keepdim, out);
}
ACLNN_KERNEL(aclnnAny, In self, InInts dim, bool keepdim, Out out) {
  truth<false>(self, dim, keepdim, out);
}

ACLNN_KERNEL(aclnnCumsumV2, In self, int64_t dim, bool exclusive, bool reverse, Out out) {
  check_dtypes({self}, real_numbers() | kComplex);
  check_same_dtype({self, out});
  check_shape(out, self.shape);
  check_max_rank({self});
  run([=, axis = Axis(self.shape, check_axis(self, dim))] {
    with_exact_type(self.dtype, [&](auto zero) {
      auto values = self.read<decltype(zero)>();
      const auto add = accumulating_in(self.dtype, std::plus<>());
      for (int64_t i = 0; i < axis.lanes(); ++i) {
        auto total = zero;
        for (int64_t k = 0; k < axis.length; ++k) {
          auto& value = axis.lane(values, i)(reverse ? axis.length - 1 - k : k);
          const auto before = std::exchange(total, add(total, value));
          value = exclusive ? before : total;
        }
      }
      out.write(values);
    });
  });
}
