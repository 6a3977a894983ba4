#include "emulator/kit/tensor.h"

#include <algorithm>
#include <cstring>

#include "emulator/machine.h"

namespace emulator {
namespace {

unsigned char* memory_of(const Tensor& tensor, int64_t elements_needed) {
  if (elements_needed > tensor.size()) {
    device_fault("the kernel runs past the " + std::to_string(tensor.size()) + " elements of " +
                 tensor.name);
  }
  return task_bytes(tensor.address, extent(tensor));
}

}  // namespace

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t length : shape) count *= length;
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t length : shape) text += (text.empty() ? "" : ", ") + std::to_string(length);
  return "[" + text + "]";
}

void detail::out_of_bounds(int64_t index, int64_t count) {
  device_fault("element " + std::to_string(index) + " of " + std::to_string(count) +
               " is out of bounds");
}

Tensor::Tensor() = default;
Tensor::Tensor(const Tensor&) = default;
Tensor& Tensor::operator=(const Tensor&) = default;
Tensor::~Tensor() = default;

void Tensor::load(aclDataType computed, void* values, int64_t first, int64_t count) const {
  if (count == 0) return;
  const unsigned char* memory = memory_of(*this, first + count);
  const detail::Converter convert = detail::loader(dtype, computed);
  const uint64_t from_width = dtype_size(dtype), to_width = dtype_size(computed);
  detail::for_each_run(*this, first, count, [&](auto done, auto offset, auto length, auto stride) {
    convert(memory + offset * from_width, static_cast<char*>(values) + done * to_width, length,
            stride);
  });
}

void Output::store(aclDataType computed, const void* values, int64_t first, int64_t count) const {
  if (count == 0) return;
  unsigned char* memory = memory_of(*this, first + count);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    // On a chip the cores would race for that memory.
    if (strides[axis] == 0 && shape[axis] > 1) device_fault(name + " is written with stride 0");
  }
  const detail::Converter convert = detail::storer(computed, dtype, on(kSaturating));
  const uint64_t from_width = dtype_size(computed), to_width = dtype_size(dtype);
  detail::for_each_run(*this, first, count, [&](auto done, auto offset, auto length, auto stride) {
    convert(static_cast<const char*>(values) + done * from_width, memory + offset * to_width,
            length, stride);
  });
}

Scalar::Scalar(aclDataType dtype, const void* element) : dtype(dtype) {
  std::memcpy(element_, element, dtype_size(dtype));
}

aclDataType promote(Tensors tensors) {
  aclDataType common = ACL_DT_UNDEFINED;
  for (const Tensor& tensor : tensors) {
    if (tensor) common = common == ACL_DT_UNDEFINED ? tensor.dtype : promote(common, tensor.dtype);
  }
  return common;
}

Shape strides_of(const Tensor& tensor) {
  if (!tensor.strides.empty()) return tensor.strides;
  Shape strides(tensor.shape.size(), 1);
  for (int64_t axis = tensor.rank() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * tensor.shape[axis];
  }
  return strides;
}

uint64_t extent(const Tensor& tensor) {
  if (tensor.strides.empty()) return tensor.bytes();
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return static_cast<uint64_t>(last + 1) * dtype_size(tensor.dtype);
}

Tensor broadcast_to(Tensor tensor, const Shape& shape) {
  if (shape == tensor.shape) return tensor;
  const Shape own = strides_of(tensor);
  const int64_t added = static_cast<int64_t>(shape.size()) - tensor.rank();
  tensor.strides.assign(shape.size(), 0);
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    if (added < 0 || (tensor.shape[axis] != 1 && tensor.shape[axis] != shape[added + axis])) {
      refuse(tensor.name + " does not broadcast to " + to_string(shape));
    }
    if (tensor.shape[axis] != 1) tensor.strides[added + axis] = own[axis];
  }
  tensor.shape = shape;
  return tensor;
}

void detail::for_each_run(const Tensor& tensor, int64_t first, int64_t count,
                          const VisitRun& visit) {
  if (count == 0) return;
  if (tensor.strides.empty()) return visit(0, first, count, 1);
  // From the innermost axis outwards. Those that continue the one inside are merged into it.
  struct Counter {
    int64_t length, stride, position;
  };
  std::vector<Counter> axes;
  for (int64_t axis = tensor.rank() - 1; axis >= 0; --axis) {
    const int64_t length = tensor.shape[axis], stride = tensor.strides[axis];
    if (length == 1) continue;
    if (!axes.empty() && stride == axes.back().length * axes.back().stride) {
      axes.back().length *= length;
    } else {
      axes.push_back({length, stride, 0});
    }
  }
  if (axes.empty()) return visit(0, 0, 1, 1);
  int64_t offset = 0;
  for (Counter& axis : axes) {
    axis.position = first % axis.length;
    first /= axis.length;
    offset += axis.position * axis.stride;
  }
  for (int64_t done = 0; done < count;) {
    int64_t steps = std::min(axes[0].length - axes[0].position, count - done);
    visit(done, offset, steps, axes[0].stride);
    done += steps;
    for (Counter& axis : axes) {
      offset += steps * axis.stride;
      if ((axis.position += steps) < axis.length) break;
      offset -= axis.length * axis.stride;
      axis.position = 0;
      steps = 1;
    }
  }
}

}  // namespace emulator
