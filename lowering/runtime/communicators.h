// HCCL's communicators. Each costs seconds to make and 400 MiB on every device, so they are kept.
#pragma once

#include <map>
#include <vector>

#include "cann/hccl.h"
#include "runtime/device.h"

namespace jax_aclnn {

class Communicators {
 public:
  // By rank: each device, or null if it is another process's, with its number among all of them.
  using Devices = std::vector<std::pair<Device*, int>>;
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
  // For the current device's communicators, and for all that are made from now on. Until it is
  // first wanted, this leaves HCCL's mode alone.
  void SetDeterministic(bool wanted);

  Hccl hccl;
  // Held while a program is enqueued on several devices, so that all see their calls in one order.
  std::timed_mutex in_use;

 private:
  const acl::Api& api_;
  std::atomic<bool> was_deterministic_{false};
  std::map<Devices, Handles> made_;
};

}  // namespace jax_aclnn
