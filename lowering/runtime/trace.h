// Records the launches that succeed while any trace is open, on every thread.
#pragma once

#include <chrono>
#include <vector>

#include "runtime/launch.h"

namespace jax_aclnn {

// What became of a launch.
struct Outcome {
  bool emulated = false;
  int64_t device = 0;
  uint64_t workspace_bytes = 0;
  std::chrono::nanoseconds host_time{};
};

struct TracedLaunch {
  Launch launch;
  Outcome outcome;
};

uint64_t BeginTrace();
// Empty if no such trace is open.
std::vector<TracedLaunch> EndTrace(uint64_t id);

void RecordLaunch(const Launch& launch, const Outcome& outcome);

}  // namespace jax_aclnn
