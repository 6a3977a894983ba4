#include "emulator/kernels/cube.h"

#include <cstring>

namespace emulator {

// Setting the last bit of a float32 breaks a tie away from zero, and moves nothing else across one.
Values narrowed(aclDataType dtype, Values values) {
  if (dtype == ACL_FLOAT) return round_to(dtype, std::move(values));
  for (double& value : values) {
    float single = static_cast<float>(value);
    uint32_t bits;
    std::memcpy(&bits, &single, sizeof bits);
    bits |= std::isfinite(single);
    std::memcpy(&single, &bits, sizeof bits);
    value = single;
  }
  return round_to(dtype, std::move(values));
}

bool is_transposed(const Tensor& operand) {
  if (operand.rank() < 2) return false;
  const int64_t last = operand.rank() - 1;
  Tensor stored;
  stored.shape = operand.shape;
  std::swap(stored.shape[last - 1], stored.shape[last]);
  Shape strides = strides_of(stored);
  std::swap(strides[last - 1], strides[last]);
  return strides == operand.given_strides && operand.shape[last - 1] * operand.shape[last] != 1;
}

void copy_unless_transposed(const Tensor& operand) {
  if (!is_transposed(operand)) copy_unless_dense({operand});
}

void broadcast_batches(Tensor& left, Tensor& right) {
  Tensor left_batch = left, right_batch = right;
  left_batch.shape.resize(left.rank() - 2);
  right_batch.shape.resize(right.rank() - 2);
  const Shape batch = broadcast({left_batch, right_batch});
  for (Tensor* operand : {&left, &right}) {
    Shape shape = batch;
    shape.insert(shape.end(), operand->shape.end() - 2, operand->shape.end());
    *operand = broadcast_to(*operand, shape);
  }
}

Values product(const Values& left, const Shape& left_shape, const Values& right, int64_t columns) {
  const int64_t rows = left_shape[left_shape.size() - 2], depth = left_shape.back();
  const int64_t all_rows = element_count(Shape(left_shape.begin(), left_shape.end() - 1));
  Values products(all_rows * columns);
  for (int64_t row = 0; row < all_rows; ++row) {
    double* const sums = products.data() + row * columns;
    for (int64_t k = 0; k < depth; ++k) {
      const double factor = left[row * depth + k];
      const double* const terms = right.data() + (row / rows * depth + k) * columns;
      for (int64_t column = 0; column < columns; ++column) sums[column] += factor * terms[column];
    }
  }
  return products;
}

void IntegerTerms::approximate(double* row, int64_t length) const {
  if (!std::all_of(row, row + length, [](double x) { return std::isfinite(x); })) {
    std::fill_n(row, length, NAN);
    return;
  }
  double largest = 0;
  for (int64_t i = 0; i < length; ++i) largest = std::max(largest, std::abs(row[i]));
  // Whatever integers 0/0 gives, they are multiplied by 0.
  if (largest == 0) return;
  const double unit = largest / first_scale / std::pow(next_scale, count - 1);
  for (int64_t i = 0; i < length; ++i) {
    double rest = row[i] / largest * first_scale, total = 0;
    for (int term = 0; term < count; ++term) {
      total = total * next_scale + std::nearbyint(rest);
      rest = (rest - std::nearbyint(rest)) * next_scale;
    }
    row[i] = total * unit;
  }
}

}  // namespace emulator
