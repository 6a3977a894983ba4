#include "runtime/pool.h"

#include <algorithm>

#include "base/text.h"
#include "cann/context.h"

namespace jax_aclnn {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kPage = 2 * kMiB, kMallocPadding = 32;

size_t RoundUp(size_t bytes, size_t step) {
  return std::max(bytes, (bytes + step - 1) / step * step);  // The sum may overflow.
}

// Multiples of 512, then eight classes to each power of two: changing shapes share blocks, and a
// large block wastes at most an eighth.
size_t SizeClass(size_t bytes) {
  size_t step = 512;
  while (step < bytes / 16) step *= 2;
  return RoundUp(bytes, step);
}

bool SharesSegment(size_t bytes) { return SizeClass(bytes) >= kMiB && bytes <= 16 * kMiB; }

// The most that can be asked for at the cost of as many pages as `bytes`.
size_t FillPages(size_t bytes) {
  return std::max(bytes, RoundUp(bytes + kMallocPadding, kPage) - kMallocPadding);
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
  std::unique_lock lock(mutex_);
  Heap& heap = heaps_[&stream];
  if (char* data = Reuse(heap, bytes, fit)) return Memory(data, {this, &stream});
  // A shared segment is the fewest blocks of this size that make up so much. A larger one wastes
  // less of its last page, and more if it stays nearly empty.
  const size_t ample = std::min(std::clamp(heap.held_bytes / 8, 16 * kMiB, 64 * kMiB), limit / 2);
  lock.unlock();

  const bool is_shared = SharesSegment(bytes);
  size_t size = fit == kExact ? bytes : SizeClass(bytes);
  if (is_shared) {
    size = FillPages(RoundUp(fit == kExact ? 1 : std::max<size_t>(ample, 1), Padded(bytes)));
  } else if (bytes > kMiB) {
    size = FillPages(bytes);
  }
  void* data = nullptr;
  if (const int status = api_.aclrtMalloc(&data, size, acl::kMallocHugeFirst)) {
    ThrowCannError(api_, "aclrtMalloc of " + std::to_string(bytes) + " bytes", status);
  }
  lock.lock();
  Adopt(stream, {{data, size}, size, is_shared});
  return Memory(Reuse(heap, bytes, fit), {this, &stream});
}

// The smallest idle block that will do, or null.
char* Pool::Reuse(Heap& heap, size_t bytes, Fit fit) {
  const bool may_share = SharesSegment(bytes) || fit == kExact;
  size_t close = bytes > kMiB ? FillPages(SizeClass(bytes)) : SizeClass(bytes);
  if (fit == kAnyLarger) close = SIZE_MAX;
  for (auto idle = heap.idle.lower_bound({bytes, nullptr}); idle != heap.idle.end(); ++idle) {
    const auto [size, data] = *idle;
    if (size > close && !may_share) break;
    const auto found = heap.blocks.find(data);
    Block& block = found->second;
    if (block.is_shared ? !may_share || size < Padded(bytes) : size > close) continue;
    SetIdle(heap, found, false);
    if (block.is_shared && size > Padded(bytes)) {
      Block rest = block;
      rest.bytes -= block.bytes = Padded(bytes);
      SetIdle(heap, heap.blocks.emplace(data + block.bytes, rest).first, true);
    }
    return data;
  }
  return nullptr;
}

void Pool::SetIdle(Heap& heap, Blocks::iterator found, bool is_idle) {
  auto& [data, block] = *found;
  block.is_idle = is_idle;
  is_idle ? void(heap.idle.emplace(block.bytes, data)) : void(heap.idle.erase({block.bytes, data}));
  is_idle ? idle_bytes_ += block.bytes : idle_bytes_ -= block.bytes;
}

void Pool::Adopt(const Progress& stream, const Block& segment) {
  Heap& heap = heaps_[&stream];
  heap.held_bytes += segment.bytes;
  SetIdle(heap, heap.blocks.emplace(static_cast<char*>(segment.segment.data), segment).first, true);
}

void Pool::Keep(const Progress& stream, char* data) {
  std::lock_guard lock(mutex_);
  Heap& heap = heaps_[&stream];
  auto found = heap.blocks.find(data);
  const auto joins = [&](Blocks::iterator other) {
    return other->second.is_idle && other->second.segment.data == found->second.segment.data;
  };
  if (const auto next = std::next(found); next != heap.blocks.end() && joins(next)) {
    SetIdle(heap, next, false);
    found->second.bytes += next->second.bytes;
    heap.blocks.erase(next);
  }
  if (found != heap.blocks.begin() && joins(std::prev(found))) {
    const auto later = found--;
    SetIdle(heap, found, false);
    found->second.bytes += later->second.bytes;
    heap.blocks.erase(later);
  }
  found->second.last_launch = stream.enqueued;
  found->second.idle_since = clock_++;
  SetIdle(heap, found, true);
}

template <typename Chosen>
std::vector<Pool::IdleSegment> Pool::Evict(size_t bytes, Chosen chosen) {
  std::lock_guard lock(mutex_);
  std::vector<IdleSegment> all, evicted;
  for (const auto& [stream, heap] : heaps_) {
    for (const auto& [size, data] : heap.idle) {
      const Block& block = heap.blocks.at(data);
      if (size == block.segment.bytes) all.push_back({stream, block});
    }
  }
  // A segment too large ever to stay goes first, or it would push all the others out before it.
  const auto order = [&](const Block& block) {
    return std::pair(block.bytes <= bytes, block.idle_since);
  };
  std::sort(all.begin(), all.end(),
            [&](const auto& a, const auto& b) { return order(a.block) < order(b.block); });
  for (const IdleSegment& segment : all) {
    if (idle_bytes_ <= bytes || !chosen(segment)) continue;
    Heap& heap = heaps_[segment.stream];
    const auto found = heap.blocks.find(static_cast<char*>(segment.block.segment.data));
    SetIdle(heap, found, false);
    heap.blocks.erase(found);
    heap.held_bytes -= segment.block.bytes;
    if (heap.freed) heap.freed->push_back(segment.block.segment);
    evicted.push_back(segment);
  }
  return evicted;
}

void Pool::Free(const std::vector<IdleSegment>& segments) {
  FirstFailure failure;
  for (const IdleSegment& idle : segments) {
    bool is_ours = true;
    failure.Try([&] {
      InContext(api_, idle.stream->context, [&] {
        void* const data = idle.block.segment.data;
        // This frees nothing if it meets a fault. After a failed aclrtFree there is no knowing.
        if (idle.MayBeInUse()) {
          JAX_ACLNN_CALL(api_, aclrtFreeWithDevSync, data);
          is_ours = false;
        } else {
          is_ours = false;
          JAX_ACLNN_CALL(api_, aclrtFree, data);
        }
      });
    });
    std::lock_guard lock(mutex_);
    if (is_ours) Adopt(*idle.stream, idle.block);
  }
  failure.Rethrow();
}

bool Pool::Trim(size_t bytes) {
  if (idle_bytes_ <= bytes) return true;
  bool must_wait = false;
  Free(Evict(bytes, [&](const IdleSegment& segment) {
    const bool is_busy = segment.MayBeInUse();
    must_wait |= is_busy;
    return !is_busy;
  }));
  return !must_wait || idle_bytes_ <= bytes;
}

void Pool::FreeIdle(const Progress& stream) {
  Free(Evict(0, [&](const IdleSegment& segment) { return segment.stream == &stream; }));
}

std::vector<Buffer> Pool::TakeFreed(const Progress& stream) {
  std::lock_guard lock(mutex_);
  return std::exchange(heaps_[&stream].freed, std::vector<Buffer>())
      .value_or(std::vector<Buffer>());
}

size_t Pool::held_bytes(const Progress& stream) {
  std::lock_guard lock(mutex_);
  return heaps_[&stream].held_bytes;
}

}  // namespace jax_aclnn
