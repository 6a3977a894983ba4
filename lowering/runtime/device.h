// One NPU of this process: its stream, and what programs keep there between their runs.
#pragma once

#include <array>
#include <memory>

#include "base/task_thread.h"
#include "runtime/graphs.h"
#include "runtime/pinned_pool.h"
#include "runtime/staging.h"

namespace jax_aclnn {

class Runtime;

// Shared by the arrays, constants and running programs that hold it. Its last holder may write it.
using Allocation = std::shared_ptr<const Buffer>;

struct MemoryStats {
  int64_t bytes_in_use = 0, peak_bytes_in_use = 0, allocations = 0, largest_allocation = 0;
  int64_t pool_bytes = 0, total_bytes = 0;
};

class Device {
 public:
  // Counts bytes as in use for as long as it lives.
  class InUse {
   public:
    InUse(Device& device, size_t bytes);
    InUse(const InUse&) = delete;
    ~InUse();

   private:
    Device& device_;
    const size_t bytes_;
  };

  // Runs follow each other on the stream, so all programs share one block of each of these.
  enum Scratch { kArena, kWorkspace, kReplaySlots, kScratchCount };

  Device(Runtime& runtime, SharedByStreams& shared, int32_t hardware_id, acl::Context context);

  // Takes a turn on the stream, and adds it to `turns`.
  void Use(TurnRange& turns, const std::function<void()>& body);

  // These may be called only from within Use.

  Allocation Allocate(size_t bytes);
  Allocation AllocateOnHost(size_t bytes, PinnedPool::Writer writer = PinnedPool::kStream);
  // At least so many bytes. A block keeps its address, unless it must grow or the device is full;
  // then the graphs are dropped. A run that is between two turns keeps its arena to itself.
  Allocation TakeScratch(Scratch kind, size_t bytes);
  // Whether the pool's limit lets the blocks stay between runs, with so many bytes of slots.
  bool MayKeepScratch(size_t slot_bytes) const;
  // Gives the pool the blocks that no run holds. False if there are none.
  bool DropScratch();

  // Any thread may call the rest.

  // Throws a fault that may have hit the turns.
  void Await(TurnRange turns);
  MemoryStats memory_stats();

  // Call it after a replay with collectives. A fault ends that replay early, and leaves its
  // partners waiting for half an hour. So a thread waits for it, and after a fault loses them all.
  void Watch(TurnRange turns, const std::vector<Device*>& team);
  // A later collective could pair with one that the fault left out, and hide the fault for good.
  void FinishWatching() { watcher_.Drain(); }
  // For when collectives are left waiting, which nothing short of a new process ends. Returns the
  // error that any later use of these devices gives.
  static Error Lose(const std::vector<Device*>& team, const std::string& cause);

  void Release(FirstFailure& failure);

  Runtime& runtime;
  const int32_t hardware_id;  // CANN's number for it.
  const std::string name;
  // Kernels have one. With two, kernels that each wait for all of their cores could deadlock
  // on 8.5.
  Stream stream;
  Staging staging;
  Graphs graphs;
  TaskThread worker;  // Enqueues this device's part of a program for several.

 private:
  Allocation Take(size_t bytes, Pool::Fit fit, size_t counted_bytes);
  size_t scratch_bytes() const;
  void DropGraphsOfFreedHostMemory();

  SharedByStreams& shared_;
  PinnedPool pinned_;
  std::array<Allocation, kScratchCount> scratch_;
  TaskThread watcher_;
  std::mutex stats_mutex_;
  MemoryStats stats_;
};

}  // namespace jax_aclnn
