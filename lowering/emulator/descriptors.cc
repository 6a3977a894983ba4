// Creating and destroying the descriptors of tensors, scalars, arrays and lists.
#include <algorithm>

#include "emulator/machine.h"

namespace emulator {
namespace {

// Above any real tensor's size, and low enough that counts of bytes cannot overflow.
constexpr double kMostElements = 1e17;

void add_to_key(Descriptor& descriptor, const std::vector<int64_t>& numbers) {
  descriptor.key.append(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size()) += ',';
}

template <class Opaque>
Opaque* create(const char* function, Kind kind, const std::function<void(Descriptor&)>& fill) {
  void* handle = nullptr;
  call(function, [&] {
    Descriptor descriptor;
    fill(descriptor);
    add_to_key(descriptor, descriptor.numbers);
    handle = new_handle(kind);
    machine().descriptors.emplace(handle, std::move(descriptor));
  });
  return static_cast<Opaque*>(handle);
}

template <class Element, class Source>
std::vector<Element> copy_array(const Source* values, uint64_t size, const char* name) {
  if (size > 0) require_pointer(values, name, kParamNull);
  return std::vector<Element>(values, values + size);
}

void check_known(aclDataType dtype) {
  if (dtype_size(dtype) == 0) refuse("dtype " + std::to_string(dtype) + " is not emulated");
}

double approximate_count(const Shape& shape) {
  double count = 1;
  for (int64_t length : shape) count *= std::max(std::abs(static_cast<double>(length)), 1.0);
  return count;
}

bool is_dense(const Tensor& tensor) {
  int64_t expected = 1;
  for (int64_t axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

void check_view(const Tensor& tensor, int64_t offset, const Shape& storage) {
  double last = static_cast<double>(offset);
  if (tensor.strides.empty()) last += approximate_count(tensor.shape) - 1;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.strides[axis] < 0) violate("bad_argument", kParamInvalid, "a stride is negative");
    last +=
        (static_cast<double>(tensor.shape[axis]) - 1) * static_cast<double>(tensor.strides[axis]);
  }
  if (offset < 0 || last >= std::min(approximate_count(storage), kMostElements)) {
    violate("bad_argument", kParamInvalid, "the view reaches outside storageDims");
  }
}

template <class Opaque, class Member>
Opaque* create_list(const char* function, Kind kind, Kind member_kind, const Member* const* members,
                    uint64_t size) {
  return create<Opaque>(function, kind, [&](Descriptor& list) {
    list.members = copy_array<Handle>(members, size, "value");
    for (Handle member : list.members) {
      if (member) find_live(machine().descriptors, member, member_kind, kParamInvalid);
    }
  });
}

aclnnStatus destroy(const char* function, Handle handle, Kind kind) {
  return call_regardless(function, [&] {
    if (!handle) return;
    auto& descriptors = machine().descriptors;
    const std::vector<Handle> members =
        std::move(find_live(descriptors, handle, kind, kParamInvalid, "double_destroy").members);
    descriptors.erase(handle);
    bool intact = true;
    for (Handle member : members) intact &= !member || descriptors.erase(member) == 1;
    if (!intact) {
      violate("double_destroy", kParamInvalid, "a list destroys its members, and one was gone");
    }
  });
}

}  // namespace
}  // namespace emulator

using namespace emulator;

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* stride, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData) {
  return create<aclTensor>(__func__, Kind::kTensor, [&](Descriptor& descriptor) {
    check_known(dataType);
    require(format == ACL_FORMAT_ND || format == ACL_FORMAT_NCL || format == ACL_FORMAT_NCHW ||
                format == ACL_FORMAT_NCDHW,
            "only the formats ND, NCL, NCHW and NCDHW are emulated");
    Tensor& tensor = descriptor.tensor;
    tensor.dtype = dataType;
    tensor.format = format;
    tensor.shape = copy_array<int64_t>(viewDims, viewDimsNum, "viewDims");
    require(approximate_count(tensor.shape) < kMostElements, "the shape is too large");
    if (stride) tensor.strides.assign(stride, stride + viewDimsNum);
    tensor.given_strides = strides_of(tensor);
    if (stride && (tensor.empty() || is_dense(tensor))) tensor.strides.clear();
    const Shape storage = copy_array<int64_t>(storageDims, storageDimsNum, "storageDims");
    if (!tensor.empty()) check_view(tensor, offset, storage);
    const auto base = reinterpret_cast<uintptr_t>(tensorData);
    if (base % 32) violate("misaligned", kParamInvalid, "tensorData must be 32-byte aligned");
    descriptor.storage = base;
    for (const Shape& part :
         {tensor.shape, tensor.given_strides, storage, {dataType, offset, format}}) {
      add_to_key(descriptor, part);
    }
    tensor.address = base + static_cast<uint64_t>(offset) * dtype_size(dataType);
  });
}

aclScalar* aclCreateScalar(void* value, aclDataType dataType) {
  return create<aclScalar>(__func__, Kind::kScalar, [&](Descriptor& descriptor) {
    require_pointer(value, "value", kParamNull);
    if (is_device_address(reinterpret_cast<uintptr_t>(value))) {
      violate("bad_address", kParamInvalid, "a scalar's value must be in host memory");
    }
    check_known(dataType);
    descriptor.scalar = Scalar(dataType, value);
    descriptor.key.assign(static_cast<const char*>(value), dtype_size(dataType));
    add_to_key(descriptor, {dataType});
  });
}

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return create<aclIntArray>(__func__, Kind::kIntArray, [&](Descriptor& descriptor) {
    descriptor.numbers = copy_array<int64_t>(value, size, "value");
  });
}

aclBoolArray* aclCreateBoolArray(const bool* value, uint64_t size) {
  return create<aclBoolArray>(__func__, Kind::kBoolArray, [&](Descriptor& descriptor) {
    descriptor.numbers = copy_array<int64_t>(value, size, "value");
  });
}

aclTensorList* aclCreateTensorList(const aclTensor* const* value, uint64_t size) {
  return create_list<aclTensorList>(__func__, Kind::kTensorList, Kind::kTensor, value, size);
}

aclScalarList* aclCreateScalarList(const aclScalar* const* value, uint64_t size) {
  return create_list<aclScalarList>(__func__, Kind::kScalarList, Kind::kScalar, value, size);
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  return destroy(__func__, tensor, Kind::kTensor);
}

aclnnStatus aclDestroyScalar(const aclScalar* scalar) {
  return destroy(__func__, scalar, Kind::kScalar);
}

aclnnStatus aclDestroyIntArray(const aclIntArray* array) {
  return destroy(__func__, array, Kind::kIntArray);
}

aclnnStatus aclDestroyBoolArray(const aclBoolArray* array) {
  return destroy(__func__, array, Kind::kBoolArray);
}

aclnnStatus aclDestroyTensorList(const aclTensorList* list) {
  return destroy(__func__, list, Kind::kTensorList);
}

aclnnStatus aclDestroyScalarList(const aclScalarList* list) {
  return destroy(__func__, list, Kind::kScalarList);
}
