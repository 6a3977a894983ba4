// HCCL's communicators. Each costs seconds to make and 400 MiB on every device, so they are kept.
#pragma once

#include <map>
#include <vector>

#include "cann/hccl.h"

namespace jax_aclnn {

class Communicators {
 public:
  // Devices by rank, and the handle of each rank.
  using Devices = std::vector<int32_t>;
  using Handles = std::vector<hccl::Communicator>;

  explicit Communicators(const Loader& loader) : hccl(loader) {}

  // Only while `in_use` is held. The thread must have a context.
  Handles Get(const Devices& devices);
  // No stream may have a call of theirs queued. It frees a thread that is stuck inside such a call.
  void Destroy(const Devices& devices);
  void DestroyAll();

  Hccl hccl;
  // Held while a program is enqueued on several devices, so that all see their calls in one order.
  std::mutex in_use;

 private:
  std::map<Devices, Handles> made_;
};

}  // namespace jax_aclnn
