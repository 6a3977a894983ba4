// One NPU as JAX sees it.
#pragma once

#include "pjrt/status.h"
#include "runtime/runtime.h"

namespace jax_aclnn::pjrt {

// A device has its own memory, and pinned memory of the host.
struct MemorySpace {
  static std::string_view KindOf(bool is_on_host) { return is_on_host ? "pinned_host" : "device"; }

  const void* functions;  // JAX looks for a table here, and does without one.
  Device* device;
  bool is_on_host;
};

// It is never destroyed, because arrays may outlive their client.
class Device {
 public:
  // In one process that has every NPU which CANN sees, the first three are the same.
  struct Ids {
    int global;    // Among the devices of all processes. JAX and compiled programs use this.
    int local;     // Among this process's, or -1 if it is another's.
    int hardware;  // CANN's number for it, or -1 too.
    int process = 0;
    int64_t slice = -1;  // The partition_index that its process gave jax.distributed, if any.
  };

  Device(Runtime& runtime, Ids ids, std::string soc);

  bool is_own() const { return ids.local >= 0; }
  // CANN opens a device, which takes seconds and memory, only when it is first needed.
  jax_aclnn::Device& npu();

  Runtime& runtime;
  const Ids ids;
  const std::string soc, name, description;
  std::vector<NamedValue> attributes;
  MemorySpace memory{nullptr, this, false}, host_memory{nullptr, this, true};
  MemorySpace* const memories[2] = {&memory, &host_memory};
  TaskThread waiter;

 private:
  std::atomic<jax_aclnn::Device*> npu_{nullptr};
};

}  // namespace jax_aclnn::pjrt
