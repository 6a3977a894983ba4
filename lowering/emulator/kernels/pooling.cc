// Pooling over the last two axes of [N,] C, H, W, as on the A2 and A3.
#include "emulator/kernels/tensor_dtypes.h"

using namespace emulator;

namespace {

using Ints = std::vector<int64_t>;

// How the windows slide along one axis.
struct Slide {
  int64_t length, kernel, stride, pad, count;

  int64_t start(int64_t window) const { return window * stride - pad; }
  int64_t first(int64_t window) const { return std::max<int64_t>(start(window), 0); }
  int64_t end(int64_t window) const { return std::min(start(window) + kernel, length); }
  // What ceilMode adds beyond the padding never counts.
  int64_t extent(int64_t window, bool with_padding) const {
    if (!with_padding) return end(window) - first(window);
    return std::min(kernel, length + pad - start(window));
  }
  bool fits() const { return kernel <= length + 2 * pad; }
};

// Windows are numbered as the elements of the pooled tensor are.
struct Windows {
  // `truncates` rounds the count of steps toward zero, so a kernel may exceed the padded image.
  Windows(const Tensor& self, const Ints& kernel, const Ints& stride, const Ints& padding,
          bool ceil_mode, bool truncates = false) {
    check_rank(self, 3, 4);
    require(kernel.size() == 1 || kernel.size() == 2, "kernelSize needs 1 or 2 numbers");
    require(stride.size() <= 2, "the stride needs at most 2 numbers");
    require(padding.size() == 1 || padding.size() == 2, "the padding needs 1 or 2 numbers");
    const auto slide = [&](int64_t length, int64_t size, int64_t step, int64_t pad) {
      require(size > 0 && step > 0, "kernelSize and the stride must be positive");
      require(pad >= 0 && pad <= size / 2, "the padding must be from 0 to half of kernelSize");
      const int64_t room = length + 2 * pad - size + (ceil_mode ? step - 1 : 0);
      int64_t count = room < 0 && !truncates ? 0 : room / step + 1;
      if (ceil_mode && (count - 1) * step >= length + pad) --count;
      require(length > 0 && count > 0, "no window fits in self");
      return Slide{length, size, step, pad, count};
    };
    const Ints& steps = stride.empty() ? kernel : stride;
    shape = self.shape;
    int64_t &height = shape[self.rank() - 2], &width = shape.back();
    down = slide(height, kernel.front(), steps.front(), padding.front());
    across = slide(width, kernel.back(), steps.back(), padding.back());
    height = down.count;
    width = across.count;
    channels = shape[self.rank() - 3];
    require(channels > 0, "self has no channels");
  }

  int64_t image_size() const { return down.length * across.length; }
  int64_t per_image() const { return down.count * across.count; }
  int64_t image_start(int64_t window) const { return window / per_image() * image_size(); }
  int64_t row(int64_t window) const { return window / across.count % down.count; }
  int64_t column(int64_t window) const { return window % across.count; }

  // Visits the window's indices within its image, in row-major order and without the padding.
  template <class Visit>
  void for_each_index(int64_t window, Visit visit) const {
    const int64_t bottom = down.end(row(window));
    const int64_t left = across.first(column(window)), right = across.end(column(window));
    for (int64_t y = down.first(row(window)); y < bottom; ++y) {
      for (int64_t x = left; x < right; ++x) visit(y * across.length + x);
    }
  }

  Slide down, across;
  Shape shape;
  int64_t channels;
};

void check_max_pool(const Tensor& self, const Tensor& pooled, const Windows& windows,
                    const Ints& dilation) {
  check_same_dtype({self, pooled});
  require(self.format == pooled.format, "the tensors differ in format");
  require(dilation == Ints{1} || dilation == Ints{1, 1}, "dilation must be 1");
  check_shape(pooled, windows.shape);
}

// aclnnAvgPool2d hands its work to one of three kernels.
enum class Averager { kReduceMean, kMatrixUnit, kVectorUnit };

Averager choose_averager(const Windows& windows, bool ceil_mode, int64_t divisor) {
  const Slide &down = windows.down, &across = windows.across;
  const auto is_whole = [](const Slide& s) { return s.kernel == s.length && s.pad == 0; };
  if (is_whole(down) && is_whole(across)) return Averager::kReduceMean;
  const bool is_strip = down.length >= 2 * across.length || across.length >= 2 * down.length;
  const bool is_small =
      down.kernel * across.kernel <= 255 || std::max(down.kernel, across.kernel) <= 20;
  return is_small && !is_strip && !ceil_mode && std::abs(divisor) <= 255 && windows.channels < 65536
             ? Averager::kMatrixUnit
             : Averager::kVectorUnit;
}

// The matrix unit multiplies 16 channels at a time by a diagonal matrix, and 0 times an infinity or
// NaN is NaN. This is inferred from the weights that it is given: its device code is not public.
Values leak_between_channels(const Values& sums, const Windows& windows) {
  Values leaked = sums;
  for (int64_t window = 0; window < sums.count(); ++window) {
    if (std::isfinite(sums[window])) continue;
    const int64_t channel = window / windows.per_image() % windows.channels;
    const int64_t first = channel / 16 * 16, end = std::min(first + 16, windows.channels);
    for (int64_t other = first; other < end; ++other) {
      if (other != channel) leaked[window + (other - channel) * windows.per_image()] = NAN;
    }
  }
  return leaked;
}

}  // namespace

// The first of equal maxima wins, or else the last NaN. The vendor's page disowns NaN and -inf, but
// the device code provides for both, and counts on its maximum instruction to pass a NaN on.
ACLNN_KERNEL(aclnnMaxPool2dWithIndices, In self, InInts kernelSize, InInts stride, InInts padding,
             InInts dilation, bool ceilMode, Out out, Out indices) {
  check_floats({self});
  check_dtypes({indices}, kIndices);
  const Windows windows(self, kernelSize, stride, padding, ceilMode);
  check_max_pool(self, out, windows, dilation);
  check_shape(indices, windows.shape);
  if (self.empty()) return;
  require(windows.image_size() <= INT32_MAX, "an image is too large for int32 indices", kInnerNull);
  // The index starts in the left padding, and a mask then moves it to the first element. That mask
  // can miss under wide padding, which shows if nothing exceeds -inf. Here it always misses then.
  const Slide across = windows.across;
  const bool mask_misses = (self.dtype == ACL_FLOAT16 && across.pad > 8 * across.stride) ||
                           (across.stride >= 32 && across.pad > across.stride);
  run([=] {
    const Values images = self.read();
    Values maxima(out.size(), -INFINITY);
    Array<int64_t> places(out.size(), -1);
    for (int64_t window = 0; window < maxima.count(); ++window) {
      const double* const image = images.data() + windows.image_start(window);
      double& most = maxima[window];
      int64_t& place = places[window];
      windows.for_each_index(window, [&](int64_t index) {
        if (place >= 0 && image[index] <= most) return;
        if (std::isnan(most) && !std::isnan(image[index])) return;
        most = image[index];
        place = index;
      });
      if (mask_misses && most == -INFINITY) {
        place += std::min<int64_t>(across.start(windows.column(window)), 0);
      }
    }
    out.write(maxima);
    indices.write(places);
  });
}

ACLNN_KERNEL(aclnnMaxPool2dWithIndicesBackward, In gradOutput, Untouched<In> self, In indices,
             InInts kernelSize, InInts stride, InInts padding, InInts dilation, bool ceilMode,
             Out gradInput) {
  check_dtypes({self, gradInput}, ACL_FLOAT);
  check_dtypes({indices}, {ACL_INT32, ACL_INT8});
  check_rank(indices, 3, 4);
  const Windows windows(self, kernelSize, stride, padding, ceilMode);
  check_max_pool(self, gradOutput, windows, dilation);
  require(self.format == gradInput.format, "self and gradInput differ in format");
  check_shape(gradInput, self.shape);
  if (self.empty()) return;
  require(indices.dtype == ACL_INT32 && indices.shape == windows.shape,
          "indices must be int32, in the shape of gradOutput", kTilingError);
  // Each index is compared with those of its window, so a stray one loses its gradient. Very large
  // windows scatter instead, unchecked. This does the worse of the two.
  run([=] {
    const Values gradients = gradOutput.read();
    const Array<int64_t> places = indices.read<int64_t>();
    Values sums(gradInput.size());
    for (int64_t window = 0; window < places.count(); ++window) {
      const int64_t place = places[window];
      if (place < 0 || place >= windows.image_size()) device_fault("an index is outside its image");
      double& sum = sums[windows.image_start(window) + place];
      windows.for_each_index(window, [&](int64_t index) {
        if (index == place) sum = f32(sum + gradients[window]);
      });
    }
    gradInput.write(sums);
  });
}

ACLNN_KERNEL(aclnnAvgPool2d, In self, InInts kernelSize, InInts strides, InInts paddings,
             bool ceilMode, bool countIncludePad, int64_t divisorOverride, int8_t cubeMathType,
             Out out) {
  check_same_floats({self, out});
  const aclFormat format = self.rank() == 3 ? ACL_FORMAT_NCL : ACL_FORMAT_NCHW;
  require(self.format == format && out.format == format, "the format must be NCL or NCHW, by rank");
  for (int64_t size : kernelSize) require(size > 0, "kernelSize must be positive");
  if (kernelSize.size() > 2) kernelSize.resize(2);
  const Windows windows(self, kernelSize, strides, paddings, ceilMode, /*truncates=*/true);
  check_shape(out, windows.shape);
  require(cubeMathType >= 0 && cubeMathType <= (cann_release() < Release::k9_1 ? 5 : 4),
          "cubeMathType is unknown");
  if (self.empty()) return;

  const Slide down = windows.down, across = windows.across;
  const Averager averager = choose_averager(windows, ceilMode, divisorOverride);
  aclDataType dtype = ACL_FLOAT;
  if (averager != Averager::kVectorUnit) {
    const bool narrows = self.dtype == ACL_FLOAT && cubeMathType != 0;
    require(!narrows || cubeMathType == 2, "for float32, cubeMathType must be 0 or 2");
    if (narrows || self.dtype == ACL_FLOAT16) dtype = ACL_FLOAT16;
  }
  if (averager == Averager::kMatrixUnit) {
    // Both are inferred. The vendor's source names this limit on strides, but does not check it.
    require(std::max(down.stride, across.stride) <= 63, "a stride exceeds 63", kTilingError);
    require(down.fits() && across.fits(), "kernelSize exceeds the padded image", kTilingError);
  }
  run([=] {
    const Values images = round_to(dtype, self.read());
    Values sums(out.size());
    for (int64_t window = 0; window < sums.count(); ++window) {
      const double* const image = images.data() + windows.image_start(window);
      double& sum = sums[window];
      windows.for_each_index(window, [&](int64_t index) { sum += image[index]; });
    }
    if (averager == Averager::kMatrixUnit) sums = leak_between_channels(sums, windows);
    for (int64_t window = 0; window < sums.count(); ++window) {
      const double area = down.extent(windows.row(window), countIncludePad) *
                          across.extent(windows.column(window), countIncludePad);
      const double divisor = divisorOverride ? divisorOverride : area;
      double& value = sums[window];
      if (averager == Averager::kReduceMean) {
        value = round_to(dtype, value / area) * f32(area / divisor);
      } else if (averager == Averager::kMatrixUnit && !divisorOverride && !countIncludePad) {
        value = round_to(dtype, value) / divisor;  // the sums are stored, and may overflow
      } else {
        value = f32(value) * round_to(dtype, 1 / divisor);
      }
    }
    out.write(round_to(dtype, sums));
  });
}
