// Pinned host memory for arrays, reused because aclrtMallocHost is too slow to call at each step.
#pragma once

#include <map>
#include <mutex>

#include "runtime/stream.h"

namespace jax_aclnn {

// One stream's. As with device memory, a block that is dropped can at once go to later work on that
// stream, but the host may touch it only when the stream is done with it.
class PinnedPool {
 public:
  enum Writer { kStream, kHost };

  PinnedPool(const acl::Api& api, Stream& stream) : api_(api), stream_(stream) {}

  // Any thread may drop the result. The rest may be called only within a turn on the stream.
  std::shared_ptr<const Buffer> Take(size_t bytes, Writer writer);
  // Frees idle blocks that the stream is done with, until at most so many bytes are idle, and no
  // more than have ever been in use at once.
  void Trim(size_t bytes);
  // Whether any block has been freed since the last call. A graph may have frozen its address.
  bool TakeHasFreed() { return std::exchange(has_freed_, false); }

 private:
  void* Reuse(size_t capacity, Writer writer);

  const acl::Api& api_;
  Stream& stream_;
  std::mutex mutex_;  // Never held during a call to CANN.
  // By capacity and address, the last task that may use each.
  std::map<std::pair<size_t, void*>, uint64_t> idle_;
  std::atomic<size_t> idle_bytes_{0};
  size_t held_bytes_ = 0, most_in_use_ = 0;
  bool has_freed_ = false;
};

}  // namespace jax_aclnn
