#include "runtime/staging.h"

namespace jax_aclnn {

void* Staging::Take(size_t bytes) {
  size_t capacity = 4096;
  while (capacity < bytes) capacity *= 2;
  std::deque<Block>& blocks = blocks_[capacity];
  void* data = nullptr;
  if (!blocks.empty() && blocks.front().last_task <= stream_.finished) {
    data = blocks.front().data;
    blocks.pop_front();
  } else {
    if (bytes_ + capacity > kMostBytes) return nullptr;
    JAX_ACLNN_CALL(api_, aclrtMallocHost, &data, capacity);
    bytes_ += capacity;
  }
  blocks.push_back({data, stream_.enqueued + 1});
  return data;
}

void Staging::FreeAll() {
  FirstFailure failure;
  for (const auto& [capacity, blocks] : std::exchange(blocks_, {})) {
    for (const Block& block : blocks) {
      failure.Try([&] { JAX_ACLNN_CALL(api_, aclrtFreeHost, block.data); });
    }
  }
  bytes_ = 0;
  failure.Rethrow();
}

}  // namespace jax_aclnn
