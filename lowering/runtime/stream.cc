#include "runtime/stream.h"

#include <algorithm>
#include <cstring>

#include "cann/context.h"
#include "runtime/kernel_call.h"
#include "runtime/trace.h"

namespace jax_aclnn {
namespace {

// Some kernels, aclnnMseLoss among them, keep their plan in global variables, and CANN takes no
// lock. The deterministic mode is global too. So the phases of two launches must never overlap.
std::mutex launch_mutex;

}  // namespace

void Stream::Use(const std::function<void()>& body) {
  std::lock_guard lock(mutex_);
  turn_ = turns_.Begin();
  Cleanup end_turn([&] {
    turns_.End();
    if (synchronized_ == progress_.enqueued) turns_.FinishUpTo(turn_);
  });
  InContext(api_, progress_.context, [&] {
    if (!handle_ && !borrowed_) JAX_ACLNN_CALL(api_, aclrtCreateStream, &handle_);
    Cleanup trim([&] { TrimPool(); });
    body();
  });
}

uint64_t Stream::Enqueue(const Launch& launch, const std::vector<Buffer>& buffers) {
  KernelCall call(api_, launch, buffers);
  uint64_t workspace_bytes = 0;
  const auto run_both_phases = [&] {
    workspace_bytes = call.Plan();
    Cleanup abandon([&] { call.Abandon(); });
    const Memory workspace = shared_.pool.Take(progress_, workspace_bytes, Pool::kAnyLarger);
    Cleanup count([&] { ++progress_.enqueued; });
    call.Enqueue(workspace.get(), handle_);
  };
  {
    std::lock_guard lock(launch_mutex);
    shared_.determinism.Run(launch.deterministic, std::ref(run_both_phases));
  }
  call.DestroyDescriptors();
  return workspace_bytes;
}

void Stream::WaitForDevice() {
  std::lock_guard lock(wait_mutex_);
  const uint64_t ended = turns_.ended(), enqueued = progress_.enqueued;
  if (synchronized_ != enqueued) {
    try {
      JAX_ACLNN_CALL(api_, aclrtSynchronizeStream, handle_);
    } catch (const Error& error) {
      turns_.FailUnfinished(error);
      throw;
    }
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
    try {
      InContext(api_, progress_.context, [&] { WaitForDevice(); });
    } catch (const Error&) {
      if (!turns_.HaveFinished(turns)) throw;  // Otherwise the record says whose fault it was.
    }
  }
  if (const auto fault = turns_.FaultIn(turns)) throw *fault;
}

void Stream::CopyToDevice(const Buffer& to, const void* from) {
  if (to.bytes == 0) return;  // CANN 8.5 refuses an empty copy.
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
  InContext(api_, progress_.context, [&] {
    JAX_ACLNN_CALL(api_, aclrtMemcpy, to, from.bytes, from.data, from.bytes, acl::kDeviceToHost);
  });
  RecordTransfer(0, from.bytes);
}

void Stream::EnqueueCopy(const Buffer& to, const void* from, int direction) {
  Cleanup count([&] { ++progress_.enqueued; });
  JAX_ACLNN_CALL(api_, aclrtMemcpyAsync, to.data, to.bytes, from, to.bytes, direction, handle_);
}

void Stream::EnqueueCopyToDevice(const Buffer& to, const void* from) {
  if (to.bytes == 0 || to.bytes > Staging::kLargestBlock) return CopyToDevice(to, from);
  void* pinned = staging_.Take(to.bytes);
  if (!pinned) {
    Synchronize();
    staging_.FreeAll();
    pinned = staging_.Take(to.bytes);
  }
  EnqueueCopy(to, std::memcpy(pinned, from, to.bytes), acl::kHostToDevice);
  RecordTransfer(to.bytes, 0);
}

void Stream::EnqueueCopyOnDevice(const Buffer& to, const Buffer& from) {
  if (to.bytes != 0) EnqueueCopy(to, from.data, acl::kDeviceToDevice);
}

void Stream::EnqueueForeign(const std::function<void(acl::Stream)>& body) {
  std::lock_guard lock(launch_mutex);
  Cleanup count([&] { ++progress_.enqueued; });
  body(handle_);
}

size_t Stream::DeviceMemoryBytes() {
  size_t free = 0, total = 0;
  InContext(api_, progress_.context, [&] {
    JAX_ACLNN_CALL(api_, aclrtGetMemInfo, acl::kHighBandwidthMemory, &free, &total);
  });
  return total;
}

// Events are used only while the pool is over its limit, so a steady state pays for none.
void Stream::TrimPool() {
  if (event_) {
    int status = 0;
    JAX_ACLNN_CALL(api_, aclrtQueryEventStatus, event_, &status);
    if (status == acl::kEventComplete) {
      progress_.FinishUpTo(launches_before_event_);
      JAX_ACLNN_CALL(api_, aclrtDestroyEvent, std::exchange(event_, nullptr));
    }
  }
  const bool within_limit = shared_.pool.Trim(shared_.pool_limit);
  if (within_limit || event_ || progress_.finished == progress_.enqueued) return;

  acl::Event event = nullptr;
  JAX_ACLNN_CALL(api_, aclrtCreateEvent, &event);
  Cleanup destroy_unless_recorded([&] {
    if (event) JAX_ACLNN_CALL(api_, aclrtDestroyEvent, event);
  });
  JAX_ACLNN_CALL(api_, aclrtRecordEvent, event, handle_);
  event_ = std::exchange(event, nullptr);
  launches_before_event_ = progress_.enqueued;
}

void Stream::Release(FirstFailure& failure) {
  std::lock_guard lock(mutex_);
  const auto attempt = [&](auto step) {
    failure.Try([&] { InContext(api_, progress_.context, step); });
  };
  if (handle_ && !borrowed_) {
    attempt([&] {
      WaitForDevice();
      Cleanup unpin([&] { staging_.FreeAll(); });
      JAX_ACLNN_CALL(api_, aclrtDestroyStream, std::exchange(handle_, nullptr));
    });
  }
  if (event_) {
    attempt([&] { JAX_ACLNN_CALL(api_, aclrtDestroyEvent, std::exchange(event_, nullptr)); });
  }
  // The pool waits for the device, not the stream, which a plugin may have destroyed by now.
  failure.Try([&] { shared_.pool.FreeIdle(progress_); });
}

}  // namespace jax_aclnn
