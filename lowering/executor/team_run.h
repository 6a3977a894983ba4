// Runs a program on several devices, with one thread for each, as HCCL needs.
#pragma once

#include "executor/placement.h"
#include "executor/rank.h"

namespace jax_aclnn::executor {

// Makes the communicators of `groups` if need be, and returns when every device's thread has
// finished `enqueue`. It throws the first failure, except that it returns one of `enqueue` that
// cost only the communicators. The threads of lost devices may go on, with a copy of `enqueue`.
//
// If `joint` is given, `enqueue` must shake hands. A failure after that ends the job.
std::optional<Failure> RunOnEach(const Placement& placement,
                                 const std::optional<JointProgram>& joint,
                                 const std::vector<Group>& groups,
                                 const std::function<bool()>& was_interrupted,
                                 const std::function<void(const Rank&)>& enqueue);

}  // namespace jax_aclnn::executor
