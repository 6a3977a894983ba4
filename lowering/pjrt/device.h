// One NPU as JAX sees it: its stream, its memory and its threads.
#pragma once

#include <memory>

#include "pjrt/status.h"
#include "pjrt/task_thread.h"
#include "runtime/runtime.h"

namespace jax_aclnn::pjrt {

// A device has one kind of memory.
struct MemorySpace {
  static constexpr std::string_view kKind = "device";

  const void* functions;  // JAX looks for a table here, and does without one.
  Device* device;
};

// Shared by the arrays, constants and running programs that hold it. Its last holder may write it.
using Allocation = std::shared_ptr<const Buffer>;

// It is never destroyed, because arrays may outlive their client.
class Device {
 public:
  // Counts bytes in the device's statistics for as long as it lives.
  class InUse {
   public:
    InUse(Device& device, size_t bytes);
    InUse(const InUse&) = delete;
    ~InUse();

   private:
    Device& device_;
    const size_t bytes_;
  };

  Device(Runtime& runtime, int id, std::string soc);

  // Takes a turn on the stream, and adds it to `turns`.
  void Use(TurnRange& turns, const std::function<void(Stream&)>& body);
  // Only from within Use.
  Allocation Allocate(size_t bytes);

  bool HaveFinished(TurnRange turns);
  // These throw a fault that may have hit the turns. Only the first waits.
  void Await(TurnRange turns);
  void CheckNoFault(TurnRange turns);
  void CopyFinishedToHost(void* to, const Buffer& from);
  // Drops all queued work, which then fails for this reason.
  void Abort(const Error& reason);

  void ReportMemory(Device_MemoryStats& stats);

  Runtime& runtime;
  const int id;
  const std::string soc, name, description;
  MemorySpace memory{nullptr, this};
  MemorySpace* const memories = &memory;  // As a list of one.
  TaskThread waiter;
  TaskThread worker;  // Enqueues this device's part of a program for several.

 private:
  // CANN opens a device, which takes seconds and memory, only when a program first needs it.
  Stream& stream();

  std::atomic<Stream*> stream_{nullptr};
  std::mutex statistics_mutex_;
  int64_t bytes_in_use_ = 0, peak_bytes_ = 0, allocations_ = 0, largest_allocation_ = 0;
};

}  // namespace jax_aclnn::pjrt
