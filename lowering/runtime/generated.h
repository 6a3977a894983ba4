// Kernels that the vendor's compiler made for us. They are registered and launched as
// Triton-Ascend's are.
#pragma once

#include <map>
#include <mutex>

#include "runtime/launch.h"

namespace jax_aclnn {

// CANN keeps a binary for the whole process, and copies it to a device at its first launch there.
class GeneratedKernels {
 public:
  explicit GeneratedKernels(const acl::Api& api) : api_(api) {}

  // Registers the launch's binary, unless it is already. Returns the stub by which CANN knows it.
  const void* Register(const Launch& launch);

 private:
  const acl::Api& api_;
  std::mutex mutex_;
  // By name and binary. A stub is only an address, and here that of its unique name.
  std::map<std::pair<std::string, std::string>, std::string> stubs_;
};

// Refuses a view that leaves its buffer.
void CheckGenerated(const Launch& launch, const std::vector<Buffer>& buffers);
void EnqueueGenerated(const acl::Api& api, const Launch& launch, const std::vector<Buffer>& buffers,
                      acl::Stream stream);

}  // namespace jax_aclnn
