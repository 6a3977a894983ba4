// Device memory, reused in stream order, because aclrtMalloc is too slow to call for each launch.
//
// A stream runs its work in order. So memory that is dropped can at once be given to later work on
// the same stream, although earlier work may still be using it. Only returning it to CANN must
// wait.
//
// What one aclrtMalloc gives is a segment. Above 1 MiB it takes whole pages of 2 MiB, which would
// nearly double some arrays, so those of up to 16 MiB are blocks of a shared segment. Any other
// block is a whole segment.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "cann/error.h"
#include "runtime/launch.h"

namespace jax_aclnn {

// From JAX_ACLNN_POOL_MB, in bytes, if that is set. Throws if it is not a size.
std::optional<size_t> PoolLimitFromEnvironment();

// What a piece of a larger allocation takes: a kernel may overrun it by 64 bytes, and the next one
// starts at a multiple of 512.
constexpr size_t kSpareBytes = 64;
constexpr size_t Padded(size_t bytes) { return (bytes + kSpareBytes + 511) / 512 * 512; }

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
    void operator()(void* data) const { pool->Keep(*stream, static_cast<char*>(data)); }
    Pool* pool;
    const Progress* stream;
  };
  // It has the vendor's alignment and padding. Any thread may drop it, once its last launch is
  // enqueued. Dropping it never calls CANN and never waits.
  using Memory = std::unique_ptr<void, GiveBack>;

  // Memory that is kept should fit closely. A workspace is dropped at once, so any block will do.
  // An arena, or anything on a full device, takes no more from CANN than it needs.
  enum Fit { kCloseFit, kAnyLarger, kExact };

  explicit Pool(const acl::Api& api) : api_(api) {}

  // The stream's context must be current. No bytes give null.
  Memory Take(const Progress& stream, size_t bytes, Fit fit);
  // Frees the segments that have been idle longest, until at most `bytes` are idle. Never waits,
  // and returns false if some that should go may still be in use.
  bool Trim(size_t bytes);
  // Frees the stream's idle segments. It waits for the whole device if one may be in use.
  void FreeIdle(const Progress& stream);
  // The segments of this stream that went back to CANN since it last asked.
  std::vector<Buffer> TakeFreed(const Progress& stream);
  size_t idle_bytes() const { return idle_bytes_; }
  // Idle or not.
  size_t held_bytes(const Progress& stream);

  std::atomic<size_t> limit{0};  // Of the idle bytes.

 private:
  struct Block {
    Buffer segment;
    size_t bytes;    // In a shared segment, with the spare bytes.
    bool is_shared;  // Whether its segment is.
    bool is_idle = false;
    uint64_t last_launch = 0;  // No later launch on the stream uses it.
    uint64_t idle_since = 0;
  };
  using Blocks = std::map<char*, Block>;
  struct Heap {
    Blocks blocks;
    std::set<std::pair<size_t, char*>> idle;   // By size.
    std::optional<std::vector<Buffer>> freed;  // Kept only once someone has asked.
    size_t held_bytes = 0;
  };
  struct IdleSegment {
    const Progress* stream;
    Block block;

    bool MayBeInUse() const { return block.last_launch > stream->finished; }
  };

  char* Reuse(Heap& heap, size_t bytes, Fit fit);
  void SetIdle(Heap& heap, Blocks::iterator block, bool is_idle);
  void Adopt(const Progress& stream, const Block& segment);
  void Keep(const Progress& stream, char* data);
  // Takes out of the pool the idle segments that `chosen` accepts, until at most `bytes` are idle.
  template <typename Chosen>
  std::vector<IdleSegment> Evict(size_t bytes, Chosen chosen);
  void Free(const std::vector<IdleSegment>& segments);

  const acl::Api& api_;
  std::mutex mutex_;  // Never held during a call to CANN.
  std::map<const Progress*, Heap> heaps_;
  std::atomic<size_t> idle_bytes_{0};
  uint64_t clock_ = 0;
};

using Memory = Pool::Memory;

}  // namespace jax_aclnn
