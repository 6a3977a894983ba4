// Products with an integer operand, as the A2 and A3 compute them.
#include "emulator/kernel.h"
#include "emulator/kernels/cube.h"

using namespace emulator;

namespace {

Tensor with_last_axes_swapped(const Tensor& matrices) {
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < matrices.rank(); ++axis) axes.push_back(axis);
  std::swap(axes[axes.size() - 2], axes.back());
  return transpose(matrices, axes);
}

void check_inner_axis(const Tensor& operand) {
  require(operand.shape[operand.rank() - (is_transposed(operand) ? 2 : 1)] <= kLongestInnerAxis,
          "an innermost axis is longer than 65535", kTilingError);
}

void check_quantized_dtypes(const Tensor& row_scale, const Tensor& column_scale, const Tensor& bias,
                            const Tensor& out) {
  check_emulated(column_scale.dtype != ACL_UINT64 && column_scale.dtype != ACL_INT64,
                 "a packed scale");
  check_dtypes({row_scale}, ACL_FLOAT);
  check_dtypes({out}, {ACL_BF16, row_scale ? ACL_FLOAT16 : ACL_INT32});
  check_dtypes({column_scale}, out.dtype == ACL_FLOAT16 ? ACL_FLOAT : Dtypes{ACL_FLOAT, ACL_BF16});
  check_dtypes({bias},
               out.dtype == ACL_INT32 ? ACL_INT32 : Dtypes{ACL_INT32, ACL_FLOAT, out.dtype});
}

// The weight of aclnnWeightQuantBatchMatmulV2. An int32 holds eight int4, lowest bits first, along
// the axis that is innermost in memory.
struct Weight {
  explicit Weight(const Tensor& given) : stored(given), is_int4(given.dtype == ACL_INT32) {
    check_dtypes({given}, {ACL_INT8, ACL_INT32});
    check_rank(given, 2, 2);
    // Unlike any other operand, one word alone counts as transposed.
    transposed = is_int4 ? given.given_strides == Shape{1, given.shape[0]} : is_transposed(given);
    require(transposed || given.strides.empty(), "weight must be dense or transposed");
    depth = given.shape[0] * (is_int4 && transposed ? 8 : 1);
    columns = given.shape[1] * (is_int4 && !transposed ? 8 : 1);
  }

  Values read() const {
    if (!is_int4) return stored.read();
    const Array<int64_t> words = stored.read<int64_t>();
    Values values(depth * columns);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t n = 0; n < columns; ++n) {
        const int64_t word = words[transposed ? k / 8 * columns + n : (k * columns + n) / 8];
        const int64_t nibble = word >> (transposed ? k : n) % 8 * 4 & 15;
        values[k * columns + n] = (nibble ^ 8) - 8;
      }
    }
    return values;
  }

  // A scale or an offset, with a row for each group.
  Tensor by_group(Tensor table, int64_t groups) const {
    const auto is = [&](const Shape& shape) { return table.shape == shape; };
    require(is({groups, columns}) || (groups == 1 && (is({1}) || is({1, 1}) || is({columns}))),
            "a scale or an offset must have one element, one for each column, or a row of those "
            "for each group");
    require(transposed || table.strides.empty(), "a scale or an offset must be dense");
    // Beside a transposed weight its memory is taken to be transposed too, whatever its strides
    // say.
    if (transposed) table.strides = table.rank() == 2 ? Shape{1, groups} : Shape{};
    return broadcast_to(table, {groups, columns});
  }

  Tensor stored;
  bool is_int4, transposed;
  int64_t depth, columns;
};

// For few rows, the tiling has the rows split into integer terms. Otherwise there are no terms.
IntegerTerms choose_terms(const Tensor& x, const Weight& weight, const Tensor& scale,
                          int64_t group_size) {
  const int64_t rows = x.shape[0];
  const bool is_aligned = weight.depth % 32 == 0 && weight.columns % 32 == 0;
  if (is_transposed(x) || scale.size() == 1 || rows > 64 || !is_aligned) return {};
  if (!weight.is_int4) {
    // The vendor splits groups only for a list of shapes, which any release may extend.
    const bool fits = group_size == 0 || (group_size == 64 && rows <= 8 && !weight.transposed &&
                                          weight.depth % 64 == 0 && weight.columns % 64 == 0);
    return fits ? IntegerTerms{2, 127.499, 254.998} : IntegerTerms{};
  }
  const bool fits = group_size == 0
                        ? weight.transposed && weight.columns >= 2 * rows
                        : (group_size == 64 || group_size == 128) && rows <= group_size / 8 &&
                              weight.depth % group_size == 0 && weight.columns % 64 == 0;
  return fits ? IntegerTerms{3, 7.49, 14.98} : IntegerTerms{};
}

}  // namespace

// int8 by int8, scaled by column and perhaps by row.
ACLNN_KERNEL(aclnnQuantMatmulV5, In x1, In x2, Optional<In> x1Scale, In x2Scale, Unused yScale,
             Unused x1Offset, Unused x2Offset, Unused yOffset, Optional<In> bias, bool transposeX1,
             bool transposeX2, int64_t groupSize, Out out) {
  missing_on(k910 | k310P | k310B);
  for (const Tensor& unknown : Tensors{yScale, x1Offset, yOffset}) {
    require(!unknown || unknown.empty(), "yScale, x1Offset and yOffset must be NULL", kParamNull);
  }
  check_emulated(x1.dtype != ACL_INT32 && x2.dtype != ACL_INT32, "an int4 operand");
  check_emulated(!x2Offset && groupSize == 0, "an offset or a group size");
  check_dtypes({x1, x2}, ACL_INT8);
  check_quantized_dtypes(x1Scale, x2Scale, bias, out);
  for (const Tensor& tensor : Tensors{x1, x2, out}) check_rank(tensor, 2, 6);
  require(!x1.empty() && !x2.empty(), "x1 and x2 must not be empty");

  Tensor left = transposeX1 ? with_last_axes_swapped(x1) : x1;
  Tensor right = transposeX2 ? with_last_axes_swapped(x2) : x2;
  const int64_t rows = left.shape[left.rank() - 2], columns = right.shape.back();
  require(left.shape.back() == right.shape[right.rank() - 2],
          "the columns of x1 are not the rows of x2");
  broadcast_batches(left, right);
  Shape shape = left.shape;
  shape.back() = columns;
  check_shape(out, shape);
  require(x2Scale.shape == Shape{1} || x2Scale.shape == Shape{columns},
          "x2Scale must have one element, or one for each column");
  if (x1Scale) check_shape(x1Scale, {rows});
  require(!bias || bias.shape == Shape{columns} ||
              (out.rank() == 3 && bias.shape == Shape{shape[0], 1, columns}),
          "bias must be [n], or [batch, 1, n] for a result of rank 3");
  for (const Tensor& operand : Tensors{x1, x2}) {
    check_inner_axis(operand);
    copy_unless_transposed(operand);
  }
  copy_unless_dense({x1Scale, x2Scale, bias, out});

  run([=] {
    Values sums = product(left, right, {ACL_INT8, kKeepDtype});
    const Values addends = bias ? broadcast_to(bias, shape).read() : Values(sums.size());
    // An integer bias starts the accumulator, and any other is added after scaling.
    const bool adds_first = bias.dtype == ACL_INT32;
    for (int64_t i = 0; i < sums.count(); ++i) {
      sums[i] = static_cast<int32_t>(static_cast<int64_t>(sums[i] + (adds_first ? addends[i] : 0)));
    }
    // The scale is demanded, but does not touch an int32 result.
    if (out.dtype == ACL_INT32) return out.write(sums);
    const Values by_column = broadcast_to(x2Scale, {columns}).read();
    const Values by_row = x1Scale ? x1Scale.read() : Values(rows, 1);
    for (int64_t i = 0; i < sums.count(); ++i) {
      const double scaled =
          f32(f32(f32(sums[i]) * by_column[i % columns]) * by_row[i / columns % rows]);
      sums[i] = adds_first ? scaled : f32(scaled + addends[i]);
    }
    out.write(sums);
  });
}

// x @ ((weight + offset) * scale) + bias. Despite the name, it takes no batch.
ACLNN_KERNEL(aclnnWeightQuantBatchMatmulV2, In x, In weight, In antiquantScale,
             Optional<In> antiquantOffsetOptional, Unused quantScaleOptional,
             Unused quantOffsetOptional, Optional<In> biasOptional, int antiquantGroupSize,
             Const<Out> y) {
  missing_on(k910 | k310P | k310B);
  check_emulated(!quantScaleOptional && !quantOffsetOptional, "a quantised result");
  check_dtypes({x}, {ACL_FLOAT16, ACL_BF16});
  check_same_dtype({x, antiquantScale, antiquantOffsetOptional, y});
  check_dtypes({biasOptional}, x.dtype == ACL_BF16 ? ACL_FLOAT : ACL_FLOAT16);
  check_rank(x, 2, 2);
  require(is_transposed(x) || x.strides.empty(), "x must be dense or transposed");
  require(y.strides.empty() && biasOptional.strides.empty(), "y and the bias must be dense");
  const Weight w(weight);
  const int64_t rows = x.shape[0], depth = w.depth, columns = w.columns;
  require(x.shape[1] == depth, "the columns of x are not the rows of weight");
  require(!x.empty() && !weight.empty(), "x and weight must not be empty");
  require(std::max({depth, columns, is_transposed(x) ? rows : 0}) <= kLongestInnerAxis,
          "an axis of weight, or the innermost of x, is longer than 65535");
  check_shape(y, {rows, columns});
  const bool has_bias = biasOptional && biasOptional.shape != Shape{0};
  require(
      !has_bias || biasOptional.shape == Shape{columns} || biasOptional.shape == Shape{1, columns},
      "the bias must be [n] or [1, n]");
  require(antiquantGroupSize >= 0 && antiquantGroupSize % 32 == 0 && antiquantGroupSize < depth,
          "antiquantGroupSize must be 0, or a multiple of 32 below k");
  const int64_t group_size = antiquantGroupSize ? antiquantGroupSize : depth;
  const int64_t groups = (depth + group_size - 1) / group_size;
  const Tensor scale = w.by_group(antiquantScale, groups);
  Tensor offset;
  if (antiquantOffsetOptional) {
    check_shape(antiquantOffsetOptional, antiquantScale.shape);
    offset = w.by_group(antiquantOffsetOptional, groups);
  }
  const IntegerTerms terms = choose_terms(x, w, antiquantScale, antiquantGroupSize);
  add_workspace(1);

  run([=] {
    Values factors = x.read(), weights = w.read();
    const Values scales = scale.read(), offsets = offset ? offset.read() : Values(scales.size());
    const auto entry = [&](int64_t i) { return i / columns / group_size * columns + i % columns; };
    for (int64_t i = 0; i < weights.count(); ++i) weights[i] += offsets[entry(i)];
    // The vector unit computes in float16, but not in bfloat16.
    if (!terms.count && x.dtype == ACL_FLOAT16) weights = round_to(x.dtype, std::move(weights));
    for (int64_t i = 0; i < weights.count(); ++i) weights[i] *= scales[entry(i)];
    if (terms.count) {
      for (int64_t i = 0; i < factors.count(); i += group_size) {
        terms.approximate(factors.data() + i, group_size);
      }
    } else {
      weights = round_to(x.dtype, std::move(weights));
    }
    Values sums = product(factors, weights, depth);
    const Values addends = has_bias ? biasOptional.read() : Values(columns);
    for (int64_t i = 0; i < sums.count(); ++i) sums[i] += addends[i % columns];
    y.write(terms.count ? narrowed(y.dtype, std::move(sums)) : sums);
  });
}
