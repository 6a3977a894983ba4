// One device's part in a run.
#pragma once

#include "executor/job.h"
#include "executor/team.h"
#include "runtime/communicators.h"

namespace jax_aclnn::executor {

struct Rank {
  Device& device;
  // The rest is for a program on several devices.
  size_t position = 0;
  Team* team = nullptr;
  // For each of the program's groups. A joint run has one more, for all its devices.
  std::vector<Communicators::Handles> communicators = {};
  // And these for one whose collectives join several processes.
  Job* job = nullptr;
  std::shared_ptr<JointRun> joint = nullptr;
};

}  // namespace jax_aclnn::executor
