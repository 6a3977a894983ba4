// Copies from one NPU of this process to another.
#pragma once

#include <map>
#include <mutex>

#include "runtime/device.h"

namespace jax_aclnn {

class Peers {
 public:
  // torch_npu opens no more, since it keeps to groups of 8 devices.
  static constexpr size_t kMostPeers = 7;

  explicit Peers(const acl::Api& api) : api_(api) {}

  // Opens each to the other, if that can be done. If not, it says why on standard error, once.
  bool Connect(Device& first, Device& second);
  // Both must be connected, and `from` ready. It returns when the new memory is.
  static Allocation Copy(Device& source, const Buffer& from, Device& target);

 private:
  void Open(Device& first, Device& second);

  const acl::Api& api_;
  std::mutex mutex_;
  std::map<std::pair<int32_t, int32_t>, bool> are_connected_;
  std::map<const Device*, size_t> counts_;
  bool has_warned_ = false;
};

}  // namespace jax_aclnn
