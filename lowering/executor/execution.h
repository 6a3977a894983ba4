// One run of a program on one device. It takes all its memory, and has every kernel check its
// arguments, before it touches a donated argument.
#pragma once

#include <map>

#include "executor/replayer.h"
#include "executor/stretches.h"

namespace jax_aclnn::executor {

// What a run may ask of whoever started it. No stream or other lock is held meanwhile.
struct Host {
  // `arrays` are the operands and then the results.
  std::function<void(int64_t operation, const std::vector<void*>& arrays)> run;
  std::function<bool()> was_interrupted;
};

// What a program keeps on one of its devices between runs.
struct Shard {
  Shard(const Program& program, Device& device, std::atomic<bool>& may_replay);

  Device& device;
  std::vector<Allocation> constants;
  // The rest is used only within a turn on the device's stream, and so needs no lock.
  std::optional<uint64_t> workspace_bytes[2];  // Without and with the deterministic mode.
  Replayer replayer;
  StretchReplayer stretches;
};

struct Arguments {
  std::vector<Allocation> memory;  // A donated one is copied first, unless this alone holds it.
  std::vector<TurnRange> made_in;
};

class Execution {
 public:
  // It `is_first` until a run has ended well, and so shown how much memory the program needs.
  Execution(const Program& program, Shard& shard, Arguments arguments, bool is_deterministic,
            bool is_first, Profile::Run profiled);

  // If it fails before it has enqueued anything, it may be called again.
  void Run(const Rank& rank, const Host& host);

  TurnRange turns() const { return turns_; }
  std::vector<Allocation> Results() const;

  // These are for after a failure.
  bool has_started() const { return is_replayed_ || interpreter_; }
  void RestoreBackups();
  // The parameter's elements if nothing can have touched them, or else null. The run `is_held_up`
  // if a device that its collectives need never started.
  Allocation Unspoilt(size_t parameter, bool is_held_up) const;

 private:
  void TakeAllocations();
  Allocation Duplicate(const Buffer& original, const AllocationSize& size);
  void BackUp();
  Bindings TakeScratch(const Rank& rank);
  void Begin(const Rank& rank);
  void Continue();
  void RunOnHost(const HostOperation& operation, const Host& host);
  void LetGoOfScratch();

  const Program& program_;
  Shard& shard_;
  Device& device_ = shard_.device;
  const std::vector<TurnRange> inputs_;
  const bool is_deterministic_, is_first_;
  const Profile::Run profiled_;
  std::vector<Allocation> allocations_;
  std::map<size_t, Allocation> originals_;       // Of the donated parameters that had to be copied.
  std::map<size_t, std::vector<char>> backups_;  // The same, on the host.
  Allocation workspace_;
  std::optional<Device::InUse> arena_in_use_;
  std::optional<Interpreter> interpreter_;
  bool is_replayed_ = false;
  std::vector<bool> is_written_early_;          // By the graph, if it has collectives.
  std::optional<std::vector<size_t>> results_;  // Their allocations, once all is enqueued.
  TurnRange turns_;
};

}  // namespace jax_aclnn::executor
