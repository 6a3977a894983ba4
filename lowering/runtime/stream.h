// A stream of a device: the launches on it, and the memory that they use.
#pragma once

#include <functional>
#include <mutex>

#include "runtime/determinism.h"
#include "runtime/fair_mutex.h"
#include "runtime/graphs.h"
#include "runtime/launch.h"
#include "runtime/pool.h"
#include "runtime/staging.h"
#include "runtime/turns.h"

namespace jax_aclnn {

// What all the streams of one library share.
struct SharedByStreams {
  const acl::Api& api;
  Pool pool{api};
  std::atomic<size_t> pool_limit{0};
  Determinism determinism{api};
};

class KernelCall;

class Stream {
 public:
  // Our own stream, which CANN makes at its first use.
  Stream(SharedByStreams& shared, acl::Context context) : shared_(shared), progress_{context} {}
  // A plugin's stream, which is never synchronised or destroyed here.
  Stream(SharedByStreams& shared, acl::Context context, acl::Stream handle)
      : shared_(shared), progress_{context}, handle_(handle), borrowed_(true) {}

  // Runs `body` with the stream to itself and its context current, then brings the pool back
  // within its limit. That is one turn.
  void Use(const std::function<void()>& body);

  // These may be called only from within Use.

  uint64_t turn() const { return turn_; }
  // The memory may still be in use by launches already enqueued on this stream.
  Memory Allocate(size_t bytes) { return Take(bytes, Pool::kCloseFit); }
  // Memory for temporaries, until the turn ends. Turns run in order, so all programs share it. It
  // keeps its address, unless it must grow or the device is full; then the graphs are dropped.
  Buffer HoldArena(size_t bytes);
  // Enqueues a prepared launch, without waiting. Returns the size of its workspace.
  uint64_t Enqueue(const Launch& launch, const std::vector<Buffer>& buffers);
  // Waits for all launches, if any may be running. Throws a fault that may have hit this turn.
  void Synchronize();
  // These wait for all launches first, which CANN's own copy does not.
  void CopyToDevice(const Buffer& to, const void* from);
  void CopyToHost(void* to, const Buffer& from);
  // These are enqueued. `from` may change as soon as the call returns.
  void EnqueueCopyToDevice(const Buffer& to, const void* from);
  void EnqueueCopyOnDevice(const Buffer& to, const Buffer& from);
  // Gives `body` the stream's handle, to enqueue work of its own.
  void EnqueueForeign(const std::function<void(acl::Stream)>& body);
  // The same for a call of HCCL, which may wait for other devices and so must hold no common lock.
  void EnqueueCollective(const std::function<void(acl::Stream)>& body);
  // Call it when a communicator is about to go.
  void DropGraphs();

  // False if a graph of this size cannot be kept now, with `bytes` of GraphMemory.
  bool MakeRoomForGraph(size_t launches, size_t bytes);
  // Like the arena, for what only graphs need: a workspace, and slots for arrays that move.
  void* GraphMemory(size_t bytes) { return Reserve(graph_memory_, bytes); }
  // Records what `body` enqueues, and runs none of it. `body` may neither wait nor allocate. Null
  // if the chip cannot capture, or a kernel wants a larger workspace.
  std::shared_ptr<Graph> Capture(size_t launches, Buffer workspace,
                                 const std::function<void()>& body);
  bool is_capturing() const { return capture_.has_value(); }
  void Replay(Graph& graph);

  // Any thread may call the rest at any time. They hold up no turn that only enqueues, unless it
  // captures.

  const Turns& turns() const { return turns_; }
  // Waits until turns that have ended have finished, and throws a fault that may have hit them.
  void Await(TurnRange turns);
  // Copies memory that no unfinished turn writes.
  void CopyFinishedToHost(void* to, const Buffer& from);
  // Drops all queued work, and holds `reason` against it. That frees whoever waits for it.
  // During a capture it does nothing, since that capture may itself be what is stuck.
  void Abort(acl::Pointer<int(void*)> abort, const Error& reason);
  size_t DeviceMemoryBytes();
  size_t idle_bytes() { return shared_.pool.idle_bytes(progress_) + reserved_bytes_ - held_bytes_; }

  // Frees the idle memory and what else CANN made for the stream, which can still be used again.
  void Release(FirstFailure& failure);

 private:
  struct CaptureInProgress {
    Buffer workspace;
    bool needs_larger_workspace = false;
  };

  // When the device is full, the graphs' memory and then the arena make way.
  Memory Take(size_t bytes, Pool::Fit fit);
  void* Reserve(Memory& block, size_t bytes);
  void Drop(Memory& block);
  void DropReserved();
  void EnqueueWithWorkspace(KernelCall& call, uint64_t bytes);
  bool BeginCapture();
  void TrimPool();
  void WaitForDevice();
  void EnqueueCopy(const Buffer& to, const void* from, int direction);

  SharedByStreams& shared_;
  const acl::Api& api_ = shared_.api;
  std::mutex mutex_;
  Progress progress_;
  Staging staging_{api_, progress_};
  Turns turns_;
  uint64_t turn_ = 0;
  // One thread waits at a time, so that none takes for success what another was told had failed.
  std::mutex wait_mutex_;
  std::atomic<uint64_t> synchronized_{0};  // So many tasks are known to have run without a fault.
  acl::Stream handle_ = nullptr;
  const bool borrowed_ = false;
  // Shows the stream's progress when nobody waits for it: the event follows this many launches.
  acl::Event event_ = nullptr;
  uint64_t launches_before_event_ = 0;

  Memory arena_, graph_memory_;
  std::atomic<size_t> reserved_bytes_{0},
      held_bytes_{0};  // Of both, and of the arena in this turn.
  Graphs graphs_{api_, progress_};
  std::optional<CaptureInProgress> capture_;
  // A wait or a synchronous copy on another thread would break a capture, so they share this.
  FairSharedMutex capture_mutex_;
  std::atomic<bool> holds_capture_mutex_{false};
  bool can_capture_ = true;
};

}  // namespace jax_aclnn
