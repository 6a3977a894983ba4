#include "emulator/kit/checks.h"

#include <algorithm>

#include "emulator/machine.h"

namespace emulator {

void copy_unless_dense(Tensors tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.strides.empty()) add_workspace(tensor.bytes());
  }
}

std::string with_shape(const Tensor& tensor) {
  return tensor.name + " has shape " + to_string(tensor.shape);
}

std::string with_dtype(const Tensor& tensor) {
  return tensor.name + " is " + dtype_name(tensor.dtype);
}

void check_dtypes(Tensors tensors, Dtypes allowed) {
  for (const Tensor& tensor : tensors) {
    if (!tensor || allowed.contains(tensor.dtype)) continue;
    std::string names;
    for (int code = ACL_FLOAT; code <= ACL_BF16; ++code) {
      const auto dtype = static_cast<aclDataType>(code);
      if (allowed.contains(dtype))
        names += (names.empty() ? "" : ", ") + std::string(dtype_name(dtype));
    }
    refuse(with_dtype(tensor) + ", which the kernel does not take on " + machine().soc +
           "; it takes " + (names.empty() ? "none" : names));
  }
}

void check_same_dtype(Tensors tensors) {
  const Tensor& first = *tensors.begin();
  for (const Tensor& tensor : tensors) {
    if (tensor && tensor.dtype != first.dtype) {
      refuse(with_dtype(tensor) + ", but " + with_dtype(first));
    }
  }
}

void check_same_floats(Tensors tensors) {
  check_floats(tensors);
  check_same_dtype(tensors);
}

void check_can_cast(aclDataType from, const Tensor& out) {
  const bool loses_fraction = kInexact.contains(from) && !kInexact.contains(out.dtype);
  if (loses_fraction || (from != ACL_BOOL && out.dtype == ACL_BOOL)) {
    refuse(with_dtype(out) + ", which cannot take a result of " + dtype_name(from));
  }
}

void check_shape(const Tensor& tensor, const Shape& expected) {
  if (tensor.shape != expected) refuse(with_shape(tensor) + ", not " + to_string(expected));
}

void check_rank(const Tensor& tensor, int64_t least, int64_t most) {
  if (tensor.rank() >= least && tensor.rank() <= most) return;
  refuse(with_shape(tensor) + ", but its rank must be " + std::to_string(least) +
         (least == most ? "" : " to " + std::to_string(most)));
}

void check_max_rank(Tensors tensors, int64_t most) {
  for (const Tensor& tensor : tensors) check_rank(tensor, 0, most);
}

void check_one_element(const Tensor& tensor) {
  if (tensor.size() != 1) refuse(with_shape(tensor) + ", but must have one element");
}

int64_t check_axis(const Tensor& tensor, int64_t axis) {
  const int64_t rank = std::max<int64_t>(tensor.rank(), 1);
  if (axis < -rank || axis >= rank) {
    refuse(with_shape(tensor) + ", which has no axis " + std::to_string(axis));
  }
  return axis < 0 ? axis + rank : axis;
}

std::vector<int64_t> check_axes(const Tensor& tensor, const std::vector<int64_t>& axes) {
  std::vector<int64_t> checked;
  for (int64_t axis : axes) {
    axis = check_axis(tensor, axis);
    require(!std::count(checked.begin(), checked.end(), axis), "an axis is given twice");
    checked.push_back(axis);
  }
  return checked;
}

Shape broadcast(Tensors tensors) {
  Shape shape;
  for (const Tensor& tensor : tensors) {
    const Shape before = shape;
    if (tensor.shape.size() > shape.size()) {
      shape.insert(shape.begin(), tensor.shape.size() - shape.size(), 1);
    }
    auto length = shape.end() - tensor.rank();
    for (int64_t own : tensor.shape) {
      if (*length == 1) *length = own;
      if (*length++ != own && own != 1) {
        refuse(with_shape(tensor) + ", which does not broadcast with " + to_string(before));
      }
    }
  }
  return shape;
}

}  // namespace emulator
