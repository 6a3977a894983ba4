// HCCL's communicators. Each costs seconds to make and 400 MiB on every device, so they are kept.
#pragma once

#include <map>
#include <vector>

#include "cann/hccl.h"
#include "runtime/device.h"

namespace jax_aclnn {

class Communicators {
 public:
  // Devices by rank, and the handle of each rank.
  using Devices = std::vector<Device*>;
  using Handles = std::vector<hccl::Communicator>;

  explicit Communicators(const Loader& loader) : hccl(loader), api_(loader.api()) {}

  // The rest may be called only while `in_use` is held.

  bool Has(const Devices& devices) const { return made_.count(devices); }
  // They are null at first, for each device's thread to fill in its own.
  Handles& Get(const Devices& devices);
  // With the graphs of these devices that have collectives. No stream may have one queued. It frees
  // a thread that is stuck inside a call of HCCL.
  void Destroy(const Devices& devices);
  void DestroyAll();

  Hccl hccl;
  // Held while a program is enqueued on several devices, so that all see their calls in one order.
  std::timed_mutex in_use;

 private:
  const acl::Api& api_;
  std::map<Devices, Handles> made_;
};

}  // namespace jax_aclnn
