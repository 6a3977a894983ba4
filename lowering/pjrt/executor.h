// Runs a program that has no layout once, on the calling thread. It allocates as it goes, and waits
// only where told to.
#pragma once

#include "pjrt/launcher.h"

namespace jax_aclnn::pjrt {

class Executor {
 public:
  Executor(const Instructions& program, const Rank& rank);

  void Put(Slot slot, Allocation memory);
  const Allocation& Get(Slot slot) const;
  // Returns the event of the results. `inputs` are those of what was put in the slots.
  Event Run(const std::vector<const Event*>& inputs);

 private:
  // Runs instructions until the end, a host operation, or a loop has had the stream long enough.
  void TakeTurn();
  void RunOnHost(const HostOperation& operation);

  void Step(const Allocate& instruction);
  void Step(const Free& instruction) { Put(instruction.slot, nullptr); }
  void Step(const Share& instruction) { Put(instruction.slot, Get(instruction.source)); }
  void Step(const MakeUnique& instruction);
  void Step(const LaunchKernel& instruction) { launcher_.Enqueue(instruction, *stream_); }
  void Step(const Compute& instruction) { launcher_.Run(instruction); }
  void Step(const Fetch& instruction);
  void Step(const JumpIfEqual& instruction);
  void Step(const HostOperation& instruction);
  void Step(const ForeignCall& instruction);

  const Instructions& program_;
  const Rank& rank_;
  Device& device_ = rank_.device;
  std::vector<Allocation> slots_;
  Launcher launcher_;
  size_t next_ = 0;
  Event done_;

  // Of the turn in progress.
  Stream* stream_ = nullptr;
  std::chrono::steady_clock::time_point deadline_;
  bool must_yield_ = false;
  const HostOperation* host_operation_ = nullptr;
};

}  // namespace jax_aclnn::pjrt
