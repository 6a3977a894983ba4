// A bounded cache of device memory, because aclrtMalloc is too slow to call on every launch.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "handler/error.h"

namespace jax_aclnn {

// From JAX_ACLNN_POOL_MB. Throws if that is not a size.
size_t PoolLimitFromEnvironment();

class Pool {
 public:
  struct Return {
    void operator()(void* data) const { pool->Keep(context, data, capacity); }
    Pool* pool;
    acl::Context context;
    size_t capacity;
  };
  // A whole aclrtMalloc allocation, so it has the vendor's alignment and padding. Dropping it makes
  // it available at once: its holder must know that no queued work uses it.
  using Block = std::unique_ptr<void, Return>;
  static size_t Capacity(const Block& block) { return block ? block.get_deleter().capacity : 0; }

  explicit Pool(const acl::Api& api) : api_(api) {}

  // `context` must be current. No bytes give a null block.
  Block Take(acl::Context context, size_t bytes);
  // Frees the blocks that have been idle longest, until at most `limit` bytes are idle.
  void Trim(size_t limit);
  void Release(FirstFailure& failure);
  size_t idle_bytes();

 private:
  struct Idle {
    void* data;
    uint64_t since;
  };

  void Keep(acl::Context context, void* data, size_t capacity);

  const acl::Api& api_;
  std::mutex mutex_;
  std::map<std::pair<acl::Context, size_t>, std::deque<Idle>> idle_;  // Oldest first.
  size_t idle_bytes_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace jax_aclnn
