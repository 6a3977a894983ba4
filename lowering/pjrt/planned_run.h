// Runs a program that has a layout once, within one turn on the stream.
#pragma once

#include <map>

#include "pjrt/replayer.h"

namespace jax_aclnn::pjrt {

class PlannedRun {
 public:
  // `homes` are the memory of the parameters and then of the constants.
  PlannedRun(const Instructions& program, const Rank& rank, std::vector<Allocation> homes)
      : program_(program), layout_(*program.layout), rank_(rank), homes_(std::move(homes)) {}

  // Returns the event of the results. `inputs` are those of the parameters.
  Event Run(const std::vector<const Event*>& inputs, Replayer& replayer);
  const Allocation& Result(size_t position) const { return homes_[layout_.results[position]]; }
  // After a failure, the parameter's elements if no launch can have touched them. Otherwise null.
  Allocation Unspoilt(size_t parameter) const;

 private:
  void TakeMemory(Stream& stream);
  void Enqueue(Stream& stream, const std::vector<Buffer>& homes, Replayer& replayer);

  const Instructions& program_;
  const Layout& layout_;
  const Rank& rank_;
  Device& device_ = rank_.device;
  std::vector<Allocation> homes_;           // The arena's is null.
  std::map<size_t, Allocation> originals_;  // Of the donated parameters that had to be copied.
  bool has_begun_ = false;
};

}  // namespace jax_aclnn::pjrt
