// Pinned host memory, through which an array can go to the device without a wait.
#pragma once

#include <deque>
#include <map>

#include "runtime/stream.h"

namespace jax_aclnn {

// One stream's blocks. Only the thread that uses the stream may call it.
class Staging {
 public:
  // A larger array is copied directly, because pinning its memory would cost more than the wait.
  static constexpr size_t kLargestBlock = size_t{64} << 20;
  static constexpr size_t kMostBytes = 4 * kLargestBlock;

  Staging(const acl::Api& api, Stream& stream) : api_(api), stream_(stream) {}

  // `from` may change as soon as this returns. If no block can be had, it waits and copies.
  void Upload(const Buffer& to, const void* from);
  // Frees blocks that the stream is done with, until at most so many bytes are pinned.
  void Trim(size_t bytes);

 private:
  struct Block {
    void* data;
    uint64_t last_task;
  };

  // Null if there is none.
  void* Take(size_t capacity);
  bool IsFree(const Block& block) const { return block.last_task <= stream_.progress().finished; }

  const acl::Api& api_;
  Stream& stream_;
  std::map<size_t, std::deque<Block>> blocks_;  // By capacity, oldest first.
  size_t bytes_ = 0;
};

}  // namespace jax_aclnn
