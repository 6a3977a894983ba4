// Device memory, reused in stream order, because aclrtMalloc is too slow to call for each launch.
//
// A stream runs its work in order. So memory that is dropped can at once be given to later work on
// the same stream, although earlier work may still be using it. Only returning it to CANN must
// wait.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "cann/error.h"

namespace jax_aclnn {

// From JAX_ACLNN_POOL_MB, in bytes, if that is set. Throws if it is not a size.
std::optional<size_t> PoolLimitFromEnvironment();

// How far a stream has got, counted in launches and copies.
struct Progress {
  const acl::Context context;
  std::atomic<uint64_t> enqueued{0};
  std::atomic<uint64_t> finished{0};  // As far as we know; the device may be further.

  void FinishUpTo(uint64_t count) {
    uint64_t known = finished;
    while (known < count && !finished.compare_exchange_weak(known, count)) continue;
  }
};

class Pool {
 public:
  struct GiveBack {
    void operator()(void* data) const { pool->Keep(*stream, data, capacity); }
    Pool* pool;
    const Progress* stream;
    size_t capacity;
  };
  // A whole aclrtMalloc allocation, so it has the vendor's alignment and padding. Any thread may
  // drop it, once its last launch is enqueued. Dropping it never calls CANN and never waits.
  using Memory = std::unique_ptr<void, GiveBack>;

  // Memory that is kept should fit closely. A workspace is dropped at once, so any block will do.
  // An arena may be most of the device's memory, so its size is not rounded.
  enum Fit { kCloseFit, kAnyLarger, kExact };

  explicit Pool(const acl::Api& api) : api_(api) {}

  // The stream's context must be current. No bytes give null. When the device is full, this frees
  // what is idle, waiting for the device if need be, and tries once more.
  Memory Take(const Progress& stream, size_t bytes, Fit fit);
  // Frees the blocks that have been idle longest, until at most `limit` bytes are idle. Never
  // waits, and returns false if the rest may still be in use.
  bool Trim(size_t limit);
  // Frees all that is idle on this stream, waiting for the device if need be.
  void FreeIdle(const Progress& stream);
  // The blocks of this stream that went back to CANN since it last asked.
  std::vector<void*> TakeFreed(const Progress& stream);
  size_t idle_bytes();
  size_t idle_bytes(const Progress& stream);

 private:
  struct Block {
    const Progress* stream;
    void* data;
    size_t capacity;
    uint64_t last_launch;  // No later launch on the stream uses it.
    uint64_t idle_since;

    bool MayBeInUse() const { return last_launch > stream->finished; }
  };

  void Keep(const Progress& stream, void* data, size_t capacity);
  // Takes out of the pool the block that should be freed next, of those that `allowed` accepts.
  template <typename Allowed>
  std::optional<Block> Evict(size_t limit, Allowed allowed);
  void Free(const Block& block);

  const acl::Api& api_;
  std::mutex mutex_;  // Never held during a call to CANN.
  // By stream and capacity, oldest first.
  std::map<std::pair<const Progress*, size_t>, std::deque<Block>> idle_;
  std::map<const Progress*, std::vector<void*>> freed_;
  size_t idle_bytes_ = 0;
  uint64_t clock_ = 0;
};

using Memory = Pool::Memory;

}  // namespace jax_aclnn
