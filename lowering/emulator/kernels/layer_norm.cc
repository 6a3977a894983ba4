#include <cstring>

#include "emulator/kernel.h"

using namespace emulator;

namespace {

// Returns the shape of the mean: that of the input, with 1 for each normalised axis.
Shape check_inputs(const Tensor& input, const Shape& normalised, const Tensor& weight,
                   const Tensor& bias) {
  check_floats({input});
  check_max_rank({input});
  require(!normalised.empty() && normalised.size() <= input.shape.size() &&
              std::equal(normalised.rbegin(), normalised.rend(), input.shape.rbegin()),
          "normalizedShape must be the last axes of input, and at least one");
  for (const Tensor& parameter : Tensors{weight, bias}) {
    if (!parameter) continue;
    check_dtypes({parameter}, {input.dtype, ACL_FLOAT});
    check_shape(parameter, normalised);
  }
  if (weight && bias) check_same_dtype({weight, bias});
  Shape rows = input.shape;
  std::fill(rows.end() - normalised.size(), rows.end(), 1);
  return rows;
}

// Whether the wrapper's last step can copy a result of this shape into `out`.
bool fits(const Tensor& out, const Shape& shape) {
  return out.shape == shape || (out.size() == 1 && element_count(shape) == 1);
}

Values read_or(const Tensor& tensor, int64_t count, double otherwise) {
  return tensor ? tensor.read() : Values(count, otherwise);
}

// The A2's open kernels round to bfloat16 with ties away from zero. This moves a tie that way.
void break_bfloat16_ties(Values& values) {
  for (double& value : values) {
    const float number = value;
    uint32_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    if ((bits & 0xFFFF) == 0x8000) value = std::nextafter(number, 2 * number);
  }
}

// The wrapper picks LayerNormV4 for these, and otherwise LayerNormV3, whose code is not public.
bool uses_v4(aclDataType input, aclDataType parameters, int64_t width) {
  if (!on(kA2 | kA3)) return on(k950);
  if (width < 64) return width * dtype_size(input) % 32 != 0;
  return parameters == ACL_BF16 && (width == 1024 || width == 4096);
}

}  // namespace

ACLNN_KERNEL(aclnnLayerNorm, In input, InInts normalizedShape, Optional<In> weightOptional,
             Optional<In> biasOptional, double eps, Out out, Optional<Out> meanOutOptional,
             Optional<Out> rstdOutOptional) {
  missing_on(k310P);
  const Tensor weight = weightOptional, bias = biasOptional;
  const Output meanOut = meanOutOptional, rstdOut = rstdOutOptional;
  const Shape row_shape = check_inputs(input, normalizedShape, weight, bias);
  check_same_dtype({input, out});  // only the page asks this
  check_shape(out, input.shape);
  // The page wants the input's dtype here too, but torch_npu always passes float32.
  check_floats({meanOut, rstdOut});
  check_max_rank({meanOut, rstdOut});
  const int64_t rows = element_count(row_shape), width = element_count(normalizedShape);
  for (const Tensor& statistic : Tensors{meanOut, rstdOut}) {
    if (!statistic || statistic.empty()) continue;
    if (on(k950) && cann_release() >= Release::k9_1) check_shape(statistic, row_shape);
  }
  if (rows == 0) return;
  if (width == 0) {
    return run([=] {
      if (meanOut) meanOut.write(Values(meanOut.size(), 0));
      if (rstdOut) rstdOut.write(Values(rstdOut.size(), NAN));
    });
  }
  require((!meanOut || fits(meanOut, row_shape)) && (!rstdOut || fits(rstdOut, row_shape)),
          "mean and rstd must have the input's shape, with 1 for each normalised axis", kInnerNull);
  const aclDataType parameters = weight ? weight.dtype : bias ? bias.dtype : input.dtype;
  const bool v4 = uses_v4(input.dtype, parameters, width);
  // V3 gives its statistics in the dtype of the parameters, whatever they are then cast to.
  const aclDataType statistics = v4 ? ACL_FLOAT : parameters;
  const bool ties_away = v4 && !on(k950) && input.dtype == ACL_BF16;
  add_workspace(input.bytes());
  run([=] {
    const Values gains = read_or(weight, width, 1), shifts = read_or(bias, width, 0);
    const double *const gain = gains.data(), *const shift = shifts.data();
    Values values = input.read(), means(rows), scales(rows);
    // Two passes, with each term scaled before it is summed. V3 is taken to do as V4 does.
    const float share = 1.0f / width;
    for (int64_t row = 0; row < rows; ++row) {
      double* const x = values.data() + row * width;
      double total = 0, variance = 0;
      for (int64_t i = 0; i < width; ++i) total += static_cast<float>(x[i]) * share;
      const float mean = means[row] = f32(total);
      for (int64_t i = 0; i < width; ++i) {
        const float centred = x[i] = static_cast<float>(x[i]) - mean;
        variance += centred * centred * share;
      }
      const double scale = scales[row] = f32(1 / std::sqrt(f32(variance) + f32(eps)));
      for (int64_t i = 0; i < width; ++i) x[i] = x[i] * scale * gain[i] + shift[i];
    }
    if (ties_away) break_bfloat16_ties(values);
    out.write(values);
    if (meanOut) meanOut.write(round_to(statistics, means));
    if (rstdOut) rstdOut.write(round_to(statistics, scales));
  });
}

ACLNN_KERNEL(aclnnLayerNormBackward, In gradOut, In input, InInts normalizedShape, In mean, In rstd,
             Optional<In> weightOptional, Optional<Untouched<In>> biasOptional, InBools outputMask,
             Optional<Out> gradInputOut, Optional<Out> gradWeightOut, Optional<Out> gradBiasOut) {
  missing_on(k310B);
  require(outputMask.size() == 3, "outputMask must have three elements");
  const std::vector<Output> outputs = {gradInputOut, gradWeightOut, gradBiasOut};
  for (int i = 0; i < 3; ++i) {
    require(!outputMask[i] || outputs[i], "an output that outputMask asks for is NULL", kParamNull);
  }
  const Tensor weight = weightOptional;
  const Shape row_shape = check_inputs(input, normalizedShape, weight, biasOptional);
  const int64_t rows = element_count(row_shape), width = element_count(normalizedShape);
  check_same_dtype({input, gradOut});
  check_shape(gradOut, input.shape);
  check_floats({outputs[0], outputs[1], outputs[2]});
  // The wrapper takes any floats with one element for each row. The rest is from the page.
  check_same_floats({mean, rstd});
  require(dtype_size(mean.dtype) >= dtype_size(input.dtype), "mean is narrower than input");
  check_shape(mean, row_shape);
  check_shape(rstd, row_shape);

  if (outputMask[0]) check_shape(outputs[0], input.shape);
  std::vector<bool> written = outputMask;
  for (int i : {1, 2}) {
    if (!outputMask[i]) continue;
    // The page wants the weight's dtype, and torch_npu always passes float32.
    check_dtypes({outputs[i]}, {weight ? weight.dtype : input.dtype, ACL_FLOAT});
    check_max_rank({outputs[i]});
    require(outputs[i].size() == width, "a parameter's gradient has the wrong number of elements");
    // With another shape the last copy fails, and the wrapper drops that error.
    written[i] = rows == 0 || fits(outputs[i], normalizedShape);
  }
  const bool ties_away = on(kA2 | kA3) && input.dtype == ACL_BF16;
  add_workspace(input.bytes());
  run([=] {
    const Values means = mean.read(), scales = rstd.read(), gains = read_or(weight, width, 1);
    Values values = input.read(), slopes = gradOut.read(), gain_slopes(width), shift_slopes(width);
    const double* const gain = gains.data();
    double *const gain_slope = gain_slopes.data(), *const shift_slope = shift_slopes.data();
    for (int64_t row = 0; row < rows; ++row) {
      double *const x = values.data() + row * width, *const slope = slopes.data() + row * width;
      const double centre = means[row], scale = scales[row];
      double level = 0, along = 0;
      for (int64_t i = 0; i < width; ++i) {
        x[i] = (x[i] - centre) * scale;
        gain_slope[i] += slope[i] * x[i];
        shift_slope[i] += slope[i];
        slope[i] *= gain[i];
        level += slope[i];
        along += slope[i] * x[i];
      }
      for (int64_t i = 0; i < width; ++i) {
        slope[i] = scale * (slope[i] - (level + x[i] * along) / width);
      }
    }
    if (ties_away) break_bfloat16_ties(slopes);
    if (written[0]) outputs[0].write(round_to(input.dtype, slopes));
    if (written[1]) outputs[1].write(gain_slopes);
    if (written[2]) outputs[2].write(shift_slopes);
  });
}
