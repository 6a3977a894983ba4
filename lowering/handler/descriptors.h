// Turns parameters into C arguments, and owns the CANN descriptors made on the way.
#pragma once

#include <vector>

#include "handler/c_call.h"
#include "handler/call.h"
#include "handler/error.h"

namespace jax_aclnn {

class Descriptors {
 public:
  explicit Descriptors(const acl::Api& api) : api_(api) {}
  Descriptors(const Descriptors&) = delete;
  ~Descriptors() { DestroyAll(); }

  void Pass(const Parameter& parameter, CCall& phase1);
  // As the destructor, but reports a failure.
  void Destroy() { DestroyAll().Rethrow(); }

 private:
  struct Owned {
    void* handle;
    int (*destroy)(const acl::Api&, void* handle);
    const char* destroyer;
  };

  // Each returns what the kernel takes for a value of that type.
  uint64_t Make(uint64_t value) { return value; }
  float Make(float value) { return value; }
  double Make(double value) { return value; }
  const char* Make(const std::string& value) { return value.c_str(); }
  aclTensor* Make(const Tensor& tensor);
  aclScalar* Make(const Scalar& scalar);
  aclTensorList* Make(const std::vector<Tensor>& tensors);
  aclScalarList* Make(const std::vector<Scalar>& scalars);
  aclIntArray* Make(const std::vector<int64_t>& values);
  aclBoolArray* Make(const std::vector<bool>& values);

  template <auto kDestroy, typename Handle>
  Handle* Own(Handle* handle, const char* creator, const char* destroyer, size_t members = 0);
  FirstFailure DestroyAll();

  const acl::Api& api_;
  std::vector<Owned> owned_;
  std::vector<int64_t> strides_;  // Reused from one tensor to the next.
};

}  // namespace jax_aclnn
