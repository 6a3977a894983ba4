#include "handler/runtime.h"

#include <atomic>

#include "handler/context.h"
#include "handler/text.h"

namespace jax_aclnn {
namespace {

std::atomic<Runtime*>& Slot(std::string_view library) {
  static std::atomic<Runtime*> cann, emulator;
  if (library == "cann") return cann;
  if (library == "emulator") return emulator;
  throw Error(Error::kRefused, "the library is " + Quoted(library) + ", not cann or emulator");
}

}  // namespace

Runtime* Runtime::IfLoaded(std::string_view library) { return Slot(library); }

Runtime& Runtime::Get(std::string_view library) {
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
  api().aclGetRecentErrMsg();
  const int status = api().aclInit(nullptr);
  if (status != acl::kRepeatedInit) Check(api(), "aclInit", status);
  initialized_ = true;
}

const Machine& Runtime::machine() {
  std::lock_guard lock(mutex_);
  if (machine_) return *machine_;
  const size_t pool_limit = PoolLimitFromEnvironment();
  api().aclGetRecentErrMsg();
  uint32_t device_count = 0;
  JAX_ACLNN_CALL(api(), aclrtGetDeviceCount, &device_count);
  if (device_count == 0) {
    throw Error(Error::kRefused, "CANN sees no NPU",
                "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES. Without an NPU, use "
                "jax_aclnn.backend(\"xla\").");
  }
  const char* soc = api().aclrtGetSocName();
  if (!soc) ThrowCannError(api(), "aclrtGetSocName", acl::kSuccess);
  return machine_.emplace(Machine{soc, IdentifyChip(soc), device_count, pool_limit});
}

acl::Context Runtime::DefaultContext(int32_t device) {
  std::lock_guard lock(mutex_);
  if (const auto known = contexts_.find(device); known != contexts_.end()) return known->second;
  const acl::Context previous = CurrentContext(api());
  api().aclGetRecentErrMsg();
  JAX_ACLNN_CALL(api(), aclrtSetDevice, device);
  Cleanup restore([&] {
    if (previous) JAX_ACLNN_CALL(api(), aclrtSetCurrentContext, previous);
  });
  acl::Context context = nullptr;
  JAX_ACLNN_CALL(api(), aclrtGetCurrentContext, &context);
  return contexts_[device] = context;
}

void Runtime::Release() {
  std::lock_guard lock(in_use);
  machine_.reset();
  loader.ForgetKernels();
  FirstFailure failure;
  lanes.Release(failure);
  workspaces.Release(failure);
  pool.Release(failure);
  failure.Rethrow();
}

}  // namespace jax_aclnn
