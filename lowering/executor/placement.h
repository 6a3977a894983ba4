// Where a program runs.
#pragma once

#include "executor/job.h"

namespace jax_aclnn::executor {

// Each list is by position among the program's devices.
struct Placement {
  Placement() = default;
  // For one process.
  Placement(std::vector<Device*> own) : devices(std::move(own)), ids(devices.size()) {
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = devices[i]->hardware_id;
  }

  // `groups` are those of its collectives.
  JointProgram Jointly(std::string name, const std::vector<Group>& groups) const;

  std::vector<Device*> devices;  // Null for one of another process.
  std::vector<int> ids;          // Among the devices of all processes.

  // The rest is for a job of several.
  Job* job = nullptr;
  std::vector<int> processes;
  std::string fingerprint;  // The same wherever the program is the same.
};

}  // namespace jax_aclnn::executor
