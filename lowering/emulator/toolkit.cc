// The checks and arithmetic that kernels share.
#include <algorithm>

#include "emulator/kernel.h"

namespace emulator {
namespace {

constexpr size_t kLongestList = 256;
constexpr size_t kMembersTiledByA2 = 50;

std::string with_shape(const Tensor& tensor) {
  return tensor.name + " has shape " + to_string(tensor.shape);
}

std::string with_dtype(const Tensor& tensor) {
  return tensor.name + " is " + dtype_name(tensor.dtype);
}

// A foreach kernel sees each member as a flat run of the first member's dtype.
Tensor flat(Tensor tensor, aclDataType dtype, int64_t size) {
  if (!tensor.strides.empty()) return tensor;
  tensor.dtype = dtype;
  tensor.shape = {size};
  return tensor;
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

void check_dtype(const Tensor& tensor, Dtypes allowed) {
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype) != allowed.end()) return;
  std::string message = with_dtype(tensor) + ", not one of";
  for (aclDataType dtype : allowed) message += std::string(" ") + dtype_name(dtype);
  refuse(message);
}

void check_same_dtype(Tensors tensors) {
  const Tensor& first = *tensors.begin();
  for (const Tensor& tensor : tensors) {
    if (tensor && tensor.dtype != first.dtype) {
      refuse(with_dtype(tensor) + ", but " + with_dtype(first));
    }
  }
}

void check_takes_floats(const Tensor& output) {
  check_dtype(output,
              {ACL_FLOAT, ACL_FLOAT16, ACL_BF16, ACL_DOUBLE, ACL_COMPLEX64, ACL_COMPLEX128});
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

void check_reduction(int64_t reduction) {
  if (reduction < kNone || reduction > kSum) {
    refuse("reduction is " + std::to_string(reduction) + ", not 0, 1 or 2");
  }
}

int64_t check_axis(const Tensor& tensor, int64_t axis) {
  const int64_t rank = std::max<int64_t>(tensor.rank(), 1);
  if (axis < -rank || axis >= rank) {
    refuse(with_shape(tensor) + ", which has no axis " + std::to_string(axis));
  }
  return axis < 0 ? axis + rank : axis;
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

aclDataType promote(Tensors floats) {
  const aclDataType first = floats.begin()->get().dtype;
  for (const Tensor& tensor : floats) {
    if (tensor && tensor.dtype != first) return ACL_FLOAT;
  }
  return first;
}

Values map(const Tensor& a, const std::function<double(double)>& f) {
  Values values = a.read();
  for (double& value : values) value = f(value);
  return values;
}

Values map(const Tensor& a, const Tensor& b, const std::function<double(double, double)>& f) {
  const Shape shape = broadcast({a, b});
  Values values = a.read(shape);
  const Values second = b.read(shape);
  for (int64_t i = 0; i < values.count(); ++i) values[i] = f(values[i], second[i]);
  return values;
}

Values map(const Tensor& a, const Tensor& b, const Tensor& c,
           const std::function<double(double, double, double)>& f) {
  const Shape shape = broadcast({a, b, c});
  Values values = a.read(shape);
  const Values second = b.read(shape), third = c.read(shape);
  for (int64_t i = 0; i < values.count(); ++i) values[i] = f(values[i], second[i], third[i]);
  return values;
}

double sum(const Values& values) {
  double total = 0;
  for (double value : values) total += f32(value);
  return f32(total);
}

Values reduce(Values losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  if (reduction == kSum) return {sum(losses)};
  return {losses.empty() ? NAN : sum(losses) / static_cast<double>(losses.size())};
}

Axis::Axis(const Shape& shape, int64_t axis) {
  for (int64_t i = 0; i < static_cast<int64_t>(shape.size()); ++i) {
    (i < axis ? outer : i == axis ? length : inner) *= shape[i];
  }
}

size_t check_foreach(Plan& plan, const std::vector<TensorList>& lists, Dtypes also) {
  plan.generated();
  plan.missing_on({Chip::k910, Chip::k310P, Chip::k310B});
  for (const TensorList& list : lists) {
    require(!list.empty(), "a tensor list has no members", kParamNull);
    require(list.size() <= kLongestList, "a tensor list has more than 256 members");
    plan.check_floats({list[0]}, also);
    check_same_dtype({lists[0][0], list[0]});
    require(list.size() == lists[0].size(), "the lists differ in length", kTilingError);
  }
  plan.workspace(1);
  // The 950's tiling checks nothing more.
  if (plan.chip() == Chip::k950) return lists[0].size();
  const size_t count = std::min(lists[0].size(), kMembersTiledByA2);
  for (const TensorList& list : lists) {
    for (size_t i = 0; i < count; ++i) {
      if (list[i].dtype != list[0].dtype) {
        refuse(with_dtype(list[i]) + ", but " + with_dtype(list[0]), kTilingError);
      }
      if (list[i].rank() > 8) refuse(with_shape(list[i]) + ", of rank above 8", kTilingError);
    }
  }
  return count;
}

void foreach_map(Plan& plan, std::vector<TensorList> inputs, TensorList outputs,
                 std::function<double(const Values&, size_t)> f, Dtypes also) {
  std::vector<TensorList> lists = inputs;
  lists.push_back(outputs);
  const size_t count = check_foreach(plan, lists, also);
  for (size_t i = 0; i < count; ++i) {
    require(outputs[i].strides.empty(), "the outputs must be contiguous");
    for (const TensorList& list : lists) {
      if (list[i].size() < inputs[0][i].size() && plan.chip() != Chip::k950) {
        refuse(with_shape(list[i]) + ", but " + with_shape(inputs[0][i]), kTilingError);
      }
    }
  }
  plan.run([=] {
    const aclDataType dtype = inputs[0][0].dtype;
    for (size_t i = 0; i < count; ++i) {
      const int64_t size = inputs[0][i].size();
      std::vector<Values> operands;
      for (const TensorList& list : inputs) operands.push_back(flat(list[i], dtype, size).read());
      Values results(size), elements(inputs.size());
      for (int64_t e = 0; e < size; ++e) {
        for (int64_t k = 0; k < elements.count(); ++k) elements[k] = operands[k][e];
        results[e] = f(elements, i);
      }
      flat(outputs[i], dtype, outputs[i].size()).write(results);
    }
  });
}

void foreach_unary(Plan& plan, const aclTensorList* x, const aclTensorList* out,
                   double (*f)(double), Dtypes also) {
  foreach_map(
      plan, {plan.inputs(x, "x")}, plan.outputs(out, "out"),
      [f](const Values& elements, size_t) { return f(elements[0]); }, also);
}

}  // namespace emulator
