#include "handler/pool.h"

#include "handler/context.h"
#include "handler/text.h"

namespace jax_aclnn {
namespace {

// Multiples of 512, then eight classes to each power of two: changing shapes share blocks, and a
// large block wastes at most an eighth.
size_t SizeClass(size_t bytes) {
  size_t step = 512;
  while (step < bytes / 16) step *= 2;
  const size_t rounded = (bytes + step - 1) / step * step;
  return rounded < bytes ? bytes : rounded;
}

}  // namespace

size_t PoolLimitFromEnvironment() {
  const std::string text = Environment("JAX_ACLNN_POOL_MB");
  const auto megabytes = text.empty() ? 1024 : ParseInteger<uint32_t>(text);
  if (!megabytes) {
    throw Error(
        Error::kRefused,
        "JAX_ACLNN_POOL_MB is " + Quoted(text) + ", which is not a whole number of MiB",
        "Set it to how much idle device memory may be kept, such as 1024, or to 0 for none.");
  }
  return size_t{*megabytes} << 20;
}

Pool::Block Pool::Take(acl::Context context, size_t bytes) {
  if (bytes == 0) return nullptr;
  size_t capacity = SizeClass(bytes);
  void* data = nullptr;
  {
    std::lock_guard lock(mutex_);
    const auto bin = idle_.find({context, capacity});
    if (bin != idle_.end() && !bin->second.empty()) {
      data = bin->second.back().data;
      bin->second.pop_back();
      idle_bytes_ -= capacity;
      return Block(data, {this, context, capacity});
    }
  }
  int status = api_.aclrtMalloc(&data, capacity, acl::kMallocHugeFirst);
  if (status == acl::kOutOfMemory) {
    api_.aclGetRecentErrMsg();  // About the attempt that is being replaced.
    Trim(0);
    capacity = bytes;  // The rounding may be what does not fit.
    status = api_.aclrtMalloc(&data, capacity, acl::kMallocHugeFirst);
  }
  if (status != acl::kSuccess) {
    ThrowCannError(api_, "aclrtMalloc of " + std::to_string(bytes) + " bytes", status);
  }
  return Block(data, {this, context, capacity});
}

void Pool::Keep(acl::Context context, void* data, size_t capacity) {
  std::lock_guard lock(mutex_);
  idle_[{context, capacity}].push_back({data, clock_++});
  idle_bytes_ += capacity;
}

void Pool::Trim(size_t limit) {
  std::lock_guard lock(mutex_);
  // A block too large ever to stay goes first, or it would push all the others out before it.
  const auto seniority = [&](const auto& bin) {
    return std::pair(bin->first.second <= limit, bin->second.front().since);
  };
  while (idle_bytes_ > limit) {
    auto oldest = idle_.end();
    for (auto bin = idle_.begin(); bin != idle_.end();) {
      if (bin->second.empty()) {
        bin = idle_.erase(bin);
        continue;
      }
      if (oldest == idle_.end() || seniority(bin) < seniority(oldest)) oldest = bin;
      ++bin;
    }
    InContext(api_, oldest->first.first, [&] {
      // Forgotten first: after a failed free, the memory may or may not still be ours.
      void* data = oldest->second.front().data;
      oldest->second.pop_front();
      idle_bytes_ -= oldest->first.second;
      JAX_ACLNN_CALL(api_, aclrtFree, data);
    });
  }
}

void Pool::Release(FirstFailure& failure) {
  std::lock_guard lock(mutex_);
  for (const auto& bin : std::exchange(idle_, {})) {
    for (const Idle& block : bin.second) {
      failure.Try([&] {
        InContext(api_, bin.first.first, [&] { JAX_ACLNN_CALL(api_, aclrtFree, block.data); });
      });
    }
  }
  idle_bytes_ = 0;
}

size_t Pool::idle_bytes() {
  std::lock_guard lock(mutex_);
  return idle_bytes_;
}

}  // namespace jax_aclnn
