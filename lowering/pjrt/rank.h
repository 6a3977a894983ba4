// One device's part in a run.
#pragma once

#include "pjrt/device.h"
#include "pjrt/team.h"

namespace jax_aclnn::pjrt {

struct Rank {
  Device& device;
  bool is_deterministic;
  // The rest is for a program on several devices.
  size_t position = 0;
  Team* team = nullptr;
  const std::vector<Communicators::Handles>* communicators = nullptr;  // For each of its groups.
  uint64_t run = 0;  // A number that only the ranks of this run have.
};

}  // namespace jax_aclnn::pjrt
