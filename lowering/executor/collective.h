// One device's calls of HCCL.
#pragma once

#include "executor/program.h"
#include "executor/rank.h"

namespace jax_aclnn::executor {

// What the devices of a group share while they make their communicator.
struct Connection {
  const Group group;
  Communicators::Handles& handles;
  const std::string topic;  // Under which the root's process tells any others of it.
  hccl::RootInfo root = {};
};

// Every device of the team calls this at once, each on its own thread. When it returns, HCCL has
// taken its buffers, so that no program's collective can fail for want of them.
void Join(Connection& connection, const Rank& rank);
// Call it in each run, before anything is enqueued.
void PrepareCollectives(const Rank& rank, bool is_deterministic);
// HCCL may take more memory when it first uses an algorithm, and knows nothing of our pool.
void LeaveRoomForAlgorithms(Device& device);

// Meets the group, and then enqueues.
void EnqueueCollective(const Collective& collective, const std::vector<Group>& groups,
                       const std::vector<Buffer>& buffers, const Rank& rank);

}  // namespace jax_aclnn::executor
