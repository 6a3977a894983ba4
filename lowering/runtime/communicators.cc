#include "runtime/communicators.h"

#include <chrono>
#include <thread>

#include "cann/context.h"

namespace jax_aclnn {

Communicators::Handles& Communicators::Get(const Devices& devices) {
  return made_.try_emplace(devices, devices.size()).first->second;
}

void Communicators::Destroy(const Devices& devices) {
  const auto node = made_.extract(devices);
  if (!node) return;
  FirstFailure failure;
  for (const auto& member : devices) {
    if (member.first) failure.Try([&] { member.first->graphs.DestroyThoseWithCollectives(); });
  }
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    const auto destroy = [&] {
      int status;
      while ((status = hccl.api().HcclCommDestroy(node.mapped()[rank])) == hccl::kTryAgain) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      hccl.Check("HcclCommDestroy", status);
    };
    if (!node.mapped()[rank]) continue;
    failure.Try([&] { InContext(api_, devices[rank].first->stream.progress().context, destroy); });
  }
  failure.Rethrow();
}

void Communicators::SetDeterministic(bool wanted) {
  if (wanted) was_deterministic_ = true;
  if (was_deterministic_) JAX_ACLNN_CALL_HCCL(hccl, HcclSetConfig, hccl::kDeterministic, wanted);
}

void Communicators::DestroyAll() {
  FirstFailure failure;
  while (!made_.empty()) failure.Try([&] { Destroy(Devices(made_.begin()->first)); });
  failure.Rethrow();
}

}  // namespace jax_aclnn
