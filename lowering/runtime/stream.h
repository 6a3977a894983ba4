// A stream of a device: putting work on it, waiting for that, and memory in its order.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <mutex>

#include "base/fair_mutex.h"
#include "runtime/determinism.h"
#include "runtime/launch.h"
#include "runtime/pool.h"
#include "runtime/side_stream.h"
#include "runtime/turns.h"

namespace jax_aclnn {

// What all the streams of one library share.
struct SharedByStreams {
  const acl::Api& api;
  Pool pool{api};
  Determinism determinism{api};
};

class Stream {
 public:
  // Its side streams. A collective never queues behind a copy to the host, nor the reverse.
  enum Side { kCollectives, kCopies, kSideCount };

  // Our own stream, which CANN makes at its first use.
  Stream(SharedByStreams& shared, acl::Context context) : shared_(shared), progress_{context} {}
  // A plugin's stream, which is never synchronised or destroyed here.
  Stream(SharedByStreams& shared, acl::Context context, acl::Stream handle)
      : shared_(shared), progress_{context}, handle_(handle), borrowed_(true) {}

  // Runs `body` with the stream to itself and its context current, then brings the pool back
  // within its limit. That is one turn.
  void Use(const std::function<void()>& body);

  // When the device is full even without idle memory: gives more to the pool, or returns false.
  std::function<bool()> give_way = [] { return false; };

  // These may be called only from within Use.

  uint64_t turn() const { return turn_; }
  // The memory may still be in use by launches already enqueued on this stream.
  Memory Allocate(size_t bytes, Pool::Fit fit = Pool::kCloseFit);
  // Frees what is idle until someone else could allocate so much, or throws.
  void MakeRoom(size_t bytes);
  // Frees idle memory above this much, now or as soon as the device is done with it.
  void TrimPool(size_t bytes);

  // Runs only phase 1 of a prepared launch, and returns the size of its workspace.
  uint64_t Plan(const Launch& launch, const std::vector<Buffer>& buffers);
  // Enqueues it, without waiting. Its workspace comes from the pool if this one is too small.
  uint64_t Enqueue(const Launch& launch, const std::vector<Buffer>& buffers, Buffer workspace = {});
  void EnqueueCopy(const Buffer& to, const void* from, int direction = acl::kDeviceToDevice);
  // Gives `body` the stream's handle, to enqueue a collective or a replay.
  void EnqueueTask(const std::function<void(acl::Stream)>& body);
  // The same for code that may launch kernels of its own.
  void EnqueueForeign(const std::function<void(acl::Stream)>& body);
  // The same beside the kernels, after those that are enqueued now. The side must be open, and be
  // joined before the turn ends. `name` stands for the work until then.
  void EnqueueAside(Side side, size_t name, const std::function<void(acl::Stream)>& body);
  // Later work comes after that of this name, or after all on that side.
  void Finish(size_t name);
  void Join(Side side);
  void Open(Side side) { sides_[side].Open(); }
  // From now on nothing runs after a fault, on any stream of the context.
  void StopAtFaults(acl::Pointer<int(void*, uint64_t)> set_failure_mode, uint64_t mode);
  // Lets later turns see that all that is enqueued now has run, even if nobody waits for it.
  void MarkProgress();

  // Waits for all launches, if any may be running. Throws a fault that may have hit this turn.
  void Synchronize();
  // These wait for all launches first, which CANN's own copy does not.
  void CopyToDevice(const Buffer& to, const void* from);
  void CopyToHost(void* to, const Buffer& from);

  // Records what `body` enqueues, and runs none of it. `body` may neither wait nor allocate. Even
  // after a failure there may be a `graph` to destroy.
  void Capture(acl::Graph& graph, const std::function<void()>& body);
  bool is_capturing() const { return is_capturing_; }

  // Any thread may call the rest at any time. They hold up no turn that only enqueues, unless it
  // captures.

  const Turns& turns() const { return turns_; }
  const Progress& progress() const { return progress_; }
  // Waits until turns that have ended have finished, and throws a fault that may have hit them.
  void Await(TurnRange turns);
  // Copies memory that no unfinished turn writes.
  void CopyFinishedToHost(void* to, const Buffer& from);
  // Fails all unfinished and later turns for this reason. Their work may live on in queues that an
  // abort does not reach, so their memory is never used or freed again.
  void Lose(const Error& reason) { turns_.FailForever(reason); }
  // Ends all waits for a stream that is lost.
  void Abort(acl::Pointer<int(void*)> abort);
  void CheckNotLost() const;

  // Frees the idle memory and what else CANN made for the stream, which can still be used again.
  // `when_idle` runs first, in the stream's context, once all work is done.
  void Release(FirstFailure& failure, const std::function<void()>& when_idle = [] {});

 private:
  struct Mark {
    acl::Event event;
    uint64_t tasks;  // So many come before it.
  };

  // Calls `allocate(is_full)`, and again after freeing more and more for as long as the device is
  // full.
  template <typename Attempt>
  void MakingWay(Attempt allocate);
  void RunPhases(const Launch& launch, const std::function<void()>& phases);
  void PollMarks();
  void WaitForDevice();
  void Finish(SideStream& side, size_t name);

  SharedByStreams& shared_;
  const acl::Api& api_ = shared_.api;
  std::mutex mutex_;
  Progress progress_;
  Turns turns_;
  uint64_t turn_ = 0;
  // One thread waits at a time, so that none takes for success what another was told had failed.
  std::mutex wait_mutex_;
  std::atomic<uint64_t> synchronized_{0};  // So many tasks are known to have run without a fault.
  acl::Stream handle_ = nullptr;
  bool stops_at_faults_ = false;  // A stream's failure mode can be set only once.
  const bool borrowed_ = false;
  std::deque<Mark> marks_;
  std::array<SideStream, kSideCount> sides_{SideStream(api_), SideStream(api_)};

  // A wait or a synchronous copy on another thread would break a capture, so they share this.
  FairSharedMutex capture_mutex_;
  // So would an abort, which cannot queue behind the waits that it is to end.
  std::mutex abort_mutex_;
  bool is_capturing_ = false;
};

}  // namespace jax_aclnn
