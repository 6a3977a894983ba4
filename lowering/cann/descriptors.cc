#include "cann/descriptors.h"

#include <algorithm>
#include <memory>

namespace jax_aclnn {

// Destroying a list destroys its `members`, so they are no longer destroyed one by one.
template <auto kDestroy, typename Handle>
Handle* Descriptors::Own(Handle* handle, const char* creator, const char* destroyer,
                         size_t members) {
  if (!handle) ThrowCannError(api_, creator, acl::kSuccess);
  owned_.resize(owned_.size() - members);
  const auto destroy = [](const acl::Api& api, void* owned) {
    return (api.*kDestroy)(static_cast<Handle*>(owned));
  };
  owned_.push_back({handle, destroy, destroyer});
  return handle;
}

#define JAX_ACLNN_CREATE(Type, members, ...)                                             \
  Own<&acl::Api::aclDestroy##Type>(api_.aclCreate##Type(__VA_ARGS__), "aclCreate" #Type, \
                                   "aclDestroy" #Type, members)

aclTensor* Descriptors::Tensor(void* data, acl::DataType dtype, const Ints& shape,
                               const Ints& strides, int64_t offset, acl::Format format,
                               const Ints& storage) {
  return JAX_ACLNN_CREATE(Tensor, 0, shape.data(), shape.size(), dtype, strides.data(), offset,
                          format, storage.data(), storage.size(), data);
}

aclScalar* Descriptors::Scalar(const void* value, acl::DataType dtype) {
  return JAX_ACLNN_CREATE(Scalar, 0, const_cast<void*>(value), dtype);  // CANN only copies it.
}

aclIntArray* Descriptors::IntArray(const Ints& values) {
  const int64_t none = 0;  // An empty array still gets a pointer.
  return JAX_ACLNN_CREATE(IntArray, 0, values.empty() ? &none : values.data(), values.size());
}

aclBoolArray* Descriptors::BoolArray(const std::vector<bool>& values) {
  const auto unpacked = std::make_unique<bool[]>(values.size());
  std::copy(values.begin(), values.end(), unpacked.get());
  return JAX_ACLNN_CREATE(BoolArray, 0, unpacked.get(), values.size());
}

aclTensorList* Descriptors::TensorList(const std::vector<const aclTensor*>& members) {
  return JAX_ACLNN_CREATE(TensorList, members.size(), members.data(), members.size());
}

aclScalarList* Descriptors::ScalarList(const std::vector<const aclScalar*>& members) {
  return JAX_ACLNN_CREATE(ScalarList, members.size(), members.data(), members.size());
}

FirstFailure Descriptors::DestroyAll() {
  FirstFailure failure;
  for (const Owned& owned : std::exchange(owned_, {})) {
    failure.Try([&] { Check(api_, owned.destroyer, owned.destroy(api_, owned.handle)); });
  }
  return failure;
}

}  // namespace jax_aclnn
