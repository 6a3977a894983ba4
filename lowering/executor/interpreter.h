// Steps through a program's instructions on one device. It allocates nothing, and its launches are
// the same whether they are rehearsed, run or captured.
#pragma once

#include <chrono>

#include "executor/program.h"
#include "executor/rank.h"
#include "runtime/explain.h"
#include "runtime/profile.h"

namespace jax_aclnn::executor {

// What one run works on.
struct Bindings {
  std::vector<Buffer> allocations;
  Buffer workspace;
  bool is_deterministic;
};

// Adds the kernel, its arguments and the chip to the message of any failure.
template <typename Body>
void Explaining(const Launch& launch, Runtime& runtime, Body body) {
  try {
    body();
  } catch (const Error& error) {
    const bool emulated = runtime.loader.is_emulator();
    throw Failure(CurrentFailure().code, Explain(error, launch, runtime.machine().soc, emulated));
  }
}

struct Launched {
  const Launch* launch;
  uint64_t workspace_bytes;
};

// Launches that are held back, with all that they depend on. Equal ones enqueue the same.
struct Stretch {
  bool operator==(const Stretch& other) const {
    return launches == other.launches && addresses == other.addresses && numbers == other.numbers &&
           is_deterministic == other.is_deterministic;
  }

  std::vector<const KernelLaunch*> launches;  // Null stands for a copy.
  std::vector<void*> addresses;               // Of each one's buffers, and last the workspace.
  std::vector<int64_t> numbers;               // Each one's sizes of buffers, and then its patches.
  bool is_deterministic = false;
};
class StretchReplayer;

// Except for the constructor, use it only within a turn on the device's stream.
class Interpreter {
 public:
  // What a run has come to, so far.
  struct Tally {
    uint64_t launches = 0, loop_steps = 0, largest_workspace = 0;
    uint64_t bytes_to_device = 0, bytes_to_host = 0;
    // By allocation. It is early until a collective that needs every device has ended.
    std::vector<bool> is_written, is_written_early;
  };

  Interpreter(const Program& program, const Rank& rank, Bindings bindings);

  // Runs phase 1 of every launch, in every branch, and enqueues nothing. Returns the size of the
  // largest workspace, or throws what a kernel refuses.
  uint64_t Rehearse();
  // Runs until the end, a host operation, or a loop has had the stream long enough. It lists the
  // launches in `log`, if there is one.
  void Run(std::vector<Launched>* log = nullptr);

  bool is_done() const { return next_ == program_.body.size() && !host_operation; }
  const Buffer& buffer(Slot slot) const { return buffers_[slot]; }
  const Tally& tally() const { return tally_; }
  // Once it is done, the allocation that each result is in.
  std::vector<size_t> Results() const;
  // Whether a run of this length is worth a graph, and fits one.
  bool FitsGraph() const;

  // The one at which Run stopped, if any. Clear it once it has been done.
  const HostOperation* host_operation = nullptr;
  Profile::Run profiled;
  StretchReplayer* stretches = nullptr;

 private:
  bool IsTooLongForGraph() const;
  void NeedWorkspace(uint64_t bytes);
  void Point(Slot slot, Slice slice, size_t bytes);
  Slice Choose(const Assign& instruction) const;
  // The launch with each patch's `value` in it, and in this run's mode.
  template <typename Value>
  const Launch& Patched(const Launch& launch, const std::vector<Patch>& patches, Value value);
  void Rehearse(const KernelLaunch& instruction);
  // `enqueue` returns the size of the workspace.
  template <typename Value, typename Enqueue>
  void Record(const Launch& original, const std::vector<Patch>& patches, Value value,
              Enqueue enqueue);
  template <typename Value>
  void EnqueueKernel(const KernelLaunch& instruction, const std::vector<Buffer>& buffers,
                     Value value);
  void Copy(const Buffer& to, void* from);
  void CopyOnHost(const Buffer& to, const void* from);
  bool MayHoldBack(const Launch& launch) const;
  void HoldBack(const KernelLaunch& instruction);
  void EnqueueStretch();
  void EndStretch();
  void JoinSides();

  void Step(const Assign& instruction);
  void Step(const Share& instruction);
  void Step(const KernelLaunch& instruction);
  void Step(const Collective& instruction);
  void Step(const Compute& instruction);
  void Step(const Fetch& instruction);
  void Step(const JumpIfEqual& instruction);
  void Step(const HostOperation& instruction);
  void Step(const ForeignCall& instruction);
  void Step(const Cut& instruction);
  void Step(const Done& instruction);
  void Step(const Transfer& instruction);

  const Program& program_;
  const Rank& rank_;
  Stream& stream_ = rank_.device.stream;
  const Bindings bindings_;
  std::vector<Slice> slices_;  // By slot, as are the buffers.
  std::vector<Buffer> buffers_;
  std::vector<int64_t> registers_;
  size_t next_ = 0;
  Tally tally_;
  std::optional<Slot> awaited_from_all_;
  bool has_heard_from_all_ = false;
  Launch patched_;
  bool holds_back_ = false;
  Stretch stretch_;
  std::vector<Buffer> stretch_buffers_;  // By slot, as they were at the launch being enqueued.

  // Of the call of Run in progress.
  std::vector<Launched>* log_ = nullptr;
  std::chrono::steady_clock::time_point deadline_;
  bool must_stop_ = false;
};

}  // namespace jax_aclnn::executor
