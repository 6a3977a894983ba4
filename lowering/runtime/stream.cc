#include "runtime/stream.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "cann/context.h"
#include "runtime/kernel_call.h"
#include "runtime/trace.h"

namespace jax_aclnn {
namespace {

// Some kernels, aclnnMseLoss among them, keep their plan in global variables, and CANN takes no
// lock. The deterministic mode is global too. So the phases of two launches must never overlap.
std::mutex launch_mutex;

size_t Capacity(const Memory& block) { return block ? block.get_deleter().capacity : 0; }

// A small block doubles when it grows, since each growth costs the graphs.
size_t ReservedSize(size_t bytes) {
  size_t size = 4096;
  while (size < bytes && size < size_t{1} << 20) size *= 2;
  return std::max(size, bytes);
}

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
    Cleanup trim([&] {
      held_bytes_ = 0;
      TrimPool();
    });
    body();
  });
}

Memory Stream::Take(size_t bytes, Pool::Fit fit) {
  while (true) {
    try {
      return shared_.pool.Take(progress_, bytes, fit);
    } catch (const Error& error) {
      if (error.status != acl::kOutOfMemory || reserved_bytes_ == 0) throw;
      if (graph_memory_) {
        Drop(graph_memory_);
        continue;
      }
      // If this turn holds the arena, it must fail. But the next then gets one no larger than
      // needed.
      const bool was_held = held_bytes_.exchange(0) > 0;
      Drop(arena_);
      if (was_held) throw;
    }
  }
}

void* Stream::Reserve(Memory& block, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (bytes <= Capacity(block)) return block.get();
  Drop(block);
  block = Take(ReservedSize(bytes), Pool::kExact);
  reserved_bytes_ += Capacity(block);
  return block.get();
}

void Stream::Drop(Memory& block) {
  if (!block) return;
  graphs_.DropAll();
  reserved_bytes_ -= Capacity(block);
  block.reset();
}

void Stream::DropReserved() {
  graphs_.DropAll();
  Drop(arena_);
  Drop(graph_memory_);
}

Buffer Stream::HoldArena(size_t bytes) {
  const Buffer arena{Reserve(arena_, bytes), bytes};
  held_bytes_ = bytes;
  graphs_.DropUsersOf(shared_.pool.TakeFreed(progress_));
  return arena;
}

void Stream::EnqueueWithWorkspace(KernelCall& call, uint64_t bytes) {
  Memory taken;
  void* workspace = nullptr;
  if (capture_) {
    if (capture_->needs_larger_workspace |= bytes > capture_->workspace.bytes) return;
    return call.Enqueue(bytes == 0 ? nullptr : capture_->workspace.data, handle_);
  }
  if (bytes > 0 && bytes <= Capacity(arena_) - held_bytes_) {
    // What this turn does not use of the arena would otherwise lie idle.
    workspace = static_cast<char*>(arena_.get()) + held_bytes_;
  } else {
    taken = Take(bytes, Pool::kAnyLarger);
    workspace = taken.get();
  }
  Cleanup count([&] { ++progress_.enqueued; });
  call.Enqueue(workspace, handle_);
}

uint64_t Stream::Enqueue(const Launch& launch, const std::vector<Buffer>& buffers) {
  KernelCall call(api_, launch, buffers);
  uint64_t workspace_bytes = 0;
  const auto run_both_phases = [&] {
    workspace_bytes = call.Plan();
    Cleanup abandon([&] { call.Abandon(); });
    EnqueueWithWorkspace(call, workspace_bytes);
  };
  {
    std::lock_guard lock(launch_mutex);
    shared_.determinism.Run(launch.deterministic, std::ref(run_both_phases));
  }
  call.DestroyDescriptors();
  return workspace_bytes;
}

bool Stream::MakeRoomForGraph(size_t launches, size_t bytes) {
  const size_t kept = std::max(bytes == 0 ? 0 : ReservedSize(bytes), Capacity(graph_memory_));
  return can_capture_ && Capacity(arena_) + kept <= shared_.pool_limit &&
         graphs_.MakeRoom(launches);
}

bool Stream::BeginCapture() {
  if (api_.has_capture()) {
    const int status = api_.aclmdlRICaptureBegin(handle_, acl::kCaptureThreadLocal);
    if (status != acl::kUnsupported) {
      Check(api_, "aclmdlRICaptureBegin", status);
      return true;
    }
    ForgetCannMessage(api_);
  }
  std::fprintf(stderr, "jax_aclnn: this chip or CANN cannot capture, so nothing is replayed.\n");
  return can_capture_ = false;
}

std::shared_ptr<Graph> Stream::Capture(size_t launches, Buffer workspace,
                                       const std::function<void()>& body) {
  std::lock_guard lock(capture_mutex_);
  holds_capture_mutex_ = true;
  Cleanup let_go([&] { holds_capture_mutex_ = false; });
  if (!BeginCapture()) return nullptr;
  capture_ = {workspace};
  std::shared_ptr<Graph> graph;
  bool is_whole = false;
  {
    // Even after a failure, or the stream would go on capturing. What it gives is destroyed later.
    Cleanup end([&] {
      is_whole = !std::exchange(capture_, std::nullopt)->needs_larger_workspace;
      acl::Graph handle = nullptr;
      JAX_ACLNN_CALL(api_, aclmdlRICaptureEnd, handle_, &handle);
      graph = graphs_.Add(handle, launches);
    });
    body();
  }
  return is_whole ? graph : nullptr;
}

void Stream::Replay(Graph& graph) {
  Cleanup count([&] { graph.last_task = ++progress_.enqueued; });
  JAX_ACLNN_CALL(api_, aclmdlRIExecuteAsync, graph.handle, handle_);
}

void Stream::WaitForDevice() {
  std::shared_lock no_capture(capture_mutex_);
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
  std::shared_lock no_capture(capture_mutex_);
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

void Stream::EnqueueCollective(const std::function<void(acl::Stream)>& body) {
  Cleanup count([&] { ++progress_.enqueued; });
  body(handle_);
}

void Stream::DropGraphs() {
  graphs_.DropAll();
  graphs_.DestroyUnused();
}

void Stream::Abort(acl::Pointer<int(void*)> abort, const Error& reason) {
  if (holds_capture_mutex_) return;
  std::shared_lock no_capture(capture_mutex_);
  turns_.FailUnfinished(reason);
  InContext(api_, progress_.context, [&] { Check(api_, "aclrtStreamAbort", abort(handle_)); });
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
  const size_t limit = shared_.pool_limit;
  if (reserved_bytes_ > limit) DropReserved();
  graphs_.DropUsersOf(shared_.pool.TakeFreed(progress_));
  graphs_.DestroyUnused();
  const bool within_limit = shared_.pool.Trim(limit - reserved_bytes_);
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
  DropReserved();
  if (handle_ && !borrowed_) {
    attempt([&] {
      WaitForDevice();
      Cleanup unpin([&] { staging_.FreeAll(); });
      Cleanup destroy(
          [&] { JAX_ACLNN_CALL(api_, aclrtDestroyStream, std::exchange(handle_, nullptr)); });
      graphs_.DestroyUnused();
    });
  }
  if (event_) {
    attempt([&] { JAX_ACLNN_CALL(api_, aclrtDestroyEvent, std::exchange(event_, nullptr)); });
  }
  // The pool waits for the device, not the stream, which a plugin may have destroyed by now.
  failure.Try([&] { shared_.pool.FreeIdle(progress_); });
}

}  // namespace jax_aclnn
