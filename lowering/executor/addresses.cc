#include "executor/addresses.h"

#include <algorithm>

namespace jax_aclnn::executor {
namespace {

constexpr size_t kMissesKept = 8;

bool HasTwoBits(uint64_t bits) { return (bits & (bits - 1)) != 0; }

}  // namespace

bool Freezing::Fits(const std::vector<Buffer>& allocations) const {
  for (size_t i = 0; i < allocations.size(); ++i) {
    if (frozen[i] && frozen[i] != allocations[i].data) return false;
  }
  return true;
}

// A parameter counts as moving after two moves. One is enough in the second run, or if few others
// move with it. So a new batch counts at once, and a state that is restored from a file does not.
void AddressHistory::NoteMoves(const std::vector<Buffer>& allocations) {
  if (++runs_ == 1) previous_ = allocations;
  moves_.resize(program_.parameter_count);
  const auto has_moved = [&](size_t i) { return allocations[i].data != previous_[i].data; };
  size_t count = 0;
  for (size_t i = 0; i < moves_.size(); ++i) count += has_moved(i) && !HasTwoBits(moves_[i]);
  const uint64_t weight = runs_ == 2 || count <= kFew ? 0b11 : 0b1;
  for (size_t i = 0; i < moves_.size(); ++i) moves_[i] = moves_[i] << 1 | has_moved(i) * weight;
  previous_ = allocations;
}

Freezing AddressHistory::Observe(const std::vector<Buffer>& allocations, size_t launches) {
  NoteMoves(allocations);
  Freezing freezing;
  std::vector<size_t> moving;
  freezing.frozen.reserve(allocations.size());
  for (size_t i = 0; i < allocations.size(); ++i) {
    freezing.frozen.push_back(allocations[i].data);
    // A new result lies wherever the pool puts it.
    const bool moves = i < moves_.size() ? HasTwoBits(moves_[i]) : i > program_.arena;
    if (moves && allocations[i].bytes > 0 && !program_.allocations[i].is_on_host)
      moving.push_back(i);
  }
  std::stable_sort(moving.begin(), moving.end(),
                   [&](size_t a, size_t b) { return allocations[a].bytes < allocations[b].bytes; });
  size_t room = std::max(kMostCopiedBytes, program_.allocations[program_.arena].bytes / 8);
  for (const size_t i : moving) {
    if (allocations[i].bytes > room || freezing.copied.size() == launches) break;
    room -= allocations[i].bytes;
    freezing.frozen[i] = nullptr;
    freezing.copied.push_back(i);
  }
  return freezing;
}

bool AddressHistory::NoteMiss(const Freezing& freezing, const std::vector<Buffer>& allocations) {
  const bool repeats = std::any_of(misses_.begin(), misses_.end(),
                                   [&](const auto& earlier) { return freezing.Fits(earlier); });
  if (misses_.size() == kMissesKept) misses_.pop_front();
  misses_.push_back(allocations);
  return repeats;
}

}  // namespace jax_aclnn::executor
