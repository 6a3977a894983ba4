#include "emulator/kernels/cube.h"

#include <cstring>
#include <numeric>

namespace emulator {
namespace {

// Adds the products of `factors` and the `count` rows of `terms` to `sums`.
void add_products(const double* factors, const double* terms, int64_t count, int64_t columns,
                  double* __restrict sums) {
  int64_t k = 0;
  // Four rows at once spare most loads and stores of the sums.
  for (; k + 4 <= count; k += 4, terms += 4 * columns) {
    for (int64_t i = 0; i < columns; ++i) {
      sums[i] += factors[k] * terms[i] + factors[k + 1] * terms[columns + i] +
                 factors[k + 2] * terms[2 * columns + i] + factors[k + 3] * terms[3 * columns + i];
    }
  }
  for (; k < count; ++k, terms += columns) {
    for (int64_t i = 0; i < columns; ++i) sums[i] += factors[k] * terms[i];
  }
}

// Separate sums let the compiler use vectors.
double dot(const double* left, const double* right, int64_t length) {
  constexpr int64_t kLanes = 8;
  double sums[kLanes] = {};
  const int64_t whole = length - length % kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) sums[lane] += left[i + lane] * right[i + lane];
  }
  return std::inner_product(left + whole, left + length, right + whole,
                            std::accumulate(sums, sums + kLanes, 0.0));
}

}  // namespace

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

Values product(const Values& left, const Values& right, int64_t depth) {
  const int64_t rows = left.count() / depth, columns = right.count() / depth;
  Values products(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    add_products(left.data() + row * depth, right.data(), depth, columns,
                 products.data() + row * columns);
  }
  return products;
}

// A layer's weights may be large, so `right` is read a few lines at a time, in the order of memory.
Values product(const Tensor& left, const Tensor& right, const CubePrecision& precision) {
  constexpr int64_t kLines = 4;
  const int64_t last = right.rank() - 1, depth = left.shape.back(), columns = right.shape[last];
  const int64_t rows = left.shape[left.rank() - 2];
  const int64_t batches = element_count(Shape(left.shape.begin(), left.shape.end() - 2));
  const Values factors = precision.read(left);
  const bool by_columns = strides_of(right)[last - 1] == 1 && depth > 1;
  std::vector<int64_t> axes(right.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (by_columns) std::swap(axes[last - 1], axes[last]);
  const Tensor stored = transpose(right, axes);
  const int64_t lines = stored.shape[last - 1], length = stored.shape[last];

  Values products(batches * rows * columns), terms;
  for (int64_t batch = 0; batch < batches; ++batch) {
    for (int64_t first = 0; first < lines; first += kLines) {
      const int64_t count = std::min(kLines, lines - first);
      terms.resize(count * length);
      stored.load(ACL_DOUBLE, terms.data(), (batch * lines + first) * length, terms.count());
      terms = precision.rounded(right.dtype, std::move(terms));
      for (int64_t row = batch * rows; row < (batch + 1) * rows; ++row) {
        const double* const row_factors = factors.data() + row * depth;
        double* const sums = products.data() + row * columns;
        if (!by_columns) add_products(row_factors + first, terms.data(), count, columns, sums);
        for (int64_t i = 0; by_columns && i < count; ++i) {
          sums[first + i] = dot(row_factors, terms.data() + i * depth, depth);
        }
      }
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
