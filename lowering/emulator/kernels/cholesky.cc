// The Cholesky factorization, as on the A2 and A3.
#include "emulator/kernel.h"

using namespace emulator;

namespace {

// Before 9.1 whole columns are held on the core, and no check keeps them within its 192 KiB.
constexpr int64_t kLargestOnCore = 1890;

// Reads the lower triangle alone, and computes in float32 a column at a time.
void factorize(const float* matrix, float* factor, int64_t order) {
  for (int64_t column = 0; column < order; ++column) {
    float scale = 0;
    for (int64_t row = column; row < order; ++row) {
      double products = 0;
      for (int64_t k = 0; k < column; ++k) {
        products += factor[row * order + k] * factor[column * order + k];
      }
      const float rest = matrix[row * order + column] - static_cast<float>(products);
      if (row == column) {
        // An assertion in the device code, which NaN fails too. No status tells of it.
        if (!(rest > 0)) device_fault("self is not positive definite");
        scale = 1 / std::sqrt(rest);
      }
      factor[row * order + column] = rest * scale;
    }
  }
}

}  // namespace

ACLNN_KERNEL(aclnnLinalgCholesky, In self, bool upper, Out out) {
  const bool is_tiled = cann_release() >= Release::k9_1;
  check_dtypes({self}, is_tiled ? floats() : Dtypes{ACL_FLOAT, ACL_BF16});
  check_same_dtype({self, out});
  require(self.format == out.format, "self and out differ in format");
  check_rank(self, 2, 8);
  check_shape(out, self.shape);
  if (is_tiled && self.empty()) return;
  const int64_t rank = self.rank(), order = self.shape.back();
  require(self.shape[rank - 2] == order, "the matrices are not square");
  require(!is_tiled || order <= 8192, "the matrices have more than 8192 rows");
  // Inferred: before 9.1 nothing keeps an empty tensor from the device code.
  require(!self.empty(), "self is empty", kTilingError);

  std::vector<int64_t> axes(rank);
  for (int64_t axis = 0; axis < rank; ++axis) axes[axis] = axis;
  if (upper) std::swap(axes[rank - 2], axes[rank - 1]);
  const Tensor input = transpose<Tensor>(self, axes);
  const Output output = transpose<Output>(out, axes);
  run([=] {
    if (!is_tiled && order > kLargestOnCore) device_fault("a column overflows the core's buffer");
    const Array<float> matrices = input.read<float>();
    Array<float> factors(matrices.size());
    for (int64_t first = 0; first < matrices.count(); first += order * order) {
      factorize(matrices.data() + first, factors.data() + first, order);
    }
    output.write(factors);
  });
}
