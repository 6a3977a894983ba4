// Copies arrays from a device of one process to a device of another, with HCCL's send and receive.
#pragma once

#include "executor/placement.h"

namespace jax_aclnn::executor {

struct Shipment {
  size_t sender;  // Its position, which is 0 or 1.
  std::vector<size_t> sizes;
  // The sender's arrays, which are ready, or why it has none.
  std::vector<Allocation> memory = {};
  std::optional<Failure> obstacle = std::nullopt;
};

// Both processes call it, as they would a joint program. It waits for the copy, and returns this
// process's end of it.
std::vector<Allocation> Ship(const Placement& pair, Shipment shipment,
                             const std::function<bool()>& was_interrupted);

}  // namespace jax_aclnn::executor
