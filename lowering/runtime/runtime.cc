#include "runtime/runtime.h"

#include <atomic>

#include "base/text.h"
#include "cann/context.h"
#include "runtime/fork.h"

namespace jax_aclnn {
namespace {

std::atomic<Runtime*>& Slot(std::string_view library) {
  static std::atomic<Runtime*> cann, emulator;
  if (library == "cann") return cann;
  if (library == "emulator") return emulator;
  throw Error(Error::kRefused, "the library is " + Quoted(library) + ", not cann or emulator");
}

}  // namespace

Runtime::Runtime(bool emulator) : loader(emulator) { WatchForForks(); }

Runtime* Runtime::IfLoaded(std::string_view library) {
  return IsForkedChild() ? nullptr : Slot(library).load();
}

Runtime& Runtime::Get(std::string_view library) {
  RefuseInForkedChild();
  static std::mutex loading;
  std::atomic<Runtime*>& slot = Slot(library);
  if (!slot) {
    std::lock_guard lock(loading);
    if (!slot) slot = new Runtime(library == "emulator");
  }
  return *slot;
}

void Runtime::Initialize() {
  std::lock_guard lock(mutex_);
  if (initialized_) return;
  const int status = api().aclInit(nullptr);
  status == acl::kRepeatedInit ? ForgetCannMessage(api()) : Check(api(), "aclInit", status);
  initialized_ = true;
}

const Machine& Runtime::machine() {
  std::lock_guard lock(mutex_);
  if (machine_) return *machine_;
  shared_.pool.limit = PoolLimitFromEnvironment().value_or(default_pool_limit_);
  loader.CheckEmulatorVariables();
  uint32_t device_count = 0;
  JAX_ACLNN_CALL(api(), aclrtGetDeviceCount, &device_count);
  if (device_count == 0) {
    throw Error(Error::kRefused, "CANN sees no NPU",
                loader.is_emulator()
                    ? "Set JAX_ACLNN_EMULATOR_DEVICES to 1 or more before starting Python."
                    : "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES. Without an NPU, use "
                      "jax_aclnn.backend(\"xla\").");
  }
  const char* soc = api().aclrtGetSocName();
  if (!soc) ThrowCannError(api(), "aclrtGetSocName", acl::kSuccess);
  return machine_.emplace(Machine{soc, IdentifyChip(soc), device_count});
}

void Runtime::KeepIdleMemory() {
  std::lock_guard lock(mutex_);
  default_pool_limit_ = SIZE_MAX;
  shared_.pool.limit = PoolLimitFromEnvironment().value_or(default_pool_limit_);
}

void Runtime::Prepare(Launch& launch) {
  const Machine& found = machine();
  if (launch.binary) {
    launch.stub = generated_.Register(launch);
  } else {
    launch.functions = loader.FindKernel(launch.kernel);
  }
  if (found.chip.has_bfloat16) return;
  for (const Argument& argument : launch.arguments) {
    ForEachTensor(argument, [&](const Tensor& tensor) {
      if (tensor.dtype != &kBfloat16) return;
      throw Error(Error::kRefused, found.soc + " has no bfloat16",
                  "Use float16 or float32, or run this operator under jax_aclnn.backend(\"xla\").");
    });
  }
}

Device& Runtime::OpenDevice(int64_t device) {
  if (const uint32_t count = machine().device_count; device < 0 || device >= count) {
    throw Error(
        Error::kRefused,
        "device " + std::to_string(device) + " was asked for, but CANN sees " +
            std::to_string(count) + (count == 1 ? " NPU" : " NPUs"),
        "Choose a device below " + std::to_string(count) +
            (loader.is_emulator()
                 ? ", or raise JAX_ACLNN_EMULATOR_DEVICES before starting Python."
                 : ". Those that ASCEND_RT_VISIBLE_DEVICES lets through are numbered from 0."));
  }
  std::lock_guard lock(mutex_);
  return devices_.try_emplace(device, *this, shared_, device, DefaultContext(device)).first->second;
}

Stream& Runtime::BorrowStream(int32_t device, acl::Stream handle) {
  machine();  // Reads the pool's limit.
  // The plugin may have made its stream in a context of its own, so one that it left current wins.
  acl::Context context = CurrentContext(api());
  int32_t current_device = -1;
  if (context) JAX_ACLNN_CALL(api(), aclrtGetDevice, &current_device);
  std::lock_guard lock(mutex_);
  if (!context || current_device != device) context = DefaultContext(device);
  return borrowed_streams_.try_emplace({context, handle}, shared_, context, handle).first->second;
}

// Holding the context spares every call an aclrtSetDevice, and the reference which that takes. The
// one reference is never given up, since XLA's threads still point to the context.
acl::Context Runtime::DefaultContext(int32_t device) {
  if (const auto known = contexts_.find(device); known != contexts_.end()) return known->second;
  const acl::Context previous = CurrentContext(api());
  JAX_ACLNN_CALL(api(), aclrtSetDevice, device);
  Cleanup restore([&] {
    if (previous) JAX_ACLNN_CALL(api(), aclrtSetCurrentContext, previous);
  });
  acl::Context context = nullptr;
  JAX_ACLNN_CALL(api(), aclrtGetCurrentContext, &context);
  return contexts_[device] = context;
}

void Runtime::Release() {
  std::lock_guard no_team(communicators.in_use);
  ReleaseDevices();
}

void Runtime::ShutDown() {
  is_shut_down_ = true;
  // A daemon thread may be inside a program that never ends.
  const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(5);
  if (std::unique_lock no_team{communicators.in_use, deadline}) ReleaseDevices();
}

// The objects stay, because memory that is still held points to them.
void Runtime::ReleaseDevices() {
  std::vector<Device*> opened;
  {
    std::lock_guard lock(mutex_);
    for (auto& [id, device] : devices_) opened.push_back(&device);
  }
  for (Device* device : opened) device->FinishWatching();
  for (Device* device : opened) {
    if (device->stream.turns().lasting_fault()) return;
  }
  std::lock_guard lock(in_use);
  machine_.reset();
  loader.ForgetKernels();
  FirstFailure failure;
  for (auto& [id, device] : devices_) device.Release(failure);
  for (auto& [key, stream] : borrowed_streams_) stream.Release(failure);
  failure.Try([&] { communicators.DestroyAll(); });
  failure.Rethrow();
}

void Runtime::ForgetLaunches() {
  std::lock_guard lock(in_use);
  shared_.determinism.ForgetLaunches();
}

}  // namespace jax_aclnn
