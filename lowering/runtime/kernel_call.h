// A launch bound to its buffers, as the C arguments of the kernel's two phases.
#pragma once

#include "cann/c_call.h"
#include "cann/descriptors.h"
#include "runtime/launch.h"

namespace jax_aclnn {

// Refuses a view that leaves its buffer, which CANN would not always notice.
void CheckViews(const Argument& argument, const std::vector<Buffer>& buffers);

class KernelCall {
 public:
  KernelCall(const acl::Api& api, const Launch& launch, const std::vector<Buffer>& buffers);
  KernelCall(const KernelCall&) = delete;

  // Phase 1. Returns how many bytes of workspace the kernel needs.
  uint64_t Plan();
  // Phase 2. Even if it fails, it may have enqueued part of the work.
  void Enqueue(void* workspace, acl::Stream stream);
  // Frees what phase 1 planned, unless phase 2 has taken it.
  void Abandon();
  // As the destructor, but reports a failure. The work on the device needs no descriptor.
  void DestroyDescriptors() { descriptors_.Destroy(); }

 private:
  // Each returns what the kernel takes for a value of that type.
  template <typename Number>
  Number Convert(Number value) {
    return value;
  }
  void* Convert(std::nullptr_t) { return nullptr; }
  const char* Convert(const std::string& text) { return text.c_str(); }
  aclTensor* Convert(const Tensor& tensor);
  aclScalar* Convert(const Scalar& scalar);
  aclTensorList* Convert(const std::vector<Tensor>& tensors);
  aclScalarList* Convert(const std::vector<Scalar>& scalars);
  aclIntArray* Convert(const std::vector<int64_t>& values) { return descriptors_.IntArray(values); }
  aclBoolArray* Convert(const std::vector<bool>& values) { return descriptors_.BoolArray(values); }

  size_t BytesToSkip(const Tensor& tensor) const;
  aclTensor* NewTensor(const Tensor& tensor);

  const acl::Api& api_;
  const Launch& launch_;
  const std::vector<Buffer>& buffers_;
  Descriptors descriptors_;
  std::vector<std::pair<const Tensor*, aclTensor*>> tensors_;  // Those outside lists.
  std::vector<int64_t> row_major_strides_;                     // Reused from tensor to tensor.
  CCall phase1_;
  uint64_t workspace_bytes_ = 0;
  aclOpExecutor* executor_ = nullptr;
};

}  // namespace jax_aclnn
