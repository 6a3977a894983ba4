#include "handler/descriptors.h"

#include <algorithm>
#include <cstring>
#include <memory>

namespace jax_aclnn {

// A list takes over its `members`, the descriptors made last: destroying it destroys them.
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

aclTensor* Descriptors::Make(const Tensor& tensor) {
  const std::vector<int64_t>& shape = tensor.shape;
  const size_t rank = shape.size();
  strides_.resize(rank);
  uint64_t stride = 1;  // Unsigned, because the sizes beside an empty axis may be anything.
  for (size_t axis = rank; axis-- > 0;) {
    strides_[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return JAX_ACLNN_CREATE(Tensor, 0, shape.data(), rank, tensor.buffer->dtype->acl, strides_.data(),
                          /*offset=*/0, acl::kFormatNd, shape.data(), rank,
                          tensor.buffer->device_data);
}

aclScalar* Descriptors::Make(const Scalar& scalar) {
  alignas(16) unsigned char value[16] = {};
  std::memcpy(value, scalar.buffer ? scalar.buffer->data : scalar.literal.data(),
              scalar.dtype->bytes);
  return JAX_ACLNN_CREATE(Scalar, 0, value, scalar.dtype->acl);
}

aclTensorList* Descriptors::Make(const std::vector<Tensor>& tensors) {
  std::vector<const aclTensor*> members;
  for (const Tensor& tensor : tensors) members.push_back(Make(tensor));
  return JAX_ACLNN_CREATE(TensorList, members.size(), members.data(), members.size());
}

aclScalarList* Descriptors::Make(const std::vector<Scalar>& scalars) {
  std::vector<const aclScalar*> members;
  for (const Scalar& scalar : scalars) members.push_back(Make(scalar));
  return JAX_ACLNN_CREATE(ScalarList, members.size(), members.data(), members.size());
}

aclIntArray* Descriptors::Make(const std::vector<int64_t>& values) {
  const int64_t none = 0;  // An empty array still gets a pointer.
  return JAX_ACLNN_CREATE(IntArray, 0, values.empty() ? &none : values.data(), values.size());
}

aclBoolArray* Descriptors::Make(const std::vector<bool>& values) {
  const auto unpacked = std::make_unique<bool[]>(values.size());
  std::copy(values.begin(), values.end(), unpacked.get());
  return JAX_ACLNN_CREATE(BoolArray, 0, unpacked.get(), values.size());
}

void Descriptors::Pass(const Parameter& parameter, CCall& phase1) {
  std::visit([&](const auto& value) { phase1.Add(Make(value)); }, parameter.value);
}

FirstFailure Descriptors::DestroyAll() {
  FirstFailure failure;
  for (const Owned& owned : std::exchange(owned_, {})) {
    failure.Try([&] { Check(api_, owned.destroyer, owned.destroy(api_, owned.handle)); });
  }
  return failure;
}

}  // namespace jax_aclnn
