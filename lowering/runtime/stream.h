// A stream of a device: the launches on it, and the memory that they use.
#pragma once

#include <functional>
#include <mutex>

#include "runtime/determinism.h"
#include "runtime/launch.h"
#include "runtime/pool.h"

namespace jax_aclnn {

// What all the streams of one library share.
struct SharedByStreams {
  const acl::Api& api;
  Pool pool{api};
  size_t pool_limit = 0;
  Determinism determinism{api};
};

class Stream {
 public:
  // Our own stream, which CANN makes at its first use.
  Stream(SharedByStreams& shared, acl::Context context) : shared_(shared), progress_{context} {}
  // A plugin's stream, which is never synchronised or destroyed here.
  Stream(SharedByStreams& shared, acl::Context context, acl::Stream handle)
      : shared_(shared), progress_{context}, handle_(handle), borrowed_(true) {}

  // Runs `body` with the stream to itself and its context current, then brings the pool back
  // within its limit. The five functions below may be called only from there.
  void Use(const std::function<void()>& body);

  // The memory may still be in use by launches already enqueued on this stream.
  Memory Allocate(size_t bytes) { return shared_.pool.Take(progress_, bytes, Pool::kCloseFit); }
  // Enqueues a prepared launch, without waiting. Returns the size of its workspace.
  uint64_t Enqueue(const Launch& launch, const std::vector<Buffer>& buffers);
  // Waits for all launches, if any may be running. A kernel's fault is reported here, and only
  // once, so a caller that must know of its own faults waits before it leaves Use.
  void Synchronize();
  // These wait for all launches first, which CANN's own copy does not.
  void CopyToDevice(const Buffer& to, const void* from);
  void CopyToHost(void* to, const Buffer& from);

  // Frees the idle memory and what else CANN made for the stream, which can still be used again.
  void Release(FirstFailure& failure);

 private:
  void TrimPool();

  SharedByStreams& shared_;
  const acl::Api& api_ = shared_.api;
  std::mutex mutex_;
  Progress progress_;
  acl::Stream handle_ = nullptr;
  const bool borrowed_ = false;
  // Shows the stream's progress when nobody waits for it: the event follows this many launches.
  acl::Event event_ = nullptr;
  uint64_t launches_before_event_ = 0;
};

}  // namespace jax_aclnn
