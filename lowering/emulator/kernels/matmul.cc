// Products on the matrix unit.
#include "emulator/kernel.h"
#include "emulator/kernels/cube.h"

using namespace emulator;

namespace {

void check_not_narrowed(const Tensor& self, const Tensor& out, int math_type) {
  require(math_type != kKeepDtype || self.dtype != ACL_FLOAT || out.dtype != ACL_FLOAT16,
          "with cubeMathType 0, float32 cannot give float16");
}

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
  check_not_narrowed(self, out, math_type);
  const bool keeps_float32 = out.dtype == ACL_FLOAT && math_type != kUseFloat16 &&
                             (rank == 2 || cann_release() >= Release::k9_1);
  if (out.empty()) return;
  copy_unless_transposed(self);
  copy_unless_transposed(mat2);
  run([=] {
    const Values products = product(left, right, precision);
    out.write(keeps_float32 ? products : round_to(dtype, products));
  });
}

// Checks cubeMathType for aclnnMatmul and aclnnAddmm.
CubePrecision choose_precision(const Tensor& left, const Tensor& right, int math_type) {
  require(math_type >= kKeepDtype && math_type <= kGroupedSums, "cubeMathType is unknown");
  const aclDataType common = promote({left, right});
  if (!on(kWithBfloat16)) {
    const bool may_narrow = math_type == kAllowLowerPrecision || math_type == kUseFloat16;
    require(may_narrow || (math_type == kKeepDtype && common == ACL_FLOAT16),
            "this chip multiplies only in float16");
    return {ACL_FLOAT16, math_type};
  }
  // The pages rule this out, although the wrappers only warn.
  require(math_type != kUseFloat16 || common != ACL_BF16, "cubeMathType 2 is not for bfloat16");
  return {math_type == kUseFloat16 ? ACL_FLOAT16 : common, math_type};
}

// aclnnAddmm takes a factor within float32's epsilon of 0 or 1 to be just that.
double snapped(const Scalar& factor) {
  const double value = factor.as<float>();
  return std::abs(value) <= 0x1p-23 ? 0 : std::abs(value - 1) <= 0x1p-23 ? 1 : value;
}

// A pass of the vector unit, which is taken to hold its factor in float16 if the data is float16.
Values scaled(Values values, double factor, aclDataType dtype) {
  if (dtype == ACL_FLOAT16) factor = round_to(dtype, factor);
  for (double& value : values) value *= factor;
  return round_to(dtype, std::move(values));
}

}  // namespace

ACLNN_KERNEL(aclnnMm, In self, In mat2, Out out, int8_t cubeMathType) {
  multiply(self, mat2, out, cubeMathType, 2);
}

ACLNN_KERNEL(aclnnBatchMatMul, In self, In mat2, Out out, int8_t cubeMathType) {
  multiply(self, mat2, out, cubeMathType, 3);
}

// NumPy's matmul.
ACLNN_KERNEL(aclnnMatmul, In self, In mat2, Out out, int8_t cubeMathType) {
  missing_on(k310B);
  check_floats({self, mat2, out});
  check_not_narrowed(self, out, cubeMathType);
  check_rank(self, 1, 6);
  check_rank(mat2, 1, 6);
  CubePrecision precision = choose_precision(self, mat2, cubeMathType);
  // Only the page asks for this. The wrapper would cast both to float32.
  require(on(k950) || (self.dtype == ACL_BF16) == (mat2.dtype == ACL_BF16),
          "bfloat16 mixes with no other dtype");
  Tensor left = self.rank() == 1 ? with_unit_axis(self, 0) : self;
  Tensor right = mat2.rank() == 1 ? with_unit_axis(mat2, 1) : mat2;
  require(left.shape.back() == right.shape[right.rank() - 2],
          "the columns of self are not the rows of mat2");
  broadcast_batches(left, right);
  if (self.empty() || mat2.empty()) {
    if (!out.empty()) run([=] { out.write(Values(out.size())); });
    return;
  }
  // The result is reshaped to fit `out`, whose shape nothing else checks.
  require(out.size() == left.size() / left.shape.back() * right.shape.back(),
          "out does not have as many elements as the product", kInnerNull);

  const bool is_batched = mat2.rank() > 2, is_dot = self.rank() == 1 && mat2.rank() == 1;
  // Unless both are stacks or both are matrices, self is reshaped, for which it must be dense.
  if (std::min<int64_t>(self.rank(), 3) == std::min<int64_t>(mat2.rank(), 3)) {
    copy_unless_transposed(self);
  } else {
    copy_unless_dense({self});
  }
  copy_unless_transposed(mat2);
  if (is_dot) precision = {promote({self, mat2}), kKeepDtype};  // on the vector unit
  const bool keeps_float32 = out.dtype == ACL_FLOAT && cubeMathType != kUseFloat16 && !is_dot &&
                             (!is_batched || cann_release() >= Release::k9_1);
  const aclDataType result = keeps_float32 ? ACL_FLOAT : precision.dtype;
  run([=] { out.write(round_to(result, product(left, right, precision))); });
}

// beta * self + alpha * mat1 @ mat2. The choice of plan is the A2's and A3's.
ACLNN_KERNEL(aclnnAddmm, In self, In mat1, In mat2, InScalar beta, InScalar alpha, Out out,
             int8_t cubeMathType) {
  missing_on(k310B);
  check_floats({self, mat1, mat2, out});
  const CubePrecision precision = choose_precision(mat1, mat2, cubeMathType);
  const bool from_9_0 = cann_release() >= Release::k9_0, from_9_1 = cann_release() >= Release::k9_1;
  check_rank(mat1, 2, 2);
  check_rank(mat2, 2, 2);
  check_rank(self, from_9_0 ? 1 : 0, 2);
  require(mat1.shape[1] == mat2.shape[0], "the columns of mat1 are not the rows of mat2");
  Tensor expected;
  expected.name = "the product";
  expected.shape = {mat1.shape[0], mat2.shape[1]};
  broadcast({self, expected});
  if (!(expected.empty() && out.empty())) check_shape(out, expected.shape);
  const bool is_full = self.shape == expected.shape;
  require(cubeMathType != kGroupedSums || is_full || !from_9_0,
          "with cubeMathType 4, self must have the shape of out");
  if (self.empty() || out.empty()) return;
  const Tensor addend = broadcast_to(self, out.shape);

  // A factor of 0 drops its term, and so any NaN in it.
  const double self_factor = snapped(beta), product_factor = mat1.empty() ? 0 : snapped(alpha);
  if (product_factor == 0) {
    return run([=] { out.write(scaled(addend.read(), self_factor, self.dtype)); });
  }
  copy_unless_transposed(mat1);
  copy_unless_transposed(mat2);
  const bool are_halves = mat1.dtype == mat2.dtype && mat1.dtype != ACL_FLOAT;
  const bool widens = from_9_1 && are_halves && out.dtype == ACL_FLOAT;
  const bool is_row =
      self.rank() > 0 && self.shape.back() == out.shape[1] && self.size() == out.shape[1];
  const bool is_bias = is_row && self_factor == 1 && product_factor == 1 && !widens &&
                       !(mat1.dtype == ACL_BF16 && self.dtype == ACL_FLOAT16);
  const bool is_gemm = are_halves && is_full && self.dtype == mat1.dtype &&
                       (widens || (from_9_0 && cubeMathType == kGroupedSums));

  // The dtypes of the two terms and of their sum. One kernel adds in its float32 accumulator.
  aclDataType self_dtype = ACL_FLOAT, product_dtype = ACL_FLOAT, sum_dtype = precision.dtype;
  if (!is_bias && !is_gemm) {
    const bool is_plain = cubeMathType == kKeepDtype || cubeMathType == kUseHf32;
    const bool adds_in_float32 =
        from_9_1 && are_halves && (cubeMathType == kGroupedSums || (is_plain && self_factor != 0));
    const bool keeps_float32 = out.dtype == ACL_FLOAT && cubeMathType != kUseFloat16;
    if (!widens) self_dtype = self.dtype;
    if (!widens && !adds_in_float32 && !keeps_float32) product_dtype = precision.dtype;
    sum_dtype = self_factor == 0 ? product_dtype : promote(self_dtype, product_dtype);
    add_workspace(out.size() * dtype_size(product_dtype));
  } else if (widens) {
    sum_dtype = ACL_FLOAT;
  }
  run([=] {
    Values sums = round_to(product_dtype, product(mat1, mat2, precision));
    if (product_factor != 1) {
      sums = scaled(std::move(sums), product_factor, is_gemm ? ACL_FLOAT : sum_dtype);
    }
    if (self_factor != 0) {
      const Values terms = scaled(addend.read(), self_factor, self_dtype);
      for (int64_t i = 0; i < sums.count(); ++i) sums.data()[i] += terms.data()[i];
    }
    out.write(round_to(sum_dtype, std::move(sums)));
  });
}
