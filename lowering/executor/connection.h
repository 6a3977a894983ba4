// Making a communicator.
#pragma once

#include "executor/rank.h"

namespace jax_aclnn::executor {

// What the devices of a group share meanwhile.
struct Connection {
  const Group group;
  Communicators::Handles& handles;
  const std::string topic;  // Under which the root's process tells any others of it.
  hccl::RootInfo root = {};
};

// Every device of the team calls this at once, each on its own thread. When it returns, HCCL has
// taken its buffers, so that no program's collective can fail for want of them.
void JoinCommunicator(Connection& connection, const Rank& rank);

}  // namespace jax_aclnn::executor
