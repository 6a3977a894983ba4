#include "runtime/device.h"

#include "base/text.h"
#include "cann/context.h"
#include "runtime/explain.h"
#include "runtime/fork.h"
#include "runtime/runtime.h"

namespace jax_aclnn {
namespace {

size_t SizeOf(const Allocation& block) { return block ? block->bytes : 0; }

// A small block doubles when it grows, since each growth costs the graphs.
size_t ScratchSize(size_t bytes) {
  size_t size = bytes == 0 ? 0 : 4096;
  while (size < bytes && size < size_t{1} << 20) size *= 2;
  return std::max(size, bytes);
}

}  // namespace

Device::Device(Runtime& runtime, SharedByStreams& shared, int32_t hardware_id, acl::Context context)
    : runtime(runtime),
      hardware_id(hardware_id),
      name("npu:" + std::to_string(hardware_id)),
      stream(shared, context),
      staging(shared.api, stream),
      graphs(shared, stream),
      shared_(shared),
      pinned_(shared.api, stream) {
  stream.give_way = [this] { return DropScratch(); };
}

void Device::Use(TurnRange& turns, const std::function<void()>& body) {
  std::shared_lock lock(runtime.in_use);
  runtime.machine();  // Reads the pool's limit again after a release.
  stream.Use([&] {
    if (turns.last == 0) turns.first = stream.turn();
    turns.last = stream.turn();
    Cleanup tidy([&] {
      const size_t limit = shared_.pool.limit;
      if (scratch_bytes() > limit) DropScratch();
      pinned_.Trim(limit);
      DropGraphsOfFreedHostMemory();
      graphs.Tidy();
      stream.TrimPool(limit - std::min(limit, scratch_bytes()));
    });
    body();
  });
}

Device::InUse::InUse(Device& device, size_t bytes) : device_(device), bytes_(bytes) {
  std::lock_guard lock(device.stats_mutex_);
  MemoryStats& stats = device.stats_;
  stats.bytes_in_use += bytes;
  stats.peak_bytes_in_use = std::max(stats.peak_bytes_in_use, stats.bytes_in_use);
  stats.largest_allocation = std::max<int64_t>(stats.largest_allocation, bytes);
  stats.allocations += bytes > 0;
}

Device::InUse::~InUse() {
  std::lock_guard lock(device_.stats_mutex_);
  device_.stats_.bytes_in_use -= bytes_;
}

Allocation Device::Take(size_t bytes, Pool::Fit fit, size_t counted_bytes) {
  struct Held : Buffer {
    Memory memory;
    InUse in_use;
  };
  Memory memory = stream.Allocate(bytes, fit);
  const auto drop = [](Held* held) {
    if (!IsForkedChild()) delete held;
  };
  return {new Held{{memory.get(), bytes}, std::move(memory), {*this, counted_bytes}}, drop};
}

Allocation Device::Allocate(size_t bytes) { return Take(bytes, Pool::kCloseFit, bytes); }

Allocation Device::AllocateOnHost(size_t bytes, PinnedPool::Writer writer) {
  Allocation memory = pinned_.Take(bytes, writer);
  DropGraphsOfFreedHostMemory();
  return memory;
}

void Device::DropGraphsOfFreedHostMemory() {
  if (pinned_.TakeHasFreed()) graphs.DropAll();
}

Allocation Device::TakeScratch(Scratch kind, size_t bytes) {
  static const Allocation& kNothing = *new Allocation(new Buffer);
  Allocation& block = scratch_[kind];
  if (bytes == 0) return kNothing;
  if (kind == kArena && block.use_count() > 1) return Take(bytes, Pool::kExact, 0);
  if (bytes > SizeOf(block)) {
    if (std::exchange(block, nullptr)) graphs.DropAll();
    block = Take(ScratchSize(bytes), Pool::kExact, 0);
  }
  return block;
}

size_t Device::scratch_bytes() const {
  return SizeOf(scratch_[kArena]) + SizeOf(scratch_[kWorkspace]) + SizeOf(scratch_[kReplaySlots]);
}

bool Device::MayKeepScratch(size_t slot_bytes) const {
  const size_t kept = SizeOf(scratch_[kReplaySlots]);
  return scratch_bytes() - kept + std::max(kept, ScratchSize(slot_bytes)) <= shared_.pool.limit;
}

bool Device::DropScratch() {
  const size_t before = scratch_bytes();
  for (Allocation& block : scratch_) {
    if (block.use_count() == 1) block = nullptr;
  }
  if (scratch_bytes() == before) return false;
  graphs.DropAll();
  return true;
}

void Device::Await(TurnRange turns) {
  std::shared_lock lock(runtime.in_use, std::defer_lock);
  if (!stream.turns().HaveFinished(turns)) lock.lock();
  stream.Await(turns);
}

MemoryStats Device::memory_stats() {
  std::shared_lock in_use(runtime.in_use);
  size_t free = 0, total = 0;
  InContext(shared_.api, stream.progress().context, [&] {
    JAX_ACLNN_CALL(shared_.api, aclrtGetMemInfo, acl::kHighBandwidthMemory, &free, &total);
  });
  std::lock_guard lock(stats_mutex_);
  stats_.total_bytes = total;
  stats_.pool_bytes = shared_.pool.held_bytes(stream.progress());
  return stats_;
}

void Device::Watch(TurnRange turns, const std::vector<Device*>& team) {
  watcher_.Post([this, turns, team] {
    try {
      Await(turns);
    } catch (const Error& error) {
      // If a partner came first, this replay may have been enqueued after its abort.
      const bool is_known = stream.turns().lasting_fault().has_value();
      Lose(is_known ? std::vector{this} : team, "On " + name + ", " + Explain(error));
    }
  });
}

Error Device::Lose(const std::vector<Device*>& team, const std::string& cause) {
  const Error reason(
      Error::kRefused,
      cause + "\nSo " + Join(team, ", ", std::mem_fn(&Device::name)) +
          " may wait in a collective for good, and can run nothing more",
      "Save what you need, since arrays that were ready can still be read, and restart the "
      "process.");
  // No thread that an abort wakes may find a partner that still seems well.
  for (Device* device : team) device->stream.Lose(reason);
  FirstFailure ignored;  // The waits that it leaves end with HCCL's own timeout.
  for (Device* device : team) {
    ignored.Try(
        [&] { device->stream.Abort(device->runtime.communicators.hccl.api().aclrtStreamAbort); });
  }
  return reason;
}

void Device::Release(FirstFailure& failure) {
  stream.Release(failure, [&] {
    DropScratch();
    graphs.DropAll();
    Cleanup unpin([&] {
      staging.Trim(0);
      pinned_.Trim(0);
    });
    graphs.Tidy();
  });
}

}  // namespace jax_aclnn
