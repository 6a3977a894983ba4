#include "runtime/kernel_call.h"

#include <algorithm>
#include <numeric>

namespace jax_aclnn {
namespace {

// What is wrong with the view, or null.
const char* FindProblem(const Tensor& tensor, const std::vector<Buffer>& buffers) {
  const auto& [index, access, dtype, shape, strides, offset] = tensor;
  const auto negative = [](int64_t value) { return value < 0; };
  if (index >= buffers.size()) return "names a buffer that was not given";
  if (!strides.empty() && strides.size() != shape.size()) return "needs one stride for each axis";
  if (offset < 0 || std::any_of(shape.begin(), shape.end(), negative) ||
      std::any_of(strides.begin(), strides.end(), negative)) {
    return "has a negative size, stride or offset";
  }
  if (std::count(shape.begin(), shape.end(), 0)) return nullptr;
  // CANN does not check this, and a kernel would compute on the wrong bytes.
  if (reinterpret_cast<uintptr_t>(buffers[index].data) % acl::kTensorAlignment != 0) {
    return "is in a buffer that is not aligned to 32 bytes";
  }

  static constexpr char kOutside[] = "reaches outside its buffer";
  int64_t last = offset;
  for (size_t axis = shape.size(); axis-- > 0;) {
    // A row-major axis steps over all that the axes after it span.
    int64_t stride = strides.empty() ? last - offset : strides[axis], reach = 0;
    if (__builtin_add_overflow(stride, strides.empty(), &stride) ||
        __builtin_mul_overflow(stride, shape[axis] - 1, &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return kOutside;
    }
    if ((access & Tensor::kWrite) && stride == 0 && shape[axis] > 1) {
      return "is written through a stride of 0";
    }
  }
  return static_cast<uint64_t>(last) < buffers[index].bytes / dtype->bytes ? nullptr : kOutside;
}

// Convolution and pooling refuse ND. They get the label that torch_npu gives for the rank.
acl::Format ImageFormat(const Tensor& tensor) {
  switch (tensor.shape.size()) {
    case 3:
      return acl::kFormatNcl;
    case 4:
      return acl::kFormatNchw;
    case 5:
      return acl::kFormatNcdhw;
    default:
      return acl::kFormatNd;
  }
}

// What one step along its outermost axis skips. CANN reads a view as a slice of such rows.
int64_t RowLength(const Tensor& tensor) {
  int64_t length = 1;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.shape[axis] > 1) length = std::max(length, tensor.strides[axis]);
  }
  return length;
}

}  // namespace

void CheckViews(const Argument& argument, const std::vector<Buffer>& buffers) {
  ForEachTensor(argument, [&](const Tensor& tensor) {
    if (const char* problem = FindProblem(tensor, buffers)) {
      throw Error(Error::kRefused, "the tensor " + argument.name + ' ' + problem,
                  "Run this operator under jax_aclnn.backend(\"xla\").");
    }
  });
}

KernelCall::KernelCall(const acl::Api& api, const Launch& launch,
                       const std::vector<Buffer>& buffers)
    : api_(api), launch_(launch), buffers_(buffers), descriptors_(api) {
  tensors_.reserve(launch.arguments.size());
  for (const Argument& argument : launch.arguments) {
    CheckViews(argument, buffers);
    std::visit([&](const auto& value) { phase1_.Add(Convert(value)); }, argument.value);
  }
  phase1_.Add(&workspace_bytes_);
  phase1_.Add(&executor_);
}

void KernelCall::Abandon() {
  if (executor_) JAX_ACLNN_CALL(api_, aclDestroyAclOpExecutor, std::exchange(executor_, nullptr));
}

uint64_t KernelCall::Plan() {
  if (const int status = phase1_.Invoke(launch_.functions.phase1)) {
    executor_ = nullptr;  // A phase 1 that fails frees its own.
    ThrowCannError(api_, "phase 1 (" + launch_.kernel + "GetWorkspaceSize)", status);
  }
  return workspace_bytes_;
}

void KernelCall::Enqueue(void* workspace, acl::Stream stream) {
  // Phase 2 frees the executor, whether or not it succeeds.
  aclOpExecutor* executor = std::exchange(executor_, nullptr);
  if (const int status = launch_.functions.phase2(workspace, workspace_bytes_, executor, stream)) {
    ThrowCannError(api_, "phase 2 (" + launch_.kernel + ")", status);
  }
}

// Some kernels choose their plan by comparing addresses. CANN's cache of plans ignores addresses,
// but knows which arguments share a descriptor. So a result in place gets its input's descriptor.
aclTensor* KernelCall::Convert(const Tensor& tensor) {
  for (const auto& [other, descriptor] : tensors_) {
    if (((tensor.access | other->access) & Tensor::kWrite) &&
        buffers_[tensor.buffer].data == buffers_[other->buffer].data &&
        tensor.dtype == other->dtype && tensor.offset == other->offset &&
        tensor.shape == other->shape && tensor.strides == other->strides &&
        buffers_[tensor.buffer].data != nullptr) {
      return descriptor;
    }
  }
  return tensors_.emplace_back(&tensor, NewTensor(tensor)).second;
}

// CANN's cache of plans has a view's offset in its key, so a loop over an array's rows would miss
// at every step. It only adds the offset to the pointer, so whole rows can be skipped there
// instead. The views of one buffer keep one pointer, which some kernels compare.
size_t KernelCall::BytesToSkip(const Tensor& tensor) const {
  size_t least = tensor.offset * tensor.dtype->bytes, step = acl::kTensorAlignment;
  for (const Argument& argument : launch_.arguments) {
    if (least < step) break;
    ForEachTensor(argument, [&](const Tensor& other) {
      if (other.buffer >= buffers_.size()) return;  // It is about to be refused.
      if (buffers_[other.buffer].data != buffers_[tensor.buffer].data) return;
      least = std::min<size_t>(least, other.offset * other.dtype->bytes);
      step = std::lcm(step, RowLength(other) * other.dtype->bytes);
    });
  }
  return least / step * step;
}

aclTensor* KernelCall::NewTensor(const Tensor& tensor) {
  const auto& [index, access, dtype, shape, strides, whole_offset] = tensor;
  const Buffer& buffer = buffers_[index];
  if (strides.empty()) {
    row_major_strides_.resize(shape.size());
    uint64_t stride = 1;  // Unsigned, because the sizes beside an empty axis may be anything.
    for (size_t axis = shape.size(); axis-- > 0;) {
      row_major_strides_[axis] = static_cast<int64_t>(stride);
      stride *= std::max<int64_t>(shape[axis], 1);
    }
  }
  const std::vector<int64_t>& steps = strides.empty() ? row_major_strides_ : strides;
  const size_t skipped = std::count(shape.begin(), shape.end(), 0) ? 0 : BytesToSkip(tensor);
  const int64_t offset = whole_offset - skipped / dtype->bytes;
  const auto describe = [&](const std::vector<int64_t>& storage) {
    return descriptors_.Tensor(
        static_cast<char*>(buffer.data) + skipped, tensor.dtype->acl, tensor.shape, steps, offset,
        launch_.takes_images ? ImageFormat(tensor) : acl::kFormatNd, storage);
  };
  // A dense tensor is its own storage, as in the vendor's samples. CANN checks any other view
  // against the storage, which then has one dimension, as torch_npu gives it.
  if (strides.empty() && offset == 0) return describe(shape);
  const int64_t left = (buffer.bytes - skipped) / dtype->bytes, row = RowLength(tensor);
  if (skipped == 0) return describe({left});
  // Its length is in the key too, so it ends with the view's last row.
  int64_t last = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * steps[axis];
  return describe({std::min(left, (last / row + 1) * row)});
}

aclScalar* KernelCall::Convert(const Scalar& scalar) {
  return descriptors_.Scalar(scalar.bytes.data(), scalar.dtype->acl);
}

aclTensorList* KernelCall::Convert(const std::vector<Tensor>& tensors) {
  std::vector<const aclTensor*> members;
  for (const Tensor& tensor : tensors) members.push_back(NewTensor(tensor));
  return descriptors_.TensorList(members);
}

aclScalarList* KernelCall::Convert(const std::vector<Scalar>& scalars) {
  std::vector<const aclScalar*> members;
  for (const Scalar& scalar : scalars) members.push_back(Convert(scalar));
  return descriptors_.ScalarList(members);
}

}  // namespace jax_aclnn
