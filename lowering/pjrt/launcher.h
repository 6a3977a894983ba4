// What every way of running a program needs: its registers, and its launches on a stream.
#pragma once

#include "pjrt/instructions.h"
#include "pjrt/rank.h"

namespace jax_aclnn::pjrt {

// Whether this thread asked for CANN's deterministic mode.
bool IsDeterministic();

// Adds a line to the message of any failure.
template <typename Body>
void Noting(const char* heading, const std::string& text, Body body) {
  try {
    body();
  } catch (...) {
    throw CurrentStatus(heading, text);
  }
}

class Launcher {
 public:
  Launcher(const Instructions& program, const Rank& rank)
      : buffers(program.slot_count),
        groups_(program.groups),
        registers_(program.registers),
        rank_(rank) {}

  // Returns the size of the kernel's workspace.
  uint64_t Enqueue(const LaunchKernel& instruction, Stream& stream);
  void Run(const Compute& instruction);
  void Run(const Fetch& instruction, Stream& stream);
  bool IsTaken(const JumpIfEqual& jump) const {
    return registers_[jump.first] == registers_[jump.second];
  }

  std::vector<Buffer> buffers;  // By slot.

 private:
  uint64_t Enqueue(const LaunchKernel& instruction, const Launch& launch, Stream& stream);

  const std::vector<Group>& groups_;
  std::vector<int64_t> registers_;
  const Rank& rank_;
  Device& device_ = rank_.device;
  Launch patched_;
};

}  // namespace jax_aclnn::pjrt
