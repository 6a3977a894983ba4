// Batch normalisation. Despite its name, saveInvstd holds the biased variance, with no eps. Only
// on the 950 is it 1 / sqrt(variance + eps).
#include <cstring>

#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

void check_per_channel(Tensors tensors, const Tensor& input) {
  for (const Tensor& tensor : tensors) {
    if (tensor) check_shape(tensor, {input.shape[1]});
  }
}

// The wrappers relabel every other rank. They pass these two on to kernels that are not public,
// and for those the pages rule out ND. The 950's channels-last formats are not emulated.
void check_layout(const Tensor& input) {
  check_rank(input, 2, 8);
  require(input.rank() != 4 || input.format == ACL_FORMAT_NCHW, "an input of rank 4 must be NCHW");
  require(input.rank() != 5 || input.format == ACL_FORMAT_NCDHW,
          "an input of rank 5 must be NCDHW");
}

// The wrappers copy this result out with no cast.
void check_uncast(const Tensor& out, const Tensor& input) {
  require(out.dtype == input.dtype, "the result must have the input's dtype", kInnerNull);
}

// The wrappers fill a missing tensor with a constant.
Values per_channel(const Tensor& tensor, int64_t channels, double otherwise) {
  return tensor ? tensor.read() : Values(channels, otherwise);
}

// Calls visit(channel, index) for each row-major index.
template <class Visit>
void for_each_element(const Shape& shape, Visit visit) {
  const int64_t width = element_count({shape.begin() + 2, shape.end()});
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const int64_t channel = row % shape[1];
    for (int64_t i = row * width; i < (row + 1) * width; ++i) visit(channel, i);
  }
}

double inverse_deviation(double variance, double eps) {
  return f32(1 / std::sqrt(f32(variance + f32(eps))));
}

struct Moments {
  Values mean, variance;
};

// BatchNormV3 subtracts the mean before it squares.
Moments centred_moments(const Values& x, const Shape& shape) {
  const int64_t channels = shape[1], count = x.count() / channels;
  Values mean(channels), variance(channels);
  for_each_element(shape, [&](int64_t c, int64_t i) { mean[c] += x[i]; });
  for (double& total : mean) total = f32(total / count);
  for_each_element(shape, [&](int64_t c, int64_t i) {
    const double centred = f32(x[i] - mean[c]);
    variance[c] += f32(centred * centred);
  });
  for (double& total : variance) total = f32(total / count);
  return {mean, variance};
}

// BNTrainingReduce hands on only float32 sums of x and of its square, so the variance cancels.
// That nothing keeps it from going below 0 is inferred from the page of BNTrainingUpdateV3.
Moments raw_moments(const Values& x, const Shape& shape) {
  const int64_t channels = shape[1], count = x.count() / channels;
  Values mean(channels), variance(channels);
  for_each_element(shape, [&](int64_t c, int64_t i) {
    mean[c] += x[i];
    variance[c] += f32(x[i] * x[i]);
  });
  const double share = f32(1.0 / count);
  for (int64_t c = 0; c < channels; ++c) {
    mean[c] = f32(f32(mean[c]) * share);
    variance[c] = f32(f32(f32(variance[c]) * share) - f32(mean[c] * mean[c]));
  }
  return {mean, variance};
}

void update_running(const Output& running, const Values& batch, float weight, float momentum) {
  if (!running) return;
  Values values = running.read();
  for (int64_t c = 0; c < values.count(); ++c) {
    values[c] = f32(f32(values[c] * (1 - momentum)) + f32(batch[c] * weight));
  }
  running.write(values);
}

// Moves a value that lies midway between two of bfloat16 away from zero.
double break_bfloat16_tie(float number) {
  uint32_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  return (bits & 0xFFFF) == 0x8000 ? std::nextafter(number, 2 * number) : number;
}

}  // namespace

ACLNN_KERNEL(aclnnBatchNorm, In input, Optional<In> weight, Optional<In> bias,
             Optional<InOut> runningMean, Optional<InOut> runningVar, bool training,
             double momentum, double eps, Out output, Optional<Out> saveMean,
             Optional<Out> saveInvstd) {
  missing_on(k310B);
  // With an empty input the wrapper does not check this, and follows the NULL pointer.
  require((saveMean && saveInvstd) || !(training || input.empty()),
          "saveMean and saveInvstd must be given in training, and for an empty input", kParamNull);
  if (input.empty()) {
    return run([=] {
      saveMean.write(Values(saveMean.size(), 0));
      saveInvstd.write(Values(saveInvstd.size(), NAN));
    });
  }
  check_floats({input, output, weight, bias, runningMean, runningVar});
  check_same_format(input, output);
  check_layout(input);
  check_shape(output, input.shape);
  check_per_channel({weight, bias, runningMean, runningVar}, input);
  if (training) {
    check_floats({saveMean, saveInvstd});
    check_per_channel({saveMean, saveInvstd}, input);
  }
  check_uncast(output, input);

  const int64_t channels = input.shape[1], count = input.size() / channels;
  const bool saves_inverse = on(k950);
  const bool v3 = on(k950) || (on(kA2 | kA3) && training && channels >= 64);
  const bool ties_away = v3 && !on(k950) && input.dtype == ACL_BF16;
  add_workspace(input.bytes());
  run([=] {
    Values x = input.read();
    const Moments moments = !training ? Moments{per_channel(runningMean, channels, 0),
                                                per_channel(runningVar, channels, 1)}
                            : v3      ? centred_moments(x, input.shape)
                                      : raw_moments(x, input.shape);
    const Values shift = per_channel(bias, channels, 0);
    Values gain = per_channel(weight, channels, 1), inverse(channels);
    for (int64_t c = 0; c < channels; ++c) {
      inverse[c] = inverse_deviation(moments.variance[c], eps);
      gain[c] = f32(gain[c] * inverse[c]);
    }
    for_each_element(input.shape, [&](int64_t c, int64_t i) {
      // Inferred: the kernels that are not public fold the mean into the shift, which cancels.
      x[i] = v3 ? f32(f32(f32(x[i] - moments.mean[c]) * gain[c]) + shift[c])
                : f32(f32(x[i] * gain[c]) + f32(shift[c] - f32(moments.mean[c] * gain[c])));
      if (ties_away) x[i] = break_bfloat16_tie(x[i]);
    });
    output.write(x);
    if (!training) return;
    saveMean.write(moments.mean);
    saveInvstd.write(saves_inverse ? inverse : moments.variance);
    // The running variance is the unbiased one. V3 makes it NaN for one element in each channel,
    // and the others are taken to do the same.
    const float correction = count == 1 ? NAN : count / (count - 1.0);
    update_running(runningMean, moments.mean, momentum, momentum);
    update_running(runningVar, moments.variance, correction * f32(momentum), momentum);
  });
}

ACLNN_KERNEL(aclnnBatchNormBackward, In gradOut, In input, Optional<In> weight,
             Optional<In> runningMean, Optional<In> runningVar, Optional<In> saveMean,
             Optional<In> saveInvstd, bool training, double eps, InBools outputMask,
             Optional<Out> gradInput, Optional<Out> gradWeight, Optional<Out> gradBias) {
  missing_on(k310P | k310B);
  // The parameters' gradients should then be 0, but they are not written.
  if (input.empty() || gradOut.empty()) return;
  // Except on the 950, the wrapper reads past the end of a mask of one or two.
  require(on(k950) ? outputMask.size() == 3 : outputMask.size() >= 3,
          "outputMask must have three elements", kParamNull);
  std::vector<Output> outputs = {gradInput, gradWeight, gradBias};
  for (int i = 0; i < 3; ++i) {
    require(!outputMask[i] || outputs[i], "an output that outputMask asks for is NULL", kParamNull);
    if (!outputMask[i]) outputs[i] = Output();
  }
  check_same_floats({input, gradOut});
  check_floats({weight, runningMean, runningVar, saveMean, saveInvstd});
  check_floats({outputs[0], outputs[1], outputs[2]});
  if (on(k950)) {
    check_dtypes({weight, runningMean, runningVar, saveMean, saveInvstd}, {input.dtype, ACL_FLOAT});
    if (runningMean && runningVar) check_same_dtype({runningMean, runningVar});
    if (saveMean && saveInvstd) check_same_dtype({saveMean, saveInvstd});
    if (outputs[0]) check_same_dtype({input, outputs[0]});
    if (weight) check_dtypes({outputs[1], outputs[2]}, {weight.dtype, ACL_FLOAT});
    if (gradWeight && gradBias) check_same_dtype({gradWeight, gradBias});
  }
  check_same_format(gradOut, input);
  check_layout(input);
  check_shape(gradOut, input.shape);
  check_per_channel({weight, runningMean, runningVar}, input);
  // Only the 950's wrapper checks the rest of these shapes. For the others the page asks them.
  check_per_channel({outputs[1], outputs[2]}, input);
  for (const Tensor& saved : Tensors{saveMean, saveInvstd}) {
    const bool may_be_empty = cann_release() >= Release::k9_0 && saved.shape == Shape{0};
    if (training || (on(k950) && !may_be_empty)) check_per_channel({saved}, input);
  }
  if (outputs[0]) {
    check_same_format(gradOut, outputs[0]);
    check_shape(outputs[0], input.shape);
    check_uncast(outputs[0], input);
  }

  const int64_t channels = input.shape[1], count = input.size() / channels;
  const bool given_inverse = training && on(k950);
  add_workspace(input.bytes());
  run([=] {
    const Values mean = per_channel(training ? Tensor(saveMean) : Tensor(runningMean), channels, 0);
    const Values gain = per_channel(weight, channels, 1);
    Values inverse = per_channel(training ? Tensor(saveInvstd) : Tensor(runningVar), channels, 1);
    if (!given_inverse) {
      for (double& value : inverse) value = inverse_deviation(value, eps);
    }
    Values x = input.read(), slope = gradOut.read(), gain_slope(channels), shift_slope(channels);
    for_each_element(input.shape, [&](int64_t c, int64_t i) {
      x[i] = (x[i] - mean[c]) * inverse[c];
      gain_slope[c] += slope[i] * x[i];
      shift_slope[c] += slope[i];
    });
    for_each_element(input.shape, [&](int64_t c, int64_t i) {
      if (training) slope[i] -= (shift_slope[c] + x[i] * gain_slope[c]) / count;
      slope[i] *= gain[c] * inverse[c];
    });
    if (outputs[0]) outputs[0].write(slope);
    if (outputs[1]) outputs[1].write(round_to(ACL_FLOAT, gain_slope));
    if (outputs[2]) outputs[2].write(round_to(ACL_FLOAT, shift_slope));
  });
}
