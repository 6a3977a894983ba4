// Looking up rows of a table, and the gradient of that.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// No kernel checks, wraps or clamps an index.
int64_t checked_row(int64_t index, int64_t rows) {
  if (index < 0 || index >= rows) detail::out_of_bounds(index, rows);
  return index;
}

}  // namespace

ACLNN_KERNEL(aclnnEmbedding, In weight, In indices, Const<Out> out) {
  check_dtypes({weight}, torch_dtypes());
  check_same_dtype({weight, out});
  check_dtypes({indices}, kIndices);
  check_max_rank({weight, indices, out});
  check_rank(out, indices.rank() + 1, indices.rank() + 1);
  const int64_t width = out.shape.back();
  Shape expected = indices.shape;
  expected.push_back(width);
  check_shape(out, expected);
  if (weight.empty() || indices.empty()) return;  // and `out` stays unwritten
  check_rank(weight, 2, 2);
  require(weight.shape[1] == width, "the rows of weight and out differ in length");
  const bool is_wide = weight.dtype == ACL_COMPLEX128;
  const Tensor from = is_wide ? Tensor(weight) : as_bits<Tensor>(weight);
  const Output to = is_wide ? Output(out) : as_bits<Output>(out);
  run([=] {
    with_exact_type(from.dtype, [&](auto zero) {
      using T = decltype(zero);
      const Array<int64_t> rows = indices.read<int64_t>();
      Array<T> picked(to.size());
      for (int64_t i = 0; i < rows.count(); ++i) {
        const int64_t row = checked_row(rows[i], from.shape[0]);
        from.load(dtype_of<T>(), &picked[i * width], row * width, width);
      }
      to.write(picked);
    });
  });
}

// It overwrites all of `out`. Sums are float32 for every dtype, and in no promised order: here the
// last row comes first. A negative paddingIdx names no row.
ACLNN_KERNEL(aclnnEmbeddingDenseBackward, In grad, In indices, uint64_t numWeights,
             uint64_t paddingIdx, bool scaleGradByFreq, Const<Out> out) {
  missing_on(k310P | k310B);
  check_floats({grad, out});
  check_dtypes({indices}, {ACL_FLOAT, ACL_FLOAT16, ACL_DOUBLE, kIntegers, ACL_BOOL});
  check_max_rank({indices});
  check_rank(grad, 1, 8);
  const int64_t rows = static_cast<int64_t>(numWeights), width = grad.shape.back();
  require(indices.size() * width == grad.size(), "grad does not have one row for each index");
  check_shape(out, {rows, width});
  if (out.empty() && grad.empty()) return;
  // Only the page asks for these two.
  check_rank(grad, 2, 8);
  check_rank(indices, 1, 8);
  // Unless grad is cast to float32 first, the sums reach `out` through the dtype of grad.
  const bool is_large = (grad.size() + out.size()) * 2 >= 100 << 20 && indices.size() >= 512;
  const bool widens = on(k910) || (on(kA2 | kA3) && (!is_large || scaleGradByFreq));
  const bool keeps_int64 = !on(kA2 | kA3) && indices.dtype == ACL_INT64;
  run([=] {
    Array<float> sums(out.size());
    const Array<float> terms = grad.read<float>();
    const Array<int64_t> targets =
        round_to(keeps_int64 ? ACL_INT64 : ACL_INT32, indices.read<int64_t>());
    Array<int64_t> counts(rows);
    for (int64_t i = targets.count() - 1; i >= 0; --i) {
      // The padding row must exist too: the kernel for large 16-bit tables writes zeros to it.
      const int64_t row = checked_row(targets[i], rows);
      if (static_cast<uint64_t>(row) == paddingIdx) continue;
      ++counts[row];
      float* const sum = sums.data() + row * width;
      const float* const term = terms.data() + i * width;
      for (int64_t k = 0; k < width; ++k) sum[k] += term[k];
    }
    for (int64_t row = 0; scaleGradByFreq && row < rows; ++row) {
      if (counts[row] < 2) continue;
      const float scale = 1 / static_cast<float>(counts[row]);
      for (int64_t k = 0; k < width; ++k) sums[row * width + k] *= scale;
    }
    out.write(round_to(widens ? ACL_FLOAT : grad.dtype, std::move(sums)));
  });
}
