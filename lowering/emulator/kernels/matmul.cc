// Products on the matrix unit.
#include "emulator/kernel.h"
#include "emulator/kernels/cube.h"

using namespace emulator;

namespace {

// The last two axes are the matrices. A leading axis of size 1 is repeated.
void multiply(const Tensor& self, const Tensor& mat2, const Output& out, int math_type, int rank) {
  check_floats({self, mat2, out});
  require(math_type >= kKeepDtype && math_type <= kGroupedSums, "cubeMathType is unknown");
  for (const Tensor& tensor : Tensors{self, mat2, out}) check_rank(tensor, rank, rank);
  const int64_t rows = self.shape[rank - 2], depth = self.shape[rank - 1],
                columns = mat2.shape[rank - 1];
  const int64_t batch = rank == 3 ? std::max(self.shape[0], mat2.shape[0]) : 1;
  require(mat2.shape[rank - 2] == depth, "the columns of self are not the rows of mat2");
  check_shape(out, rank == 3 ? Shape{batch, rows, columns} : Shape{rows, columns});
  const Tensor left = broadcast_to(self, {batch, rows, depth}),
               right = broadcast_to(mat2, {batch, depth, columns});

  const aclDataType common = promote({self, mat2});
  const aclDataType dtype = math_type == kUseFloat16 && common != ACL_BF16 ? ACL_FLOAT16 : common;
  const CubePrecision precision{dtype, math_type};
  const bool keeps_float32 = out.dtype == ACL_FLOAT && cann_release() >= Release::k9_1;
  if (out.empty()) return;
  run([=] {
    const Values a = precision.read(left), b = precision.read(right);
    Values products(out.size());
    for (int64_t row = 0; row < batch * rows; ++row) {
      double* const sums = products.data() + row * columns;
      for (int64_t k = 0; k < depth; ++k) {
        const double factor = a[row * depth + k];
        const double* const terms = b.data() + (row / rows * depth + k) * columns;
        for (int64_t column = 0; column < columns; ++column) sums[column] += factor * terms[column];
      }
    }
    out.write(keeps_float32 ? products : round_to(dtype, products));
  });
}

}  // namespace

ACLNN_KERNEL(aclnnMm, In self, In mat2, Out out, int8_t cubeMathType) {
  multiply(self, mat2, out, cubeMathType, 2);
}

ACLNN_KERNEL(aclnnBatchMatMul, In self, In mat2, Out out, int8_t cubeMathType) {
  multiply(self, mat2, out, cubeMathType, 3);
}
