#include "runtime/pool.h"

#include "base/text.h"
#include "cann/context.h"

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

std::optional<size_t> PoolLimitFromEnvironment() {
  const std::string text = Environment("JAX_ACLNN_POOL_MB");
  if (text.empty()) return std::nullopt;
  const auto megabytes = ParseInteger<uint32_t>(text);
  if (!megabytes) {
    throw Error(
        Error::kRefused,
        "JAX_ACLNN_POOL_MB is " + Quoted(text) + ", which is not a whole number of MiB",
        "Set it to how much idle device memory may be kept, such as 1024, or to 0 for none.");
  }
  return size_t{*megabytes} << 20;
}

Memory Pool::Take(const Progress& stream, size_t bytes, Fit fit) {
  if (bytes == 0) return nullptr;
  size_t capacity = fit == kExact ? bytes : SizeClass(bytes);
  {
    std::lock_guard lock(mutex_);
    for (auto bin = idle_.lower_bound({&stream, bytes}); bin != idle_.end(); ++bin) {
      const auto [owner, size] = bin->first;
      if (owner != &stream || (size > capacity && fit != kAnyLarger)) break;
      if (bin->second.empty()) continue;
      void* data = bin->second.back().data;
      bin->second.pop_back();
      idle_bytes_ -= size;
      return Memory(data, {this, &stream, size});
    }
  }
  void* data = nullptr;
  int status = api_.aclrtMalloc(&data, capacity, acl::kMallocHugeFirst);
  if (status == acl::kOutOfMemory) {
    ForgetCannMessage(api_);
    FreeIdle(stream);
    Trim(0);
    capacity = bytes;  // The rounding may be what does not fit.
    status = api_.aclrtMalloc(&data, capacity, acl::kMallocHugeFirst);
  }
  if (status != acl::kSuccess) {
    ThrowCannError(api_, "aclrtMalloc of " + std::to_string(bytes) + " bytes", status);
  }
  return Memory(data, {this, &stream, capacity});
}

void Pool::Keep(const Progress& stream, void* data, size_t capacity) {
  std::lock_guard lock(mutex_);
  idle_[{&stream, capacity}].push_back({&stream, data, capacity, stream.enqueued, clock_++});
  idle_bytes_ += capacity;
}

template <typename Allowed>
std::optional<Pool::Block> Pool::Evict(size_t limit, Allowed allowed) {
  std::lock_guard lock(mutex_);
  if (idle_bytes_ <= limit) return std::nullopt;
  // A block too large ever to stay goes first, or it would push all the others out before it.
  const auto order = [&](const auto& bin) {
    return std::pair(bin->first.second <= limit, bin->second.front().idle_since);
  };
  auto first = idle_.end();
  for (auto bin = idle_.begin(); bin != idle_.end();) {
    if (bin->second.empty()) {
      bin = idle_.erase(bin);
      continue;
    }
    if (allowed(bin->second.front()) && (first == idle_.end() || order(bin) < order(first))) {
      first = bin;
    }
    ++bin;
  }
  if (first == idle_.end()) return std::nullopt;
  const Block block = first->second.front();
  first->second.pop_front();
  idle_bytes_ -= block.capacity;
  return block;
}

// After a failed free the memory may or may not still be ours, so it is never offered again.
void Pool::Free(const Block& block) {
  bool context_entered = false;
  Cleanup keep_if_untouched([&] {
    if (!context_entered) Keep(*block.stream, block.data, block.capacity);
  });
  InContext(api_, block.stream->context, [&] {
    context_entered = true;
    {
      std::lock_guard lock(mutex_);
      freed_[block.stream].push_back(block.data);
    }
    if (block.MayBeInUse()) return JAX_ACLNN_CALL(api_, aclrtFreeWithDevSync, block.data);
    JAX_ACLNN_CALL(api_, aclrtFree, block.data);
  });
}

bool Pool::Trim(size_t limit) {
  const auto unused = [](const Block& block) { return !block.MayBeInUse(); };
  while (const auto block = Evict(limit, unused)) Free(*block);
  return idle_bytes() <= limit;
}

void Pool::FreeIdle(const Progress& stream) {
  std::vector<Block> blocks;
  const auto on_stream = [&](const Block& block) { return block.stream == &stream; };
  while (const auto block = Evict(0, on_stream)) blocks.push_back(*block);
  FirstFailure failure;
  for (const Block& block : blocks) failure.Try([&] { Free(block); });
  failure.Rethrow();
}

std::vector<void*> Pool::TakeFreed(const Progress& stream) {
  std::lock_guard lock(mutex_);
  auto freed = freed_.extract(&stream);
  return freed ? std::move(freed.mapped()) : std::vector<void*>();
}

size_t Pool::idle_bytes(const Progress& stream) {
  std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& [bin, blocks] : idle_)
    bytes += bin.first == &stream ? bin.second * blocks.size() : 0;
  return bytes;
}

size_t Pool::idle_bytes() {
  std::lock_guard lock(mutex_);
  return idle_bytes_;
}

}  // namespace jax_aclnn
