// Enqueues the steps of a program that has a layout. They may be run at once, or captured.
#pragma once

#include "pjrt/instructions.h"
#include "pjrt/rank.h"

namespace jax_aclnn::pjrt {

struct Launched {
  const Launch* launch;
  uint64_t workspace_bytes;
};

// Returns the size of the largest workspace, and lists the launches in `log` if there is one.
uint64_t FollowLayout(const Instructions& program, const std::vector<Buffer>& homes,
                      const Rank& rank, Stream& stream, std::vector<Launched>* log = nullptr);

}  // namespace jax_aclnn::pjrt
