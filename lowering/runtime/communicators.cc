#include "runtime/communicators.h"

#include <chrono>
#include <thread>

#include "cann/error.h"

namespace jax_aclnn {

Communicators::Handles Communicators::Get(const Devices& devices) {
  if (const auto known = made_.find(devices); known != made_.end()) return known->second;
  Devices ids = devices;
  Handles handles(devices.size());
  JAX_ACLNN_CALL_HCCL(hccl, HcclCommInitAll, static_cast<uint32_t>(ids.size()), ids.data(),
                      handles.data());
  return made_[devices] = handles;
}

void Communicators::Destroy(const Devices& devices) {
  const auto node = made_.extract(devices);
  if (!node) return;
  FirstFailure failure;
  for (const hccl::Communicator handle : node.mapped()) {
    int status;
    while ((status = hccl.api().HcclCommDestroy(handle)) == hccl::kTryAgain) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    failure.Try([&] { hccl.Check("HcclCommDestroy", status); });
  }
  failure.Rethrow();
}

void Communicators::DestroyAll() {
  FirstFailure failure;
  while (!made_.empty()) failure.Try([&] { Destroy(Devices(made_.begin()->first)); });
  failure.Rethrow();
}

}  // namespace jax_aclnn
