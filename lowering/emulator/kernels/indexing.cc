// Kernels that pick, write or order elements by their index.
#include <numeric>

#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

// `rows` has the shape of `table`, but one row along `dim` for each index. Returns that axis.
int64_t check_rows(const Tensor& table, int64_t dim, const Tensor& index, const Tensor& rows) {
  check_same_dtype({table, rows});
  check_dtypes({index}, kIndices);
  check_max_rank({table, rows});
  check_max_rank({index}, 1);
  const int64_t axis = check_axis(table, dim);
  Shape expected = table.shape;
  if (table.rank() > 0) expected[axis] = index.size();
  check_shape(rows, expected);
  return axis;
}

// Calls visit(in_table, in_rows, length) with the row-major positions of each run of elements.
// No kernel checks or wraps an index. Duplicates come in no promised order: here the last is first.
template <class Visit>
void for_each_row(const Tensor& table, int64_t dim, const Tensor& index, Visit visit) {
  const Axis axis(table.shape, dim);
  const Array<int64_t> indices = index.read<int64_t>();
  for (int64_t outer = 0; outer < axis.outer; ++outer) {
    for (int64_t i = indices.count() - 1; i >= 0; --i) {
      if (indices[i] < 0 || indices[i] >= axis.length)
        detail::out_of_bounds(indices[i], axis.length);
      visit((outer * axis.length + indices[i]) * axis.inner,
            (outer * indices.count() + i) * axis.inner, axis.inner);
    }
  }
}

}  // namespace

ACLNN_KERNEL(aclnnIndexSelect, In self, int64_t dim, In index, Out out) {
  check_dtypes({self}, all_dtypes());
  const int64_t axis = check_rows(self, dim, index, out);
  require(self.rank() > 0 || index.size() <= 1, "self is a scalar, but index has several elements",
          kInnerNull);
  if (self.empty() || index.empty()) return;
  run([=, from = as_bits<Tensor>(self), to = as_bits<Output>(out)] {
    Array<uint64_t> picked(to.size());
    for_each_row(from, axis, index, [&](int64_t in_table, int64_t in_rows, int64_t length) {
      from.load(ACL_UINT64, &picked[in_rows], in_table, length);
    });
    to.write(picked);
  });
}

ACLNN_KERNEL(aclnnInplaceIndexCopy, InOut selfRef, int64_t dim, In index, In source) {
  check_dtypes({selfRef}, torch_dtypes());
  const int64_t axis = check_rows(selfRef, dim, index, source);
  if (selfRef.empty() || index.empty()) return;
  if (axis != 0) add_workspace(selfRef.bytes() + source.bytes());  // it transposes both
  run([=, from = as_bits<Tensor>(source), to = as_bits<Output>(selfRef)] {
    Array<uint64_t> rows = from.read<uint64_t>();
    for_each_row(to, axis, index, [&](int64_t in_table, int64_t in_rows, int64_t length) {
      to.store(ACL_UINT64, &rows[in_rows], in_table, length);
    });
  });
}

// It adds into `self`, although that is const, and then copies it to `out`.
ACLNN_KERNEL(aclnnIndexAdd, Const<InOut> self, int64_t dim, In index, In source, InScalar alpha,
             Out out) {
  check_dtypes({self}, reals_and_bool());
  check_same_dtype({self, out});
  check_shape(out, self.shape);
  const int64_t axis = check_rows(self, dim, index, source);
  if (self.empty() || source.empty()) return;  // and `out` stays unwritten
  run([=] {
    with_exact_type(self.dtype, [&](auto zero) {
      using T = decltype(zero);
      Array<T> rows = source.read<T>(), sums;
      const T factor = alpha.as<T>();
      for_each_row(self, axis, index, [&](int64_t in_table, int64_t in_rows, int64_t length) {
        sums.resize(length);
        self.load(dtype_of<T>(), sums.data(), in_table, length);
        for (int64_t k = 0; k < length; ++k) sums[k] += factor * rows[in_rows + k];
        self.store(dtype_of<T>(), sums.data(), in_table, length);
      });
    });
  });
  if (out.address != self.address) copy(out, self);
}

// Where NaN goes is not promised: here it comes first. Nor is the order of ties unless `stable`.
ACLNN_KERNEL(aclnnSort, In self, bool stable, int64_t dim, bool descending, Out valuesOut,
             Out indicesOut) {
  check_dtypes({self}, floats() | kIntegers | ACL_BOOL);
  check_dtypes({valuesOut}, reals_and_bool());
  check_dtypes({indicesOut}, ACL_INT64);
  check_shape(valuesOut, self.shape);
  check_shape(indicesOut, self.shape);
  run([=, axis = Axis(self.shape, check_axis(self, dim))] {
    with_exact_type(self.dtype, [&](auto zero) {
      const auto keys = self.read<decltype(zero)>();
      auto values = keys;
      Array<int64_t> indices(keys.size()), order(axis.length);
      for (int64_t i = 0; i < axis.lanes(); ++i) {
        const auto key = axis.lane(keys, i);
        stable ? std::iota(order.begin(), order.end(), 0)
               : std::iota(order.rbegin(), order.rend(), 0);
        std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
          const auto x = key(a), y = key(b);
          return x != x ? y == y : descending ? x > y : x < y;
        });
        for (int64_t k = 0; k < axis.length; ++k) {
          axis.lane(values, i)(k) = key(order[k]);
          axis.lane(indices, i)(k) = order[k];
        }
      }
      valuesOut.write(values);
      indicesOut.write(indices);
    });
  });
}
