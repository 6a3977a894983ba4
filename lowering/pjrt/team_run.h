// Runs a program on several devices, with one thread for each, as HCCL needs.
#pragma once

#include "pjrt/rank.h"

namespace jax_aclnn::pjrt {

// Returns when every device's thread has finished `enqueue`, and throws the first failure.
// `groups` are those that the program's collectives use.
void RunAsTeam(const std::vector<Device*>& devices, const std::vector<Group>& groups,
               bool is_deterministic, const std::function<void(const Rank&)>& enqueue);

}  // namespace jax_aclnn::pjrt
