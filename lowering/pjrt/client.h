// The platform: its devices, on CANN or on the emulator.
#pragma once

#include <vector>

#include "pjrt/device.h"

namespace jax_aclnn::pjrt {

struct Client {
  Client(std::string_view library, std::string_view build);
  // By one of its numbers.
  Device& Lookup(int64_t id, int Device::Ids::* kind = &Device::Ids::global) const;

  const std::string library;  // "cann" or "emulator".
  std::string version;
  std::vector<Device*> devices;
  std::vector<MemorySpace*> memories;
};

// Those of the client that was made last. JAX's profiler names no client.
std::vector<Device*> LatestDevices();

}  // namespace jax_aclnn::pjrt
