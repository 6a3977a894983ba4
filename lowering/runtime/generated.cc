#include "runtime/generated.h"

#include "cann/error.h"
#include "runtime/kernel_call.h"

namespace jax_aclnn {
namespace {

// Each field has its natural alignment.
class ArgumentBlock {
 public:
  template <typename Field>
  void Add(Field field) {
    const size_t start = (bytes.size() + sizeof field - 1) / sizeof field * sizeof field;
    bytes.resize(start + sizeof field);
    std::memcpy(&bytes[start], &field, sizeof field);
  }

  std::vector<char> bytes;
};

}  // namespace

const void* GeneratedKernels::Register(const Launch& launch) {
  if (!api_.has_generated_kernels()) {
    throw Error(Error::kRefused, "this CANN has no calls to launch a generated kernel",
                "Set JAX_ACLNN_GENERATED_KERNELS=0.");
  }
  std::lock_guard lock(mutex_);
  const auto entry = stubs_.try_emplace({launch.kernel, *launch.binary}).first;
  auto& [name, binary] = entry->first;
  std::string& stub = entry->second;
  if (!stub.empty()) return &stub;
  const acl::DeviceBinary description{acl::kVectorCoreBinary, 0, binary.data(), binary.size()};
  void* handle = nullptr;
  JAX_ACLNN_CALL(api_, rtDevBinaryRegister, &description, &handle);
  stub = name + '_' + std::to_string(stubs_.size());
  if (const int status = api_.rtFunctionRegister(handle, &stub, stub.c_str(), name.c_str(), 0)) {
    stub.clear();
    ThrowCannError(api_, "rtFunctionRegister", status);
  }
  return &stub;
}

void CheckGenerated(const Launch& launch, const std::vector<Buffer>& buffers) {
  for (const Argument& argument : launch.arguments) CheckViews(argument, buffers);
}

void EnqueueGenerated(const acl::Api& api, const Launch& launch, const std::vector<Buffer>& buffers,
                      acl::Stream stream) {
  CheckGenerated(launch, buffers);
  uint64_t sync_address = 0;
  uint32_t sync_bytes = 0;
  JAX_ACLNN_CALL(api, rtGetC2cCtrlAddr, &sync_address, &sync_bytes);
  ArgumentBlock block;
  block.bytes.reserve(8 * launch.arguments.size() + 40);
  for (const uint64_t field : {sync_address, /*lock=*/uint64_t{0}, /*workspace=*/uint64_t{0}}) {
    block.Add(field);
  }
  for (const Argument& argument : launch.arguments) {
    if (const auto* tensor = std::get_if<Tensor>(&argument.value)) {
      block.Add(reinterpret_cast<uintptr_t>(buffers[tensor->buffer].data) +
                tensor->offset * tensor->dtype->bytes);
    } else if (const auto* number = std::get_if<float>(&argument.value)) {
      block.Add(*number);
    } else if (const auto* scalar = std::get_if<Scalar>(&argument.value)) {
      int64_t value = 0;
      std::memcpy(&value, scalar->bytes.data(), sizeof value);
      block.Add(value);
    } else {
      block.Add(std::get<int64_t>(argument.value));
    }
  }
  for (const uint32_t size : {launch.blocks, 1u, 1u}) block.Add(size);
  block.bytes.resize((block.bytes.size() + 7) / 8 * 8);
  JAX_ACLNN_CALL(api, rtKernelLaunch, launch.stub, launch.blocks, block.bytes.data(),
                 block.bytes.size(), nullptr, stream);
}

}  // namespace jax_aclnn
