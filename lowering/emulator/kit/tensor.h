// Tensors and scalars as kernels see them, and their elements on the host.
#pragma once

#include <string>
#include <vector>

#include "emulator/kit/plan.h"

#pragma GCC visibility push(default)
namespace emulator {

using Shape = std::vector<int64_t>;
int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);

namespace detail {
[[noreturn]] void out_of_bounds(int64_t index, int64_t count);
}

// Row-major elements. An index out of bounds is a device fault.
template <class T>
struct Array : std::vector<T> {
  using std::vector<T>::vector;
  T& operator[](int64_t index) { return this->data()[checked(index)]; }
  T operator[](int64_t index) const { return this->data()[checked(index)]; }
  int64_t count() const { return static_cast<int64_t>(this->size()); }

 private:
  int64_t checked(int64_t index) const {
    if (index < 0 || index >= count()) detail::out_of_bounds(index, count());
    return index;
  }
};
using Values = Array<double>;

template <class T>
Array<T> round_to(aclDataType dtype, Array<T> values) {
  detail::round_to(dtype, dtype_of<T>(), values.data(), values.count());
  return values;
}

// A view of device memory that a kernel may read.
struct Tensor {
  std::string name;
  aclDataType dtype = ACL_DT_UNDEFINED;
  aclFormat format = ACL_FORMAT_ND;  // a label for the axes, which does not change their order
  Shape shape;
  Shape strides;          // in elements; empty when dense
  uintptr_t address = 0;  // of the first element
  // As the caller wrote them. Some wrappers test even those of an axis of size 1.
  Shape given_strides;

  // Every kernel captures tensors, so these are compiled once and not in each of them.
  Tensor();
  Tensor(const Tensor&);
  Tensor& operator=(const Tensor&);
  ~Tensor();

  // False for an optional argument that was NULL.
  explicit operator bool() const { return dtype != ACL_DT_UNDEFINED; }
  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  bool empty() const { return size() == 0; }
  uint64_t bytes() const { return static_cast<uint64_t>(size()) * dtype_size(dtype); }

  // The elements, converted to T.
  template <class T = double>
  Array<T> read() const {
    Array<T> values(size());
    load(dtype_of<T>(), values.data(), 0, values.count());
    return values;
  }
  // The same for `count` of them, from the row-major position `first`.
  void load(aclDataType computed, void* values, int64_t first, int64_t count) const;
};
using TensorList = std::vector<Tensor>;
using Tensors = std::initializer_list<std::reference_wrapper<const Tensor>>;

// A view that a kernel may also write.
struct Output : Tensor {
  // Rounds to `dtype` and fills the leading elements. More than size() is a device fault.
  template <class T = double>
  void write(const Array<T>& values) const {
    store(dtype_of<T>(), values.data(), 0, values.count());
  }
  void store(aclDataType computed, const void* values, int64_t first, int64_t count) const;
};

// A number on the host, kept exactly.
class Scalar {
 public:
  Scalar() = default;
  Scalar(aclDataType dtype, const void* element);

  template <class T>
  T as() const {
    T value;
    detail::loader(dtype, dtype_of<T>())(element_, &value, 1, 1);
    return value;
  }

  aclDataType dtype = ACL_DT_UNDEFINED;

 private:
  alignas(8) unsigned char element_[16] = {};
};

aclDataType promote(Tensors tensors);  // absent ones are passed over

// The strides of the tensor, dense or not.
Shape strides_of(const Tensor& tensor);
// The bytes from a tensor's first element to the end of its last.
uint64_t extent(const Tensor& tensor);

// Other views of the same memory. A view of an output is an output.

Tensor broadcast_to(Tensor tensor, const Shape& shape);

template <class View>
View transpose(View tensor, const std::vector<int64_t>& axes) {
  const Shape shape = tensor.shape, strides = strides_of(tensor);
  tensor.strides = strides;
  for (int64_t i = 0; i < tensor.rank(); ++i) {
    tensor.shape[i] = shape.at(axes.at(i));
    tensor.strides[i] = strides[axes[i]];
  }
  return tensor;
}

template <class View>
View with_unit_axis(View tensor, int64_t axis) {
  tensor.strides = strides_of(tensor);
  tensor.shape.insert(tensor.shape.begin() + axis, 1);
  tensor.strides.insert(tensor.strides.begin() + axis, 0);
  return tensor;
}

template <class View>
View slice(View tensor, int64_t axis, int64_t start, int64_t length) {
  if (start < 0 || length < 0 || start + length > tensor.shape.at(axis)) {
    refuse("a slice reaches outside " + tensor.name);
  }
  tensor.strides = strides_of(tensor);
  tensor.shape[axis] = length;
  tensor.address += start * tensor.strides[axis] * dtype_size(tensor.dtype);
  return tensor;
}

// The elements as unsigned integers of their width, so that moving them keeps every bit.
template <class View>
View as_bits(View tensor) {
  for (aclDataType dtype : {ACL_UINT8, ACL_UINT16, ACL_UINT32, ACL_UINT64}) {
    if (dtype_size(dtype) != dtype_size(tensor.dtype)) continue;
    tensor.dtype = dtype;
    return tensor;
  }
  refuse("no integer is as wide as " + tensor.name);
}

namespace detail {

// Walks `count` elements of a view from the row-major position `first`, a straight run at a time.
// A run is `length` elements, `stride` apart from `offset` on, and `done` elements came before it.
using VisitRun = std::function<void(int64_t done, int64_t offset, int64_t length, int64_t stride)>;
void for_each_run(const Tensor& tensor, int64_t first, int64_t count, const VisitRun& visit);

}  // namespace detail
}  // namespace emulator
#pragma GCC visibility pop
