#include "runtime/staging.h"

#include <cstring>

#include "runtime/trace.h"

namespace jax_aclnn {

void Staging::Upload(const Buffer& to, const void* from) {
  size_t capacity = 4096;
  while (capacity < to.bytes) capacity *= 2;
  void* const pinned = to.bytes == 0 || capacity > kLargestBlock ? nullptr : Take(capacity);
  if (!pinned) return stream_.CopyToDevice(to, from);
  std::deque<Block>& blocks = blocks_[capacity];
  // If the last upload of this size is not known to have finished, perhaps nobody waits for them.
  const bool overlaps = !blocks.empty() && !IsFree(blocks.back());
  blocks.push_back({pinned, stream_.progress().enqueued + 1});
  stream_.EnqueueCopy(to, std::memcpy(pinned, from, to.bytes), acl::kHostToDevice);
  RecordTransfer(to.bytes, 0);
  if (overlaps) stream_.MarkProgress();
}

void* Staging::Take(size_t capacity) {
  void* data = nullptr;
  if (auto& blocks = blocks_[capacity]; !blocks.empty() && IsFree(blocks.front())) {
    data = blocks.front().data;
    blocks.pop_front();
    return data;
  }
  Trim(kMostBytes - capacity);
  if (bytes_ + capacity > kMostBytes) return nullptr;
  const int status = api_.aclrtMallocHost(&data, capacity);
  if (status == acl::kOutOfMemory) {
    ForgetCannMessage(api_);
    return nullptr;
  }
  Check(api_, "aclrtMallocHost", status);
  bytes_ += capacity;
  return data;
}

void Staging::Trim(size_t bytes) {
  for (auto& [capacity, blocks] : blocks_) {
    while (bytes_ > bytes && !blocks.empty() && IsFree(blocks.front())) {
      void* const data = blocks.front().data;
      blocks.pop_front();
      bytes_ -= capacity;
      JAX_ACLNN_CALL(api_, aclrtFreeHost, data);
    }
  }
}

}  // namespace jax_aclnn
