// Pinned host memory, through which an array can go to the device without a wait.
#pragma once

#include <deque>
#include <map>

#include "runtime/pool.h"

namespace jax_aclnn {

// One stream's blocks. Only the thread that uses the stream may call it.
class Staging {
 public:
  // A larger array is copied directly, because pinning its memory would cost more than the wait.
  static constexpr size_t kLargestBlock = size_t{64} << 20;
  static constexpr size_t kMostBytes = 4 * kLargestBlock;

  Staging(const acl::Api& api, const Progress& stream) : api_(api), stream_(stream) {}

  // A block for the next task on the stream. Null if all that may be pinned is still in use.
  void* Take(size_t bytes);
  // The stream must be idle.
  void FreeAll();

 private:
  struct Block {
    void* data;
    uint64_t last_task;
  };

  const acl::Api& api_;
  const Progress& stream_;
  std::map<size_t, std::deque<Block>> blocks_;  // By capacity, oldest first.
  size_t bytes_ = 0;
};

}  // namespace jax_aclnn
