// A compiled program on one of its devices: its constants and graphs there, and one run.
#pragma once

#include "pjrt/replayer.h"

namespace jax_aclnn::pjrt {

class Shard {
 public:
  Shard(const Instructions& program, Device& device);

  // Throws unless the arrays are the program's arguments on this device.
  void CheckArguments(Array* const* arrays, size_t count) const;
  // Fills `results`, and returns their event. `kept` are the arguments that are not donated after
  // all.
  Event Run(const Rank& rank, Array* const* arrays, const std::vector<int64_t>& kept,
            std::vector<Allocation>& results);

 private:
  // What one call is given. The arrays that were donated have let go of their memory.
  struct Arguments {
    std::vector<Allocation> memory;
    std::vector<const Event*> ready;
    std::vector<std::pair<size_t, Array*>> donated;
  };

  Event RunPlanned(const Rank& rank, Arguments arguments, std::vector<Allocation>& results);
  Event RunUnplanned(const Rank& rank, Arguments arguments, std::vector<Allocation>& results);

  const Instructions& program_;
  Device& device_;
  std::vector<Allocation> constants_;
  Replayer replayer_{program_};
};

}  // namespace jax_aclnn::pjrt
