// Everything the handler keeps between calls, for one library.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "handler/chip.h"
#include "handler/fair_mutex.h"
#include "handler/host_call.h"
#include "handler/loader.h"
#include "handler/pool.h"
#include "handler/stream_call.h"

namespace jax_aclnn {

struct Machine {
  std::string soc;
  Chip chip;
  uint32_t device_count;
  size_t pool_limit;
};

// A runtime is never destroyed and never finalises CANN. torch_npu or a JAX plugin may share the
// library, its own exit handlers may already have run, and the driver frees everything at exit.
class Runtime {
 public:
  // Loads "cann" or "emulator" on first use. A failure throws, and the next use tries again.
  static Runtime& Get(std::string_view library);
  static Runtime* IfLoaded(std::string_view library);

  const acl::Api& api() const { return loader.api(); }
  // Calls aclInit, once. Not for a plugin's process: it takes a repeated aclInit as fatal.
  void Initialize();
  // Valid while `in_use` is held.
  const Machine& machine();
  // The device's default context. Holding it spares an aclrtSetDevice, and the reference which that
  // takes, on every call. The one reference is kept, since XLA's threads still point to the
  // context.
  acl::Context DefaultContext(int32_t device);
  // Waits for calls in progress, then gives everything back. What CANN will not take is forgotten.
  void Release();

  Loader loader;
  Pool pool{api()};
  HostLanes lanes{api()};
  StreamWorkspaces workspaces{api(), pool};
  FairSharedMutex in_use;  // Shared by calls, and exclusive to Release.

 private:
  explicit Runtime(bool emulator) : loader(emulator) {}

  std::mutex mutex_;
  bool initialized_ = false;
  std::optional<Machine> machine_;
  std::map<int32_t, acl::Context> contexts_;
};

}  // namespace jax_aclnn
