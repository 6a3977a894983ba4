// Records the launches and transfers that succeed while any trace is open, on every thread.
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
  bool replayed = false;
};

struct TracedLaunch {
  Launch launch;
  Outcome outcome;
};

struct Trace {
  std::vector<TracedLaunch> launches;
  uint64_t bytes_to_device = 0, bytes_to_host = 0;
};

// While it lives, no trace sees what this thread does.
class Untraced {
 public:
  Untraced();
  Untraced(const Untraced&) = delete;
  ~Untraced();

 private:
  const bool was_untraced_;
};

uint64_t BeginTrace();
// Empty if no such trace is open.
Trace EndTrace(uint64_t id);

bool IsTracing();
void RecordLaunch(const Launch& launch, const Outcome& outcome);
void RecordTransfer(uint64_t bytes_to_device, uint64_t bytes_to_host);

}  // namespace jax_aclnn
