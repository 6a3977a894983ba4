// The platform: its devices, on CANN or on the emulator.
#pragma once

#include <vector>

#include "executor/placement.h"
#include "pjrt/device.h"

namespace jax_aclnn::pjrt {

struct Client {
  explicit Client(const Client_Create& call);
  // By one of its numbers.
  Device& Lookup(int64_t id, int Device::Ids::* kind = &Device::Ids::global) const;
  // It has no fingerprint yet.
  executor::Placement Place(const std::vector<Device*>& members) const;

  const std::string library;  // "cann" or "emulator".
  std::string version;
  executor::Job* job = nullptr;  // If there are several processes.
  std::vector<Device*> devices, own_devices;
  std::vector<MemorySpace*> memories;
};

// The own devices of the client that was made last. JAX's profiler names no client.
std::vector<Device*> LatestDevices();

}  // namespace jax_aclnn::pjrt
