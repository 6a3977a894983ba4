#include "runtime/pinned_pool.h"

#include "runtime/fork.h"

namespace jax_aclnn {

std::shared_ptr<const Buffer> PinnedPool::Take(size_t bytes, Writer writer) {
  if (bytes == 0) return std::make_shared<Buffer>();
  const size_t capacity = Padded(bytes);
  void* data = Reuse(capacity, writer);
  if (!data) {
    int status = api_.aclrtMallocHost(&data, capacity);
    if (status == acl::kOutOfMemory && idle_bytes_ > 0) {
      ForgetCannMessage(api_);
      stream_.Synchronize();
      Trim(0);
      status = api_.aclrtMallocHost(&data, capacity);
    }
    if (status != acl::kSuccess) {
      ThrowCannError(api_, "aclrtMallocHost of " + std::to_string(bytes) + " bytes", status);
    }
    held_bytes_ += capacity;
  }
  most_in_use_ = std::max(most_in_use_, held_bytes_ - idle_bytes_);
  const auto keep = [this, capacity](Buffer* buffer) {
    if (IsForkedChild()) return;
    std::lock_guard lock(mutex_);
    idle_[{capacity, buffer->data}] = stream_.progress().enqueued;
    idle_bytes_ += capacity;
    delete buffer;
  };
  return {new Buffer{data, bytes}, keep};
}

void* PinnedPool::Reuse(size_t capacity, Writer writer) {
  std::lock_guard lock(mutex_);
  for (auto each = idle_.lower_bound({capacity, nullptr});
       each != idle_.end() && each->first.first == capacity; ++each) {
    if (writer == kHost && each->second > stream_.progress().finished) continue;
    idle_bytes_ -= capacity;
    return idle_.extract(each).key().second;
  }
  return nullptr;
}

void PinnedPool::Trim(size_t bytes) {
  bytes = std::min(bytes, most_in_use_);
  if (idle_bytes_ <= bytes) return;
  std::vector<void*> freed;
  {
    std::lock_guard lock(mutex_);
    for (auto next = idle_.begin(); next != idle_.end() && idle_bytes_ > bytes;) {
      const auto each = next++;
      if (each->second > stream_.progress().finished) continue;
      const auto [capacity, data] = idle_.extract(each).key();
      idle_bytes_ -= capacity;
      held_bytes_ -= capacity;
      freed.push_back(data);
    }
  }
  has_freed_ |= !freed.empty();
  FirstFailure failure;
  for (void* data : freed) failure.Try([&] { JAX_ACLNN_CALL(api_, aclrtFreeHost, data); });
  failure.Rethrow();
  // Otherwise only a wait would show that the rest can go, and there may never be one.
  const Progress& progress = stream_.progress();
  if (idle_bytes_ > bytes && progress.finished != progress.enqueued) stream_.MarkProgress();
}

}  // namespace jax_aclnn
