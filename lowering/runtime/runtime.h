// Everything that is kept between launches, for one library.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cann/chip.h"
#include "cann/loader.h"
#include "runtime/communicators.h"
#include "runtime/device.h"
#include "runtime/generated.h"
#include "runtime/peers.h"

namespace jax_aclnn {

struct Machine {
  std::string soc;
  Chip chip;
  uint32_t device_count;
};

// A runtime is never destroyed and never finalises CANN. torch_npu or a JAX plugin may share the
// library, its own exit handlers may already have run, and the driver frees everything at exit.
class Runtime {
 public:
  // Loads "cann" or "emulator" on first use. A failure throws, and the next use tries again.
  static Runtime& Get(std::string_view library);
  static Runtime* IfLoaded(std::string_view library);

  const acl::Api& api() const { return loader.api(); }
  // Calls aclInit, once. Not for another plugin's process: it takes a repeated aclInit as fatal.
  void Initialize();
  // Valid while `in_use` is held.
  const Machine& machine();
  size_t idle_bytes() { return shared_.pool.idle_bytes(); }
  size_t pool_limit() const { return shared_.pool.limit; }
  // From now on idle memory is kept until the device is full, unless the user has set a limit.
  // A program's temporaries are all idle between two of its runs.
  void KeepIdleMemory();

  // Finds the launch's kernel, and refuses what the chip is known to lack before any memory moves.
  void Prepare(Launch& launch);
  // By CANN's number for it. Opening one takes seconds and memory. It lives as long as the process,
  // and so may its memory.
  Device& OpenDevice(int64_t hardware_id);
  // A stream that another plugin made on this device.
  Stream& BorrowStream(int32_t device, acl::Stream handle);

  // Waits for calls in progress, then gives back the graphs, the streams, idle memory and the
  // communicators. Once a device is lost it does nothing, since any of that might hang.
  void Release();
  // The same at exit, where HCCL would otherwise destroy its communicators under running graphs.
  // What runs afterwards is not captured.
  void ShutDown();
  bool is_shut_down() const { return is_shut_down_; }
  // For the emulator, which can start afresh as another release.
  void ForgetLaunches();

  Loader loader;
  Communicators communicators{loader};
  Peers peers{api()};
  FairSharedMutex in_use;  // Shared by calls, and exclusive to Release.

 private:
  explicit Runtime(bool emulator);
  // Only while no program for several devices can start.
  void ReleaseDevices();
  acl::Context DefaultContext(int32_t device);

  SharedByStreams shared_{api()};
  GeneratedKernels generated_{api()};
  std::mutex mutex_;
  bool initialized_ = false;
  std::atomic<bool> is_shut_down_{false};
  size_t default_pool_limit_ = size_t{1} << 30;
  std::optional<Machine> machine_;
  std::map<int32_t, acl::Context> contexts_;
  std::map<int32_t, Device> devices_;
  std::map<std::pair<acl::Context, acl::Stream>, Stream> borrowed_streams_;
};

}  // namespace jax_aclnn
