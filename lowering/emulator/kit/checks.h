// The checks that kernels share. Each refuses with 161002, and lets an absent tensor's dtype pass.
#pragma once

#include "emulator/kit/tensor.h"

#pragma GCC visibility push(default)
namespace emulator {

void check_dtypes(Tensors tensors, Dtypes allowed);
void check_same_dtype(Tensors tensors);
inline void check_floats(Tensors tensors) { check_dtypes(tensors, floats()); }
void check_same_floats(Tensors tensors);
// PyTorch's rule for a result: no float into an integer, and only a bool into a bool.
void check_can_cast(aclDataType from, const Tensor& out);

void check_shape(const Tensor& tensor, const Shape& expected);
void check_rank(const Tensor& tensor, int64_t least, int64_t most);
void check_max_rank(Tensors tensors, int64_t most = 8);
void check_one_element(const Tensor& tensor);
int64_t check_axis(const Tensor& tensor, int64_t axis);  // returns it, counted from the front
// The same for several axes, which must differ.
std::vector<int64_t> check_axes(const Tensor& tensor, const std::vector<int64_t>& axes);
Shape broadcast(Tensors tensors);

// Adds the workspace for a dense copy of each view among these, which a wrapper makes unseen.
void copy_unless_dense(Tensors tensors);

// The start of a message: "self has shape [2, 3]" and "self is float32".
std::string with_shape(const Tensor& tensor);
std::string with_dtype(const Tensor& tensor);

}  // namespace emulator
#pragma GCC visibility pop
