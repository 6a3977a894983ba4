// One device's calls of HCCL.
#pragma once

#include "executor/program.h"
#include "executor/rank.h"

namespace jax_aclnn::executor {

// HCCL may take more memory when it first uses an algorithm, and knows nothing of our pool. A
// failure then loses the devices. Throws if the room `is_required` and cannot be had.
void LeaveRoomForAlgorithms(Device& device, bool is_required);

// Meets the group, and then enqueues.
void EnqueueCollective(const Collective& collective, const std::vector<Group>& groups,
                       const std::vector<Buffer>& buffers, const Rank& rank);

}  // namespace jax_aclnn::executor
