// One device's call of HCCL.
#pragma once

#include "pjrt/instructions.h"
#include "pjrt/rank.h"

namespace jax_aclnn::pjrt {

// Meets the group, and then enqueues. The launch's two tensors are what is sent and received.
void EnqueueCollective(const LaunchKernel& instruction, const std::vector<Group>& groups,
                       const std::vector<Buffer>& buffers, const Rank& rank, Stream& stream);

}  // namespace jax_aclnn::pjrt
