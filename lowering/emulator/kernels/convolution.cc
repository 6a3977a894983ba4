// Convolutions, by the rules of the A2 and A3. Their 1-D and 2-D device code is not public, so the
// limits on the vendor's pages are kept even where no public source checks them.
#include "emulator/kernels/convolution.h"

#include "emulator/kernels/cube.h"

using namespace emulator;

namespace {

constexpr int kRuntimeError = 361001;

bool all_within(const Shape& values, int64_t least, int64_t most = INT64_MAX) {
  return std::all_of(values.begin(), values.end(),
                     [=](int64_t value) { return value >= least && value <= most; });
}

// The pages give this status for arguments that the device code cannot take.
void limit(bool condition, const char* message) { require(condition, message, kInnerNull); }

void check_layouts(int64_t rank, Tensors tensors) {
  const aclFormat format = rank == 3   ? ACL_FORMAT_NCL
                           : rank == 4 ? ACL_FORMAT_NCHW
                                       : ACL_FORMAT_NCDHW;
  for (const Tensor& tensor : tensors) {
    if (!tensor) continue;
    check_rank(tensor, 3, 5);
    check_rank(tensor, rank, rank);
    if (tensor.format != format) refuse(tensor.name + " must have the format NCL, NCHW or NCDHW");
  }
  check_floats(tensors);
}

// Unlike in a matrix product, kUseFloat16 casts bfloat16 too. The forward page says that it refuses
// bfloat16, and that kKeepDtype refuses float32, but the wrapper accepts both.
CubePrecision cube_precision(Tensors operands, int math_type) {
  require(math_type >= kKeepDtype && math_type <= kUseHf32, "cubeMathType is unknown");
  return {math_type == kUseFloat16 ? ACL_FLOAT16 : promote(operands), math_type};
}

// `padding` has one number for each axis, or where that is allowed a pair: before, then after.
Convolution describe(const Tensor& image, const Tensor& weight, const Tensor& features,
                     const Shape& stride, const Shape& padding, const Shape& dilation,
                     int64_t groups, bool allows_pairs) {
  const size_t rank = image.rank() - 2;
  const bool pairs = allows_pairs && padding.size() == 2 * rank;
  require(stride.size() == rank && dilation.size() == rank,
          "stride and dilation need one number for each spatial axis");
  require(pairs || padding.size() == rank, "padding has the wrong length");
  require(all_within(stride, 1) && all_within(dilation, 1), "stride and dilation must be positive");
  require(all_within(padding, 0), "padding is negative");
  require(groups >= 1 && groups <= 65535, "groups must be from 1 to 65535");
  require(weight.shape[0] % groups == 0 && weight.shape[0] == features.shape[1] &&
              weight.shape[1] * groups == image.shape[1],
          "the channels do not match weight and groups");
  require(image.shape[0] == features.shape[0], "the batch sizes differ");
  Convolution convolution{image.rank() - 2, image.shape[0], groups, image.shape[1],
                          weight.shape[0]};
  for (size_t i = 0; i < rank; ++i) {
    convolution.slides[3 - rank + i] = {
        image.shape[2 + i], weight.shape[2 + i],        features.shape[2 + i],         stride[i],
        dilation[i],        padding[pairs ? 2 * i : i], padding[pairs ? 2 * i + 1 : i]};
  }
  return convolution;
}

// The greatest value of a member along the height and the width. Most limits spare the depth.
int64_t greatest(const Convolution& convolution, int64_t Slide::* member) {
  return std::max(convolution.slides[1].*member, convolution.slides[2].*member);
}

void limit_padding(const Convolution& convolution) {
  limit(
      std::max(greatest(convolution, &Slide::before), greatest(convolution, &Slide::after)) <= 255,
      "padding is over 255");
}

void limit_window(const Convolution& convolution, int64_t longest_kernel, bool limits_depth) {
  limit(greatest(convolution, &Slide::kernel) <= longest_kernel, "the kernel is too long");
  limit(greatest(convolution, &Slide::dilation) <= 255 &&
            (!limits_depth || convolution.slides[0].dilation <= 255),
        "dilation is over 255");
  limit(convolution.rank < 3 || greatest(convolution, &Slide::stride) <= 63, "stride is over 63");
}

// From the public tiling that computes a 3-D image. It serves float32 and groups; other calls may
// go to an older kernel, whose limits are unknown.
void limit_3d_image(const Convolution& convolution, aclDataType dtype) {
  if (convolution.rank < 3 || (dtype != ACL_FLOAT && convolution.groups == 1)) return;
  const auto& [depth, height, width] = convolution.slides;
  limit(depth.stride <= std::min<int64_t>(depth.kernel, 255),
        "along the depth, stride is over the kernel's length or 255");
  limit(std::max(width.image, width.features * width.stride) <= 4096, "the width is over 4096");
  for (const Slide& slide : {height, width}) {
    limit(all_within({slide.reach() - slide.before}, 0, 255),
          "dilation * (kernel - 1) - padding must be from 0 to 255");
    limit(slide.image - slide.features * slide.stride + slide.before <= 255,
          "too much of the image lies past the last window");
  }
}

// With one window, which is the whole image, the wrappers call a matrix product instead.
bool is_one_window(const Convolution& convolution) {
  return convolution.rank > 1 && convolution.groups == 1 &&
         std::all_of(convolution.slides.begin(), convolution.slides.end(), [](const Slide& slide) {
           return slide.image == slide.kernel && slide.dilation == 1 &&
                  slide.before + slide.after == 0;
         });
}

void check_transposed(const Convolution& convolution, const Shape& padding,
                      const Shape& output_padding) {
  const int64_t rank = convolution.rank;
  require(convolution.feature_channels > 0, "input has no channels");
  require(static_cast<int64_t>(output_padding.size()) == rank,
          "outputPadding has the wrong length");
  for (int64_t i = 0; i < rank; ++i) {
    const Slide& slide = convolution.slides[3 - rank + i];
    require(output_padding[i] >= 0 && output_padding[i] < std::max(slide.stride, slide.dilation),
            "outputPadding must be from 0 to below stride or dilation");
    require(slide.room() == (slide.features - 1) * slide.stride + output_padding[i],
            "output has the wrong shape");
    if (convolution.batch == 0 || (rank == 3 && i == 0)) continue;
    // Of four paddings, the wrapper takes the bottom for the left here.
    const int64_t overhang = slide.reach() - padding[i];
    require(overhang <= 255 && (rank < 3 || overhang >= 0),
            "dilation * (kernel - 1) - padding is over 255, or negative in 3-D");
  }
}

// The wrapper turns one long row into a column, with a helper that gives NULL for four paddings.
// It uses that NULL unchecked, so those arguments are refused here.
bool swaps_axes(const Convolution& convolution) {
  const auto& [depth, height, width] = convolution.slides;
  return convolution.rank == 2 && convolution.batch == 1 && convolution.feature_channels <= 768 &&
         width.image > 4096 && height.features == 1 && height.kernel == 1 && height.stride == 1 &&
         height.dilation == 1 && height.before == 0;
}

// The wrapper cuts a signal into long frames that do not overlap, and calls a matrix product.
bool cuts_frames(const Convolution& convolution) {
  const Slide& slide = convolution.slides[2];
  return convolution.rank == 1 && convolution.image_channels == 1 && slide.stride > 63 &&
         slide.stride == slide.kernel && slide.dilation == 1 && slide.before + slide.after == 0;
}

}  // namespace

ACLNN_KERNEL(aclnnConvolution, In input, In weight, Optional<In> bias, InInts stride,
             InInts padding, InInts dilation, bool transposed, Optional<InInts> outputPadding,
             int64_t groups, Out output, int8_t cubeMathType) {
  missing_on(k910);
  require(!transposed || static_cast<bool>(outputPadding), "outputPadding is NULL", kParamNull);
  check_layouts(input.rank(), {input, weight, output});
  check_floats({bias});
  if (bias) check_shape(bias, {output.shape[1]});
  CubePrecision precision = cube_precision({input, weight}, cubeMathType);
  const Tensor &image = transposed ? static_cast<const Tensor&>(output) : input,
               &features = transposed ? input : static_cast<const Tensor&>(output);
  Convolution convolution = describe(image, weight, features, stride, padding, dilation, groups,
                                     input.rank() == 4 || (input.rank() == 3 && !transposed));
  if (transposed) check_transposed(convolution, padding, outputPadding);
  for (const Slide& slide : convolution.slides) {
    require(slide.kernel > 0, "weight has an empty spatial axis");
    if (transposed) continue;
    require(input.empty() || slide.room() >= 0, "the kernel is longer than the padded input");
    require(slide.features == slide.room() / slide.stride + 1, "output has the wrong shape");
  }
  if (output.empty()) return;
  require(!input.empty() && !weight.empty(), "an empty operand needs an empty output");

  const bool is_3d = convolution.rank == 3;
  limit(all_within(input.shape, 1, 1000000) && all_within(weight.shape, 1, 1000000),
        "an axis is longer than 1000000");
  if (is_3d || !transposed) limit_padding(convolution);
  if (is_3d || transposed) limit_window(convolution, transposed ? 255 : 511, transposed);
  if (transposed) {
    require(
        output.dtype != ACL_FLOAT || precision.dtype == ACL_FLOAT || cubeMathType == kUseFloat16,
        "no transposed kernel takes 16 bits to float32", kRuntimeError);
    check_same_dtype({input, output});
    limit(padding.size() != 4 || !swaps_axes(convolution), "one long row takes only two paddings");
    limit_3d_image(convolution, precision.dtype);
  }
  const bool frames = !transposed && cuts_frames(convolution);
  if (frames) {
    // It drops the bias. It also reads the batch as one signal, so a remainder shifts later
    // samples.
    Slide& slide = convolution.slides[2];
    slide.image = slide.features * slide.stride;
    precision.math_type = kKeepDtype;
  }
  run([=] {
    Values source = precision.read(channels_last(input));
    Values taps = precision.read(taps_first(weight)), sums(output.size());
    if (transposed) {
      convolution.accumulate(Convolution::kImage, sums, taps, source);
      if (is_3d) sums = round_to(precision.dtype, sums);  // another kernel adds the bias
    } else {
      convolution.accumulate(Convolution::kFeatures, source, taps, sums);
    }
    if (bias && !frames) {
      const bool is_cast = !transposed && precision.dtype == ACL_FLOAT16;
      const Values offsets = round_to(is_cast ? ACL_FLOAT16 : ACL_FLOAT, bias.read());
      for (int64_t i = 0; i < sums.count(); ++i) sums[i] += offsets[i % offsets.count()];
    }
    channels_last(output).write(round_to(precision.dtype, sums));
  });
}

ACLNN_KERNEL(aclnnConvolutionBackward, In gradOutput, In input, In weight,
             Optional<InInts> biasSizes, InInts stride, InInts padding, InInts dilation,
             bool transposed, InInts outputPadding, int groups, InBools outputMask,
             int8_t cubeMathType, Optional<Out> gradInput, Optional<Out> gradWeight,
             Optional<Out> gradBias) {
  missing_on(k310B);
  require(outputMask.size() == 3, "outputMask needs three entries", kParamNull);
  const bool wants_input = outputMask[0], wants_weight = outputMask[1], wants_bias = outputMask[2];
  require((gradInput || !wants_input) && (gradWeight || !wants_weight) && (gradBias || !wants_bias),
          "an output that outputMask asks for is NULL", kParamNull);
  // An output that is given is checked even if it is not asked for.
  check_layouts(input.rank(), {gradOutput, input, weight, gradInput, gradWeight});
  check_floats({gradBias});
  if (gradInput) check_shape(gradInput, input.shape);
  if (gradWeight) check_shape(gradWeight, weight.shape);
  if (gradBias) check_shape(gradBias, {gradOutput.shape[1]});
  require(gradBias.format == ACL_FORMAT_ND, "gradBias must have the format ND");
  if (wants_input) check_same_dtype({input, gradInput});
  if (wants_bias) check_same_dtype({gradOutput, gradBias});
  const CubePrecision precision = cube_precision({gradOutput, input, weight}, cubeMathType);
  const Tensor &image = transposed ? gradOutput : input,
               &features = transposed ? input : gradOutput;
  const Convolution convolution =
      describe(image, weight, features, stride, padding, dilation, groups, input.rank() == 4);
  require(outputPadding.size() == stride.size() || (input.rank() == 4 && outputPadding.size() == 4),
          "outputPadding has the wrong length");
  require(all_within(outputPadding, 0, transposed ? INT64_MAX : 0),
          "outputPadding is negative, or not 0 for a plain convolution");
  for (size_t i = 0; i < stride.size(); ++i) {
    require(outputPadding[i] < stride[i], "outputPadding must be below stride");
  }
  const bool is_empty = input.empty() || weight.empty();
  for (const Slide& slide : convolution.slides) {
    require(slide.room() >= 0 || (is_empty && transposed),
            "the kernel is longer than the padded input");
    require(is_empty || slide.features == slide.room() / slide.stride + 1,
            "gradOutput has the wrong shape");
  }
  if (is_empty) {
    require(!wants_input || input.shape[0] == 0 || input.shape[1] == 0,
            "with an empty operand, gradInput needs an empty batch or no channels");
    require(!wants_bias || biasSizes == gradBias.shape,
            "with an empty operand, biasSizes is needed");
    require(!transposed || input.shape[1] > 0, "input has no channels");
    return run([=] {
      if (wants_weight) gradWeight.write(Values(gradWeight.size()));
      if (wants_bias) gradBias.write(Values(gradBias.size()));  // whatever gradOutput holds
    });
  }
  require(!gradOutput.empty(), "gradOutput is empty");

  // The page gives these for a plain convolution. That they hold for a transposed one is inferred.
  limit_padding(convolution);
  limit_window(convolution, 255, true);
  const bool is_product = !transposed && is_one_window(convolution);
  if (is_product && convolution.rank == 3 && cann_release() < Release::k9_0) {
    // The wrapper would ignore the strides and give a wrong result.
    require(gradOutput.strides.empty() && (!wants_input || weight.strides.empty()) &&
                (!wants_weight || input.strides.empty()),
            "before CANN 9.0, the operands of a single 3-D window must be dense");
  }
  if (wants_input && !transposed && !is_product) limit_3d_image(convolution, precision.dtype);

  // The weight's gradient is summed in float32, and usually leaves in it.
  aclDataType weight_dtype =
      is_product && cann_release() < Release::k9_1 ? precision.dtype : ACL_FLOAT;
  if (wants_weight && groups > 1 && precision.dtype != ACL_FLOAT && gradWeight.dtype == ACL_FLOAT) {
    require(convolution.rank < 3, "with groups, 16-bit operands cannot give a float32 gradWeight");
    weight_dtype = ACL_FLOAT16;  // the wrapper repacks it in float16, even from bfloat16
  }
  run([=] {
    Values gradient = precision.read(channels_last(gradOutput));
    const auto accumulate = [&](Convolution::Unknown unknown, Values& inputs, Values& taps) {
      convolution.accumulate(unknown, transposed ? gradient : inputs, taps,
                             transposed ? inputs : gradient);
    };
    // Everything is read before anything is written, in case an output is also an operand.
    Values input_sums(input.size()), weight_sums(weight.size()), bias_sums(gradOutput.shape[1]);
    if (wants_input) {
      Values taps = precision.read(taps_first(weight));
      accumulate(transposed ? Convolution::kFeatures : Convolution::kImage, input_sums, taps);
    }
    if (wants_weight) {
      Values inputs = precision.read(channels_last(input));
      accumulate(Convolution::kWeight, inputs, weight_sums);
    }
    if (wants_bias) {
      const Values terms = channels_last(gradOutput).read();  // not rounded by the matrix unit
      for (int64_t i = 0; i < terms.count(); ++i) bias_sums[i % bias_sums.count()] += terms[i];
      gradBias.write(bias_sums);
    }
    if (wants_input) channels_last(gradInput).write(round_to(precision.dtype, input_sums));
    if (wants_weight) taps_first(gradWeight).write(round_to(weight_dtype, weight_sums));
  });
}
