#include "runtime/stream.h"

#include "cann/context.h"
#include "runtime/generated.h"
#include "runtime/kernel_call.h"
#include "runtime/trace.h"

namespace jax_aclnn {
namespace {

// Some kernels, aclnnMseLoss among them, keep their plan in global variables, and CANN takes no
// lock. The deterministic mode is global too. So only reentrant launches without it may overlap.
FairSharedMutex launch_mutex;

}  // namespace

void Stream::Use(const std::function<void()>& body) {
  CheckNotLost();
  std::lock_guard lock(mutex_);
  turn_ = turns_.Begin();
  Cleanup end_turn([&] {
    turns_.End();
    if (synchronized_ == progress_.enqueued) turns_.FinishUpTo(turn_);
  });
  InContext(api_, progress_.context, [&] {
    if (!handle_ && !borrowed_) {
      JAX_ACLNN_CALL(api_, aclrtCreateStreamWithConfig, &handle_, /*priority=*/0,
                     acl::kStreamFastLaunch | acl::kStreamFastSync);
    }
    PollMarks();
    Cleanup trim([&] { TrimPool(shared_.pool.limit); });
    body();
  });
}

template <typename Attempt>
void Stream::MakingWay(Attempt allocate) {
  for (bool is_full = false;; is_full = true) {
    try {
      return allocate(is_full);
    } catch (const Error& error) {
      if (error.status != acl::kOutOfMemory || (is_full && !give_way())) throw;
    }
    // Left to wait by itself, the pool would be told of a fault, and the stream would forget it.
    if (!borrowed_) Synchronize();
    shared_.pool.FreeIdle(progress_);
    shared_.pool.Trim(0);
  }
}

Memory Stream::Allocate(size_t bytes, Pool::Fit fit) {
  Memory memory;
  MakingWay([&](bool is_full) {
    memory = shared_.pool.Take(progress_, bytes, is_full ? Pool::kExact : fit);
  });
  return memory;
}

void Stream::MakeRoom(size_t bytes) {
  void* data = nullptr;
  MakingWay([&](bool) { JAX_ACLNN_CALL(api_, aclrtMalloc, &data, bytes, acl::kMallocHugeFirst); });
  JAX_ACLNN_CALL(api_, aclrtFree, data);
}

// A mark is made only while the pool is over its limit, so a steady state pays for none.
void Stream::TrimPool(size_t bytes) {
  const bool must_wait = !shared_.pool.Trim(bytes);
  if (must_wait && marks_.empty() && progress_.finished != progress_.enqueued) MarkProgress();
}

void Stream::MarkProgress() {
  acl::Event event = nullptr;
  JAX_ACLNN_CALL(api_, aclrtCreateEvent, &event);
  marks_.push_back({event, 0});
  JAX_ACLNN_CALL(api_, aclrtRecordEvent, event, handle_);
  marks_.back().tasks = progress_.enqueued;
}

void Stream::PollMarks() {
  while (!marks_.empty()) {
    const auto [event, tasks] = marks_.front();
    int status = acl::kEventComplete;
    if (tasks > progress_.finished) JAX_ACLNN_CALL(api_, aclrtQueryEventStatus, event, &status);
    if (status != acl::kEventComplete) return;
    CheckNotLost();
    progress_.FinishUpTo(tasks);
    marks_.pop_front();
    JAX_ACLNN_CALL(api_, aclrtDestroyEvent, event);
  }
}

void Stream::RunPhases(const Launch& launch, const std::function<void()>& phases) {
  if (launch.is_reentrant && !launch.deterministic) {
    std::shared_lock lock(launch_mutex);
    if (shared_.determinism.IsOptional()) return phases();
  }
  std::lock_guard lock(launch_mutex);
  shared_.determinism.Run(launch.deterministic, phases);
}

// CANN's cache of plans takes no entry from an executor that never reached phase 2.
uint64_t Stream::Plan(const Launch& launch, const std::vector<Buffer>& buffers) {
  if (launch.binary) {
    CheckGenerated(launch, buffers);
    return 0;
  }
  KernelCall call(api_, launch, buffers);
  uint64_t bytes = 0;
  RunPhases(launch, [&] {
    bytes = call.Plan();
    call.Abandon();
  });
  call.DestroyDescriptors();
  return bytes;
}

uint64_t Stream::Enqueue(const Launch& launch, const std::vector<Buffer>& buffers,
                         Buffer workspace) {
  if (launch.binary) {
    EnqueueTask([&](acl::Stream stream) { EnqueueGenerated(api_, launch, buffers, stream); });
    return 0;
  }
  // The kernel's own wait would take an earlier fault for its own, and hold up all launches.
  if (launch.synchronizes) Synchronize();
  KernelCall call(api_, launch, buffers);
  uint64_t bytes = 0;
  const auto phases = [&] {
    bytes = call.Plan();
    Cleanup abandon([&] { call.Abandon(); });
    Memory larger;
    if (bytes > workspace.bytes) {
      if (is_capturing_) throw Error(Error::kRefused, "it wants more workspace than it did before");
      larger = Allocate(bytes, Pool::kAnyLarger);
      workspace.data = larger.get();
    }
    Cleanup count([&] { progress_.enqueued += !is_capturing_; });
    call.Enqueue(bytes == 0 ? nullptr : workspace.data, handle_);
  };
  RunPhases(launch, std::ref(phases));
  call.DestroyDescriptors();
  return bytes;
}

void Stream::EnqueueCopy(const Buffer& to, const void* from, int direction) {
  if (to.bytes == 0) return;  // CANN 8.5 refuses an empty copy.
  Cleanup count([&] { progress_.enqueued += !is_capturing_; });
  JAX_ACLNN_CALL(api_, aclrtMemcpyAsync, to.data, to.bytes, from, to.bytes, direction, handle_);
}

void Stream::EnqueueTask(const std::function<void(acl::Stream)>& body) {
  Cleanup count([&] { progress_.enqueued += !is_capturing_; });
  body(handle_);
}

void Stream::StopAtFaults(acl::Pointer<int(void*, uint64_t)> set_failure_mode, uint64_t mode) {
  if (stops_at_faults_) return;
  Check(api_, "aclrtSetStreamFailureMode", set_failure_mode(handle_, mode));
  stops_at_faults_ = true;
}

void Stream::EnqueueAside(Side side, size_t name, const std::function<void(acl::Stream)>& body) {
  if (!is_capturing_) sides_[side].last_task = progress_.enqueued + 1;
  EnqueueTask([&](acl::Stream main) { sides_[side].Start(main, name, body); });
}

void Stream::Finish(size_t name) {
  for (SideStream& side : sides_) {
    if (side.IsUnderWay(name)) Finish(side, name);
  }
}

void Stream::Join(Side side) {
  if (sides_[side].is_busy()) Finish(sides_[side], sides_[side].latest());
}

void Stream::Finish(SideStream& side, size_t name) {
  try {
    EnqueueTask([&](acl::Stream main) { side.Finish(main, name); });
  } catch (const Error&) {
    // Its memory is about to go to other work.
    if (!is_capturing_) WaitForDevice();
    throw;
  }
}

void Stream::EnqueueForeign(const std::function<void(acl::Stream)>& body) {
  std::lock_guard lock(launch_mutex);
  EnqueueTask(body);
}

void Stream::Capture(acl::Graph& graph, const std::function<void()>& body) {
  if (!api_.has_capture()) throw Error(Error::kRefused, "This CANN cannot capture");
  std::lock_guard lock(capture_mutex_);
  {
    std::lock_guard no_abort(abort_mutex_);
    JAX_ACLNN_CALL(api_, aclmdlRICaptureBegin, handle_, acl::kCaptureThreadLocal);
    is_capturing_ = true;
  }
  // Even after a failure, or the stream would go on capturing.
  Cleanup end([&] {
    std::lock_guard no_abort(abort_mutex_);
    is_capturing_ = false;
    JAX_ACLNN_CALL(api_, aclmdlRICaptureEnd, handle_, &graph);
  });
  body();
}

void Stream::WaitForDevice() {
  std::shared_lock no_capture(capture_mutex_);
  std::lock_guard lock(wait_mutex_);
  CheckNotLost();
  const uint64_t ended = turns_.ended(), enqueued = progress_.enqueued;
  if (synchronized_ != enqueued) {
    try {
      // Only a wait for a stream itself reports its fault.
      FirstFailure fault;
      fault.Try([&] { JAX_ACLNN_CALL(api_, aclrtSynchronizeStream, handle_); });
      for (const SideStream& side : sides_) {
        if (side.last_task <= synchronized_ || turns_.lasting_fault()) continue;
        fault.Try([&] { JAX_ACLNN_CALL(api_, aclrtSynchronizeStream, side.handle); });
      }
      fault.Rethrow();
    } catch (const Error& error) {
      CheckNotLost();
      turns_.FailUnfinished(error);
      throw;
    }
    CheckNotLost();
    synchronized_ = enqueued;
    progress_.FinishUpTo(enqueued);
  }
  turns_.FinishUpTo(ended);
}

void Stream::Synchronize() {
  WaitForDevice();
  if (const auto fault = turns_.FaultIn({turn_, turn_})) throw *fault;
}

void Stream::Await(TurnRange turns) {
  if (!turns_.HaveFinished(turns)) {
    InContext(api_, progress_.context, [&] {
      try {
        WaitForDevice();
      } catch (const Error&) {
        if (!turns_.HaveFinished(turns)) throw;  // Otherwise the record says whose fault it was.
      }
    });
  }
  if (const auto fault = turns_.FaultIn(turns)) throw *fault;
}

void Stream::CopyToDevice(const Buffer& to, const void* from) {
  if (to.bytes == 0) return;
  Synchronize();
  JAX_ACLNN_CALL(api_, aclrtMemcpy, to.data, to.bytes, from, to.bytes, acl::kHostToDevice);
  RecordTransfer(to.bytes, 0);
}

void Stream::CopyToHost(void* to, const Buffer& from) {
  if (from.bytes == 0) return;
  Synchronize();
  JAX_ACLNN_CALL(api_, aclrtMemcpy, to, from.bytes, from.data, from.bytes, acl::kDeviceToHost);
  RecordTransfer(0, from.bytes);
}

void Stream::CopyFinishedToHost(void* to, const Buffer& from) {
  if (from.bytes == 0) return;
  std::shared_lock no_capture(capture_mutex_);
  InContext(api_, progress_.context, [&] {
    JAX_ACLNN_CALL(api_, aclrtMemcpy, to, from.bytes, from.data, from.bytes, acl::kDeviceToHost);
  });
  RecordTransfer(0, from.bytes);
}

void Stream::Abort(acl::Pointer<int(void*)> abort) {
  std::lock_guard lock(abort_mutex_);
  if (is_capturing_) return;  // Then nobody is waiting.
  InContext(api_, progress_.context, [&] {
    FirstFailure failure;
    const auto abort_one = [&](acl::Stream handle) {
      failure.Try([&] { Check(api_, "aclrtStreamAbort", abort(handle)); });
    };
    abort_one(handle_);
    for (const SideStream& side : sides_) {
      if (side.handle) abort_one(side.handle);
    }
    failure.Rethrow();
  });
}

void Stream::CheckNotLost() const {
  if (const auto reason = turns_.lasting_fault()) throw *reason;
}

void Stream::Release(FirstFailure& failure, const std::function<void()>& when_idle) {
  std::lock_guard lock(mutex_);
  const auto attempt = [&](auto step) {
    failure.Try([&] { InContext(api_, progress_.context, step); });
  };
  if (handle_ && !borrowed_) {
    // A fault is reported once, so after one the second wait shows that the stream is idle.
    attempt([&] { WaitForDevice(); });
    attempt([&] {
      WaitForDevice();
      Cleanup destroy(
          [&] { JAX_ACLNN_CALL(api_, aclrtDestroyStream, std::exchange(handle_, nullptr)); });
      stops_at_faults_ = false;
      when_idle();
      for (SideStream& side : sides_) side.Close();
    });
  }
  for (const Mark& mark : std::exchange(marks_, {})) {
    attempt([&] { JAX_ACLNN_CALL(api_, aclrtDestroyEvent, mark.event); });
  }
  // The pool waits for the device, not the stream, which a plugin may have destroyed by now.
  failure.Try([&] { shared_.pool.FreeIdle(progress_); });
}

}  // namespace jax_aclnn
