// Makes the descriptors in which CANN takes a kernel's arguments, and owns them.
#pragma once

#include <vector>

#include "cann/error.h"

namespace jax_aclnn {

class Descriptors {
 public:
  using Ints = std::vector<int64_t>;

  explicit Descriptors(const acl::Api& api) : api_(api) { owned_.reserve(8); }
  Descriptors(const Descriptors&) = delete;
  ~Descriptors() { DestroyAll(); }

  // The strides and the offset count elements. `storage` is the shape of all that `data` holds.
  aclTensor* Tensor(void* data, acl::DataType dtype, const Ints& shape, const Ints& strides,
                    int64_t offset, acl::Format format, const Ints& storage);
  aclScalar* Scalar(const void* value, acl::DataType dtype);
  aclIntArray* IntArray(const Ints& values);
  aclBoolArray* BoolArray(const std::vector<bool>& values);
  // A list takes over its members, which must be the descriptors made last.
  aclTensorList* TensorList(const std::vector<const aclTensor*>& members);
  aclScalarList* ScalarList(const std::vector<const aclScalar*>& members);

  // As the destructor, but reports a failure.
  void Destroy() { DestroyAll().Rethrow(); }

 private:
  struct Owned {
    void* handle;
    int (*destroy)(const acl::Api&, void* handle);
    const char* destroyer;
  };

  template <auto kDestroy, typename Handle>
  Handle* Own(Handle* handle, const char* creator, const char* destroyer, size_t members);
  FirstFailure DestroyAll();

  const acl::Api& api_;
  std::vector<Owned> owned_;
};

}  // namespace jax_aclnn
