// The arithmetic of a convolution and of its two gradients.
#pragma once

#include <array>
#include <numeric>

#include "emulator/kernel.h"

namespace emulator {

// A window sliding along one axis. The defaults stand for an axis that the tensors lack.
struct Slide {
  int64_t image = 1, kernel = 1, features = 1;  // lengths
  int64_t stride = 1, dilation = 1, before = 0, after = 0;

  int64_t reach() const { return (kernel - 1) * dilation; }
  int64_t room() const { return image + before + after - reach() - 1; }
};

// A plain convolution takes an image to features. A transposed one takes features to an image.
struct Convolution {
  enum Unknown { kImage, kWeight, kFeatures };

  int64_t rank, batch, groups, image_channels, feature_channels;
  std::array<Slide, 3> slides = {};  // depth, height and width

  // Adds the products of two arrays to the unknown third. They are laid out by the views below.
  void accumulate(Unknown unknown, Values& image, Values& weight, Values& features) const {
    const int64_t inputs = image_channels / groups, outputs = feature_channels / groups;
    for_each_overlap([&](int64_t pixel, int64_t tap, int64_t position) {
      for (int64_t channel = 0; channel < image_channels; ++channel) {
        const int64_t first = channel / inputs * outputs;
        double& element = image[pixel * image_channels + channel];
        double* const w = &weight[(tap * inputs + channel % inputs) * feature_channels + first];
        double* const y = &features[position * feature_channels + first];
        const double x = element;
        if (unknown == kFeatures) {
          for (int64_t i = 0; i < outputs; ++i) y[i] += x * w[i];
        } else if (unknown == kWeight) {
          for (int64_t i = 0; i < outputs; ++i) w[i] += x * y[i];
        } else {
          element = std::inner_product(w, w + outputs, y, x);
        }
      }
    });
  }

 private:
  // Visits each tap of each window that falls on the image, with row-major indices.
  template <class Visit>
  void for_each_overlap(Visit visit, int axis, int64_t pixel, int64_t tap, int64_t position) const {
    if (axis == 3) return visit(pixel, tap, position);
    const Slide& slide = slides[axis];
    for (int64_t window = 0; window < slide.features; ++window) {
      for (int64_t k = 0; k < slide.kernel; ++k) {
        const int64_t at = window * slide.stride + k * slide.dilation - slide.before;
        if (at < 0 || at >= slide.image) continue;
        for_each_overlap(visit, axis + 1, pixel * slide.image + at, tap * slide.kernel + k,
                         position * slide.features + window);
      }
    }
  }
  template <class Visit>
  void for_each_overlap(Visit visit) const {
    for (int64_t sample = 0; sample < batch; ++sample)
      for_each_overlap(visit, 0, sample, 0, sample);
  }
};

// Channels go last, so that the innermost loop is contiguous whatever the stride.
template <class View>
View channels_last(const View& tensor) {
  Shape axes(tensor.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 1, axes.begin() + 2, axes.end());
  return transpose(tensor, axes);
}

template <class View>
View taps_first(const View& weight) {
  Shape axes(weight.rank() - 2);
  std::iota(axes.begin(), axes.end(), 2);
  axes.insert(axes.end(), {1, 0});
  return transpose(weight, axes);
}

}  // namespace emulator
