#include "runtime/peers.h"

#include <cstdio>
#include <shared_mutex>

#include "cann/context.h"
#include "runtime/explain.h"
#include "runtime/runtime.h"

namespace jax_aclnn {

bool Peers::Connect(Device& first, Device& second) {
  std::shared_lock in_use(first.runtime.in_use);
  std::lock_guard lock(mutex_);
  const auto [entry, is_new] =
      are_connected_.try_emplace(std::minmax(first.hardware_id, second.hardware_id), false);
  if (!is_new) return entry->second;
  try {
    Open(first, second);
    return entry->second = true;
  } catch (const Error& error) {
    if (std::exchange(has_warned_, true)) return false;
    std::fprintf(stderr,
                 "jax_aclnn: copies between %s and %s go through the host, which is only slower, "
                 "and so may others: %s\n",
                 first.name.c_str(), second.name.c_str(), Explain(error).c_str());
    return false;
  }
}

void Peers::Open(Device& first, Device& second) {
  for (const auto& [own, peer] : {std::pair(&first, &second), std::pair(&second, &first)}) {
    if (counts_[own] == kMostPeers) {
      throw Error(Error::kRefused, own->name + " is open to 7 other NPUs already");
    }
  }
  for (const auto& pair : {std::pair(&first, &second), std::pair(&second, &first)}) {
    const int32_t own = pair.first->hardware_id, peer = pair.second->hardware_id;
    InContext(api_, pair.first->stream.progress().context, [&] {
      int32_t can_access = 0;
      JAX_ACLNN_CALL(api_, aclrtDeviceCanAccessPeer, &can_access, own, peer);
      if (!can_access) throw Error(Error::kRefused, "CANN says that they cannot reach each other");
      JAX_ACLNN_CALL(api_, aclrtDeviceEnablePeerAccess, peer, /*flags=*/0);
    });
    ++counts_[pair.first];
  }
}

// As in torch_npu, the source's stream copies. No ordinary event can order the streams of two
// devices, so the host waits for both.
Allocation Peers::Copy(Device& source, const Buffer& from, Device& target) {
  Allocation memory;
  TurnRange allocated, copied;
  target.Use(allocated, [&] { memory = target.Allocate(from.bytes); });
  target.Await(allocated);  // Earlier work may still use that memory.
  // The wait is within the turn, so that after a failure the copy has run or never will.
  source.Use(copied, [&] {
    source.stream.EnqueueCopy(*memory, from.data);
    source.stream.Synchronize();
  });
  return memory;
}

}  // namespace jax_aclnn
